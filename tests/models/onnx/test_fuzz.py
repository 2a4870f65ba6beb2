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


@pytest.mark.parametrize(
    "damage",
    [partial(damage_bytes, NETWORK.SerializeToString()), partial(damage_message, NETWORK)],
    ids=["bytes", "structure"],
)
def test_a_damaged_file_loads_or_is_refused(tmp_path, damage):
    file = tmp_path / "model.onnx"
    file.write_bytes(NETWORK.SerializeToString())
    assert read_checkpoint(file).graph.outputs["y"].shape == (1, 2)
    assert refusals(file, file, damage)
