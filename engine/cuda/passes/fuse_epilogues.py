"""Fuses activations, per-channel arithmetic and post-activation residuals into the kernel that makes their input."""

from dataclasses import replace

from convserve.engine.cuda.ops import (
    MAX_EPILOGUE_STEPS,
    Affine,
    BatchUnit,
    Depthwise,
    Elementwise,
    Epilogue,
    EpilogueStep,
    Residual,
    ResNetUnit,
    TransposedUnit,
)
from convserve.engine.cuda.passes.widen_values import continues_decoding
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Activation, Arithmetic
from convserve.engine.rewriter import Rewriter, graph_pass

# These can make a padding channel infinite or NaN, and only the elementwise kernel clears those afterwards.
_UNBOUNDED = ("Exp", "Log", "Sqrt")
_HAVE_EPILOGUES = (ResNetUnit, Depthwise, TransposedUnit, Elementwise, BatchUnit)


@graph_pass
def fuse_epilogues(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.absorbable(node.inputs[0]):
        case Elementwise(None, epilogue=(step,)), Node(op) as first if isinstance(op, _HAVE_EPILOGUES):
            unbounded = isinstance(step, Activation) and step.function in _UNBOUNDED
            if unbounded and not isinstance(op, Elementwise):
                return None
            epilogue = _append(op.epilogue, step)
            if len(epilogue) <= MAX_EPILOGUE_STEPS:
                fused = replace(op, epilogue=epilogue)
                return rewriter.emit(fused, *first.inputs, layers=first.layers + node.layers)
        case Elementwise(Arithmetic("Add", None), residual=False, epilogue=()), _:
            return _add_last(node, rewriter)
    return None


def _add_last(node: Node, rewriter: Rewriter) -> Value | None:
    """Fuses z + activation(conv(x)), which is how Darknet's and YOLO's blocks end, and a quantised ResNet's."""

    def input_position(term: Value) -> int:
        producer = rewriter.producer(term)
        return (
            rewriter.position(producer.inputs[0]) if producer and isinstance(producer.op, ResNetUnit) else 0
        )

    # If both terms are convolutions, the one with the earlier input is the shortcut. Fuse the sum into the other.
    terms = sorted(node.inputs, key=input_position, reverse=True)
    for term, z in terms, terms[::-1]:
        match rewriter.absorbable(term):
            case Node(ResNetUnit(residual=False, shortcut=None) as unit) as first if (
                term.shape == z.shape
                and len(unit.epilogue) < MAX_EPILOGUE_STEPS
                and not continues_decoding(node, z, rewriter)
            ):
                fused = replace(unit, residual=True, epilogue=(*unit.epilogue, Residual()))
                return rewriter.emit(fused, *first.inputs, z, layers=first.layers + node.layers)
    return None


def _append(epilogue: Epilogue, step: EpilogueStep) -> Epilogue:
    if epilogue and isinstance(last := epilogue[-1], Affine) and isinstance(step, Affine):
        return *epilogue[:-1], Affine(last.scale * step.scale, last.shift * step.scale + step.shift)
    return *epilogue, step
