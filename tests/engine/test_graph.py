import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window

IMAGE = (1, 4, 8, 6)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("op", "shapes", "complaint"),
    [
        (ops.Conv(ones(2, 3, 1, 1), None, Window((1, 1))), [IMAGE], r"weight has shape \[2, 3, 1, 1\]"),
        (ops.Conv(ones(2, 4, 1, 1), ones(3), Window((1, 1))), [IMAGE], r"bias has shape \[3\]"),
        (ops.Conv(ones(3, 2, 1, 1), None, Window((1, 1)), 2), [IMAGE], "2 groups do not divide"),
        (ops.Conv(ones(2, 4, 9, 1), None, Window((9, 1))), [IMAGE], "too small"),
        (ops.Conv(ones(2, 4, 1, 1), None, Window((1, 1))), [(1, 4)], "takes an image"),
        (ops.ConvTranspose(ones(3, 2, 1, 1), None, Window((1, 1))), [IMAGE], "weight has shape"),
        (ops.Linear(ones(2, 5), None), [IMAGE], "weight has shape"),
        (ops.Linear(ones(2, 1), None), [(1,)], "is the batch"),
        (ops.BatchNorm(ones(4), ones(4), ones(4), ones(3)), [IMAGE], "variance has shape"),
        (ops.LayerNorm(ones(4), None, 2), [IMAGE], "scale has shape"),
        (ops.Arithmetic("Add"), [IMAGE, (1, 4, 8, 5)], "do not broadcast"),
        (ops.Arithmetic("Add"), [IMAGE, (1, 6)], "do not broadcast"),
        (ops.Arithmetic("Add", ones(2, 1, 1, 1)), [IMAGE], "do not broadcast"),
        (ops.Reduce("Avg", (0, 1)), [IMAGE], "is the batch"),
        (ops.Softmax(0), [IMAGE], "is the batch"),
        (ops.Reshape((4, 48)), [IMAGE], "batch kept first"),
        (ops.Transpose((1, 0, 2, 3)), [IMAGE], "keeps the batch first"),
        (ops.Concat(1), [IMAGE, (1, 4, 8, 5)], "differ off axis 1"),
        (ops.Slice((range(1), range(5), range(8), range(6))), [IMAGE], "lies outside"),
        (ops.Pad(((1, 0), (0, 0))), [(1, 4)], "batch left alone"),
    ],
    ids=lambda value: value.type if isinstance(value, ops.Op) else "",
)
def test_an_op_that_does_not_suit_its_inputs_is_refused_by_layer(op, shapes, complaint):
    tracer = Tracer()
    inputs = [tracer.input("x", shape) for shape in shapes]
    with pytest.raises(ModelError, match=f"^layer stem: .*{complaint}"):
        tracer.apply("stem", op, *inputs)


@pytest.mark.parametrize("arguments", [{"stride": (0, 1)}, {"dilation": (1, 0)}, {"padding": (0, -1, 0, 0)}])
def test_a_window_that_cannot_slide_is_refused(arguments):
    with pytest.raises(ModelError, match="must be positive"):
        Window((3, 3), **arguments)


def test_ceil_mode_keeps_an_overhanging_window_unless_it_starts_in_the_padding():
    assert Window((3, 3), (2, 2)).positions(6, 7, ceil_mode=True) == (3, 3)
    assert Window((2, 2), (2, 2), (1, 1, 1, 1)).positions(5, 4, ceil_mode=True) == (3, 3)


@pytest.mark.parametrize("shape", [(), (2, 3), (1, -1)])
def test_an_input_is_one_sample_of_positive_size(shape):
    with pytest.raises(ModelError, match="needs a batch axis and positive sizes"):
        Tracer().input("x", shape)


def test_the_tracer_keeps_names_apart_and_drops_what_no_output_needs():
    tracer = Tracer()
    x = tracer.input("x", IMAGE)
    y = tracer.apply("act", ops.RELU, tracer.apply("act", ops.RELU, x))
    tracer.apply("unused", ops.RELU, y)
    assert [node.layers for node in tracer.graph({"y": y}).nodes] == [("act",), ("act_2",)]


def test_a_graph_is_checked_on_construction():
    x, y, z = (Value(name, IMAGE) for name in "xyz")
    first, second = Node(ops.RELU, (x,), y, ("y",)), Node(ops.RELU, (y,), z, ("z",))
    for nodes, outputs, complaint in [
        ((second, first), {"z": z}, "runs before one of its inputs"),
        ((first, first), {"y": y}, "computed twice"),
        ((first,), {"z": z}, "nothing computes the output z"),
        ((first,), {}, "no output"),
    ]:
        with pytest.raises(ModelError, match=complaint):
            Graph((x,), nodes, outputs)
    with pytest.raises(ModelError, match="gives"):
        Node(ops.GLOBAL_AVERAGE, (x,), y, ("y",))


def test_a_value_that_is_read_twice_or_returned_has_no_sole_reader():
    tracer = Tracer()
    x = tracer.input("x", IMAGE)
    y = tracer.apply("y", ops.RELU, x)
    z = tracer.apply("z", ops.Arithmetic("Mul"), y, y)
    graph = tracer.graph({"z": z, "last": tracer.apply("last", ops.RELU, z)})
    assert [graph.sole_reader(value) for value in (x, y, z)] == [graph.nodes[0], None, None]
