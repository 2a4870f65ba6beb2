"""The commands that look inside a model: `summary`, `plan`, `check` and `trace`."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from convserve.engine import devices
from convserve.engine.backend import Precision
from convserve.engine.graph import Graph
from convserve.engine.pictures import Normalization
from convserve.engine.reports.summary import summarize
from convserve.models.formats.readers import read_checkpoint
from convserve.models.images.decoding import ImageError, open_image
from convserve.models.tasks import choose_task
from convserve.service.cli.loading import loaded
from convserve.service.cli.terminal import show


def summary(args: Namespace) -> int:
    return _report(
        summarize(read_checkpoint(args.model, args.input_size, convert=True).graph, args.batch_size),
        args.json,
    )


def plan(args: Namespace) -> int:
    sizes, precision = _as_served(args)
    return _report(devices.plan(*sizes[0], args.batch_size, args.arch, precision=precision), args.json)


def check(args: Namespace) -> int:
    sizes, precision = _as_served(args)
    options = devices.Options(
        args.device, args.batch_size, tune=not args.no_tune, buckets="on demand", precision=precision
    )
    passed = True
    for graph, normalization in sizes:
        report = devices.check(graph, normalization, options)
        show(f"At {list(graph.inputs[0].shape[2:])}, {report}" if len(sizes) > 1 else report)
        passed &= report.passed
    return 0 if passed else 1


def trace(args: Namespace) -> int:
    try:
        open_image(args.image)  # a bad file is refused before a slow load
        with loaded(args, max_batch_size=1) as model:
            steps = model.trace_source(args.image)
    except ImageError as error:
        raise ImageError(f"{args.image}: {error}") from None
    if args.chrome:
        print(json.dumps(steps.chrome()))
        return 0
    return _report(steps, args.json)


def _as_served(args: Namespace) -> tuple[list[tuple[Graph, Normalization | None]], Precision]:
    """The graph and the normalisation that a backend gets for each of the model's input sizes, and its precision."""
    checkpoint = read_checkpoint(args.model, args.input_size, convert=True)
    normalization = checkpoint.preprocessing.normalization if checkpoint.preprocessing else None
    sizes = [(choose_task(args.model, sized)[1], normalization) for sized in checkpoint.at_each_size()]
    return sizes, checkpoint.gpu_precision(args.precision)


def _report(report: Any, as_json: bool) -> int:
    show(json.dumps(asdict(report)) if as_json else report)
    return 0
