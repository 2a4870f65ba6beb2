"""convserve beside PyTorch on one network with random weights: each side's error, and its time.

Only the functions that need torch import it, so that a report can say that it is missing.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.processes import Record
from convserve.engine.devices import Options
from convserve.models.formats.readers import read_checkpoint
from convserve.models.runner import Runner

NEEDS = ("torch", "timm")
DETECTOR, DETECTOR_SIZE = "yolo_shaped", 640
"""The name under which benchmarks/detector.py stands among timm's, and its usual size."""
VIT = "vit_base_patch16_224"
AIMS = {"resnet50": 1.5, "mobilenetv2_100": 2.5, DETECTOR: 1.5, VIT: 1.0}
"""Speed-ups over torch.compile on an H100."""
ERROR_FACTOR = 2
"""How many times the error of PyTorch's own fp16 ours may be."""
RIVAL_TOLERANCE = 5e-2
"""For PyTorch's median image, and only enough to show that it was timed on the same network.

Its worst image would not do: on the random detector, its own fp16 is off by more than this in the highest contrast.
"""
WARM_UP, REPEATS = 20, 100
METHOD = f"""\
Random weights, fp16. Errors are the worst image's, against PyTorch in fp32, and ours is right if it is at most \
{ERROR_FACTOR} times that of eager PyTorch in fp16. A detector's scores and boxes must each pass that alone. \
Each side replays a CUDA graph on inputs already on the device, \
and its time is the median of {REPEATS}. PyTorch runs channels-last, with batch norms folded and cuDNN autotuned. \
The rival is the faster of eager PyTorch and torch.compile."""


@dataclass(frozen=True)
class Side:
    error: float
    ms: float | None
    box_error: float | None = None
    """A detector's, whose `error` is then that of its scores: beside coordinates, they would count for nothing."""
    median_error: float | None = None
    """The larger of those two errors, for the median image. Without it, the worst image stands in."""

    @classmethod
    def of(cls, actual: np.ndarray, expected: np.ndarray, ms: float | None) -> "Side":
        """From logits, or from a detector's [images, 4 + classes, boxes]."""
        parts = [slice(None)] if expected.ndim == 2 else [slice(4, None), slice(4)]
        errors = np.array(
            [image_errors(*(x[:, part].reshape(len(x), -1) for x in (actual, expected))) for part in parts]
        )
        scores, *boxes = errors.max(1).tolist()
        return cls(scores, ms, boxes[0] if boxes else None, float(np.median(errors.max(0))))

    @property
    def errors(self) -> np.ndarray:
        return np.array([self.error, self.box_error or 0])


@dataclass(frozen=True)
class Row:
    model: str
    batch_size: int
    ours: Side
    eager: Side
    compiled: Side | None = None

    @property
    def correct(self) -> bool:
        rivals = (side.median_error or side.errors.max() for side in (self.eager, self.compiled) if side)
        allowed = ERROR_FACTOR * np.minimum(self.eager.errors, RIVAL_TOLERANCE)
        return all(self.ours.errors <= allowed) and all(error <= RIVAL_TOLERANCE for error in rivals)

    def record(self) -> Record:
        record = {
            "id": f"{self.model} {self.batch_size}",
            "model": self.model,
            "batch": self.batch_size,
            "our_error": self.ours.error,
            "eager_error": self.eager.error,
            "compiled_error": self.compiled and self.compiled.error,
            "error_ratio": self.ours.error / self.eager.error,
            "ok": self.correct,
        }
        if self.ours.box_error is not None:
            record |= {"our_box_error": self.ours.box_error, "eager_box_error": self.eager.box_error}
        if self.ours.ms is None or self.eager.ms is None:
            return record
        if self.compiled and self.compiled.ms:
            rival_ms, rival = min((self.eager.ms, "eager"), (self.compiled.ms, "torch.compile"))
        else:
            rival_ms, rival = self.eager.ms, "eager alone: torch.compile was not timed"
        timing = {
            "our_ms": self.ours.ms,
            "eager_ms": self.eager.ms,
            "compiled_ms": self.compiled and self.compiled.ms,
            "our_images_a_second": self.batch_size * 1000 / self.ours.ms,
            "rival": rival,
            "speed_up": rival_ms / self.ours.ms,
            "aim": AIMS.get(self.model),
        }
        return {**record, "timing": timing}


