"""Finds a detector whose scores a quantiser has ruined, by rounding them together with its boxes.

A YOLO's boxes and scores share one tensor, and a quantised tensor has one scale. Boxes in pixels make that about 2.5,
so every score rounds to 0. onnxruntime's quantiser does this by default, without a warning.
"""

from dataclasses import replace

from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Activation, Arithmetic, Concat, Quantize, Reshape, Slice, Softmax, Transpose
from convserve.models.checkpoint import Checkpoint
from convserve.models.formats.settings.detectors import boxes_beside

_COARSE_STEP = 0.1
"""Scores in larger steps than this no longer rank boxes or meet thresholds as the float model's do."""


class RuinedScores(Exception):
    """A detector has no scores but 0 and 1 or more. It still gives its tensors, but no boxes."""


def check_score_steps(checkpoint: Checkpoint) -> Checkpoint:
    """The detector, with a warning if its scores come in coarse steps. Raises RuinedScores if they are useless."""
    if boxes_beside(checkpoint):  # as in DETR, whose logits have a scale of their own
        return checkpoint
    step = _score_step(checkpoint.graph, checkpoint.graph.outputs[checkpoint.main_output])
    if step <= _COARSE_STEP:
        return checkpoint
    cause = f"its scores were quantised together with its boxes, in steps of {step:.2g}"
    remedy = (
        "use `convserve quantize` on the float model, or leave the nodes after its last convolutions in float"
    )
    if step >= 1:
        raise RuinedScores(f"{cause}, so no score between 0 and 1 is left: {remedy}")
    warning = f"{cause}, so boxes may be lost or wrongly ranked: {remedy}"
    return replace(checkpoint, warnings=(*checkpoint.warnings, warning))


def _score_step(graph: Graph, output: Value) -> float:
    """The largest scale at which the output's scores have been rounded, or 0 if they have not been.

    A rounding of their logits doesn't count, and nor does one of the boxes alone.
    """
    steps: dict[Value, float] = {}  # for each value that holds probabilities, perhaps among other numbers
    for node in graph.nodes:
        known = [steps[x] for x in node.inputs if x in steps]
        match node.op:
            case Softmax() | Activation("Sigmoid"):
                steps[node.output] = 0
            case Quantize(scale) if known:
                steps[node.output] = max(scale, *known)
            case Concat() | Reshape() | Slice() | Transpose() if known:
                steps[node.output] = max(known)
            case Arithmetic("Mul") if len(known) == 2:  # an objectness times a class's score
                steps[node.output] = max(known)

    step, last = steps.get(output, 0), graph.producers.get(output)
    while last and isinstance(last.op, Quantize | Reshape | Slice | Transpose):
        if isinstance(last.op, Quantize):  # the whole output is rounded, however its scores were made
            step = max(step, last.op.scale)
        last = graph.producers.get(last.inputs[0])
    return step
