"""Splits off a model's tail: the NMS or top-k selection that an exporter has put at the end of the graph.

A tail sorts, gathers and suppresses, with integers and data-dependent shapes that the engine does not have. Photos
don't need it, since a task does the same from the raw head. For tensor requests, onnxruntime runs the tail on the
host, so that they get the file's own outputs.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from convserve.engine.cpu.onnx_model import OnnxModel
from convserve.engine.cpu.session import Session
from convserve.engine.errors import require
from convserve.engine.ops import Array
from convserve.models.formats.importer.program import OpCall, Program, needed_calls

_CHOOSERS = ("TopK", "NonMaxSuppression")
_RANKERS = ("ArgMax", "ArgMin", "TopK")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Loop", "Scan")


def cut_tail(model: onnx.ModelProto, program: Program) -> Program:
    """The program without its tail, if it has one."""
    return _cut_boxes(model, program) or _cut_rankings(model, program) or program


def _cut_boxes(model: onnx.ModelProto, program: Program) -> Program | None:
    """The program up to a detector's raw head, [batch, 4 + classes + extras, anchors], if a tail follows it."""
    if not program.outputs or not any(call.type in _CHOOSERS for call in program.calls):
        return None
    name, tensor = next(iter(program.outputs.items()))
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
                tail = OnnxTail(model, program, after, {name: head}, chooses_boxes=True)
                return replace(
                    program, calls=needed_calls(program.calls, outputs.values()), outputs=outputs, tail=tail
                )
    return None


def _cut_rankings(model: onnx.ModelProto, program: Program) -> Program | None:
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
    tail = OnnxTail(model, program, after, heads, chooses_boxes=False)
    return replace(program, calls=needed_calls(program.calls, outputs.values()), outputs=outputs, tail=tail)


class OnnxTail:
    """Runs the calls that were cut off. `heads` maps the graph's output names to the tensors that they read."""

    def __init__(
        self,
        model: onnx.ModelProto,
        program: Program,
        calls: list[OpCall],
        heads: Mapping[str, str],
        chooses_boxes: bool,
    ) -> None:
        read = set().union(*(call.reads for call in calls))
        made = {name for call in calls for name in call.outputs if name}
        self.chooses_boxes = chooses_boxes
        self.iou = _constant(program, calls, "NonMaxSuppression", 3)
        self.threshold = _constant(program, calls, "Greater", 1)
        self._heads, self._names, self._batch = heads, list(program.outputs), program.batch_sizes()[0]
        self._outputs = [name for name in program.outputs if name in made]
        self._inputs = [declared.name for declared in program.inputs if declared.name in read]
        self.reads_values = any(call.reads & {*self._inputs} for call in calls if call.type != "Shape")
        declared = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
        # A file converted to float16 may have kept its inputs and outputs in float32.
        halved = any(array.dtype == np.float16 for array in program.constants.values())
        types: dict[str, int] = dict.fromkeys(
            heads.values(), TensorProto.FLOAT16 if halved else TensorProto.FLOAT
        )
        types |= {
            each.name: each.type.tensor_type.elem_type for each in model.graph.output if each.name in types
        }
        types |= {name: declared[name] for name in self._inputs}
        self._types = {name: helper.tensor_dtype_to_np_dtype(kind) for name, kind in types.items()}
        graph = helper.make_graph(
            [node for node in model.graph.node if made.intersection(node.output)],
            "tail",
            [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()],
            [onnx.ValueInfoProto(name=name) for name in self._outputs],
        )
        tail = helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))
        constants = {name: array for name, array in program.constants.items() if name in read}
        self._session = Session(OnnxModel(tail, constants), threads=1)

    def __call__(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
        heads = {tensor: outputs[name] for name, tensor in self._heads.items()}
        tensors = heads | {name: inputs[name] for name in self._inputs}
        count = len(next(iter(outputs.values())))
        runs = []
        for start in range(0, count, self._batch):  # the tail works only at its exported batch size
            rows = np.arange(start, start + self._batch) % count
            feeds = {name: tensor[rows].astype(self._types[name]) for name, tensor in tensors.items()}
            results = self._session.run(None, feeds)
            # An output may have lost its batch axis to a squeeze().
            runs.append([x if x.shape[:1] == (self._batch,) else x[None] for x in results])
        own = dict(outputs)
        for name, parts in zip(self._outputs, zip(*runs, strict=True), strict=True):
            own[name] = np.concatenate(parts, dtype=np.float32)[:count]
            for head in heads.values():  # an overflow must not look like an empty photo, or like class 0
                own[name][np.isnan(head).reshape(count, -1).any(axis=1)] = np.nan
        return {name: own[name] for name in self._names}


def _constant(program: Program, calls: list[OpCall], operator: str, place: int) -> float | None:
    """The number that the first call of an operator takes as one of its inputs."""
    literals = {call.outputs[0]: call.attributes.get("value") for call in calls if call.type == "Constant"}
    for call in calls:
        if call.type == operator and len(call.inputs) > place:
            array = program.constants.get(call.inputs[place], literals.get(call.inputs[place]))
            if array is not None and array.size == 1 and array.dtype.kind == "f":
                return round(float(array.item()), 6)
    return None
