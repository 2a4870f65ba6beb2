"""A model's layers as their author wrote them: `paddle.summary`'s table and totals, plus MACs."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from convserve.engine.cut import Cut, HostOutput, describe_cut
from convserve.engine.errors import InputError
from convserve.engine.graph import ComputeType, Graph, Value
from convserve.engine.ops import Array, Reshape, Shape
from convserve.engine.reports.tables import table


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    input_shapes: list[list[int]]
    output_shape: list[int]
    params: int
    """A tensor that several layers share is counted at the first."""
    macs: int
    """For one image."""
    trainable_params: int
    non_trainable_params: int
    """The rest of `params`: a batch norm's moving means and variances."""
    compute_type: ComputeType


@dataclass(frozen=True)
class Sizes:
    """In MiB of float32, as Paddle estimates them."""

    input: float
    forward_backward: float
    params: float
    total: float


@dataclass(frozen=True, repr=False)
class Summary:
    layers: list[Layer]
    total_params: int
    trainable_params: int
    non_trainable_params: int
    macs: int
    size_mb: Sizes
    cut: Cut | None = None
    """If onnxruntime runs the last part of the model. Each of its outputs is then one layer, of type Host."""

    def __repr__(self) -> str:
        rows = [
            {
                "Layer (type)": f"{layer.name} ({layer.type})",
                "Input Shape": str(layer.input_shapes),
                "Output Shape": str(layer.output_shape),
                "Param #": f"{layer.params:,}",
                "Trainable": f"{layer.trainable_params:,}" if self.non_trainable_params else "",
                "Statistics": f"{layer.non_trainable_params:,}" if layer.non_trainable_params else "",
                "MACs": f"{layer.macs:,}",
                "Compute": layer.compute_type,
            }
            for layer in self.layers
        ]
        lines = [
            table(rows, numbers=("Param #", "Trainable", "Statistics", "MACs"), style="rst"),
            f"Total params: {self.total_params:,}",
            f"Trainable params: {self.trainable_params:,}",
            f"Non-trainable params: {self.non_trainable_params:,}",
            f"MACs per image: {self.macs:,}\n",
            f"Input size (MB): {self.size_mb.input:.2f}",
            f"Forward/backward pass size (MB): {self.size_mb.forward_backward:.2f}",
            f"Params size (MB): {self.size_mb.params:.2f}",
            f"Estimated Total Size (MB): {self.size_mb.total:.2f}",
        ]
        return "\n".join([*lines, f"\n{self.cut}"] if self.cut else lines)


def summarize(
    graph: Graph, batch_size: int = 1, layer_types: Mapping[str, ComputeType] | None = None
) -> Summary:
    """`layer_types` are a GPU backend's. Without them, the types are those that the CPU computes in."""
    if batch_size < 1:
        raise InputError(f"the batch size must be at least 1, not {batch_size}")
    seen: set[tuple[int, int]] = set()

    def count_new(arrays: tuple[Array, ...]) -> int:
        # By address, so that a transposed or reshaped view is the same tensor.
        new = {(array.ctypes.data, array.size) for array in arrays} - seen
        seen.update(new)
        return sum(size for _, size in new)

    def batched(shape: Shape) -> list[int]:
        return [batch_size, *shape[1:]]

    layers, types = [], _compute_types(graph, layer_types)
    for node in graph.nodes:
        if isinstance(node.op, Reshape):  # it computes nothing, and frameworks have no layer for it
            continue
        stored, trained = count_new(node.op.statistics), count_new(node.op.parameters)
        shapes = [batched(shape) for shape in node.input_shapes], batched(node.output.shape)
        layers.append(
            Layer(
                node.name,
                node.op.type,
                *shapes,
                trained + stored,
                node.macs,
                trained,
                stored,
                types[node.output],
            )
        )

    total = sum(layer.params for layer in layers)
    statistics = sum(layer.non_trainable_params for layer in layers)
    elements = [
        sum(prod(batched(value.shape)) for value in graph.inputs),
        2 * sum(prod(layer.output_shape) for layer in layers),  # each output and its gradient
        total,
    ]
    sizes = Sizes(*(round(4 * count / 2**20, 2) for count in (*elements, sum(elements))))
    macs = sum(layer.macs for layer in layers)
    return Summary(layers, total, total - statistics, statistics, macs, sizes, describe_cut(graph))


def _compute_types(graph: Graph, layer_types: Mapping[str, ComputeType] | None) -> dict[Value, ComputeType]:
    if layer_types is None:
        return {node.output: graph.declared_type(node) for node in graph.nodes}
    first: ComputeType = next(iter(layer_types.values()), "fp16")
    types = dict.fromkeys(graph.inputs, first)
    for node in graph.nodes:  # a layer that fusion removed, such as a transpose, has its input's type
        usual = "fp32" if isinstance(node.op, HostOutput) else types[node.inputs[0]]
        types[node.output] = layer_types.get(node.name, usual)
    return types
