"""Makes text_json.zip beside this file: tiny networks with the layers of PP-OCR's, and Paddle's outputs for them.

    python tests/models/paddle/export_text.py ARCHIVE

paddlepaddle 3.3.1 made it. The tests need only the archive.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

WIDTH, HEADS, CLASSES = 8, 2, 12


class Stem(nn.Layer):
    """Halves the height and width twice, with windows of 2×2 that are padded on one side."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2D(3, 4, 3, 2, 1, bias_attr=False), nn.BatchNorm2D(4), nn.Hardswish()
        )
        self.branch = nn.Conv2D(4, 4, 2, padding="SAME")
        self.pool = nn.MaxPool2D(2, 1, ceil_mode=True, padding="SAME")
        self.last = nn.Conv2D(8, WIDTH, 3, 2, 1)
        self.gain = self.create_parameter([1], default_initializer=nn.initializer.Constant(1.5))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Conv2D(WIDTH, WIDTH, 1), nn.Hardsigmoid())

    def forward(self, x):
        x = self.gain * self.first(x) + self.gain
        x = F.gelu(self.last(paddle.concat([self.pool(x), self.branch(x)], 1)))
        return x * self.gate(x)


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.down = Stem(), nn.Conv2D(WIDTH, WIDTH, 3, 2, 1)
        self.up = nn.Sequential(nn.Conv2DTranspose(WIDTH, 4, 2, 2), nn.BatchNorm(4, act="relu"))
        self.head, self.local = nn.Conv2DTranspose(4, 1, 2, 2), nn.Conv2D(5, 1, 3, padding=1)

    def forward(self, x):
        x = self.stem(x)
        x = self.up(x + F.upsample(self.down(x), scale_factor=2, mode="nearest", align_mode=1))
        coarse = F.sigmoid(self.head(x))
        fine = F.sigmoid(self.local(paddle.concat([coarse, F.upsample(x, scale_factor=2)], 1)))
        return 0.5 * (coarse + fine)


class Recognizer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = Stem(), nn.LayerNorm(WIDTH)
        self.qkv, self.classifier = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, x):
        x = F.avg_pool2d(self.stem(x), [12, 2])
        shortcut, (_, channels, height, width) = x.clone(), x.shape
        tokens = x.flatten(2).transpose([0, 2, 1])
        qkv = (
            self.qkv(self.norm(tokens)).reshape((0, -1, 3, HEADS, WIDTH // HEADS)).transpose((2, 0, 3, 1, 4))
        )
        first = F.softmax((qkv[0] * 0.5).matmul(qkv[1].transpose((0, 1, 3, 2)))).matmul(qkv[2])
        second = F.softmax(paddle.matmul(first, qkv[1], transpose_y=True)).matmul(qkv[2])
        tokens = tokens + F.swish(second.transpose((0, 2, 1, 3)).reshape((0, -1, WIDTH)))
        x = paddle.concat([shortcut, tokens.reshape([0, height, width, channels]).transpose([0, 3, 1, 2])], 1)
        return F.softmax(self.classifier(x.squeeze(2).transpose([0, 2, 1])), 2)


def export(folder, network, declared, size):
    network.eval()
    x = paddle.randint(-4, 5, [2, 3, *size]).astype("float32") / 4
    y = network(x)
    paddle.jit.save(network, str(folder / "inference"), [paddle.static.InputSpec(declared, "float32", "x")])
    np.savez_compressed(folder / "expected.npz", x=x.numpy(), y=y.numpy())


if __name__ == "__main__":
    paddle.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder, "detector"), Detector(), [None, 3, None, None], (16, 24))
        export(Path(folder, "recognizer"), Recognizer(), [None, 3, 48, None], (48, 40))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", folder)
