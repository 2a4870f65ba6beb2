"""Finds a model's tail: the NMS or top-k selection that an exporter has put at the end of the graph.

Photos don't need a tail, since a task does the same from the raw head: on the GPU, and with each request's own
thresholds. So such a file is cut at its head, and the host runs the rest only for callers who want its own outputs.
"""

from collections.abc import Sequence
from dataclasses import replace

from convserve.engine.errors import require
from convserve.models.formats.importer.program import READ_AS_FLOATS, OpCall, Program, needed_calls
from convserve.models.formats.onnx.host_nodes import FileNodes
from convserve.models.formats.onnx.tail_part import OnnxTail
from convserve.models.formats.onnx.varying_shapes import varying_shapes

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
            chooses = any(each.type in _CHOOSERS for each in after)
            if source and source.type == "Concat" and chooses and not _has_layers(after):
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
    if not after or _has_layers(after):
        return None
    read = {name for call in after for name in call.inputs}
    outputs: dict[str, str] = {}
    for name, tensor in program.outputs.items():
        outputs |= {name: tensor} if name in kept else {head: head for head in ranked if head in read}
    heads = {name: tensor for name, tensor in outputs.items() if tensor in read}
    inputs = [each.name for each in program.inputs]
    if not varying_shapes(file.part(heads.values(), inputs).nodes, inputs, ()).isdisjoint(heads.values()):
        return None  # it ranks what has been chosen already, such as the boxes that NMS has left
    tail = OnnxTail(file, program, after, heads, chooses_boxes=False)
    return replace(program, calls=needed_calls(program.calls, outputs.values()), outputs=outputs, tail=tail)


def _has_layers(calls: Sequence[OpCall]) -> bool:
    """Whether these calls, or their branches, do more than choose among results."""
    branches = (x for call in calls for x in call.attributes.values() if isinstance(x, Program))
    return any(call.type in _LAYERS for call in calls) or any(_has_layers(each.calls) for each in branches)
