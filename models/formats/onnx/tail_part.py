"""Runs a file's tail in onnxruntime, for callers who want the file's own outputs."""

from collections.abc import Mapping

import numpy as np

from convserve.engine.cpu.session import Session
from convserve.engine.errors import InputError
from convserve.engine.ops import Array, Shape
from convserve.models.formats.importer.program import OpCall, Program
from convserve.models.formats.onnx.batch_trial import Source, try_batching
from convserve.models.formats.onnx.feeds import Feed, Inputs, each_alone, in_groups
from convserve.models.formats.onnx.host_nodes import FileNodes, InputTypes
from convserve.models.tensors import FLOAT32, Tensors


class OnnxTail:
    """Runs the calls that were cut off. `heads` maps the graph's output names to the tensors that they read."""

    def __init__(
        self,
        file: FileNodes,
        program: Program,
        calls: list[OpCall],
        heads: Mapping[str, str],
        chooses_boxes: bool,
    ) -> None:
        self.chooses_boxes = chooses_boxes
        self.iou = _constant(program, calls, "NonMaxSuppression", 3)
        self.threshold = _constant(program, calls, "Greater", 1)
        self._heads, self._names = heads, list(program.outputs)
        batch_sizes = program.batch_sizes()
        self._batch_size = batch_sizes[0] if len(batch_sizes) == 1 else None
        # Exporters write NMS for one sample after the other, and for only as many as they have traced.
        self._is_batched = True if chooses_boxes else None
        made = {name for call in calls for name in call.outputs}
        inputs = {declared.name for declared in program.inputs}
        self._part = file.part([name for name in program.outputs if name in made], {*heads.values(), *inputs})
        self._inputs = [name for name in self._part.inputs if name not in heads.values()]
        self.reads_values = any(call.reads & {*self._inputs} for call in calls if call.type != "Shape")
        tensors = [*heads.values(), *self._inputs]
        self._feeds = {name: Feed(index, file.dtype(name)) for index, name in enumerate(tensors)}
        self._ranks = {name: file.rank(name) for name in tensors}
        types: InputTypes = {name: (feed.dtype, None) for name, feed in self._feeds.items()}
        self._session = Session(file.model(self._part, types, {}), threads=1, fixed_shapes=False)

    def is_batched(self, inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]) -> bool:
        if self._is_batched is None:
            shapes = [*(outputs[name] for name in self._heads), *(inputs[name] for name in self._inputs)]
            sources = [Source(shape, FLOAT32) for shape in shapes]
            self._is_batched = try_batching(self._run, sources, self._batch_size) != "none"
        return self._is_batched

    def __call__(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], whole: bool = False
    ) -> Tensors:
        heads = [outputs[name] for name in self._heads]
        tensors = [*heads, *(inputs[name] for name in self._inputs)]
        if whole:
            own = self._run(tensors)
        else:
            rows = (in_groups if self._is_batched else each_alone)(self._run, tensors, self._batch_size or 1)
            own = {name: np.stack(each) for name, each in rows.items()}
        # An overflow must not look like an empty photo, or like class 0.
        if (is_nan := np.any([np.isnan(head).reshape(len(head), -1).any(1) for head in heads], 0)).any():
            if whole or any(array.dtype.kind != "f" for array in own.values()):
                raise InputError(f"the samples {np.flatnonzero(is_nan).tolist()} give NaN, which has no rank")
            for array in own.values():
                array[is_nan] = np.nan
        return {name: own[name] if name in own else outputs[name] for name in self._names}

    def _run(self, tensors: Inputs) -> Tensors:
        feeds = {name: feed.tensor(tensors) for name, feed in self._feeds.items()}
        # The graph puts back the batch axis that a file exported at batch 1 has squeezed away.
        feeds |= {name: x[0] for name, x in feeds.items() if self._ranks[name] == x.ndim - 1}
        return dict(zip(self._part.outputs, self._session.run(None, feeds), strict=True))


def _constant(program: Program, calls: list[OpCall], operator: str, place: int) -> float | None:
    """The number that the first call of an operator takes as one of its inputs."""
    literals = {call.outputs[0]: call.attributes.get("value") for call in calls if call.type == "Constant"}
    for call in calls:
        if call.type == operator and len(call.inputs) > place:
            array = program.constants.get(call.inputs[place], literals.get(call.inputs[place]))
            if array is not None and array.size == 1 and array.dtype.kind == "f":
                return round(float(array.item()), 6)
    return None
