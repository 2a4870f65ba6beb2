"""Reads a ResNet as transformers saves it: config.json, preprocessor_config.json and model.safetensors."""

from contextlib import suppress

from convserve.engine.errors import ModelError, require
from convserve.engine.tracer import Tracer
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint, InputSize, require_channels
from convserve.models.families.layers import ACTIVATIONS, Module
from convserve.models.families.transformers_resnet import TransformersResNet
from convserve.models.formats.decode_settings import place_in, with_decode_settings
from convserve.models.formats.image_processor import preprocessing_of, read_image_processor
from convserve.models.formats.labels import read_labels, read_scores, read_task
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles, NotBuiltIn
from convserve.models.sources.weights import read_weights

_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "silu", "swish", "mish", "gelu")


def read_transformers(model_files: ModelFiles, config: Config, input_size: InputSize | None) -> Checkpoint:
    model_type = config.text("model_type")
    if model_type != "resnet":
        raise NotBuiltIn(f"of transformers' architectures only 'resnet' is built in, not {model_type!r}")
    if config.values.get("architectures") == ["ResNetModel"]:
        raise NotBuiltIn("it has no classifier")
    family = TransformersResNet(
        depths=config.counts("depths", (3, 4, 6, 3), any_length=True),
        bottleneck=config.choice("layer_type", "bottleneck", ("basic", "bottleneck")) == "bottleneck",
        activation=ACTIVATIONS[config.choice("hidden_act", "relu", _ACTIVATIONS)],
        downsample_in_first_stage=config.flag("downsample_in_first_stage", False),
        downsample_in_bottleneck=config.flag("downsample_in_bottleneck", False),
    )
    channels = config.count("num_channels", 3)
    require_channels(input_size, channels)
    size = input_size[1:] if input_size else None
    preprocessing = own_size = None
    if channels in (1, 3) and (processor := model_files.find("preprocessor_config.json")):
        settings = Config.read(processor)
        preprocessing = _preprocessing(settings, channels, size)
        preprocessing = with_decode_settings(preprocessing, settings, place_in(model_files, settings))
        with suppress(ModelError):  # a size that the caller has replaced need not be readable
            own_size = _preprocessing(settings, channels, None).size
        size = preprocessing.size

    weights = read_weights(model_files, "resnet.embedder.embedder.convolution.weight", ["classifier.1"])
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
        own_size=own_size,
        task=read_task(config),
    )


def _preprocessing(processor: Config, channels: int, size: Pair | None) -> Preprocessing:
    settings = read_image_processor(processor, "resnet", size)
    require("size" in settings, f"{processor.where} gives no one size: give it, as in --input-size 3,224,224")
    return preprocessing_of(settings, channels)
