"""A checkpoint on a device: images or tensors in, answers out."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from os import PathLike
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from convserve.engine import devices
from convserve.engine.backend import Backend
from convserve.engine.cores import available_cores
from convserve.engine.errors import InputError
from convserve.engine.ops import Array, require
from convserve.engine.pictures import Crop, Picture
from convserve.engine.summary import Summary, summarize
from convserve.models.checkpoint import Checkpoint
from convserve.models.head import FEATURES, POOLED, activation_maps, find_head, with_head_extras
from convserve.models.images import MAX_PIXELS, ImageError, ImageSource, ImageTooLarge, decode, open_image
from convserve.models.preprocessing import Preprocessing
from convserve.models.scores import probabilities, top_classes
from convserve.models.sources import default_name, read_checkpoint
from convserve.models.trace import Trace

if TYPE_CHECKING:
    from convserve.engine.cuda.report import PlanReport

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright photo. Padding lies outside [0, 1]."""


class OutputError(RuntimeError):
    """The model's answer holds NaN or infinity."""


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float
    """A probability."""


@dataclass(frozen=True)
class Heatmap:
    values: list[list[float]]
    """The top class's activation map over `box`, row by row, from 0 to 1."""
    box: Box


@dataclass(frozen=True)
class Result:
    predictions: list[Prediction]
    embedding: Array | None = None
    heatmap: Heatmap | None = None


@dataclass(frozen=True)
class Prepared:
    """An image on which the host has done its share."""

    picture: Picture
    box: Box


