from functools import partial

import pytest

from convserve.models.formats.readers import read_checkpoint
from tests.models.fuzzing import damage_bytes, damage_message, refusals
from tests.models.onnx.files import model, normal

NETWORK = model(
    """a = Pad<mode="reflect">(x, pads)
    b = Conv<strides=[2,1], dilations=[1,2], pads=[1,1,1,1], group=2>(a, w)
    c = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(b, w)
    d = AveragePool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(c)
    e = Resize<mode="cubic">(d, , scales)
    f, g = Split<axis=2>(e)
    h = Concat<axis=1>(f, g)
    i = Transpose<perm=[0,2,3,1]>(h)
    j = LayerNormalization<axis=-1>(i, v)
    k = ReduceMean<axes=[1,2]>(j)
    s = Shape(k) n = Slice(s, zero, one) rest = Constant<value_ints=[-1]>() t = Concat<axis=0>(n, rest)
    l = Reshape(k, t)
    m = Gemm<transB=1>(l, u)
    y = Softmax<axis=1>(m)""",
    pads=[0, 0, 1, 1] * 2,
    w=normal(2, 2, 2, 2),
    scales=[1.0, 1.0, 2.0, 0.5],
    v=normal(4),
    u=normal(2, 4),
    zero=[0],
    one=[1],
)


CUT = model(
    """c = Conv(x, w) m = ReduceMax<keepdims=0>(c) f = Cast<to=1>(k) b = Greater(m, f)
    d = If<then_branch = a () => (float p) { p = Neg(c) }, else_branch = e () => (float q) { q = Sign(c) }>(b)
    u = Einsum<equation="i,i->i">(v, v) s = Shape(c) r = Reshape(d, s) a = Add(r, u) t = Transpose(a)
    n = NonZero(t) z = Cast<to=1>(n) y = ReduceMax<axes=[1]>(z)""",
    "float[N,4,6,5] x, int32 k",
    w=normal(2, 4, 2, 2),
    v=normal(4),
)


@pytest.mark.parametrize(("network", "shape"), [(NETWORK, (1, 2)), (CUT, (1, 4, 1))], ids=["whole", "cut"])
@pytest.mark.parametrize("what", ["bytes", "structure"])
def test_a_damaged_file_loads_or_is_refused(tmp_path, network, shape, what):
    file, data = tmp_path / "model.onnx", network.SerializeToString()
    file.write_bytes(data)
    assert read_checkpoint(file).graph.outputs["y"].shape == shape
    assert refusals(
        file, file, partial(damage_bytes, data) if what == "bytes" else partial(damage_message, network)
    )
