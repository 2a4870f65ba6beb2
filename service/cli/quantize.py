"""`convserve quantize`: writes an int8 version of a model, once it has been validated on held-out photos."""

import json
import shlex
from argparse import Namespace
from pathlib import Path

from convserve.engine.atomic import require_empty
from convserve.engine.errors import InputError, ModelError
from convserve.models.formats import image_processor
from convserve.models.formats.converted import MODEL, SETTINGS
from convserve.models.formats.output_folder import require_no_other_model
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.quantize import quantizer
from convserve.service.cli.files import images_among
from convserve.service.cli.terminal import notice, show


def quantize(args: Namespace) -> int:
    """Skips files that cannot be read, and counts them in the report."""
    require_empty(args.output, args.force)
    require_no_other_model(args.output, (MODEL, SETTINGS), ("config.json", image_processor.FILE))
    files, name = images_among(args.images), default_name(args.model)
    checkpoint = read_checkpoint(args.model, args.input_size, convert=True)
    replaced = args.output / MODEL
    if isinstance(checkpoint.origin, Path) and replaced.exists() and replaced.samefile(checkpoint.origin):
        raise InputError(f"{args.output} holds the model that is being quantised: name another folder")
    for warning in checkpoint.warnings:
        notice(f"{name}: {warning}")
    try:
        report = quantizer.quantize(
            name,
            checkpoint,
            files,
            args.output,
            required=args.agreement,
            device=args.device,
            force=args.force,
        )
    except ModelError as error:
        raise ModelError(f"cannot quantise {args.model}: {error}. Nothing was written") from None
    if args.json:
        show(json.dumps(report.to_json()))
    else:
        show(f"{report}\nServe it with: convserve serve {shlex.quote(str(args.output))}")
    return 0
