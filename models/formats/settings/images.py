"""Works out how to read an output that is an image: its channels, its scale, and what black and white are."""

from dataclasses import replace
from typing import get_args

from convserve.engine.ops import Activation
from convserve.models.checkpoint import Checkpoint, ImageOutput
from convserve.models.formats.settings.ambiguous import AmbiguousOutput
from convserve.models.formats.settings.endings import final_function, last_computation
from convserve.models.images.interpolation import Method
from convserve.models.images.preprocessing import Channels
from convserve.models.sources.config import Config

SETTINGS = ("output_interpolation", "output_range")
_TRANSFORMERS_DEPTH = "predicted_depth"
_NAMES = (_TRANSFORMERS_DEPTH, "depth", "reconstruction", "alphas", "alpha", "matte")
"""What transformers, and other exporters of such models, call an output that is an image."""


def is_evident(checkpoint: Checkpoint, settings: Config) -> bool:
    """Whether an undescribed output is certainly an image, and not the classes of pixels."""
    return any(key in settings for key in SETTINGS) or checkpoint.main_output.lower() in _NAMES


def read_image_output(checkpoint: Checkpoint, settings: Config) -> Checkpoint:
    """`settings` are the model's own, with what its exporter implies as their defaults."""
    shape, size = checkpoint.main_output_shape, checkpoint.graph.inputs[0].shape[2:]
    channels_last = len(shape) == 4 and shape[1] not in (1, 3)
    count = 1 if len(shape) == 3 else shape[-1 if channels_last else 1] if len(shape) == 4 else 0
    if count not in (1, 3) or len(size) != 2:
        raise AmbiguousOutput("is not an image of one or three channels", 'another "task" or "output"')
    sides = shape[1:3] if channels_last else shape[-2:]
    scale = sides[0] // size[0]
    channels: Channels = "L" if count == 1 else "BGR" if settings.text("channels") == "BGR" else "RGB"

    graph = checkpoint.graph
    is_squashed = final_function(graph, graph.outputs[checkpoint.main_output]) == "sigmoid"
    asks_sigmoid = (
        settings.choice("scores", "none", ("sigmoid", "none") if count == 1 else ("none",)) == "sigmoid"
    )
    usual: Method = "bicubic" if checkpoint.main_output == _TRANSFORMERS_DEPTH else "bilinear"
    image = ImageOutput(
        channels,
        channels_last,
        scale if sides == (size[0] * scale, size[1] * scale) else 1,
        settings.choice("output_interpolation", usual, get_args(Method)),
        _ranges(checkpoint, settings, count, is_squashed or asks_sigmoid),
    )
    return replace(
        checkpoint, image_output=image, scores="sigmoid" if asks_sigmoid and not is_squashed else "none"
    )


def _ranges(
    checkpoint: Checkpoint, settings: Config, channels: int, is_probability: bool
) -> tuple[tuple[float, float], ...]:
    """Each channel's values for black and white. Empty for a grey image that is stretched to its own extremes."""
    as_input = _input_ranges(settings, channels)
    if "output_range" in settings:
        if settings.values["output_range"] == "input" and as_input:
            return as_input
        stated = (
            settings.numbers("output_range", ()) if isinstance(settings.values["output_range"], list) else ()
        )
        if len(stated) != 2 or stated[0] == stated[1]:
            settings.refuse("output_range", '[black, white] or "input"' if as_input else "[black, white]")
        return ((float(stated[0]), float(stated[1])),) * channels
    if is_probability:
        return ((0.0, 1.0),) * channels
    if channels == 1:
        return ()
    last = last_computation(checkpoint.graph, checkpoint.graph.outputs[checkpoint.main_output])
    if last and last.op == Activation("Tanh"):
        return ((-1.0, 1.0),) * channels
    # Networks that take plain pixels give them back on the same scale. With a data set's statistics, some undo them.
    if len(set(as_input)) == 1:
        return as_input
    raise AmbiguousOutput(
        "may hold plain colours, or colours that are normalised as its input is",
        '"output_range": [0, 1], other values for black and white, or "input"',
    )


def _input_ranges(settings: Config, channels: int) -> tuple[tuple[float, float], ...]:
    """What black and white are in each channel of the network's input. Empty if it has other channels."""
    mean, std = (settings.numbers(key, ()) for key in ("mean", "std"))
    mean, std = (values * channels if len(values) == 1 else values for values in (mean, std))
    if not len(mean) == len(std) == channels or min(std) <= 0:
        return ()
    return tuple((-m / s, (1 - m) / s) for m, s in zip(mean, std, strict=True))
