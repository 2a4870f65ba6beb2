"""`convserve convert`: the only command that imports torch."""

import shlex
from argparse import Namespace

from convserve.engine.errors import ModelError, require
from convserve.models.formats.converted import INSTALL, can_convert
from convserve.models.formats.labels import read_labels_file
from convserve.service.cli.terminal import show


def convert(args: Namespace) -> int:
    require(can_convert(), f"converting needs PyTorch and its model libraries: {INSTALL}")
    from convserve.models.convert.export import MODEL, export
    from convserve.models.convert.sources import read_original

    try:
        others = [file.name for file in args.output.glob("*") if file.suffix in (".onnx", ".safetensors")]
        require(
            others in ([], [MODEL]), f"{args.output} holds another model: give --output a folder of its own"
        )
        original = read_original(args.source, args.arch, input_size=args.input_size, weights=args.weights)
        if args.labels:
            require(original.classes > 0, "it has no classifier, so --labels has nothing to name")
            original = original.labelled(read_labels_file(args.labels, original.classes))
        error = export(original, args.output)
    except (ModelError, OSError) as failure:
        raise ModelError(f"cannot convert {args.source}: {failure}") from None
    show(
        f"Converted, for {original.settings['task']}. On a test picture it is within {error:.0e} of the original."
    )
    show(f"Serve it with: convserve serve {shlex.quote(str(args.output))}")
    return 0
