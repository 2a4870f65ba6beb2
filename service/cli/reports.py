"""The commands that look inside a model: `summary`, `plan`, `check` and `trace`."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from convserve.engine import devices
from convserve.engine.graph import Graph
from convserve.engine.pictures import Normalization
from convserve.engine.reports.summary import summarize
from convserve.models.checkpoint import Checkpoint
from convserve.models.formats.pipeline_file import is_pipeline
from convserve.models.formats.readers import default_name
from convserve.models.images.decoding import ImageError, open_image
from convserve.models.pipeline import read_networks, reader
from convserve.models.pipeline_reports import joined_plans, joined_summaries
from convserve.models.tasks import graph_for
from convserve.service.cli.loading import loaded_or_pipeline
from convserve.service.cli.terminal import show


def summary(args: Namespace) -> int:
    return _report(
        joined_summaries([summarize(x.graph, args.batch_size) for x in _networks(args)]), args.json
    )


def plan(args: Namespace) -> int:
    plans = [
        devices.plan(*_sizes(x)[0], args.batch_size, args.arch, precision=x.gpu_precision(args.precision))
        for x in _networks(args)
    ]
    return _report(joined_plans(plans), args.json)


def check(args: Namespace) -> int:
    passed = True
    for checkpoint in _networks(args):
        precision, sizes = checkpoint.gpu_precision(args.precision), _sizes(checkpoint)
        options = devices.Options(
            args.device, args.batch_size, tune=not args.no_tune, buckets="on demand", precision=precision
        )
        for graph, normalization in sizes:
            report = devices.check(graph, normalization, options)
            show(f"At {list(graph.inputs[0].shape[2:])}, {report}" if len(sizes) > 1 else report)
            passed &= report.passed
    return 0 if passed else 1


def trace(args: Namespace) -> int:
    try:
        open_image(args.image)  # a bad file is refused before a slow load
        with loaded_or_pipeline(args, max_batch_size=1) as model:
            steps = model.trace_source(args.image)
    except ImageError as error:
        raise ImageError(f"{args.image}: {error}") from None
    if args.chrome:
        print(json.dumps(steps.chrome()))
        return 0
    return _report(steps, args.json)


def _networks(args: Namespace) -> list[Checkpoint]:
    """The model, or each of a pipeline's."""
    read = reader(args.input_size, convert=True)
    if not is_pipeline(args.model):
        return [read(args.model, True)]
    return [checkpoint for _, checkpoint in read_networks(default_name(args.model), args.model, read)[1]]


def _sizes(checkpoint: Checkpoint) -> list[tuple[Graph, Normalization | None]]:
    """The graph and the normalisation that a backend gets for each of the model's input sizes."""
    normalization = checkpoint.preprocessing.normalization if checkpoint.preprocessing else None
    return [(graph_for(sized), normalization) for sized in checkpoint.at_each_size()]


def _report(report: Any, as_json: bool) -> int:
    show(json.dumps(asdict(report)) if as_json else report)
    return 0
