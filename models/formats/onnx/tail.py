"""Finds a model's tail: the NMS or top-k selection that an exporter has put at the end of the graph.

Photos don't need a tail, since a task does the same from the raw head: on the GPU, and with each request's own
thresholds. So such a file is cut at its head, and the host runs the rest only for callers who want its own outputs.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from convserve.engine.cpu.session import Session
from convserve.engine.errors import InputError, require
from convserve.engine.ops import Array
from convserve.models.formats.importer.program import READ_AS_FLOATS, OpCall, Program, needed_calls
from convserve.models.formats.onnx.feeds import Feed, Inputs, in_groups
from convserve.models.formats.onnx.host_nodes import FileNodes, InputTypes
from convserve.models.tensors import Tensors

_CHOOSERS = ("TopK", "NonMaxSuppression")
_RANKERS = ("ArgMax", "ArgMin", "TopK")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Loop", "Scan")


def cut_tail(file: FileNodes, program: Program) -> Program:
    """The program without its tail, if it has one."""
    if [(len(each.sizes), each.type in READ_AS_FLOATS) for each in program.inputs] != [(4, True)]:
        return program  # it takes no photos
    return _cut_boxes(file, program) or _cut_rankings(file, program) or program


def _cut_boxes(file: FileNodes, program: Program) -> Program | None:
    """The program up to a detector's raw head, [batch, 4 + classes + extras, anchors], if a tail follows it."""
    if not program.outputs or not any(call.type in _CHOOSERS for call in program.calls):
        return None
    name, tensor = next(iter(program.outputs.items()))
    declared = program.declared.outputs.get(name) if program.declared else None
    if declared and len(declared.shape) == 2:  # a table of detections, which tasks read as it is
        return None
    producers = {output: call for call in program.calls for output in call.outputs}
    for call in reversed(program.calls):
        # Every such tail begins by transposing the concatenated boxes and scores to one row for each anchor.
        if call.type == "Transpose" and call.attributes.get("perm") == [0, 2, 1] and len(call.inputs) == 1:
            head, source = call.inputs[0], producers.get(call.inputs[0])
            is_rounded = False
            while source and source.type in ("QuantizeLinear", "DequantizeLinear"):
                is_rounded, source = True, producers.get(source.inputs[0])
            after = needed_calls(program.calls, [tensor], [head])
            kinds = {each.type for each in after}
            if source and source.type == "Concat" and kinds & {*_CHOOSERS} and not kinds & {*_LAYERS}:
                require(
                    not is_rounded,
                    "its boxes and scores are quantised at one scale, which wipes out the scores: "
                    "quantise it again without the nodes after its last convolutions",
                )
                outputs = {**program.outputs, name: head}
                tail = OnnxTail(file, program, after, {name: head}, chooses_boxes=True)
                return replace(
                    program, calls=needed_calls(program.calls, outputs.values()), outputs=outputs, tail=tail
                )
    return None


def _cut_rankings(file: FileNodes, program: Program) -> Program | None:
    """The program with the outputs of a final ArgMax, ArgMin or TopK replaced by the scores that it ranks."""
    ranked: list[str] = []
    chosen: set[str] = set()
    for call in program.calls:
        if chosen.intersection(call.inputs):
            chosen.update(filter(None, call.outputs))
        elif call.type in _RANKERS and call.attributes.get("axis", call.type == "TopK"):  # not the batch axis
            ranked.append(call.inputs[0])
            chosen.update(filter(None, call.outputs))
    kept = {name: tensor for name, tensor in program.outputs.items() if tensor not in chosen}
    after = needed_calls(
        program.calls, chosen.intersection(program.outputs.values()), [*ranked, *kept.values()]
    )
    if not after or any(call.type in _LAYERS for call in after):
        return None
    read = {name for call in after for name in call.inputs}
    outputs: dict[str, str] = {}
    for name, tensor in program.outputs.items():
        outputs |= {name: tensor} if name in kept else {head: head for head in ranked if head in read}
    heads = {name: tensor for name, tensor in outputs.items() if tensor in read}
    tail = OnnxTail(file, program, after, heads, chooses_boxes=False)
    return replace(program, calls=needed_calls(program.calls, outputs.values()), outputs=outputs, tail=tail)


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
        self._batch_size = program.batch_sizes()[0]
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

    def __call__(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], whole: bool = False
    ) -> Tensors:
        heads = [outputs[name] for name in self._heads]
        tensors = [*heads, *(inputs[name] for name in self._inputs)]
        if whole:
            own = self._run(tensors)
        else:
            own = {
                name: np.stack(rows) for name, rows in in_groups(self._run, tensors, self._batch_size).items()
            }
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
