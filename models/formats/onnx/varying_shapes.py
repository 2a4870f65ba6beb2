"""Finds the tensors whose shapes may depend on the inputs' values, such as a detector's boxes after NMS."""

from collections.abc import Collection, Iterable

import onnx

from convserve.models.formats.onnx.order import branches, node_reads, with_inner

_SIZED_BY_ALL_INPUTS = """
    BlackmanWindow Compress ConstantOfShape HammingWindow HannWindow If ImageDecoder Loop MelWeightMatrix
    NonMaxSuppression NonZero Range Scan SequenceAt SequenceErase SequenceInsert SequenceMap StringNormalizer
    StringSplit Unique
""".split()  # noqa: SIM905
_SIZED_BY_LATER_INPUTS = """
    AffineGrid CenterCropPad Col2Im DFT Expand MaxUnpool OneHot Pad Reshape Resize STFT Slice Split SplitToSequence
    Squeeze Tile TopK Unsqueeze Upsample ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare
""".split()  # noqa: SIM905
"""The first input of these is only the data."""
_CHOOSING = """
    ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual Hardmax If Less LessOrEqual Loop NonMaxSuppression NonZero
    Round Sign TopK Unique
""".split()  # noqa: SIM905


def varying_shapes(
    nodes: Iterable[onnx.NodeProto], inputs: Collection[str], open_inputs: Collection[str]
) -> set[str]:
    """The tensors whose shapes may change with the values of `inputs`, or with the sizes of `open_inputs`."""
    values, shapes = set(inputs), set(open_inputs)

    def visit(node: onnx.NodeProto) -> None:
        reads, kind = node_reads(node), node.op_type
        is_sized_by_values = kind in _SIZED_BY_ALL_INPUTS and not values.isdisjoint(reads)
        if kind == "If" and values.isdisjoint(node.input):  # the same branch runs every time
            for branch in branches(node):
                for inner in branch.node:
                    visit(inner)
            is_sized_by_values = any(y.name in shapes for branch in branches(node) for y in branch.output)
        elif kind in _SIZED_BY_LATER_INPUTS:
            is_sized_by_values = not values.isdisjoint(node.input[1:])
        if kind in ("Shape", "Size"):
            values.update(() if shapes.isdisjoint(reads) else node.output)
            return
        if not values.isdisjoint(reads) or kind.startswith("Random"):
            values.update(filter(None, node.output))
        if is_sized_by_values or not shapes.isdisjoint(reads):
            shapes.update(filter(None, node.output))

    for node in nodes:
        visit(node)
    return shapes


def has_loop(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(node.op_type == "Loop" for node in with_inner(nodes))


def makes_choices(nodes: Iterable[onnx.NodeProto]) -> bool:
    """Whether these compare, rank or round values. A trial on noise, with no object to find, then proves little."""
    return any(node.op_type in _CHOOSING for node in nodes)
