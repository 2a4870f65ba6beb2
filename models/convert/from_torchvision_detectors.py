"""Builds one of torchvision's detectors from its name. It is exported whole, with its own resizing and suppression."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torchvision import models
from torchvision.models.detection import ssdlite
from torchvision.transforms import functional

from convserve.engine.errors import require
from convserve.engine.ops import Array
from convserve.engine.window import Pair
from convserve.models.convert.original import Original, Transform
from convserve.models.convert.torchvision_weights import (
    load_dense_model,
    pretrained_labels,
    pretrained_version,
)
from convserve.models.convert.training import CheckpointContents, Tensors, without_numpy
from convserve.models.formats.settings.torchvision import IMAGE_SETTINGS

log = logging.getLogger(__name__)

_WITHOUT_EPSILON = tuple(
    f"{family}_resnet50_fpn" for family in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
)
"""With COCO's weights, torchvision gives these frozen batch norms whose epsilon is 0."""
_SETTINGS = (
    *("min_size", "max_size", "image_mean", "image_std", "size_divisible", "fixed_size", "eps"),
    *(
        "score_thresh",
        "nms_thresh",
        "detections_per_img",
        "topk_candidates",
        "_pre_nms_top_n",
        "_post_nms_top_n",
    ),
    *("sizes", "aspect_ratios"),
)
"""Attributes that a model's constructor may have set otherwise. A pickled model has them, and a state dict doesn't."""
_NEXT_TO_NO_EPSILON = 1e-30
"""PyTorch refuses 0 in an ordinary batch norm."""
_OUTPUTS = ("boxes", "labels", "scores", "keypoints")


