"""From the flags to a model."""

from argparse import Namespace
from contextlib import closing

from convserve.models.model import Model, load


def loaded(args: Namespace, max_batch_size: int) -> closing[Model]:
    return closing(
        load(
            args.model,
            args.device,
            input_size=args.input_size,
            max_batch_size=max_batch_size,
            tune=not args.no_tune,
            check=not args.no_check,
            jpeg=args.jpeg,
            precision=args.precision,
        )
    )
