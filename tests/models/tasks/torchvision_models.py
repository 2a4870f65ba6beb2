"""torchvision as a reference: its detectors and segmenters, with random weights that find things in photos."""

import numpy as np

from tests.models.tasks import yolo

CLASSES = 4


def as_tensor(photo):
    import torch

    return torch.from_numpy(np.array(photo.convert("RGB"))).permute(2, 0, 1) / 255


def build(name, size=(160, 192), **arguments):
    """The named network. Its moving statistics come from photos, and a few of its class logits are high."""
    import torch
    import torchvision

    torch.manual_seed(0)
    network = torchvision.models.get_model(
        name, weights=None, weights_backbone=None, num_classes=CLASSES, **arguments
    ).eval()
    hooks = []
    for key, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = None
            torch.nn.init.uniform_(layer.weight, 0.1, 0.5)
            torch.nn.init.uniform_(layer.bias, 0.1, 0.5)
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) and (spread := _spread_of(key, layer)):
            hooks.append(layer.register_forward_hook(_calibration(*spread)))
    photos = [as_tensor(yolo.photo(name).resize(size[::-1])) for name in ("bus", "zidane")]
    batch = torch.stack(photos)
    with torch.no_grad():  # a detector normalises its own input
        network(batch if hasattr(network, "transform") else (batch - 0.45) / 0.225)
    for hook in hooks:
        hook.remove()
    return network.eval()


def _spread_of(key, layer):
    """For a last layer: the standard deviation that its outputs are to have, and what their means are to be."""
    outputs = len(layer.weight)
    has_background = np.tile([5.0] + [0.0] * (CLASSES - 1), outputs)[:outputs]
    if key.endswith(("bbox_pred", "bbox_reg")):
        return 0.2, 0
    if key.endswith("cls_score"):
        return 1.5, has_background * 0.4
    if key.endswith("cls_logits"):
        return 1, 0 if key.startswith("rpn") else -3.5
    if "module_list" in key and layer.bias is not None:
        return (1, has_background) if "classification_head" in key else (0.5, 0)
    if layer.bias is not None and outputs == CLASSES:  # a segmenter's classes, or Mask R-CNN's
        return 1, 0
    return None


def _calibration(deviation, means):
    import torch

    def calibrate(layer, inputs, outputs):
        if getattr(layer, "is_calibrated", False):  # it serves several levels of a pyramid
            return None
        by_channel = outputs.transpose(0, 1).flatten(1)
        gain = deviation / by_channel.std(1)
        layer.weight *= gain.reshape(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias[:] = (layer.bias - by_channel.mean(1)) * gain + torch.tensor(means)
        layer.is_calibrated = True
        return layer.forward(*inputs)

    return calibrate


def export(network, path, example, **options):
    """Exports as torchvision's manual does, with PyTorch's tracing exporter."""
    import torch

    torch.onnx.export(network, (example,), str(path), dynamo=False, **options)
    return path
