"""Reads a ResNet as transformers saves it: config.json, preprocessor_config.json and model.safetensors."""

from typing import cast

from PIL import Image

from convserve.engine.ops import require
from convserve.engine.tracer import Tracer
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.config import Config
from convserve.models.families.layers import ACTIVATIONS, Module
from convserve.models.families.transformers_resnet import TransformersResNet
from convserve.models.labels import read_labels, read_scores
from convserve.models.preprocessing import Interpolation, Preprocessing
from convserve.models.repository import Repository
from convserve.models.weights import read_weights

_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "silu", "swish", "mish", "gelu")
_SQUASHED_FROM = 384
"""From this size on, ConvNeXt's image processor stretches the image instead of cropping it."""


def read_transformers(repository: Repository, config: Config, input_size: InputSize | None) -> Checkpoint:
    model_type = config.text("model_type")
    require(
        model_type == "resnet",
        f"of transformers' architectures only 'resnet' is built in, not {model_type!r}; "
        "export it to ONNX with torch.onnx.export and load that file",
    )
    family = TransformersResNet(
        depths=config.counts("depths", (3, 4, 6, 3), any_length=True),
        bottleneck=config.choice("layer_type", "bottleneck", ("basic", "bottleneck")) == "bottleneck",
        activation=ACTIVATIONS[config.choice("hidden_act", "relu", _ACTIVATIONS)],
        downsample_in_first_stage=config.flag("downsample_in_first_stage", False),
        downsample_in_bottleneck=config.flag("downsample_in_bottleneck", False),
    )
    channels = config.count("num_channels", 3)
    if input_size:
        require(
            input_size[0] == channels, f"it takes {channels} channels, not the input size's {input_size[0]}"
        )
    size = input_size[1:] if input_size else None
    preprocessing = None
    if channels in (1, 3) and (processor := repository.find("preprocessor_config.json")):
        preprocessing = _preprocessing(Config.read(processor), channels, size)
        size = preprocessing.size

    weights = read_weights(repository)
    tracer = Tracer()
    logits = family.build(
        Module(tracer, weights), tracer.input("input", (1, channels, *(size or (224, 224))))
    )
    weights.require_all_used("ResNetForImageClassification")
    classes = logits.shape[1]
    return Checkpoint(
        tracer.graph({"logits": logits}),
        "transformers",
        model_type,
        preprocessing,
        read_labels(config, "id2label", classes),
        read_scores(config, classes),
        "it has no preprocessor_config.json: save its image processor beside it with save_pretrained"
        if channels in (1, 3)
        else f"its input has {channels} channels, and an image has 1 or 3",
    )


def _preprocessing(processor: Config, channels: int, size: Pair | None) -> Preprocessing:
    """What ConvNextImageProcessor does, which is the processor of transformers' ResNets."""
    kind = "image_processor_type" if "image_processor_type" in processor else "feature_extractor_type"
    processor.get(kind, "", lambda name: str(name).startswith("ConvNext"), "ConvNextImageProcessor")
    processor.choice("do_resize", True, [True])
    processor.choice("do_center_crop", False, [False])
    if size is None:
        if isinstance(processor.values.get("size"), dict):
            if "shortest_edge" not in processor.section("size"):
                processor.refuse("size", "a number or a shortest_edge")
            side = processor.section("size").count("shortest_edge", _SQUASHED_FROM)
        else:
            side = processor.count("size", _SQUASHED_FROM)
        size = side, side
    squash = min(size) >= _SQUASHED_FROM
    crop_pct = 1 if squash else processor.fraction("crop_pct", 0.875)
    resample = Image.Resampling(processor.choice("resample", 3, [int(value) for value in Image.Resampling]))

    # (pixel × factor - mean) / std is (pixel / 255 - mean / scale) / (std / scale).
    scale = 255 * (processor.positive("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1)

    def per_channel(key: str, neutral: float) -> tuple[float, ...]:
        values = processor.numbers(key, (0.5,)) if processor.flag("do_normalize", True) else (neutral,)
        return tuple(value / scale for value in values) * (channels if len(values) == 1 else 1)

    return Preprocessing(
        size=size,
        resize=(int(size[0] / crop_pct), int(size[1] / crop_pct)),
        fit="squash" if squash else "cover",
        interpolation=cast(Interpolation, resample.name.lower()),
        mean=per_channel("image_mean", 0),
        std=per_channel("image_std", 1),
        channels="RGB" if channels == 3 else "L",
        crop_offset="floor",
    )
