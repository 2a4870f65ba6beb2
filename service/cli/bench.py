"""`convserve bench`: latency and throughput by batch size, on this machine."""

from argparse import Namespace
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.engine.cut import OPEN
from convserve.engine.errors import InputError
from convserve.models.runner import Runner
from convserve.service.cli.loading import loaded
from convserve.service.cli.terminal import show

_PHOTO = 375, 500, 3
_LEAST_CALLS = 3
_MOST_REPLAYS = 200


def bench(args: Namespace) -> int:
    with loaded(args, max(args.batch_size)) as model:
        on_photos = _predicts_photos(model)
        call = (
            f"decoded {_PHOTO[1]}x{_PHOTO[0]} photos to {model.task.produces}"
            if on_photos
            else "arrays to arrays"
        )
        show(f"{model.name} on {model.device}: one call at a time, from {call}")
        if on_photos and model.device == "cpu":
            show("(the photos are resized beforehand, as the server's decoding threads do)")
        for index, batch_size in enumerate(args.batch_size):
            row = _measure(model, batch_size, args.seconds, on_photos)
            if index == 0:
                print(*(title.rjust(8) for title in row), sep="  ")
            print(*(cell.rjust(max(8, len(title))) for title, cell in row.items()), sep="  ", flush=True)
    return 0


def _predicts_photos(model: Runner) -> bool:
    """False for a model that only runs tensors, because its preprocessing or its output's meaning is unknown."""
    try:
        model.task.options()
    except InputError:
        return False
    return True


def _measure(model: Runner, batch_size: int, seconds: float, on_photos: bool) -> dict[str, str]:
    random = np.random.default_rng(0)
    if on_photos:
        photos = [model.prepare(Image.fromarray(random.integers(0, 256, _PHOTO, np.uint8)))] * batch_size
        options = [model.task.options()] * batch_size
        times = _time(lambda: model.predict_batch(photos, options), seconds)
    else:
        tensors = _tensors(model, batch_size, random)
        times = _time(lambda: model.run(tensors), seconds)
    median, tail = np.percentile(times, [50, 99])
    row = {
        "batch": str(batch_size),
        "calls": f"{len(times):,}",
        "p50 ms": f"{median:.3f}",
        "p99 ms": f"{tail:.3f}",
        "images/s": f"{batch_size * 1000 / np.mean(times):,.1f}",
    }
    if replays := model.backend.time_batch(batch_size, min(len(times), _MOST_REPLAYS)):
        alone = np.median(replays)
        row |= {"GPU alone ms": f"{alone:.3f}", "GPU alone images/s": f"{batch_size * 1000 / alone:,.1f}"}
    return row


def _tensors(model: Runner, batch_size: int, random: np.random.Generator) -> dict[str, NDArray[Any]]:
    """Noise for each input of floats, and ones for any other. Raises InputError if no such batch suits the model."""
    signature, shapes = model.checkpoint.signature, model.checkpoint.input_shapes
    tensors = {}
    for name, kind in signature.inputs.items():
        shape = (
            (batch_size, *shapes[name][1:])
            if kind.fits((batch_size, *shapes[name][1:]))
            else shapes[name][1:]
        )
        if OPEN in shape or not kind.fits(shape) or (batch_size > 1 and len(shape) < len(shapes[name]) > 3):
            raise InputError(
                f"{model.name} cannot be timed at batch {batch_size}, given the shape of its input {name}"
            )
        tensors[name] = np.asarray(
            random.standard_normal(shape) if kind.dtype.kind == "f" else np.ones(shape), kind.dtype
        )
    return tensors


def _time(call: Callable[[], object], seconds: float) -> list[float]:
    """Calls `call` repeatedly for about `seconds`, and returns each call's time in milliseconds."""
    call()  # on a GPU, the first call tunes the kernels and captures a CUDA graph
    times: list[float] = []
    end = perf_counter() + seconds
    while (start := perf_counter()) < end or len(times) < _LEAST_CALLS:
        call()
        times.append((perf_counter() - start) * 1000)
    return times
