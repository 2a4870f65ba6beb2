"""The tasks of the report that need only the engine. Each runs in a process of its own."""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib import metadata
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.comparison import load_for_tensors, options_for, random_images
from benchmarks.processes import Record, seconds_since_launch
from benchmarks.report.settings import Settings
from benchmarks.server.photos import read_photos
from convserve.engine.cores import available_cores
from convserve.engine.devices import Options
from convserve.engine.errors import ModelError
from convserve.engine.pictures import Picture
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.images.decoding import FORMATS, ImageError, open_image
from convserve.models.model import Model
from convserve.models.runner import Runner

PACKAGES = ("torch", "timm", "triton", "onnxruntime", "pillow")
MOST_PHOTOS = 64
PHOTO_TOLERANCE = 5e-3
LAUNCH_REPEATS = 16

PHOTOS_METHOD = f"""\
Each photo is resized and classified on the GPU, in batches of each size, and by Pillow and onnxruntime on the CPU. An \
error is the relative L2 error of a photo's logits, and the limit is {PHOTO_TOLERANCE:.0e}."""
START_METHOD = """\
From the launch of a process to its first answer, with the ResNet loaded as a server loads it: every batch bucket \
compiled, tuned, captured and checked. The cold start has empty caches, and each warm one has what those before it \
left. A warm start that still tunes is taking up what the cold one had no time for."""
LAUNCHES_METHOD = f"""\
The plans for tensors, with random weights. Each launch is repeated {LAUNCH_REPEATS} times in a CUDA graph of its own, \
so its tensors stay in L2 more than they would in the network. The cost model counts cycles, which the GPU's highest \
clock rate turns into time."""


def photo_files(folder: Path) -> list[Path]:
    suffixes = {suffix for format_ in FORMATS.values() for suffix in format_}
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file())


def machine() -> Iterator[Record]:
    """The GPU and the software, or why there is no GPU."""
    from convserve.engine.cuda.device.runtime import Gpu, cupy, device_count

    try:
        if not device_count():
            raise ModelError("CUDA found no GPU")
    except ModelError as error:
        yield {"no_gpu": str(error)}
        return
    with closing(Gpu(0)) as gpu:
        versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
        software = [f"Python {platform.python_version()}", f"CuPy {cupy.__version__}", gpu.software]
        yield {
            "gpu": gpu.name,
            "architecture": gpu.target.arch,
            "multiprocessors": gpu.target.multiprocessors,
            "cpu_cores": available_cores(),
            "software": ", ".join(
                software + [f"{name} {versions[name]}" for name in PACKAGES if name in versions]
            ),
        }


def save_random_models(settings: Settings, names: Sequence[str]) -> Iterator[Record]:
    """Saves these networks of timm's or, if there are none, two tiny ones that need no torch."""
    if names:
        from benchmarks.random_weights import random_timm_model, save

        for name in names:
            save(random_timm_model(name), settings.random_models / name)
    else:
        from tests.models.checkpoints import save_tiny_mobilenet, save_tiny_resnet

        save_tiny_resnet(settings.random_models / "tiny_resnet")
        save_tiny_mobilenet(settings.random_models / "tiny_mobilenet")
        if not settings.quick:
            yield {"note": "Without torch and timm, tiny networks stand in for ResNet-50 and MobileNetV2."}
    yield {"note": f"Saved with random weights: {', '.join(path.name for path in _random_models(settings))}."}


