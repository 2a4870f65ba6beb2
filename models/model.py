"""A checkpoint on a device: images or tensors in, answers out."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from math import prod
from os import PathLike
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from convserve.engine import devices
from convserve.engine.backend import Backend, PlanReport, Precision
from convserve.engine.cuda.checking.overflow import FORWARD_OVERFLOW, overflowed
from convserve.engine.errors import InputError, require
from convserve.engine.ops import Array
from convserve.engine.pictures import GAVE_UP, GaveUp, Picture
from convserve.engine.reports.summary import Summary, summarize
from convserve.models.checkpoint import Checkpoint
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.images.decoding import MAX_PIXELS, ImageError, ImageSource, contents, open_image
from convserve.models.images.photos import Photo, Prepared, for_device, prepare_ahead
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.inspection import Inspector
from convserve.models.tasks import choose_task
from convserve.models.tasks.classification import (
    POOLED,
    Classification,
    ClassOptions,
    Heatmap,
    Prediction,
    Result,
)
from convserve.models.tasks.explanation import Explanation, Map, Method, Question, ask
from convserve.models.tasks.task import Cutoff, OutputError, Outputs
from convserve.models.tensors import as_floats, batch_size_of, checked_seeds
from convserve.models.trace import Trace

__all__ = ["Heatmap", "Model", "OutputError", "Prediction", "Prepared", "Result", "load"]

log = logging.getLogger(__name__)

T = TypeVar("T")


class Model:
    """A loaded network on one device: a graph, its task and a backend. Any thread may call it."""

    def __init__(self, name: str, checkpoint: Checkpoint, options: devices.Options) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.task, self._graph = choose_task(name, checkpoint)
        self.classes = self.task.classes
        self._normalization = checkpoint.preprocessing.normalization if checkpoint.preprocessing else None
        graphs = [self._graph, *(choose_task(name, other)[1] for other in checkpoint.at_each_size()[1:])]
        self.graphs = {graph.inputs[0].shape[2:]: graph for graph in graphs}
        """What runs at each input size. Photos go to any of them, and tensors to the first."""
        backends = devices.open_backends(graphs, self._normalization, options)
        self._backends, self.backend = dict(zip(self.graphs, backends, strict=True)), backends[0]
        self.device, self.precision = self.backend.device, self.backend.precision
        self._inspector = Inspector(name, checkpoint, replace(options, device=self.device))
        self._gpu_precision = options.precision
        self._closed = False
        for warning in self.task.warnings:
            log.warning("%s: %s", name, warning)

    def __repr__(self) -> str:
        return f"<convserve.Model {self.name!r} on {self.device}>"

    def predict(
        self,
        images: Iterable[ImageSource],
        top_k: int = 5,
        *,
        threshold: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
    ) -> list[Any]:
        """The answer for each path, file's bytes, PIL image or uint8 array in RGB order (not OpenCV's BGR).

        A classifier gives its `top_k` Predictions (or all there are), best first, and a regression one for each
        value. A detector's have a `box` too. A segmenter gives `pixels` and `segments`, and an embedder its vector.
        """
        options = self.task.options(top_k, threshold=threshold, iou=iou, max_detections=max_detections)
        return [self.task.gist(result) for result in self._answer_or_raise(images, options)]

    def embed(self, images: Iterable[ImageSource]) -> Array:
        """[images, features]: an embedder's own output, or the pooled features that a classifier reads."""
        rows = [
            result.embedding for result in self._answer_or_raise(images, self.task.options(embedding=True))
        ]
        width = prod(self._graph.results.get(POOLED, self._graph.outputs[self.task.output]).shape)
        return np.array(rows, np.float32).reshape(-1, width)

    def explain(
        self,
        images: Iterable[ImageSource],
        target: int | str | None = None,
        *,
        layer: str | None = None,
        method: Method = "gradcam",
    ) -> list[Explanation]:
        """For each image, a map of what speaks for a class: `target`, by index or label, or else its top class.

        `gradcam` maps a layer, by default the last before the head. `saliency` maps the input's pixels.
        """
        question = ask(self.task, target, layer, method)

        def explain(photo: Prepared) -> Explanation:
            return self.explain_picture(photo.picture, question).explanation(
                self.task, method, photo.geometry
            )

        return self._each_cropped(images, explain)

    def activations(self, images: Iterable[ImageSource], layers: Sequence[str]) -> list[dict[str, Array]]:
        """For each image, the outputs of the named layers or blocks, without a batch axis."""
        return self._each_cropped(images, lambda photo: self.picture_activations(photo.picture, layers))

    def _each_cropped(self, images: Iterable[ImageSource], work: Callable[[Prepared], T]) -> list[T]:
        recipe, results = self.require_preprocessing(), []
        for index, source in enumerate(_listed(images)):
            try:
                results.append(work(Photo(open_image(source), recipe, MAX_PIXELS).prepare(Picture.cropped)))
            except (ImageError, OutputError) as error:
                raise type(error)(f"{_which(source, index)}: {error}") from error.__cause__
        return results

    def _answer_or_raise(self, images: Iterable[ImageSource], options: object) -> Iterator[Any]:
        sources = _listed(images)
        for index, result in enumerate(self.answer_all(sources, options)):
            which = _which(sources[index], index)
            if isinstance(result, Exception):
                raise type(result)(f"{which}: {result}") from result.__cause__
            for warning in self.task.own_warnings(result):
                log.warning("%s: %s", which, warning)
            yield result

    def run(self, inputs: Mapping[str, ArrayLike], layers: Sequence[str] = ()) -> dict[str, Array]:
        """The outputs by name, and any `layers`' too, for a batch of any size. Arrays are in the source model's layout.

        A NaN or infinity that is the model's own is returned. An overflow on a GPU raises OutputError.
        """
        arrays = {name: as_floats(name, array) for name, array in inputs.items()}
        count, step = self.check_inputs(arrays), self.backend.max_batch_size
        fed = self.checkpoint.graph_inputs(arrays)
        parts = [
            self._open_backend.run({name: array[start : start + step] for name, array in fed.items()})
            for start in range(0, count, step)
        ]
        outputs = parts[0]
        if len(parts) > 1:
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in outputs}
        graph, found = self.checkpoint.graph, {}
        if layers:
            found = self._open_inspector.activations(graph, fed, layers)
            graph = graph.ending_at({name: graph.find(name) for name in found} | dict(graph.outputs))
        rows = overflowed(graph, fed, found | outputs) if self.precision == "fp16" else []
        outputs = found | self.own_outputs(arrays, outputs)
        if rows:
            error = OutputError(f"{self.name} gave NaN for the samples {rows} because of {FORWARD_OVERFLOW}")
            error.outputs = outputs
            raise error
        return outputs

    def gradients(
        self, inputs: Mapping[str, ArrayLike], output_gradients: Mapping[str, ArrayLike], wrt: Sequence[str]
    ) -> dict[str, Array]:
        """The gradients of the sum of output × output gradient, over the batch and the outputs that are given one.

        `wrt` names inputs, layers or blocks for their outputs, and depthwise filters as the checkpoint does.
        Raises InputError, with the layer's name, if an op on the way has no gradient, and OutputError for NaN.
        """
        graph, arrays = self.checkpoint.graph, {name: as_floats(name, x) for name, x in inputs.items()}
        if self.checkpoint.tail:
            raise InputError(
                f"{self.name} has no gradients: its file ends by choosing among boxes or classes"
            )
        seeds = checked_seeds(graph.outputs, self.check_inputs(arrays), output_gradients)
        found = self._open_inspector.gradients(self.checkpoint.graph_inputs(arrays), seeds, wrt)
        if self.checkpoint.channels_last:
            found |= {name: found[name].transpose(0, 2, 3, 1) for name in found.keys() & arrays.keys()}
        return found

    def summary(self, batch_size: int = 1) -> Summary:
        """The layers as their author wrote them. It prints as a table."""
        return summarize(self.checkpoint.graph, batch_size)

    def plan(self, batch_size: int = 1) -> PlanReport:
        """The fused launches that run on a GPU. It prints as a table."""
        return devices.plan(
            self._graph, self._normalization, batch_size, None, self._open_backend, self._gpu_precision
        )

    def close(self) -> None:
        """Frees the device's memory. No call may be in flight."""
        if not self._closed:
            self._closed = True
            self._inspector.close()
            for backend in self._backends.values():
                backend.close()

    # The steps of the calls above, for a server that decodes, queues and batches on its own.

    @property
    def device_bytes(self) -> int:
        """The GPU memory that the model holds, with its plans for gradients and layers."""
        return self.backend.device_bytes + self._inspector.device_bytes

    def require_preprocessing(self) -> Preprocessing:
        """How images become the model's input. Raises InputError, saying what is missing, if nothing tells."""
        return self.task.require_preprocessing()

    def require(self, *, top_k: int = 1, embedding: bool = False, heatmap: bool = False) -> None:
        """Raises InputError unless `classify` can give all this."""
        self.task.check(replace(self._class_options(1, embedding, heatmap), top_k=top_k))

    def check_inputs(self, inputs: Mapping[str, ArrayLike]) -> int:
        """The batch size of inputs that suit `run`. Raises InputError for any others."""
        return batch_size_of(self.name, self.checkpoint.input_shapes, inputs)

    def own_outputs(self, inputs: Mapping[str, Array], outputs: dict[str, Array]) -> dict[str, Array]:
        """The outputs as the model's file defines them, from the backend's."""
        return self.checkpoint.tail(inputs, outputs) if self.checkpoint.tail else outputs

    def own_outputs_for(self, pictures: Sequence[Picture]) -> dict[str, Array]:
        """The same, for at most a batch of pictures of the first input size. With any JPEG, `GAVE_UP` too."""
        outputs, tail = self._open_backend.run_pictures(pictures), self.checkpoint.tail
        if tail and tail.reads_values:
            raise InputError(f"the choices that end {self.name} read its input, so it takes that as a tensor")
        blanks = {
            name: np.broadcast_to(np.float32(0), (len(pictures), *shape[1:]))
            for name, shape in self.checkpoint.input_shapes.items()
        }
        flags = {GAVE_UP: outputs.pop(GAVE_UP)} if GAVE_UP in outputs else {}
        return self.own_outputs(blanks, outputs) | flags

    def prepare(self, image: Image.Image, max_pixels: int = MAX_PIXELS) -> Prepared:
        """Decodes what `open_image` returned. This is the host's heavy work, and releases the GIL."""
        return Photo(image, self.require_preprocessing(), max_pixels).prepare(self._open_backend.prepare)

    def prepare_all(self, sources: Iterable[ImageSource]) -> Iterator[Prepared | ImageError]:
        """Each source in order, or why it is bad. Threads work at most a batch ahead of the caller."""
        return prepare_ahead(
            sources, lambda each: self.prepare(open_image(each)), self.backend.max_batch_size
        )

    def prepare_source(self, source: ImageSource) -> Prepared:
        """Like `prepare`, but leaves a JPEG to a device that takes it. Its damage then shows only when it runs."""
        if isinstance(source, Image.Image | np.ndarray):
            return self.prepare(open_image(source))
        file, intake = contents(source), self._open_backend.intake
        return for_device(file, self.require_preprocessing(), intake) or self.prepare(open_image(file))

    def compute(
        self, pictures: Sequence[Picture], needs: Collection[str], cutoffs: Sequence[Cutoff | None] = ()
    ) -> Outputs:
        """The arrays for `task.finish`, for at most `max_batch_size` pictures of one size.

        That is one run of the backend, and a second for any pictures that are too crowded for their `cutoffs`.
        """
        outputs = self._run_and_reduce(pictures, needs)
        if not any(cutoffs):
            return outputs

        def run_again(rows: Sequence[int], names: Collection[str]) -> Outputs:
            again = self._run_and_reduce([pictures[row] for row in rows], names)
            if GAVE_UP in again:  # this run may have had the other lane, with less memory for a large JPEG
                outputs[GAVE_UP][np.array(rows)[np.flatnonzero(again[GAVE_UP])]] = True
            return again

        return self.task.complete(outputs, cutoffs, run_again)

    def _run_and_reduce(self, pictures: Sequence[Picture], needs: Collection[str]) -> Outputs:
        graph, backend = self.graphs[pictures[0].input_size], self._backend_for(pictures[0])
        extras, outputs = (
            [name for name in names if name in needs] for names in (graph.extras, graph.outputs)
        )
        if self.task.reduces_in_place:
            with backend.borrow_results(pictures, extras, outputs) as borrowed:
                return self.task.reduce(graph, borrowed)
        return self.task.reduce(graph, backend.run_pictures(pictures, extras, outputs))

    def answer(self, batch: Sequence[Prepared], options: Sequence[Any]) -> list[Any]:
        """The task's result, OutputError or ImageError for each photo of one batch and its own checked options."""
        rows_by_size = defaultdict(list)
        for row, prepared in enumerate(batch):
            rows_by_size[prepared.geometry.crop.size].append(row)
        results: dict[int, Any] = {}
        for rows in rows_by_size.values():
            answers = self._answer_at_one_size([batch[row] for row in rows], [options[row] for row in rows])
            results.update(zip(rows, answers, strict=True))
        return [results[row] for row in range(len(batch))]

    def _answer_at_one_size(self, batch: Sequence[Prepared], options: Sequence[Any]) -> list[Any]:
        needs = {name for asked in set(options) for name in self.task.needs(asked)}
        cutoffs = [self.task.cutoff(asked) for asked in options]
        outputs = self.compute([prepared.picture for prepared in batch], needs, cutoffs)
        results: list[Any] = self.task.finish(
            outputs, [each.geometry for each in batch], options, self.precision
        )
        if rows := np.flatnonzero(outputs.get(GAVE_UP, ())).tolist():
            again = list(self.prepare_all(bytes(batch[row].file or b"") for row in rows))
            for row, result in zip(
                rows, self._answer_good(again, [options[row] for row in rows]), strict=True
            ):
                results[row] = result
        return results

    def _answer_good(self, batch: Sequence[Prepared | ImageError], options: Sequence[Any]) -> list[Any]:
        """`answer`, with each ImageError left in its place."""
        good = {row: photo for row, photo in enumerate(batch) if isinstance(photo, Prepared)}
        results = iter(self.answer(list(good.values()), [options[row] for row in good]) if good else ())
        return [next(results) if row in good else photo for row, photo in enumerate(batch)]

    def answer_all(self, sources: Iterable[ImageSource], options: object) -> Iterator[Any]:
        """For any number of sources, each one's result in order, or its ImageError or OutputError."""
        options = self.task.check(options)
        photos = prepare_ahead(sources, self.prepare_source, self.backend.max_batch_size)
        while batch := list(islice(photos, self.backend.max_batch_size)):
            yield from self._answer_good(batch, [options] * len(batch))

    def classify(
        self, batch: Sequence[Prepared], top_k: int = 5, *, embedding: bool = False, heatmap: bool = False
    ) -> list[Result]:
        """One run of the backend, on at most its `max_batch_size` images. Raises any image's OutputError."""
        options = self._class_options(top_k, embedding, heatmap)
        results = self.answer(batch, [options] * len(batch))
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def trace(self, prepared: Prepared) -> Trace:
        """Runs one image a step at a time, and times each."""
        try:
            return Trace(self._backend_for(prepared.picture).trace(prepared.picture))
        except GaveUp:
            if prepared.file is None:  # another process has it
                raise
            return self.trace(self.prepare(open_image(bytes(prepared.file))))

    def explain_picture(self, picture: Picture, question: Question) -> Map:
        """The map for a picture that the host has cropped."""
        output, index = self.task.output, question.index
        if index is None:
            scores = self.compute([picture], [output])[output]
            index = int(self._inspector.finite("output", scores).argmax())
        return self._open_inspector.explain(picture, output, question, index)

    def picture_activations(self, picture: Picture, layers: Sequence[str]) -> dict[str, Array]:
        """The named layers' outputs for a picture that the host has cropped."""
        return self._open_inspector.picture_activations(picture, layers)

    def _class_options(self, top_k: int, embedding: bool, heatmap: bool) -> ClassOptions:
        if not isinstance(self.task, Classification):
            raise InputError(f"{self.name} is not a classifier: its task is {self.task.name}")
        return self.task.options(top_k, embedding=embedding, heatmap=heatmap)

    def _backend_for(self, picture: Picture) -> Backend:
        return self._backends.get(picture.input_size, self._open_backend)

    @property
    def _open_backend(self) -> Backend:
        self._require_open()
        return self.backend

    @property
    def _open_inspector(self) -> Inspector:
        self._require_open()
        return self._inspector

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"{self.name} has been closed")