class _Detections(torch.nn.Module):  # type: ignore[misc]
    """Takes a batch of one photo, and gives a tuple where torchvision gives a list of dictionaries."""

    def __init__(self, network: torch.nn.Module, outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self._outputs = network, outputs

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with patch.object(self.network.transform, "resize", partial(_resize, self.network.transform)):
            (found,) = self.network([images[0]])
        return tuple(found[name] for name in self._outputs)


def _resize(transform: Any, image: torch.Tensor, target: None) -> tuple[torch.Tensor, None]:
    """While it is traced, torchvision computes the new size in float32, which can change a side by a pixel."""
    if transform.fixed_size or not torch.jit.is_tracing():
        return type(transform).resize(transform, image, target)[0], target
    sides = torch._shape_as_tensor(image)[1:].double()
    # No operand may be a scalar, which the exporter would round to float32.
    limits = torch.tensor([transform.min_size[-1], transform.max_size], dtype=torch.float64)
    scales = limits / torch.stack([sides.min(), sides.max()])
    height, width = (sides * scales.amin(0, keepdim=True)).long().unbind()
    return torch.nn.functional.interpolate(image[None], (height, width), mode="bilinear")[0], target


def detector_by_name(
    name: str, contents: CheckpointContents, size: Pair | None, wanted: str | None
) -> Original:
    """The named architecture with a checkpoint's weights. With `size`, photos are stretched to that, and no further."""
    architecture, version = name.partition(".")[0], pretrained_version(name)
    network, classes, chosen = load_dense_model(architecture, contents, wanted, partial(_build, architecture))
    if f"{chosen.prefix}transform" in contents.attributes:
        _copy_settings(network, contents, chosen.prefix)
    else:
        _assume_settings(network, architecture, contents)

    heads = getattr(network, "roi_heads", None)
    if heads and heads.has_mask():
        log.warning("left out its masks: the converted model gives only their boxes")
        heads.mask_roi_pool = heads.mask_head = heads.mask_predictor = None
    outputs = _OUTPUTS if heads and heads.has_keypoint() else _OUTPUTS[:3]
    source = "torchvision's transform, which is part of the network"
    settings = {"layout": "torchvision", "labels": pretrained_labels(version, classes)}
    if size:
        own = network.transform.fixed_size
        require(
            not own or tuple(own) == size[::-1], f"it takes {own}, so --input-size must be that or left out"
        )
        network.transform.fixed_size = size[::-1]
        transform = Transform({"size": size}, source, None)
    else:
        transform = Transform({"keep_shape": IMAGE_SETTINGS["keep_shape"]}, source, functional.to_tensor)
    return Original(
        _Detections(network, outputs),
        transform,
        settings,
        classes,
        outputs=outputs,
        output_error=_typical_error,
    )


def _build(architecture: str, classes: int, weights: Tensors) -> torch.nn.Module:
    """Its batch norms are never the frozen kind, which computes the same, but is exported as separate arithmetic."""
    arguments = {"weights": None, "weights_backbone": None, "num_classes": classes}
    if (keypoints := weights.get("roi_heads.keypoint_predictor.kps_score_lowres.bias")) is not None:
        arguments["num_keypoints"] = len(keypoints)
    # SSDlite's last blocks are twice as wide if it was trained from ImageNet's weights, and no argument says so.
    extra = weights.get("backbone.extra.0.0.0.weight")
    is_reduced = extra is None or extra.shape[1] == 480

    def backbone(**given: Any) -> torch.nn.Module:
        return models.mobilenet_v3_large(**given | {"reduced_tail": is_reduced})

    with patch.object(ssdlite, "mobilenet_v3_large", backbone):
        return models.get_model(architecture, **arguments)


def _copy_settings(network: torch.nn.Module, contents: CheckpointContents, prefix: str) -> None:
    for name, layer in network.named_modules():
        saved = contents.attributes.get((prefix + name).removesuffix("."), {})
        for setting in filter(saved.__contains__, _SETTINGS):
            setattr(layer, setting, without_numpy(saved[setting]))
        if "cell_anchors" in saved:
            layer.cell_anchors = saved["cell_anchors"]


def _assume_settings(network: torch.nn.Module, architecture: str, contents: CheckpointContents) -> None:
    """Says what a state dict leaves to be assumed, and sets the epsilon that frozen batch norms most likely had."""
    transform = network.transform
    sizes = (
        "" if transform.fixed_size else f"min_size={transform.min_size[-1]}, max_size={transform.max_size}, "
    )
    log.info(
        "assumed that it was built with torchvision's defaults (%sits own anchors and thresholds). If it was not, "
        "convert the whole model, as torch.save(model) writes it",
        sizes,
    )
    norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    was_frozen = not any(key.endswith("num_batches_tracked") for key in contents.tensors)
    if architecture in _WITHOUT_EPSILON and was_frozen and all(norm.running_var.min() > 0 for norm in norms):
        log.info(
            "assumed that it was fine-tuned from COCO's weights, whose frozen batch norms have no epsilon"
        )
        for norm in norms:
            norm.eps = _NEXT_TO_NO_EPSILON


def _typical_error(outputs: Mapping[str, Array], result: tuple[torch.Tensor, ...]) -> float:
    """The median distance from one of the original's detections to the nearest of ours.

    A tie in the suppression can replace a few detections, but a fault in the export would move them all. Among
    equal scores, as an untrained network gives, either side may keep any box, so only the score is compared.
    """
    ours = np.column_stack([outputs[name] for name in _OUTPUTS[:3]])
    theirs = np.column_stack([tensor.numpy() for tensor in result[:3]])
    if not len(ours) or not len(theirs):
        return float(len(ours) + len(theirs) > 1)  # one may lie right on the threshold
    units = np.array([max(theirs[:, :4].max(), 1)] * 4 + [1, 1])  # for a box, its class and its score
    differences = np.abs(theirs[:, None] - ours) / units
    scores = theirs[:, 5]
    is_tied = np.isclose(scores[:, None], scores, rtol=1e-5, atol=0).sum(1) > 1
    distances = np.where(is_tied[:, None], differences[..., 5], np.linalg.norm(differences, axis=2))
    return float(np.median(distances.min(1)))
