"""Loads the model that a command's flags describe."""

from argparse import Namespace
from contextlib import closing

from convserve.engine.devices import Options
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.pipeline import Predictor, load_model
from convserve.models.runner import Runner


def loaded(args: Namespace, max_batch_size: int) -> closing[Runner]:
    """The model, which must be one network, for a `with` block that closes it."""
    checkpoint = read_checkpoint(args.model, args.input_size, convert=True)
    return closing(Runner(default_name(args.model), checkpoint, _options(args, max_batch_size)))


def loaded_or_pipeline(args: Namespace, max_batch_size: int) -> closing[Predictor]:
    """The same, for the commands that take a pipeline too."""
    return closing(load_model(args.model, _options(args, max_batch_size), args.input_size, convert=True))


def _options(args: Namespace, max_batch_size: int) -> Options:
    return Options(
        args.device,
        max_batch_size,
        tune=not args.no_tune,
        check=not args.no_check,
        buckets="on demand",
        jpeg=args.jpeg,
        precision=args.precision,
    )