def image_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each image's relative L2 error or, if larger, its worst logit's as a share of its peak."""
    assert actual.shape == expected.shape, f"logits of shape {actual.shape}, not {expected.shape}"
    errors = [
        np.linalg.norm(actual - expected, order, axis=1) / np.linalg.norm(expected, order, axis=1)
        for order in (2, np.inf)
    ]
    return np.max(errors, axis=0)  # NaN if any is


def random_images(count: int, size: int) -> np.ndarray:
    """Noise with a contrast and a tint for each image, so that each has its own logits."""
    random = np.random.default_rng(0)
    images = random.standard_normal((count, 3, size, size), np.float32)
    images *= random.uniform(0.5, 1.5, (count, 1, 1, 1)).astype(np.float32)
    images += random.uniform(-0.5, 0.5, (count, 3, 1, 1)).astype(np.float32)
    return images


def options_for(batch_sizes: Sequence[int], tune: bool) -> Options:
    """As a server loads a model, with one tuning budget for all its buckets, but with only these buckets."""
    return Options("cuda", max(batch_sizes), tune, batch_sizes=tuple(batch_sizes))


def load_for_tensors(path: Path, size: int, batch_sizes: Sequence[int], tune: bool) -> Runner:
    checkpoint = replace(read_checkpoint(path, (3, size, size)), preprocessing=None)
    return Runner(path.name, checkpoint, options_for(batch_sizes, tune))


def _random_network(name: str, size: int) -> Any:
    from benchmarks.detector import random_detector
    from benchmarks.random_weights import random_timm_model

    return random_detector(size) if name == DETECTOR else random_timm_model(name)


def _save(network: Any, name: str, folder: str, size: int) -> Path:
    """As users bring such a network: a detector or a transformer as ONNX, and any other as timm saves it."""
    from benchmarks import detector, random_weights

    if name == DETECTOR:
        return detector.export(network, folder, size)
    return (
        random_weights.export(network, folder, size) if name == VIT else random_weights.save(network, folder)
    )


def compare(
    name: str,
    batch_sizes: Sequence[int],
    size: int,
    tune: bool,
    compile_mode: str | None,
    torch_device: str = "cuda",
    timed: bool = True,
) -> Iterator[Record]:
    """A record for each batch size with eager PyTorch, and then each again with torch.compile, which is slow."""
    from benchmarks import pytorch

    network = _random_network(name, size)
    images = random_images(max(batch_sizes), size)
    expected = pytorch.reference(network, images, torch_device)
    rival = pytorch.at_its_best(network, torch_device, size)
    replays = WARM_UP + REPEATS

    def side(logits: np.ndarray, ms: Sequence[float] | None) -> Side:
        return Side.of(logits, expected[: len(logits)], median(ms[WARM_UP:]) if ms else None)

    def theirs(count: int, mode: str | None) -> Side:
        if timed:
            return side(*pytorch.time_replays(rival, images[:count], torch_device, replays, mode))
        return side(pytorch.run_once(rival, images[:count], torch_device, mode), None)

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = load_for_tensors(_save(network, name, folder, size), size, batch_sizes, tune)
    with closing(model):
        for count in batch_sizes:
            (logits,) = model.run({"input": images[:count]}).values()
            ours = side(logits, model.backend.time_batch(count, replays) if timed else None)
            rows.append(Row(name, count, ours, theirs(count, None)))
            yield rows[-1].record()
    if compile_mode:
        for row in rows:
            yield replace(row, compiled=theirs(row.batch_size, compile_mode)).record()


def compile_ahead(rows: Sequence[tuple[str, int, int]], torch_device: str = "cuda") -> Iterator[Record]:
    """Fills torch.compile's cache on disk for each network, batch size and image size, where `compare` finds them."""
    from benchmarks import pytorch

    for name, count, size in rows:
        rival = pytorch.at_its_best(_random_network(name, size), torch_device, size)
        pytorch.run_once(rival, random_images(count, size), torch_device, "default")
        yield {"table": "Compiled ahead by torch.compile", "model": name, "batch": count}
