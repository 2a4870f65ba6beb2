"""Ultralytics as a reference: its networks with random weights, its exporter and its predictor, all offline."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("ant", "bee", "cat's paw", "dog")


@cache
def library():
    """Imports Ultralytics with its downloads, installs and analytics off, and settings of its own."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["YOLO_CONFIG_DIR"], ignore_errors=True)
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics


def photo(name):
    """One of the two photos that come with Ultralytics: `bus` is tall and `zidane` wide."""
    return Image.open(library().utils.ASSETS / f"{name}.jpg")


def build(architecture, size, names=NAMES, high_share=0.01):
    """A network, such as `yolo11n-pose`, whose seeded random weights find a few boxes in photos."""
    import torch

    torch.manual_seed(0)
    yolo = (library().RTDETR if "rtdetr" in architecture else library().YOLO)(f"{architecture}.yaml")
    network = yolo.model = type(yolo.model)(f"{architecture}.yaml", nc=len(names), verbose=False)
    network.names, network.task, network.args = (
        dict(enumerate(names)),
        yolo.task,
        {"imgsz": size, "data": None},
    )
    _calibrate(network, int(np.max(size)), high_share)
    return yolo


def export(folder, architecture, size, names=NAMES, stem=None, high_share=0.01, **options):
    """An ONNX file of what `build` gives."""
    yolo = build(architecture, size, names, high_share)
    yolo.model.pt_path = str(Path(folder, f"{stem or architecture}.pt"))
    return Path(yolo.export(format="onnx", imgsz=size, **options))


def _calibrate(network, size, high_share):
    """Sets the moving statistics from photos, and shifts the class logits so that this share of them is high.

    Keypoints, mask coefficients, angles and semantic logits are spread too, or every box would have the same ones.
    """
    import torch

    photos = [photo(name).resize((size, size)).rotate(turn) for name in ("bus", "zidane") for turn in (0, 30)]
    for turned in photos[1::2]:
        turned.paste((114, 114, 114), (0, 0, size, size // 5))
    batch = torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255

    def spread(layer, inputs, logits):
        layer.weight /= logits.std((0, 2, 3))[:, None, None, None]
        logits = torch.conv2d(inputs[0], layer.weight).transpose(0, 1).flatten(1)
        layer.bias[:] = -1 - logits.quantile(1 - high_share, 1) if layer in scoring else -logits.mean(1)

    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            module.reset_running_stats()
            torch.nn.init.uniform_(module.weight, 0.1, 0.5)
            torch.nn.init.uniform_(module.bias, 0.1, 0.5)
    head = network.model[-1]
    scoring = [scale[-1] for name in ("cv3", "one2one_cv3") for scale in getattr(head, name, None) or ()]
    others = [
        branch[-1] if isinstance(branch, torch.nn.Sequential) else branch
        for name in ("cv4", "one2one_cv4", "cv4_kpts", "one2one_cv4_kpts")
        for branch in getattr(head, name, None) or ()
    ] + list(getattr(head, "classifier", ()))
    others = [layer for layer in others if isinstance(layer, torch.nn.Conv2d)]
    with torch.no_grad():
        if (
            getattr(head, "reg_max", 1) > 1
        ):  # untrained, every box would be 15 cells wide, and cover the photo
            for scale in head.cv2:
                scale[-1].bias[:] = -0.6 * torch.arange(head.reg_max).repeat(4)
        hooks = [layer.register_forward_hook(spread) for layer in scoring + others]
        network.train()(batch)
    for hook in hooks:
        hook.remove()
    network.eval()
