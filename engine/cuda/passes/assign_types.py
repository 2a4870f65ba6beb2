"""Gives each node of a fused graph its float type, and puts a cast wherever a kernel cannot read what is stored.

A node's type shows in the types of its values (`Node.compute_type`), so assigning fp32 to a node widens its output.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from convserve.engine.cuda.ops import Cast, Depthwise, HeadAttention, HeadProduct, ResNetUnit, YoloHead
from convserve.engine.graph import FloatType, Graph, Node, Value
from convserve.engine.ops import ConvTranspose, DType, Resize

# The ops whose kernels read and write one float type. The other kernels of a forward pass convert as they load.
_ONE_FLOAT_TYPE = (ResNetUnit, Depthwise, ConvTranspose, HeadProduct, HeadAttention, Resize)
_FLOATS = ("float16", "float32")


@dataclass(frozen=True)
class Assignment:
    """The float type of each of a model's layers: `default`, except for `fp32_layers`."""

    default: FloatType = "fp16"
    fp32_layers: Collection[str] = ()

    def wants_fp32(self, node: Node) -> bool:
        """A node that fuses several layers takes the widest of their types, so fusion never costs precision."""
        return self.default == "fp32" or any(layer in self.fp32_layers for layer in node.layers)


def assign_types(graph: Graph, assignment: Assignment) -> Graph:
    """Changes the output of each node that the assignment wants in fp32 to float32."""
    wide = {node.output for node in graph.nodes if assignment.wants_fp32(node)}
    # Passes add nodes that belong to no layer, such as transposes. Next to an fp32 node, they must not round.
    added = [node for node in graph.nodes if not node.layers]
    for node in reversed(added):
        if any(reader.output in wide for reader in graph.readers[node.output]):
            wide.add(node.output)
    for node in added:
        if wide.intersection(node.inputs):
            wide.add(node.output)
    return stored_in_fp32(graph, wide)


def stored_in_fp32(graph: Graph, values: Iterable[Value]) -> Graph:
    """A copy of the graph in which those of `values` that were fp16 are float32."""
    return graph.with_values(
        {y: replace(y, dtype="float32", original=y.traced) for y in values if y.dtype == "float16"}
    )


def insert_casts(graph: Graph) -> Graph:
    """Converts each value at most once, just before the first node that needs it in the other float type."""
    nodes: list[Node] = []
    casts: dict[Value, Value] = {}

    def converted(x: Value, dtype: DType) -> Value:
        if x.dtype == dtype or x.dtype not in _FLOATS:
            return x
        if x not in casts:
            casts[x] = Value(f"{x.name}:{dtype}", x.shape, dtype)
            nodes.append(Node(Cast(), (x,), casts[x], layers=()))
        return casts[x]

    for node in graph.nodes:
        if dtype := _required_input_type(node):
            node = replace(node, inputs=tuple(converted(x, dtype) for x in node.inputs))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _required_input_type(node: Node) -> DType | None:
    """The type that all the node's float inputs must have, or None if its kernel reads any."""
    if isinstance(node.op, YoloHead):
        return "float32" if any(x.dtype == "float32" for x in node.inputs) else None
    if isinstance(node.op, _ONE_FLOAT_TYPE):
        return "float32" if node.compute_type == "fp32" else "float16"
    return None
