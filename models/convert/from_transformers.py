"""Builds a transformers model from the files that `save_pretrained` writes, with the library's own classes alone."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from convserve.engine.errors import ModelError, require
from convserve.engine.window import Pair
from convserve.models.convert.original import Original, Transform, as_model_error
from convserve.models.convert.training import Tensors
from convserve.models.formats.image_processor import read_image_processor
from convserve.models.formats.labels import read_scores, read_task
from convserve.models.sources.config import Config

_TASKS = {
    "ForImageClassification": ("classification", ["logits"]),
    "ForImageClassificationWithTeacher": ("classification", ["logits"]),
    "ForSemanticSegmentation": ("segmentation", ["logits"]),
    "ForObjectDetection": ("detection", ["logits", "pred_boxes"]),
    "VisionModelWithProjection": ("embedding", ["image_embeds"]),
    "Model": ("embedding", ["pooler_output"]),
}
"""The task and the outputs' names, by the suffix of the model's class name."""


class _Outputs(torch.nn.Module):  # type: ignore[misc]
    """A model with only its pixels as input, and only the named outputs."""

    def __init__(self, model: torch.nn.Module, names: list[str], **arguments: bool) -> None:
        super().__init__()
        self.model, self.names, self.arguments = model, names, arguments

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.model(pixel_values=pixels, return_dict=True, **self.arguments)
        for name in self.names:
            require(name in outputs, f"{type(self.model).__name__} has no output {name}")
        return tuple(outputs[name] for name in self.names)


def transformers_by_config(config: Config, processor: Path, tensors: Tensors, size: Pair | None) -> Original:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_type = config.text("model_type")
    names: list[object] = config.get("architectures", [], lambda value: isinstance(value, list), "a list")
    name = str(names[0]) if names else ""
    require(
        model_type in transformers.CONFIG_MAPPING and hasattr(transformers, name),
        f"transformers {transformers.__version__} has no class {name!r} for {model_type!r}, and no remote code is run",
    )
    require(is_convertible(name), f"its class is {name}, and only these convert: *{', *'.join(_TASKS)}")
    image = read_image_processor(Config.read(processor), model_type, size)
    model = _model(getattr(transformers, name), config, tensors)
    channels = getattr(model.config, "num_channels", 3)
    require(channels in (1, 3), f"its input has {channels} channels, and an image has 1 or 3")
    with as_model_error("transformers cannot load its image processor"):
        prepare = transformers.AutoImageProcessor.from_pretrained(
            processor.parent, backend="pil", trust_remote_code=False, local_files_only=True
        )

    def reference(photo: Image.Image) -> torch.Tensor:
        return prepare(photo.convert("L") if channels == 1 else photo, return_tensors="pt")["pixel_values"][0]

    transform = Transform(dict(image.values), processor.name, None if size else reference)
    return transformers_original(model, config, transform, channels, resized=size is not None)


def is_convertible(class_name: str) -> bool:
    return class_name.endswith(tuple(_TASKS))


def transformers_original(
    model: torch.nn.Module, config: Config, transform: Transform, channels: int, resized: bool = False
) -> Original:
    """Describes a transformers model, taking its task from its class and its labels from its configuration."""
    task, outputs = next(_TASKS[ending] for ending in _TASKS if type(model).__name__.endswith(ending))
    settings = {"task": task} if task == "embedding" else _output_settings(task, config, model.config)
    resizable = resized and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    network = _Outputs(model, outputs, **({"interpolate_pos_encoding": True} if resizable else {}))
    return Original(network, transform, settings, len(settings.get("labels", ())), channels, outputs)


def _model(kind: Any, config: Config, tensors: Tensors) -> torch.nn.Module:
    # A file may name an attention kernel to fetch from the hub, or a quantiser. We use neither.
    require("quantization_config" not in config, "its weights are quantised")
    values = {key: value for key, value in config.values.items() if not key.endswith("_implementation")}
    with as_model_error(f"transformers cannot load {kind.__name__}"):
        model, report = kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(values),
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    # transformers would fill these with random numbers.
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked")):
        raise ModelError(f"the weight {missing[0]} of {kind.__name__} is missing, of {len(missing)} in all")
    return model


def _output_settings(task: str, config: Config, loaded: Any) -> dict[str, Any]:
    """The task, the labels, and how outputs become scores."""
    labels = [str(loaded.id2label.get(index, index)) for index in range(loaded.num_labels)]
    if task == "detection":  # DETR's successors use sigmoids, with no "no object" class
        scores = "softmax" if config.text("model_type") in ("detr", "table-transformer") else "sigmoid"
        return {"task": task, "layout": "detr", "scores": scores, "labels": labels}
    task = read_task(config) if task == "classification" else task
    scaling = "logits" if task == "segmentation" else None  # as its image processors do
    return {
        "task": task,
        "scores": read_scores(config, len(labels)),
        "mask_scaling": scaling,
        "labels": labels,
    }
