"""The models that are timed. Both sides read the same ONNX files."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import predictors, region_predictors
from benchmarks.tasks import answers, region_cases
from benchmarks.tasks.interfaces import Contenders, Sides, beside_two_calls

MODEL = "model.onnx"
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
TAGS = ["a bus", "a street", "people walking", "two men in suits", "a stadium", "a dog", "a beach", "food"]


@dataclass(frozen=True)
class Case:
    title: str
    build: Callable[[Path], None]
    """Writes `model`, and any settings file, into an empty folder."""
    rival: type[predictors.Predictor]
    require_same: Callable[[Any, Any, answers.Tolerance], None]
    takes_large_photos: bool = True
    model: str = MODEL
    """The file that convserve loads."""
    photo: Callable[[bool], bytes] | None = None
    """Makes its own small or large JPEG, if the usual ones have nothing for it to find."""
    interfaces: Mapping[str, Callable[[Contenders], Sides]] | None = None
    """If its rival is not a predictor, the only interfaces that it is timed through."""


def converted(hub_id: str, folder: Path, *options: str) -> None:
    command = [sys.executable, "-m", "convserve", "convert", hub_id, "--output", str(folder), *options]
    subprocess.run(command, stdout=sys.stderr, check=True)


def siglip_tags(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (labels := Path(scratch, "tags.txt")).write_text("\n".join(TAGS))
        converted("google/siglip-base-patch16-224", folder, "--labels", str(labels))


def yolo(architecture: str, classes: int, high_share: float, folder: Path, dynamic: bool = False) -> None:
    """At 640×640, with random weights. `high_share` of the class scores are high, so that it finds tens of boxes."""
    from tests.models.tasks.yolo import export

    labels = [f"class {index}" for index in range(classes)]
    export(folder, architecture, 640, labels, stem=Path(MODEL).stem, high_share=high_share, dynamic=dynamic)


def yolov8n_seg(folder: Path) -> None:
    yolo("yolov8n-seg", 80, 1e-4, folder)
    _save_settings(folder, {"max_detections": predictors.UltralyticsMasks.MAX_DETECTIONS})


def depth_anything(folder: Path) -> None:
    """Depth Anything V2 Small at 252×252, with random weights."""
    import torch
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    torch.manual_seed(0)
    network = DepthAnythingForDepthEstimation(DepthAnythingConfig(return_dict=False)).eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):  # transformers' own initialisation gives depths of about 0
            torch.nn.init.kaiming_normal_(layer.weight)
    network.head.conv3.weight.data.abs_()  # a ReLU follows it
    settings = {"task": "image", "size": [252, 252], "crop": "squash", "interpolation": "bicubic"}
    _export(network, folder, settings | {"output_interpolation": "bicubic"})


def espcn(folder: Path) -> None:
    """ESPCN's three convolutions, for twice the photo's own size. Their random detail is added to the photo."""
    import torch
    from torch import nn

    class Espcn(nn.Sequential):
        def forward(self, photo: torch.Tensor) -> torch.Tensor:
            return nn.functional.interpolate(photo, scale_factor=2) + 0.2 * super().forward(photo)

    from benchmarks.random_weights import export

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()]
    network = Espcn(*layers, nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2))
    export(network.eval(), folder, 64, open_size=True)
    _save_settings(folder, {"task": "image", "mean": [0] * 3, "std": [1] * 3, "interpolation": "bilinear"})


def lraspp(folder: Path) -> None:
    """torchvision's LR-ASPP on MobileNetV3, for 21 classes at 512×512, with random weights."""
    import torch
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    from benchmarks.random_weights import randomize

    torch.manual_seed(0)
    network = randomize(lraspp_mobilenet_v3_large(weights_backbone=None))
    settings = {"task": "segmentation", "size": [512, 512], "interpolation": "bilinear"}
    _export(network, folder, settings | {"labels": [f"class {index}" for index in range(21)]})


