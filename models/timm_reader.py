"""Reads a checkpoint as timm saves it: config.json and model.safetensors."""

from math import floor
from statistics import fmean
from typing import get_args

from convserve.engine.errors import ModelError
from convserve.engine.ops import require
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.config import Config
from convserve.models.families.layers import GLOBAL_POOLS, Module
from convserve.models.families.table import ARCHITECTURES
from convserve.models.labels import imagenet_labels, read_labels, read_scores
from convserve.models.preprocessing import FITS, Interpolation, Preprocessing
from convserve.models.repository import Repository
from convserve.models.weights import read_weights

_EXPORT_RECIPE = (
    "export it to ONNX in Python and load that file: "
    "`import timm, torch; m = timm.create_model({source!r}, pretrained=True).eval(); "
    "x = torch.zeros(1, *m.pretrained_cfg['input_size']); "
    "torch.onnx.export(m, (x,), 'model.onnx', input_names=['input'], output_names=['logits'])`"
)
_TRAINING_ARGS = ("drop_rate", "drop_path_rate", "drop_block_rate", "drop_connect_rate")


def read_timm(repository: Repository, config: Config, input_size: InputSize | None) -> Checkpoint:
    # Before timm 0.8, the preprocessing stood at the top of the file.
    pretrained = config.section("pretrained_cfg") if "pretrained_cfg" in config else config
    args = config.section("model_args")
    architecture = config.text("architecture").partition(".")[0]
    recipe = _EXPORT_RECIPE.format(source=repository.timm_source)
    require(architecture in ARCHITECTURES, f"the architecture {architecture!r} is not built in; {recipe}")
    require(config.values.get("num_classes") != 0, f"it has no classifier (num_classes is 0); {recipe}")
    try:
        family = ARCHITECTURES[architecture].customized(args)
        pool = args.choice("global_pool", config.choice("global_pool", "avg", GLOBAL_POOLS), GLOBAL_POOLS)
        args.choice("output_stride", 32, [32])
        args.ignore("num_classes", "in_chans", *_TRAINING_ARGS)
        require(
            not args.unread, f"model_args sets {', '.join(map(repr, args.unread))}, which is not built in"
        )
    except ModelError as error:
        raise ModelError(f"{error}; {recipe}") from None

    weights = read_weights(repository)
    # Only recent versions of timm record in_chans.
    stem = weights[f"{family.first_conv}.weight"]
    channels = args.count("in_chans", stem.shape[1] if stem.ndim == 4 else 3)
    if input_size:
        require(
            input_size[0] == channels, f"it takes {channels} channels, not the input size's {input_size[0]}"
        )
    first, height, width = input_size or pretrained.counts("input_size", (3, 224, 224))
    if first not in (1, 3, channels):  # timm keeps the pretrained model's channels here
        pretrained.refuse("input_size", "channels, height and width")

    tracer = Tracer()
    logits = family.build(Module(tracer, weights), tracer.input("input", (1, channels, height, width)), pool)
    weights.require_all_used(architecture)
    classes = logits.shape[1]
    stated = config.count("num_classes", classes)
    require(
        stated == classes, f"config.json has {stated} classes, but the weight of {logits.name} has {classes}"
    )
    return Checkpoint(
        tracer.graph({"logits": logits}),
        "timm",
        architecture,
        _preprocessing(pretrained, channels, height, width) if channels in (1, 3) else None,
        _labels(config, pretrained, classes),
        read_scores(config, classes),
        f"its input has {channels} channels, and an image has 1 or 3",
    )


def _preprocessing(pretrained: Config, channels: int, height: int, width: int) -> Preprocessing:
    def per_channel(key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        """A model trained on grey images keeps its three means, of which timm's loader takes the average."""
        values = pretrained.numbers(key, default)
        if len(values) not in (1, 3):
            pretrained.refuse(key, "one number or three")
        return values if len(values) == channels else (fmean(values),) * channels

    crop_pct = pretrained.fraction("crop_pct", 0.875)
    interpolation: Interpolation = pretrained.choice("interpolation", "bicubic", get_args(Interpolation))
    return Preprocessing(
        size=(height, width),
        resize=(floor(height / crop_pct), floor(width / crop_pct)),
        fit=FITS[pretrained.choice("crop_mode", "center", FITS)],
        interpolation=interpolation,
        mean=per_channel("mean", (0.485, 0.456, 0.406)),
        std=per_channel("std", (0.229, 0.224, 0.225)),
        channels="RGB" if channels == 3 else "L",
    )


def _labels(config: Config, pretrained: Config, classes: int) -> tuple[str, ...] | None:
    for place, key in ((config, "label_names"), (pretrained, "label_names"), (config, "labels")):
        if place.values.get(key):
            return read_labels(place, key, classes)
    # Like timm's own inference script, take a head of 1000 classes for ImageNet's.
    return imagenet_labels() if classes == 1000 else None
