"""Reads a checkpoint as timm saves it: config.json and model.safetensors."""

from math import floor
from statistics import fmean
from typing import get_args

from convserve.engine.errors import ModelError, require
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint, InputSize, require_channels
from convserve.models.families.layers import GLOBAL_POOLS, Module
from convserve.models.families.table import ARCHITECTURES
from convserve.models.formats.decode_settings import place_in, with_decode_settings
from convserve.models.formats.labels import NamedClass, imagenet_classes, read_labels, read_scores, read_task
from convserve.models.images.preprocessing import FITS, Interpolation, Preprocessing
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles, NotBuiltIn
from convserve.models.sources.weights import read_weights

_CLASSIFIERS = ("fc", "classifier", "head.fc")
_DESCRIBED = "label_descriptions"
_TRAINING_ARGS = ("drop_rate", "drop_path_rate", "drop_block_rate", "drop_connect_rate")


def read_timm(model_files: ModelFiles, config: Config, input_size: InputSize | None) -> Checkpoint:
    pretrained = pretrained_section(config)
    args = config.section("model_args")
    architecture = config.text("architecture").partition(".")[0]
    try:
        require(architecture in ARCHITECTURES, f"the architecture {architecture!r} is not built in")
        family = ARCHITECTURES[architecture].customized(args)
        pool = args.choice("global_pool", config.choice("global_pool", "avg", GLOBAL_POOLS), GLOBAL_POOLS)
        args.choice("output_stride", 32, [32])
        args.ignore("num_classes", "in_chans", *_TRAINING_ARGS)
        require(
            not args.unread, f"model_args sets {', '.join(map(repr, args.unread))}, which is not built in"
        )
    except ModelError as error:
        raise NotBuiltIn(error) from None

    weights = read_weights(model_files, f"{family.first_conv}.weight", _CLASSIFIERS)
    # Only recent versions of timm record in_chans.
    stem = weights[f"{family.first_conv}.weight"]
    channels = args.count("in_chans", stem.shape[1] if stem.ndim == 4 else 3)
    require_channels(input_size, channels)
    _, own_height, own_width = stated_size = pretrained.counts("input_size", (3, 224, 224))
    first, height, width = input_size or stated_size
    if first not in (1, 3, channels):  # timm keeps the pretrained model's channels here
        pretrained.refuse("input_size", "channels, height and width")

    tracer = Tracer()
    headless = config.values.get("num_classes") == 0
    net = Module(tracer, weights, headless=headless)
    output = family.build(net, tracer.input("input", (1, channels, height, width)), pool)
    weights.require_all_used(architecture)
    classes = output.shape[1]
    stated = classes if headless else config.count("num_classes", classes)
    require(
        stated == classes, f"config.json has {stated} classes, but the weight of {output.name} has {classes}"
    )
    named = [] if headless else _timm_classes(config, classes)
    preprocessing = None
    if channels in (1, 3):
        preprocessing = timm_preprocessing(pretrained, channels, height, width)
        preprocessing = with_decode_settings(preprocessing, pretrained, place_in(model_files, pretrained))
    return Checkpoint(
        tracer.graph({"embedding" if headless else "logits": output}),
        "timm",
        architecture,
        preprocessing,
        tuple(each.label for each in named) or None,
        "none" if headless else read_scores(config, classes),
        f"its input has {channels} channels, and an image has 1 or 3",
        own_size=(own_height, own_width),
        class_ids=tuple(each.id for each in named),
        task="embedding" if headless else read_task(config),
    )


def pretrained_section(config: Config) -> Config:
    """The part of config.json that has the preprocessing. Before timm 0.8, that was the top level."""
    return config.section("pretrained_cfg") if "pretrained_cfg" in config else config


def timm_preprocessing(pretrained: Config, channels: int, height: int, width: int) -> Preprocessing:
    def per_channel(key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        """The mean or std for each channel. A grey model keeps three values, which timm's loader averages."""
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


def timm_labels(config: Config, classes: int) -> tuple[str, ...] | None:
    return tuple(each.label for each in _timm_classes(config, classes)) or None


def _timm_classes(config: Config, classes: int) -> list[NamedClass]:
    """The classes that config.json names. Its names are often WordNet ids, with the labels as their descriptions."""
    pretrained = pretrained_section(config)
    for place, key in ((config, "label_names"), (pretrained, "label_names"), (config, "labels")):
        if place.values.get(key):
            descriptions = {**pretrained.section(_DESCRIBED).values, **config.section(_DESCRIBED).values}
            names = read_labels(place, key, classes) or ()
            return [NamedClass(name, str(descriptions.get(name) or name)) for name in names]
    # Like timm's own inference script, assume that 1000 classes are ImageNet's.
    return imagenet_classes() if classes == 1000 else []
