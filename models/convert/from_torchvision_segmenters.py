"""Builds one of torchvision's semantic segmenters from its name."""

import torch
from torchvision import models

from convserve.engine.window import Pair
from convserve.models.convert.original import Original, Transform
from convserve.models.convert.report import mean_and_std
from convserve.models.convert.torchvision_weights import (
    load_dense_model,
    pretrained_labels,
    pretrained_version,
)
from convserve.models.convert.training import CheckpointContents, Tensors


class _Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)["out"]


def segmenter_by_name(
    name: str, contents: CheckpointContents, size: Pair | None, wanted: str | None
) -> Original:
    """The named architecture with a checkpoint's weights, and the pretrained weights' transform."""
    architecture, version = name.partition(".")[0], pretrained_version(name)

    def build(classes: int, weights: Tensors) -> torch.nn.Module:
        return models.get_model(architecture, weights=None, weights_backbone=None, num_classes=classes)

    network, classes, _ = load_dense_model(architecture, contents, wanted, build, ["aux_classifier."])
    preset = version.transforms()
    # transformers' rounding for DETR is torchvision's too: the shorter side is exact, and the longer is truncated.
    sizing: dict[str, object] = {"keep_shape": {"shorter": preset.resize_size[0], "round": "detr"}}
    if size:
        sizing, preset.resize_size = {"size": size, "crop": "squash"}, list(size)
    transform = Transform(
        sizing | {"mean": preset.mean, "std": preset.std},
        f"torchvision's pretrained {architecture}.{version.name}",
        preset,
    )
    settings = {"task": "segmentation", "labels": pretrained_labels(version, classes)}
    return Original(_Logits(network), transform, settings, classes)


def ask_for_preprocessing(original: Original) -> str:
    """The error message for a segmenter that came without --preprocess."""
    settings = original.transform.settings
    return (
        "it doesn't record how its photos were prepared, and a wrong guess changes the masks. Find the validation "
        "transform in the training code, and add --preprocess pretrained for Resize(520), which keeps a photo's "
        "shape, or --preprocess stretch --input-size 3,HEIGHT,WIDTH for Resize((HEIGHT, WIDTH)). Both normalise by "
        f"{mean_and_std(settings['mean'], settings['std'])}. For anything else, add --preprocess SETTINGS.json"
    )
