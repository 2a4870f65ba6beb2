"""The ResNet in int8 beside the same network in fp16, on the GPU alone."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.comparison import REPEATS, image_errors, options_for, random_images
from benchmarks.processes import Record
from benchmarks.report.settings import Settings
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.graph import Graph
from convserve.engine.ops import Conv
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.quantize.folding import fold_into_convolutions
from convserve.models.quantize.placement import int8_candidates, place, rounded_values
from convserve.models.quantize.ranges import Histogram
from convserve.models.runner import Runner

IMAGES = 4
ERROR_FACTOR = 2

METHOD = f"""\
The ResNet is rounded where `convserve quantize` rounds it, with ranges from {IMAGES} random images and without that \
command's search, so this says nothing of accuracy. The error is the worst image's, against the CPU's int8 answer. A \
rounding that tips the other way spreads through the network, so it is right up to {ERROR_FACTOR} times the error of \
quantising, which is the CPU's int8 against its fp32. Each time is the median of {REPEATS} replays of a CUDA graph, on \
inputs already on the device. fp16 uses the timings that earlier parts have left. Activation bytes are counted from \
the plans. The aims are a speed-up of 1.7 on a T4 or an L4, and 60,000 images a second for ResNet-50 on an H100."""


def beside_fp16(settings: Settings) -> Iterator[Record]:
    name, sizes = default_name(settings.resnet), settings.batch_sizes
    original = replace(
        read_checkpoint(settings.resnet, (3, settings.size, settings.size)), preprocessing=None
    )
    images = random_images(IMAGES, settings.size)
    quantized = replace(original, graph=_quantized(original.graph, images))
    exact, expected = (_first(_on_cpu(each.graph, images)) for each in (original, quantized))
    noise = float(image_errors(expected, exact).max())

    with (
        closing(Runner(name, quantized, options_for(sizes, settings.tune))) as int8,
        closing(Runner(name, original, options_for(sizes, tune=False))) as fp16,
    ):
        for size in sizes:
            order, plan, fp16_plan = np.arange(size) % IMAGES, int8.plan(size), fp16.plan(size)
            actual = _first(int8.backend.run({quantized.graph.inputs[0].name: images[order]}))
            error = float(image_errors(actual, expected[order]).max())
            record = {
                "network": name,
                "batch": size,
                "launches": len(plan.launches),
                "int8_launches": sum(launch.compute_type == "int8" for launch in plan.launches),
                "int8_activation_mb": plan.activation_bytes_per_image / 1e6,
                "fp16_activation_mb": fp16_plan.activation_bytes_per_image / 1e6,
                "int8_chosen_by": plan.chosen_by,
                "fp16_chosen_by": fp16_plan.chosen_by,
                "error": error,
                "error_of_quantising": noise,
                "ok": error <= ERROR_FACTOR * noise,
            }
            if not settings.emulated:
                int8_ms, fp16_ms = (median(each.backend.time_batch(size, REPEATS)) for each in (int8, fp16))
                record["timing"] = {
                    "int8_ms": int8_ms,
                    "fp16_ms": fp16_ms,
                    "int8_images_a_second": 1000 * size / int8_ms,
                    "speed_up": fp16_ms / int8_ms,
                }
            yield record


def _quantized(graph: Graph, images: np.ndarray) -> Graph:
    """The graph with every convolution that can be in int8, and with weights rounded to the nearest."""
    graph = fold_into_convolutions(graph)
    layers = {node: _in_int8(node.op) for node in int8_candidates(graph) if isinstance(node.op, Conv)}
    values = {value.name: value for value in rounded_values(graph, layers)}
    roundings = {}
    for name, array in _on_cpu(graph.ending_at(values), images).items():
        histogram = Histogram()
        histogram.add(array)
        roundings[values[name]] = histogram.best_rounding()
    return place(graph, layers, roundings)


def _in_int8(conv: Conv) -> Conv:
    largest = np.abs(conv.weight).max((1, 2, 3), keepdims=True)
    scales = np.where(largest > 0, largest / 127, 1).astype(np.float32)
    return replace(conv, weight=np.rint(conv.weight / scales) * scales, weight_scales=scales.ravel())


def _on_cpu(graph: Graph, images: np.ndarray) -> dict[str, np.ndarray]:
    with closing(CpuBackend(graph, None, len(images))) as cpu:
        return cpu.run({graph.inputs[0].name: images})


def _first(outputs: dict[str, np.ndarray]) -> np.ndarray:
    return next(iter(outputs.values()))
