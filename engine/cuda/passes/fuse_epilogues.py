"""Appends activations and per-channel arithmetic to the kernel that makes their input."""

from dataclasses import replace

from convserve.engine.cuda.ops import MAX_EPILOGUE_STEPS, Affine, Depthwise, Elementwise, Epilogue, ResNetUnit
from convserve.engine.cuda.passes.rewriter import Rewriter
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation

# These can make a padding channel infinite or NaN, and only the elementwise kernel clears those afterwards.
_UNBOUNDED = ("Exp", "Log", "Sqrt")


def fuse_epilogues(graph: Graph) -> Graph:
    return Rewriter(graph).apply(_fuse)


def _fuse(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.absorbable(node.inputs[0]):
        case Elementwise(None, epilogue=(step,)), Node(
            (ResNetUnit() | Depthwise() | Elementwise()) as op
        ) as first:
            if (
                isinstance(step, Activation)
                and step.function in _UNBOUNDED
                and not isinstance(op, Elementwise)
            ):
                return None
            epilogue = _append(op.epilogue, step)
            if len(epilogue) <= MAX_EPILOGUE_STEPS:
                fused = replace(op, epilogue=epilogue)
                return rewriter.emit(fused, *first.inputs, layers=first.layers + node.layers)
    return None


def _append(epilogue: Epilogue, step: Activation | Affine) -> Epilogue:
    if epilogue and isinstance(last := epilogue[-1], Affine) and isinstance(step, Affine):
        return *epilogue[:-1], Affine(last.scale * step.scale, last.shift * step.scale + step.shift)
    return *epilogue, step