def load(
    source: str | PathLike[str],
    device: str = "auto",
    *,
    input_size: tuple[int, int, int] | None = None,
    max_batch_size: int = 32,
    tune: bool = True,
    check: bool = True,
    jpeg: Literal["auto", "device", "host"] = "auto",
    precision: Precision = "fp16",
    convert: bool = True,
) -> Model:
    """Loads a Hugging Face id (`ID@REVISION` pins it), a folder or a file, or raises ModelError.

    Args:
        device: `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` falls back to the CPU.
        input_size: channels, height and width, in place of the checkpoint's own.
        max_batch_size: the most images in one run; longer lists are split.
        tune: time the candidate kernels on this GPU, unless their timings are cached.
        check: compare each of a GPU's plans with the CPU before it first answers, and refuse it if they differ.
        jpeg: where a GPU's JPEGs are decoded. `auto` times both, unless `tune` is off: then it is the device.
        precision: of a GPU's weights and activations. `fp32` is as exact as the CPU, and uses no tensor cores.
        convert: with the `convert` extra, convert a hub id or folder that isn't built in, once, into the cache.
    """
    require(max_batch_size > 0, f"max_batch_size must be at least 1, not {max_batch_size}")
    require(jpeg in ("auto", "device", "host"), f"jpeg must be auto, device or host, not {jpeg!r}")
    require(precision in ("fp16", "fp32"), f"precision must be fp16 or fp32, not {precision!r}")
    options = devices.Options(
        device, max_batch_size, tune, check, "on demand", jpeg=jpeg, precision=precision
    )
    return Model(default_name(source), read_checkpoint(source, input_size, convert), options)


def _which(source: ImageSource, index: int) -> str:
    return str(source) if isinstance(source, str | PathLike) else f"image {index}"


def _listed(images: Iterable[ImageSource]) -> list[ImageSource]:
    """The images in a list, even if only one was given. An array of four axes is a stack of them."""
    if isinstance(images, str | bytes | PathLike | Image.Image) or getattr(images, "ndim", 4) < 4:
        return [cast(ImageSource, images)]
    return list(images)