class Model:
    """What `load` returns. Any thread may call it."""

    def __init__(self, name: str, checkpoint: Checkpoint, options: devices.Options) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self._graph = with_head_extras(checkpoint.graph)
        self._head = find_head(checkpoint.graph)
        self._output, output = next(iter(self._graph.outputs.items()))
        sizes = output.shape[1:]
        self.classes: int = prod(sizes) if prod(sizes) == max(sizes, default=1) else 0
        """0 if the first output is not one score for each class."""
        self._labels = checkpoint.labels or tuple(map(str, range(self.classes)))
        require(
            self.classes in (0, len(self._labels)),
            f"there are {len(self._labels)} labels for {self.classes} classes",
        )
        self._normalization = checkpoint.preprocessing.normalization if checkpoint.preprocessing else None
        self.backend = devices.open_backend(self._graph, self._normalization, options)
        self.device = self.backend.device
        self._closed = False

    def __repr__(self) -> str:
        return f"<convserve.Model {self.name!r} on {self.device}>"

    def predict(self, images: Iterable[ImageSource], top_k: int = 5) -> list[list[Prediction]]:
        """For each path, file's bytes or PIL image, its `top_k` classes (or all there are), best first."""
        if isinstance(images, str | bytes | PathLike | Image.Image):
            images = [images]
        sources = list(images)
        self.require(top_k=min(top_k, self.classes))
        predictions: list[list[Prediction]] = []
        batch: list[Prepared] = []
        for index, prepared in enumerate(self.prepare_all(sources)):
            if isinstance(prepared, ImageError):
                which = sources[index] if isinstance(sources[index], str | PathLike) else f"image {index}"
                raise type(prepared)(f"{which!s}: {prepared}") from prepared.__cause__
            batch.append(prepared)
            if len(batch) == self.backend.max_batch_size or index == len(sources) - 1:
                predictions += (result.predictions for result in self.classify(batch, top_k))
                batch = []
        return predictions

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The outputs by name, for a batch of any size. Arrays are in the source model's layout."""
        arrays = {name: _as_floats(name, array) for name, array in inputs.items()}
        step = self.backend.max_batch_size
        parts = [
            self._open_backend.run({name: array[start : start + step] for name, array in arrays.items()})
            for start in range(0, self.check_inputs(arrays), step)
        ]
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def summary(self, batch_size: int = 1) -> Summary:
        """The layers as their author wrote them. It prints as a table."""
        return summarize(self.checkpoint.graph, batch_size)

    def plan(self, batch_size: int = 1) -> "PlanReport":
        """The fused launches that run on a GPU. It prints as a table."""
        return devices.plan(self._graph, self._normalization, batch_size, backend=self._open_backend)

    def close(self) -> None:
        """Frees the device's memory. No call may be in flight."""
        if not self._closed:
            self._closed = True
            self.backend.close()

    # The steps of the calls above, for a server that decodes, queues and batches on its own.

    def require_preprocessing(self) -> Preprocessing:
        """How images become the model's input. Raises InputError, saying what is missing, if nothing tells."""
        if self.checkpoint.preprocessing is None:
            raise InputError(f"{self.name} takes tensors but no images: {self.checkpoint.why_no_images}")
        return self.checkpoint.preprocessing

    def require(self, *, top_k: int = 1, embedding: bool = False, heatmap: bool = False) -> None:
        """Raises InputError unless `classify` can give all this."""
        self.require_preprocessing()
        if not self.classes:
            shape = list(self._graph.outputs[self._output].shape)
            raise InputError(f"{self.name} is not a classifier: its output {self._output} has shape {shape}")
        if not 1 <= top_k <= self.classes:
            raise InputError(f"top_k must be from 1 to {self.classes}, the number of classes, not {top_k}")
        if embedding and POOLED not in self._graph.extras:
            raise InputError(f"{self.name} has no embedding: no global pool leads to its output")
        if heatmap and FEATURES not in self._graph.extras:
            raise InputError(
                f"{self.name} has no heat map: that takes a head that pools and then applies one linear layer"
            )

    def check_inputs(self, inputs: Mapping[str, ArrayLike]) -> int:
        """The batch size of inputs that suit `run`. Raises InputError for any others."""
        expected = {value.name: value.shape for value in self._graph.inputs}
        if inputs.keys() != expected.keys():
            raise InputError(f"{self.name} takes the inputs {list(expected)}, not {list(inputs)}")
        shapes = {name: np.shape(array) for name, array in inputs.items()}
        for name, shape in shapes.items():
            if (1, *shape[1:]) != expected[name] or not shape or shape[0] == 0:
                wanted = ", ".join(["batch", *map(str, expected[name][1:])])
                raise InputError(f"input {name} must have shape [{wanted}], not {list(shape)}")
        sizes = {shape[0] for shape in shapes.values()}
        if len(sizes) > 1:
            raise InputError(f"the inputs must have one batch size, not {sorted(sizes)}")
        return int(sizes.pop())

    def prepare(self, image: Image.Image, max_pixels: int = MAX_PIXELS) -> Prepared:
        """Decodes what `open_image` returned. This is the host's heavy work, and releases the GIL."""
        preprocessing = self.require_preprocessing()
        height, width = preprocessing.crop(image.height, image.width).resized
        if height * width > max_pixels:
            raise ImageTooLarge(
                f"the image has {image.width}x{image.height} pixels, which resizing for this model makes "
                f"{width}x{height}, over the limit of {max_pixels:,}"
            )
        image = decode(image)
        box = _box(preprocessing.crop(image.height, image.width))
        return Prepared(self._open_backend.prepare(*preprocessing.begin(image)), box)

    def prepare_all(self, sources: Iterable[ImageSource]) -> Iterator[Prepared | ImageError]:
        """Each source in order, or why it is bad. Threads work at most a batch ahead of the caller."""

        def attempt(source: ImageSource, turn: AbstractContextManager[object]) -> Prepared | ImageError:
            try:
                with turn:
                    return self.prepare(open_image(source))
            except ImageError as error:
                return error

        pool = ThreadPoolExecutor(available_cores(), "decode")
        ahead: deque[Future[Prepared | ImageError]] = deque()
        locks: defaultdict[int, Lock] = defaultdict(Lock)  # a PIL image listed twice has only the one file
        try:
            for source in sources:
                turn = locks[id(source)] if isinstance(source, Image.Image) else nullcontext()
                ahead.append(pool.submit(attempt, source, turn))
                if len(ahead) > max(self.backend.max_batch_size, available_cores()):
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def classify(
        self, batch: Sequence[Prepared], top_k: int = 5, *, embedding: bool = False, heatmap: bool = False
    ) -> list[Result]:
        """One run of the backend, on at most its `max_batch_size` images."""
        top_k = min(top_k, self.classes)
        self.require(top_k=top_k, embedding=embedding, heatmap=heatmap)
        extras = [POOLED] * embedding + [FEATURES] * heatmap
        outputs = self._open_backend.run_pictures([prepared.picture for prepared in batch], extras)
        if not all(np.isfinite(outputs[name]).all() for name in (self._output, *extras)):
            raise OutputError(f"{self.name} gave a non-finite output (NaN or infinity)")

        logits = outputs[self._output].reshape(len(batch), -1)
        best = top_classes(logits, top_k)
        scores = np.take_along_axis(probabilities(logits, self.checkpoint.scores), best, axis=1)
        maps = None
        if heatmap and self._head and self._head.weight is not None:
            maps = activation_maps(outputs[FEATURES], self._head.weight[best[:, 0]]).tolist()
        return [
            Result(
                [Prediction(index, self._labels[index], score) for index, score in zip(*top, strict=True)],
                outputs[POOLED][row].ravel() if embedding else None,
                Heatmap(maps[row], batch[row].box) if maps else None,
            )
            for row, top in enumerate(zip(best.tolist(), scores.tolist(), strict=True))
        ]

    def trace(self, prepared: Prepared) -> Trace:
        """Runs one image a step at a time, and times each."""
        return Trace(self._open_backend.trace(prepared.picture))

    @property
    def _open_backend(self) -> Backend:
        if self._closed:
            raise RuntimeError(f"{self.name} has been closed")
        return self.backend


def load(
    source: str | PathLike[str],
    device: str = "auto",
    *,
    input_size: tuple[int, int, int] | None = None,
    max_batch_size: int = 32,
    tune: bool = True,
    check: bool = True,
) -> Model:
    """Loads a Hugging Face id (`ID@REVISION` pins it), a folder or a file, or raises ModelError.

    Args:
        device: `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` falls back to the CPU.
        input_size: channels, height and width, in place of the checkpoint's own.
        max_batch_size: the most images in one run; longer lists are split.
        tune: time the candidate kernels on this GPU, unless their timings are cached.
        check: refuse a GPU whose answer on a built-in input differs from the CPU's.
    """
    require(max_batch_size > 0, f"max_batch_size must be at least 1, not {max_batch_size}")
    options = devices.Options(device, max_batch_size, tune, check, buckets="on demand")
    return Model(default_name(source), read_checkpoint(source, input_size), options)


def _as_floats(name: str, array: ArrayLike) -> Array:
    try:
        return np.asarray(array, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name} is not a rectangular array of numbers") from error


def _box(crop: Crop) -> Box:
    (height, width), (top, left) = crop.resized, crop.corner
    return left / width, top / height, (left + crop.size[1]) / width, (top + crop.size[0]) / height
