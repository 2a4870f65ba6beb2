"""Makes the archives beside this file: small networks that Paddle itself exported, with its outputs.

    python tests/models/paddle/export_zoo.py ARCHIVE

paddlepaddle 3.3.1 made zoo_json.zip, and 2.6.2 zoo_pdmodel.zip. The tests need only the archives.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.base.proto import framework_pb2


class Applying(nn.Layer):
    """Each function of the input is an output."""

    def __init__(self, *functions):
        super().__init__()
        self.functions = functions
        self.owned = nn.LayerList([each for each in functions if isinstance(each, nn.Layer)])

    def forward(self, x):
        return [function(x) for function in self.functions]


def activations():
    plain = [
        F.relu,
        F.relu6,
        F.sigmoid,
        F.hardsigmoid,
        F.hardswish,
        F.swish,
        F.silu,
        F.gelu,
        F.mish,
        F.softplus,
    ]
    return Applying(
        *plain,
        *(paddle.tanh, paddle.exp, paddle.erf, paddle.square, nn.PReLU(), nn.PReLU(6), nn.Hardtanh(-0.5, 2)),
        lambda x: F.gelu(x, approximate=True),
        lambda x: F.leaky_relu(x, 0.1),
        lambda x: F.elu(x, 0.7),
        lambda x: F.softplus(x, beta=2),
        lambda x: F.hardsigmoid(x, slope=0.2, offset=0.5),
        lambda x: paddle.clip(x, max=0.5),
        lambda x: x * F.relu6(x + 3) / 6,
        lambda x: paddle.log(paddle.sqrt(paddle.abs(x) + 1)),
        lambda x: paddle.scale(x, 2.0, 3.0, bias_after_scale=False),
        lambda x: paddle.maximum(x, -x) - paddle.minimum(x, x**2) / (2 + F.sigmoid(x)),
        lambda x: paddle.add_n([x, F.relu(x), x]),
        lambda x: F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
        nn.Dropout(0.3),
        lambda x: F.softmax(x, axis=1),
        lambda x: F.log_softmax(x),
    )


def windows():
    return Applying(
        nn.Conv2D(6, 4, (3, 2), stride=(2, 1), padding=[1, 0, 2, 1], dilation=(1, 2), groups=2),
        nn.Conv2D(6, 12, 4, stride=2, padding="SAME", groups=6),
        nn.Conv2D(6, 4, 3, padding="SAME", dilation=2),
        nn.Conv2D(6, 4, 3, padding="VALID"),
        nn.Conv2D(6, 4, 3, padding=1, padding_mode="reflect"),
        nn.Conv2DTranspose(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.Conv2DTranspose(6, 6, 2, stride=2, groups=6),
        nn.MaxPool2D(3, 2, 1),
        nn.MaxPool2D(3, 2, "SAME"),
        nn.MaxPool2D(3, 2, ceil_mode=True),
        nn.MaxPool2D((3, 2), 2, [1, 0, 0, 1]),
        nn.AvgPool2D(3, 2, 1),
        nn.AvgPool2D(3, 2, 1, exclusive=False),
        nn.AvgPool2D(3, 2, 1, ceil_mode=True),
        nn.AvgPool2D(3, 2, 1, ceil_mode=True, exclusive=False),
        nn.AdaptiveAvgPool2D(1),
        nn.AdaptiveAvgPool2D((4, 5)),
        nn.AdaptiveAvgPool2D((5, 3)),
        nn.AdaptiveMaxPool2D(1),
        nn.Pad2D([1, 0, 2, 3], value=0.5),
        nn.Pad2D([1, 0, 2, 3], mode="replicate"),
        lambda x: F.pad(x, [0, 0, 1, 2, 0, 1, 2, 0]),
        nn.Upsample(scale_factor=2),
        nn.Upsample((11, 7)),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.Upsample((11, 7), mode="bilinear", align_corners=True),
        nn.Upsample((11, 7), mode="bilinear", align_mode=1),
    )


def shapes():
    return Applying(
        nn.Sequential(nn.Flatten(), nn.Linear(120, 8), nn.BatchNorm1D(8)),
        nn.Sequential(nn.BatchNorm(6, act="relu"), nn.Linear(5, 3, bias_attr=False)),
        nn.LayerNorm(5),
        nn.LayerNorm([4, 5], bias_attr=False),
        nn.ChannelShuffle(2),
        lambda x: x.reshape([paddle.shape(x)[0], -1]),
        lambda x: x.reshape([x.shape[0], 2, 3, 20]).transpose([0, 2, 1, 3]).reshape([0, 6, 4, 5]),
        lambda x: paddle.concat(paddle.split(x, 3, axis=1)[::-1], axis=2),
        lambda x: paddle.split(x, [1, -1, 2], axis=1)[1],
        lambda x: x[:, 1:4, :, -3:],
        lambda x: x[:, 2],
        lambda x: x.mean([-2, -1]).unsqueeze([2, 3]).squeeze(-1),
        lambda x: x.max(1, keepdim=True) + x.sum(1, keepdim=True),
        lambda x: paddle.assign(x).astype("float32").flatten(2),
    )


ZOO = {
    "activations": (activations, (6, 3, 2)),
    "windows": (windows, (6, 8, 10)),
    "shapes": (shapes, (6, 4, 5)),
}


def export(folder, build, size):
    network = build()
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.set_value(paddle.uniform(parameter.shape, min=0.5, max=1.0))
    network.eval()
    x = 2 * paddle.randn([2, *size])
    outputs = network(x)
    spec = paddle.static.InputSpec([None, *size], "float32", "x")
    paddle.jit.save(network, str(folder / "inference"), [spec])
    (folder / "inference.pdiparams.info").unlink(missing_ok=True)
    for file in folder.glob("*.pdmodel"):  # whose call stacks hold the exporting machine's paths
        program = framework_pb2.ProgramDesc.FromString(file.read_bytes())
        for attribute in (attribute for op in program.blocks[0].ops for attribute in op.attrs):
            if attribute.name == "op_callstack":
                attribute.strings[:] = ["elided"]
        file.write_bytes(program.SerializeToString())
    np.savez(folder / "expected.npz", *(each.numpy() for each in outputs), x=x.numpy())


if __name__ == "__main__":
    paddle.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name, (build, size) in ZOO.items():
            export(Path(folder, name), build, size)
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", folder)