def mobilenet_regressor(folder: Path) -> None:
    """timm's MobileNetV2 with three outputs and random weights. So small a network shows the host's share."""
    from benchmarks.random_weights import random_timm_model

    settings = {
        "task": "regression",
        "size": [224, 224],
        "resize": [256, 256],
        "crop": "center",
        "interpolation": "bicubic",
    }
    network = random_timm_model("mobilenetv2_100", num_classes=3)
    _export(network, folder, settings | {"labels": ["yaw", "pitch", "roll"]})


def _export(network: Any, folder: Path, settings: dict[str, Any]) -> None:
    from benchmarks.random_weights import export

    export(network, folder, settings["size"][0])
    _save_settings(folder, settings | IMAGENET)


def _save_settings(folder: Path, settings: dict[str, Any]) -> None:
    (folder / MODEL).with_suffix(".convserve.json").write_text(json.dumps(settings))


CASES = {
    "resnet18": Case(
        "Classification, ResNet-18",
        partial(converted, "timm/resnet18.a1_in1k"),
        predictors.Classifier,
        answers.same_predictions,
    ),
    "mobilenetv2": Case(
        "Regression, MobileNetV2", mobilenet_regressor, predictors.Regressor, answers.same_predictions
    ),
    "dinov2": Case(
        "Embedding, DINOv2-S",
        partial(converted, "facebook/dinov2-small"),
        predictors.Embedder,
        answers.same_vector,
    ),
    "yolov8n": Case(
        "Detection, YOLOv8n", partial(yolo, "yolov8n", 80, 1e-4), predictors.Ultralytics, answers.same_boxes
    ),
    "yolov8n-dynamic": Case(
        "Detection, YOLOv8n of any size",
        partial(yolo, "yolov8n", 80, 1e-4, dynamic=True),
        predictors.Ultralytics,
        answers.same_boxes,
    ),
    "detr": Case(
        "Detection, DETR",
        partial(converted, "facebook/detr-resnet-50"),
        predictors.Detr,
        partial(answers.same_boxes, threshold=predictors.Detr.THRESHOLD),
    ),
    "lraspp": Case("Segmentation, LR-ASPP", lraspp, predictors.Segmenter, answers.same_mask),
    "pose": Case(
        "Keypoints, YOLOv8n-pose",
        partial(yolo, "yolov8n-pose", 1, 8e-3),
        predictors.UltralyticsPose,
        answers.same_boxes,
    ),
    "masks": Case(
        "Instance masks, YOLOv8n-seg", yolov8n_seg, predictors.UltralyticsMasks, answers.same_boxes
    ),
    "obb": Case(
        "Oriented boxes, YOLOv8n-obb",
        partial(yolo, "yolov8n-obb", 15, 5e-4),
        predictors.UltralyticsOriented,
        answers.same_boxes,
    ),
    "depth": Case("Depth, Depth Anything V2-S", depth_anything, predictors.Depth, answers.same_image),
    "upscale": Case(
        "Super-resolution, ESPCN",
        espcn,
        predictors.SuperResolution,
        answers.same_image,
        takes_large_photos=False,
    ),
    "tags": Case("Zero-shot tags, SigLIP-B", siglip_tags, predictors.Tagger, answers.same_predictions),
    **{
        f"ocr-{version}": Case(
            f"A page of text, PP-OCR{version}",
            partial(region_cases.ocr, version),
            region_predictors.RapidOcr,
            answers.same_lines,
            model=region_cases.PIPELINE,
            photo=region_cases.page,
        )
        for version in ("v4", "v6")
    },
    "tiles": Case(
        "Tiles, YOLOX",
        partial(region_cases.tiled_yolox, MODEL),
        region_predictors.TiledYolox,
        answers.same_objects,
        photo=region_cases.letters,
    ),
    "detect-then-classify": Case(
        "Detect, then classify 20 boxes, near-free models",
        region_cases.near_free_pipeline,
        predictors.Predictor,
        answers.same_second_results,
        model=region_cases.PIPELINE,
        interfaces={"HTTP": beside_two_calls},
    ),
}
