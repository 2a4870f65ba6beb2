"""`convserve convert`: the only command that imports torch."""

import os
import shlex
from argparse import Namespace
from pathlib import Path

from convserve.engine.errors import ModelError
from convserve.models.convert.preflight import check_configuration
from convserve.models.formats.converted import require_ready_to_convert
from convserve.service.cli.terminal import show


def convert(args: Namespace) -> int:
    require_ready_to_convert(args.output, args.force, Path(os.path.expanduser(args.source)))  # noqa: PTH111
    try:
        check_configuration(args.source, args.arch, args.input_size, args.labels, args.template)
        from convserve.models.convert.export import export
        from convserve.models.convert.sources import read_original

        original = read_original(
            args.source,
            args.arch,
            input_size=args.input_size,
            weights=args.weights,
            preprocess=args.preprocess,
            labels=args.labels,
            template=args.template,
        )
        report = export(original, args.output, args.force)
    except (ModelError, OSError) as failure:
        raise ModelError(f"cannot convert {args.source}: {failure}") from None
    show(report)
    if args.preprocess:
        show("The check cannot tell whether training used this preprocessing: it trusts --preprocess.")
    show(f"Serve it with: convserve serve {shlex.quote(str(args.output))}")
    return 0
