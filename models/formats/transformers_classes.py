"""What a transformers model's configuration says about serving it. Nothing here imports transformers or needs weights,
so a model that cannot be converted is refused at once.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from convserve.engine.errors import ModelError, require
from convserve.engine.window import Pair
from convserve.models.checkpoint import TaskName
from convserve.models.formats import image_processor
from convserve.models.formats.labels import read_scores, read_task
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles


@dataclass(frozen=True)
class Head:
    task: TaskName
    outputs: tuple[str, ...]
    """The names of the model's outputs that the task reads."""


HEADS = {
    "ForImageClassification": Head("classification", ("logits",)),
    "ForImageClassificationWithTeacher": Head("classification", ("logits",)),
    "ForSemanticSegmentation": Head("segmentation", ("logits",)),
    "ForObjectDetection": Head("detection", ("logits", "pred_boxes")),
    "ForDepthEstimation": Head("image", ("predicted_depth",)),
    "ForImageMatting": Head("image", ("alphas",)),
    "ForImageSuperResolution": Head("image", ("reconstruction",)),
    "VisionModelWithProjection": Head("embedding", ("image_embeds",)),
    "Model": Head("embedding", ("pooler_output",)),
}
"""By the suffix of the model's class name."""

_WITH_NO_OBJECT_CLASS = ("detr", "table-transformer", "yolos")
"""The detectors that score by softmax. Their successors give each class a sigmoid."""
_WITH_100_BOXES = ("conditional_detr", "dab-detr", "deformable_detr", "lw_detr")
"""The detectors whose processors keep the best 100 boxes. Others keep as many as they have queries."""
_UNSERVABLE = {
    "vitmatte": "needs a trimap with each photo",
    "zoedepth": "mirrors a photo's edges before resizing it, as we cannot",
    "depth_pro": "needs a post-processing of its own, by the field of view",
    "siglip2": "takes a photo as a list of patches. SigLIP 2's checkpoints of a fixed resolution convert",
}
"""Why a conversion would fail for some model types, to say so without starting one."""


def head_of(class_name: str) -> Head | None:
    return next((head for suffix, head in HEADS.items() if class_name.endswith(suffix)), None)


def has_labels(class_name: str) -> bool:
    head = head_of(class_name)
    return head is not None and head.task not in ("embedding", "image")


def class_name_in(config: Config) -> str:
    names: list[object] = config.get("architectures", [], lambda value: isinstance(value, list), "a list")
    return str(names[0]) if names else ""


def has_text_tower(config: Config) -> bool:
    """Whether the model embeds both images and text, as CLIP and SigLIP do."""
    return class_name_in(config).endswith("Model") and "text_config" in config and "vision_config" in config


def channels_of(config: Config) -> int:
    """The input's channels. A model with a backbone or a text tower may state them in a section."""
    sections = config, config.section("vision_config"), config.section("backbone_config")
    return next((each.count("num_channels", 3) for each in sections if "num_channels" in each), 3)


def output_settings(config: Config, classes: int) -> dict[str, Any]:
    """The settings file's keys for the outputs of a model whose class has a head, apart from the labels."""
    head, model_type = head_of(class_name_in(config)), config.text("model_type")
    assert head
    if head.task == "classification":
        return {"task": read_task(config), "scores": read_scores(config, classes)}
    if head.task == "segmentation":  # its image processors scale the logits, and then choose classes
        return {"task": head.task, "scores": read_scores(config, classes), "mask_scaling": "logits"}
    if head.task == "detection":
        if model_type in _WITH_NO_OBJECT_CLASS:
            return {"task": head.task, "layout": "detr", "scores": "softmax"}
        most = 100 if model_type in _WITH_100_BOXES else config.count("num_queries", 300)
        return {"task": head.task, "layout": "detr", "scores": "sigmoid", "max_detections": most}
    if head.task == "image" and head.outputs != ("predicted_depth",):
        return {"task": head.task, "output_range": [0, 1]}
    return {"task": head.task}


def require_convertible(model_files: ModelFiles, config: Config, size: Pair | None) -> Path:
    """Raises ModelError if the configuration rules out a conversion. Returns the image processor's file."""
    name, model_type = class_name_in(config), config.text("model_type")
    require(
        _may_be_installed(model_type),
        f"transformers has no class {name!r} for {model_type!r}, and no remote code is run",
    )
    require(bool(name), f"{config.where} names no class in `architectures`: save it with save_pretrained")
    require(bool(head_of(name)), f"its class is {name}, and only these convert: *{', *'.join(HEADS)}")
    require("quantization_config" not in config, "its weights are quantised")
    require(model_type not in _UNSERVABLE, f"its class is {name}, which {_UNSERVABLE.get(model_type)}")
    require(
        not (name.endswith("ForObjectDetection") and "text_config" in config),
        f"its class is {name}, which needs text with each photo",
    )
    channels = channels_of(config)
    require(channels in (1, 3), f"its input has {channels} channels, and an image has 1 or 3")
    if not (path := image_processor.find_processor(model_files)):
        raise ModelError(
            f"it has no {image_processor.FILE}: save its image processor beside it with save_pretrained"
        )
    processor = image_processor.ImageProcessor(image_processor.read_processor_file(path), model_type)
    if processor.is_known:
        image_processor.preprocessing_of(processor.settings(size), channels)
    return path


def _may_be_installed(model_type: str) -> bool:
    """False if the installed transformers' tables don't mention a model type. Importing them takes seconds."""
    spec = find_spec("transformers")
    tables = list(Path(spec.origin).parent.glob("models/auto/*.py")) if spec and spec.origin else []
    return not tables or any(f'"{model_type}"' in table.read_text("utf-8") for table in tables)
