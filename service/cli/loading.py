"""Loads the model that a command's flags describe."""

from argparse import Namespace
from contextlib import closing

from convserve.engine.devices import Options
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.runner import Runner


def loaded(args: Namespace, max_batch_size: int) -> closing[Runner]:
    """The model, for a `with` block that closes it."""
    options = Options(
        args.device,
        max_batch_size,
        tune=not args.no_tune,
        check=not args.no_check,
        buckets="on demand",
        jpeg=args.jpeg,
        precision=args.precision,
    )
    checkpoint = read_checkpoint(args.model, args.input_size, convert=True)
    return closing(Runner(default_name(args.model), checkpoint, options))