def photos(settings: Settings) -> Iterator[Record]:
    """Photos through a ResNet's kernels at each batch size, against the CPU."""
    name, checkpoint = default_name(settings.resnet), read_checkpoint(settings.resnet)
    inputs = {
        "table": "Inputs",
        "network": name,
        "weights": settings.weights or "RANDOM, so the classes mean nothing: --weights gives trained ones",
        "photos": str(settings.photos or "DRAWN from noise, not real: --photos gives real ones"),
    }
    yield inputs
    batch_sizes = [size for size in settings.batch_sizes if size <= MOST_PHOTOS]
    files = photo_files(settings.photos) if settings.photos else read_photos(None)
    images: dict[str, Path | bytes] = {}
    with closing(Runner(name, checkpoint, Options("cpu", max(batch_sizes)))) as cpu:
        prepared = []
        for number, file in enumerate(files, 1):
            label = str(file.relative_to(settings.photos)) if settings.photos else f"drawn {number}"
            try:
                prepared.append(cpu.prepare(open_image(file)))
            except ImageError as error:
                yield {"note": f"Skipped {label}: {error}."}
                continue
            images[label] = file
            if len(images) == max(batch_sizes) and number < len(files):
                yield {"note": f"Took the first {len(images)} of {len(files)} photos."}
                break
        if not images:
            raise SystemExit("none of the photos can be read")
        expected = _logits(cpu, [each.picture for each in prepared])
        answers = [
            result.predictions[0]
            for result in cpu.predict_batch(prepared, [cpu.task.options(1)] * len(prepared))
        ]

    with closing(Runner(name, checkpoint, options_for(batch_sizes, settings.tune))) as gpu:
        prepared = list(gpu.prepare_all(images.values()))
        worst = np.zeros(len(images))
        for size in batch_sizes:
            # The photos repeat until every batch is full.
            order = list(islice(cycle(range(len(images))), -(-len(images) // size) * size))
            batches = [order[start : start + size] for start in range(0, len(order), size)]
            actual = np.concatenate([_logits(gpu, [prepared[i].picture for i in batch]) for batch in batches])
            errors = np.linalg.norm(actual - expected[order], axis=1) / np.linalg.norm(
                expected[order], axis=1
            )
            np.maximum.at(worst, order, errors)
            plan = gpu.plan(size)
            yield {
                "table": "By batch size",
                "batch": size,
                "launches": len(plan.launches),
                "chosen_by": plan.chosen_by,
                "answers": len(order),
                "same_top_class": int((actual.argmax(1) == expected[order].argmax(1)).sum()),
                "worst_error": float(errors.max()),
                "ok": bool(errors.max() <= PHOTO_TOLERANCE),
            }
        results = gpu.predict_batch(prepared, [gpu.task.options(1)] * len(prepared))
    for label, result, answer, error in zip(images, results, answers, worst.tolist(), strict=True):
        yield {
            "table": "By photo",
            "photo": label,
            "gpu_class": result.predictions[0].label,
            "gpu_score": result.predictions[0].score,
            "cpu_class": answer.label,
            "cpu_score": answer.score,
            "worst_error": error,
        }


def start(settings: Settings, kind: str, tune: bool) -> Iterator[Record]:
    """Loads the ResNet as a server would, and classifies one image."""
    before = _cache_contents()
    options = Options("cuda", settings.batch_sizes[-1] if settings.quick else Options.max_batch_size, tune)
    name = default_name(settings.resnet)
    with closing(Runner(name, read_checkpoint(settings.resnet), options)) as model:
        Model(model).predict([Image.new("RGB", (500, 375), "grey")])
        seconds = seconds_since_launch()
        chosen_by = model.plan(options.max_batch_size).chosen_by
    kernels, timings = (now - then for now, then in zip(_cache_contents(), before, strict=True))
    yield {
        "start": kind,
        "network": name,
        "largest_batch": options.max_batch_size,
        "chosen_by": chosen_by,
        "timing": {"seconds": seconds, "kernels_compiled": kernels, "tuned": bool(timings)},
    }


def launches(settings: Settings) -> Iterator[Record]:
    """Each launch's time beside the cost model's estimate, in the plans that earlier parts have tuned."""
    from convserve.engine.cuda.device.runtime import cupy

    cycles_per_us = cupy.cuda.Device(0).attributes["ClockRate"] / 1000

    def timing(us: float, cycles: float) -> Record:
        estimate = cycles / cycles_per_us
        return {"timed_us": us, "estimated_us": estimate, "timed_over_estimated": us / estimate}

    repeats = 1 if settings.emulated else LAUNCH_REPEATS
    batch_sizes = settings.batch_sizes[0], settings.batch_sizes[-1 if settings.quick else -2]
    if not (folders := _random_models(settings)):
        raise SystemExit("the preparation saved no checkpoints")
    for folder in folders:
        with closing(load_for_tensors(folder, settings.size, batch_sizes, tune=False)) as model:
            for size in batch_sizes:
                plan = model.plan(size)
                times = model.backend.time_launches({"input": random_images(size, settings.size)}, repeats)
                cycles, us = [time.estimated_cycles for time in times], [1000 * time.ms for time in times]
                yield {
                    "table": "Totals",
                    "network": folder.name,
                    "batch": size,
                    "launches": len(times),
                    "chosen_by": plan.chosen_by,
                    "estimated_cycles": round(sum(cycles)),
                    "timing": {
                        **timing(sum(us), sum(cycles)),
                        "whole_graph_us": 1000 * min(model.backend.time_batch(size, repeats)),
                    },
                }
                for launch, launch_us, launch_cycles in zip(plan.launches, us, cycles, strict=True):
                    yield {
                        "table": f"{folder.name} at batch {size}",
                        "layers": " to ".join(dict.fromkeys(launch.layers[:1] + launch.layers[-1:])),
                        "kernel": launch.kernel,
                        "config": " ".join(f"{key}={value}" for key, value in launch.config.items()),
                        "blocks": launch.blocks,
                        "activation_mb": launch.activation_bytes / 1e6,
                        "estimated_cycles": round(launch_cycles),
                        "timing": timing(launch_us, launch_cycles),
                    }


def _random_models(settings: Settings) -> list[Path]:
    return sorted(settings.random_models.glob("*"), reverse=True)  # the ResNet first


def _logits(model: Runner, pictures: Sequence[Picture]) -> np.ndarray:
    return next(iter(model.backend.run_pictures(pictures).values())).reshape(len(pictures), -1)


def _cache_contents() -> tuple[int, int]:
    """The number of compiled kernels, and the bytes of timings."""
    kernels = Path(os.environ["CUPY_CACHE_DIR"]).glob("*")
    timings = Path(os.environ["XDG_CACHE_HOME"]).glob("convserve/timings/*")
    return len(list(kernels)), sum(path.stat().st_size for path in timings)
