"""Tiny classifiers in timm's format, made without torch.

The weights are random. Batch-norm statistics and the classifier are set from a pass over random images, so
activations stay near 1 in every layer and different images get clearly different answers.
"""

import json
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file


def save_tiny_resnet(folder, classes=10, size=32, seed=0):
    """Five bottlenecks: a projection, an identity shortcut, then three strided projections."""
    net = _Network(size, seed)
    layers, channels = (2, 1, 1, 1), (8, 8, 16, 16)
    x = _windows(_relu(net.conv_bn("conv1", "bn1", net.images, 64, 7, stride=2)), 3, stride=2).max((4, 5))
    for stage, (depth, width) in enumerate(zip(layers, channels, strict=True), 1):
        for index in range(depth):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            y = _relu(net.conv_bn(f"{block}.conv1", f"{block}.bn1", x, width))
            y = _relu(net.conv_bn(f"{block}.conv2", f"{block}.bn2", y, width, 3, stride))
            y = net.conv_bn(f"{block}.conv3", f"{block}.bn3", y, 4 * width)
            if index == 0:
                x = net.conv_bn(f"{block}.downsample.0", f"{block}.downsample.1", x, 4 * width, 1, stride)
            x = _relu(x + y)
    net.classifier("fc", x, classes)
    return net.save(folder, "resnet50", classes, {"layers": layers, "channels": channels})


def save_tiny_mobilenet(folder, classes=10, size=32, seed=0):
    """A narrow MobileNetV2 of eight blocks, with strided and unstrided depthwise layers and a residual."""
    net = _Network(size, seed)

    def activated(conv, norm, x, *shape, **options):
        return np.clip(net.conv_bn(conv, norm, x, *shape, **options), 0, 6)

    x = activated("conv_stem", "bn1", net.images, 16, 3, stride=2)
    x = activated("blocks.0.0.conv_dw", "blocks.0.0.bn1", x, 16, 3, depthwise=True)
    x = net.conv_bn("blocks.0.0.conv_pw", "blocks.0.0.bn2", x, 8)
    blocks = {"1.0": (16, 2), "2.0": (16, 2), "3.0": (24, 2), "3.1": (24, 1), "4.0": (32, 1), "5.0": (24, 2)}
    for name, (width, stride) in {**blocks, "6.0": (32, 1)}.items():
        block = f"blocks.{name}"
        y = activated(f"{block}.conv_pw", f"{block}.bn1", x, 48)
        y = activated(f"{block}.conv_dw", f"{block}.bn2", y, 48, 3, stride, depthwise=True)
        y = net.conv_bn(f"{block}.conv_pwl", f"{block}.bn3", y, width)
        x = x + y if stride == 1 and x.shape == y.shape else y
    net.classifier("classifier", activated("conv_head", "bn2", x, 64), classes)
    return net.save(folder, "mobilenetv2_035", classes, {"depth_multiplier": 0.3})


def _relu(x):
    return np.maximum(x, 0)


def _windows(x, size, stride):
    padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2])
    return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]


class _Network:
    """Draws each layer's weights as the images pass through it."""

    def __init__(self, size, seed):
        self.size = size
        self.random = np.random.default_rng(seed)
        self.tensors = {}
        # Flat colours, coarse blocks and noise, in every mixture: tests use all three.
        count, side = 32, 32
        parts = [
            self.random.uniform(-2, 2, (count, 3, cells, cells))
            .repeat(side // cells, 2)
            .repeat(side // cells, 3)
            for cells in (1, 4, side)
        ]
        shares = np.sqrt(self.random.dirichlet([0.5] * 3, count)).T[..., None, None, None]
        self.images = (shares * parts).sum(0)

    def conv_bn(self, conv, norm, x, channels, size=1, stride=1, depthwise=False):
        shape = channels, 1 if depthwise else x.shape[1], size, size
        weight = self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if depthwise:
            weight[..., 1, 1] += 1  # on a 1×1 image, the only tap
        formula = "nchwij,ckij->nchw" if depthwise else "nchwij,ocij->nohw"
        y = np.einsum(formula, _windows(x, size, stride), weight, optimize=True)
        mean, variance = y.mean((0, 2, 3)), y.var((0, 2, 3)) + 0.02
        scale, bias = self.random.uniform(0.4, 0.6, channels), self.random.uniform(0.3, 0.7, channels)
        self.tensors[f"{conv}.weight"] = weight
        for part, value in {
            "weight": scale,
            "bias": bias,
            "running_mean": mean,
            "running_var": variance,
        }.items():
            self.tensors[f"{norm}.{part}"] = value
        return (y - mean[:, None, None]) * (scale / np.sqrt(variance))[:, None, None] + bias[:, None, None]

    def classifier(self, name, x, classes):
        """No class is favoured, so the top class depends on the image.

        The logits vary by about 1.5 around 6. As with trained networks, fp16 rounding then stays under 5e-3
        of their norm, while another image's answer is some 30% away.
        """
        features = x.mean((2, 3))
        weight = self.random.normal(size=(classes, features.shape[1]))
        weight *= 1.5 / (features @ weight.T).std(0)[:, None]
        self.tensors[f"{name}.weight"] = weight
        self.tensors[f"{name}.bias"] = 6 - weight @ features.mean(0)

    def save(self, folder, architecture, classes, model_args):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(
            {name: value.astype(np.float32) for name, value in self.tensors.items()},
            folder / "model.safetensors",
        )
        config = {
            "architecture": architecture,
            "num_classes": classes,
            "model_args": model_args,
            "pretrained_cfg": {
                "input_size": [3, self.size, self.size],
                "interpolation": "bicubic",
                "crop_pct": 0.875,
                "crop_mode": "center",
                "mean": [0.485, 0.456, 0.406],
                "std": [0.229, 0.224, 0.225],
            },
        }
        (folder / "config.json").write_text(json.dumps(config))
        return folder
