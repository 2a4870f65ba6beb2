"""Builds a transformers model from the files that `save_pretrained` writes, with the library's own classes alone."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from convserve.engine.errors import ModelError, require
from convserve.engine.ops import Array
from convserve.engine.window import Pair
from convserve.models.convert.original import Original, as_model_error
from convserve.models.convert.processors import (
    Processing,
    depth_interpolation,
    is_processor,
    pad,
    read_processor,
)
from convserve.models.convert.tags import Tags
from convserve.models.convert.training import Tensors
from convserve.models.convert.transforms import read_transform
from convserve.models.convert.zero_shot import tag_classifier, tokenize
from convserve.models.formats.image_processor import Padding
from convserve.models.formats.transformers_classes import (
    channels_of,
    class_name_in,
    has_labels,
    has_text_tower,
    head_of,
    output_settings,
)
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles

_IMAGE_EMBEDDING, _CLASS_TOKEN = "image_embeds", "class_token"


class _Outputs(torch.nn.Module):  # type: ignore[misc]
    """A model with only its pixels as input, and only the named outputs. It does any padding of its processor's."""

    def __init__(self, model: Any, names: tuple[str, ...], padding: Padding | None, resized: bool) -> None:
        super().__init__()
        self.model, self.names, self.padding = model, names, padding
        parameters = inspect.signature(model.forward).parameters
        self.takes_mask = "pixel_mask" in parameters
        self.arguments = {key: True for key in ["interpolate_pos_encoding"] if resized and key in parameters}

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = {"pixel_values": pad(pixels, self.padding) if self.padding else pixels}
        if self.padding and self.takes_mask:
            ones = torch.ones(pixels.shape[0], *pixels.shape[2:], dtype=torch.long, device=pixels.device)
            inputs["pixel_mask"] = pad(ones, self.padding)
        if self.names == (_IMAGE_EMBEDDING,) and hasattr(self.model, "get_image_features"):
            return (
                self.model.get_image_features(**inputs, return_dict=True, **self.arguments).pooler_output,
            )
        with _sizes_kept_open(self.model):
            outputs = self.model(**inputs, return_dict=True, **self.arguments)
        if self.names == (_CLASS_TOKEN,):
            return (outputs.last_hidden_state[:, 0],)
        for name in self.names:
            require(name in outputs, f"{type(self.model).__name__} has no output {name}")
        return tuple(outputs[name] for name in self.names)


def _sizes_kept_open(model: torch.nn.Module) -> AbstractContextManager[object]:
    """Depth Anything's head calls `int` on its output's size, which a tracer would record as a constant.

    While such a model is traced, `int` in its module is transformers' own replacement, which keeps a tensor a tensor.
    """
    if not (torch.jit.is_tracing() and type(model).__name__.endswith("DepthAnythingForDepthEstimation")):
        return nullcontext()
    return patch.object(inspect.getmodule(model), "int", transformers.utils.torch_int, create=True)


def transformers_by_config(
    model_files: ModelFiles,
    config: Config,
    processor_file: Path,
    read_tensors: Callable[[], Tensors],
    size: Pair | None,
    tags: Tags | None,
) -> Original:
    """For a model that `require_convertible` has passed. The weights are read last, as they may be a long download."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, model_type = class_name_in(config), config.text("model_type")
    require(
        model_type in transformers.CONFIG_MAPPING and hasattr(transformers, name),
        f"transformers {transformers.__version__} has no class {name!r} for {model_type!r}, and no remote code is run",
    )
    with as_model_error("transformers cannot load its image processor"):
        processor = transformers.AutoImageProcessor.from_pretrained(
            processor_file.parent, backend="pil", trust_remote_code=False, local_files_only=True
        )
    processing = read_processor(processor, processor_file.name, channels_of(config), size)
    scaling = _scaling_settings(name, processor)
    texts = tokenize(tags, model_files) if tags else []
    model = _model(getattr(transformers, name), config, read_tensors())
    original = _original(model, processing, resized=size is not None).with_settings(**scaling)
    return _with_tags(original, model, tags, texts) if tags else original


def live_original(model: Any, transform: Any) -> Original:
    """Describes a live model whose class has a head that we know, with its processor or any other transform."""
    model.set_attn_implementation("eager")
    channels = channels_of(_config_of(model))
    if is_processor(transform):
        processing = read_processor(transform, "its transform", channels)
    else:
        processing = Processing(read_transform(transform, grey=channels == 1), None)
    scaling = _scaling_settings(type(model).__name__, transform)
    return _original(model, processing, resized=False).with_settings(**scaling)


def _config_of(model: Any) -> Config:
    return Config(model.config.to_dict() | {"architectures": [type(model).__name__]}, "its config")


def _original(model: Any, processing: Processing, resized: bool) -> Original:
    """Takes the task from the model's class, and the labels from its configuration."""
    head, config = head_of(type(model).__name__), _config_of(model)
    assert head
    labels = []
    if has_labels(type(model).__name__):
        labels = [str(model.config.id2label.get(index, index)) for index in range(model.config.num_labels)]
    outputs = head.outputs
    if has_text_tower(config):
        outputs = (_IMAGE_EMBEDDING,)
    elif outputs == ("pooler_output",) and _has_class_token(model) and getattr(model, "pooler", True) is None:
        outputs = (_CLASS_TOKEN,)
    settings = output_settings(config, len(labels)) | {"labels": labels or None}
    network = _Outputs(model, outputs, processing.padding, resized)
    original = Original(network, processing.transform, settings, len(labels), channels_of(config), outputs)
    return replace(original, output_error=_error_of_queries) if head.task == "detection" else original


def _error_of_queries(outputs: Mapping[str, Array], expected: Sequence[torch.Tensor]) -> float:
    """A detector's relative error, with its queries in any order. RT-DETR sorts them by scores that may nearly tie."""
    ours = [torch.tensor(outputs[name][0], dtype=torch.float64) for name in ("logits", "pred_boxes")]
    theirs = [tensor[0].double() for tensor in expected]
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return inf
    distances = torch.cdist(torch.cat(ours, 1), torch.cat(theirs, 1))
    errors = []
    for x, y in zip(ours, theirs, strict=True):  # each side's queries must be among the other's
        errors += [
            (x - y[distances.argmin(1)]).norm() / y.norm(),
            (x[distances.argmin(0)] - y).norm() / y.norm(),
        ]
    return float(torch.stack(errors).nan_to_num(nan=inf).max())


def _scaling_settings(class_name: str, processor: Any) -> dict[str, str]:
    if not (
        class_name.endswith("ForDepthEstimation") and hasattr(processor, "post_process_depth_estimation")
    ):
        return {}
    return {"output_interpolation": depth_interpolation(processor)}


def _with_tags(original: Original, model: Any, tags: Tags, texts: list[dict[str, torch.Tensor]]) -> Original:
    shape = 1, original.channels, *original.transform.sizes[0]
    example = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return replace(
        original,
        network=tag_classifier(model, original.network, texts, example),
        settings={"task": "classification", "scores": tags.scores, "labels": tags.labels},
        classes=len(tags.labels),
        outputs=("logits",),
    )


def _model(kind: Any, config: Config, tensors: Tensors) -> torch.nn.Module:
    # A file may name an attention kernel to fetch from the hub. We use none.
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
    missing = sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked"))
    pooler = sorted(name for name in model.state_dict() if name.startswith("pooler."))
    if missing and missing == pooler and _has_class_token(model):  # saved with add_pooling_layer=False
        model.pooler = None
    elif missing:
        raise ModelError(f"the weight {missing[0]} of {kind.__name__} is missing, of {len(missing)} in all")
    return model


def _has_class_token(model: torch.nn.Module) -> bool:
    return any(name.endswith("cls_token") for name, _ in model.named_parameters())
