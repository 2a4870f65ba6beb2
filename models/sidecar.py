"""What an exported file doesn't say of itself, from a file beside it: preprocessing, labels and scores."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Literal, get_args

from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph
from convserve.engine.ops import Activation, Reshape, Slice, Softmax, Transpose, require
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.config import Config
from convserve.models.labels import read_labels
from convserve.models.paddle.inference_yml import read_inference_yml
from convserve.models.preprocessing import FITS, Channels, Interpolation, Preprocessing
from convserve.models.scores import Scores

SUFFIX = ".convserve.json"


_IMAGE_SETTINGS = (
    "size",
    "resize",
    "crop",
    "interpolation",
    "resizer",
    "rounding",
    "mean",
    "std",
    "channels",
)


class Sidecar:
    """The settings beside one model. They are read before its graph, whose input size they may settle."""

    def __init__(self, model: Path, format: Literal["onnx", "paddle"], input_size: InputSize | None) -> None:
        self._format, self._resized = format, input_size is not None
        path = model.with_name(model.stem + SUFFIX)
        self._own = own = Config.read(path) if path.exists() else Config({}, path.name)
        known = (*_IMAGE_SETTINGS, "labels", "scores")
        if unknown := [key for key in own.values if key not in known]:
            raise ModelError(f"{path.name} has no setting {unknown[0]!r}: there are {', '.join(known)}")

        self._image = self._labels = own
        paddles = model.with_name("inference.yml")
        complete = _describes_images(own) and "labels" in own
        if (format == "paddle" or model.stem == "inference") and paddles.exists() and not complete:
            inherited = read_inference_yml(paddles)
            self._image = own if _describes_images(own) else inherited
            self._labels = own if "labels" in own else inherited
        self._size = _pair(self._image, "size") if "size" in self._image else None
        self._channels: Channels = self._image.choice("channels", "RGB", get_args(Channels))

    @property
    def input_size(self) -> InputSize | None:
        return (len(self._channels), *self._size) if self._size else None

    def checkpoint(self, graph: Graph) -> Checkpoint:
        classes = prod(next(iter(graph.outputs.values())).shape)
        preprocessing = self._preprocessing(graph) if _describes_images(self._image) else None
        labels, scores = read_labels(self._labels, "labels", classes), self._scores(graph, classes)
        return Checkpoint(graph, self._format, None, preprocessing, labels, scores, self._advice(graph))

    def _advice(self, graph: Graph) -> str:
        match [list(value.shape[1:]) for value in graph.inputs]:
            case [[1 | 3, _, _]]:
                return (
                    f"its preprocessing is missing; put it in {self._own.where} beside the model, with the "
                    'keys "mean" and "std" for pixels in [0, 1], and "resize" if images are cropped'
                )
            case shapes:
                return f"it takes {' and '.join(map(str, shapes))}, not one image of 1 or 3 channels, channels first"

    def _preprocessing(self, graph: Graph) -> Preprocessing:
        config = self._image
        shapes = [list(value.shape[1:]) for value in graph.inputs]
        require(
            len(shapes) == 1 and len(shapes[0]) == 3,
            f"{config.where} describes an image, but the model takes {' and '.join(map(str, shapes))}",
        )
        count, height, width = shapes[0]
        channels = "L" if count == 1 and "channels" not in config else self._channels
        require(
            count == len(channels),
            f"{config.where} describes {channels} images, but the model takes {shapes[0]}, channels first",
        )
        size = self._size or (height, width)
        if size != (height, width) and not self._resized:
            config.refuse("size", f"the model's {[height, width]}")

        # As in torchvision, one number is the shorter side and two are both sides.
        both_sides = isinstance(config.values.get("resize"), list)
        paddle = config.choice("rounding", "torchvision", ("torchvision", "paddle")) == "paddle"
        stated = Preprocessing(
            size,
            _pair(config, "resize") if "resize" in config else size,
            FITS[config.choice("crop", "squash" if both_sides else "center", FITS)],
            config.choice("interpolation", "bilinear", get_args(Interpolation)),
            _per_channel(config, "mean", count),
            _per_channel(config, "std", count),
            channels,
            crop_offset="floor" if paddle else "round",
            longer_side="round" if paddle else "floor",
            resizer=config.choice("resizer", "pillow", ("pillow", "opencv")),
        )
        # At another input size, the same share of the image is cropped away.
        resize = stated.resize[0] * height // size[0], stated.resize[1] * width // size[1]
        return replace(stated, size=(height, width), resize=resize)

    def _scores(self, graph: Graph, classes: int) -> Scores:
        applied = _final_function(graph)
        wanted = self._own.choice(
            "scores", applied or ("sigmoid" if classes == 1 else "softmax"), get_args(Scores)
        )
        if applied and wanted not in (applied, "none"):
            self._own.refuse("scores", f"{applied}, in which the model itself ends")
        return "none" if applied else wanted


def _describes_images(config: Config) -> bool:
    return any(key in config for key in _IMAGE_SETTINGS)


def _pair(config: Config, key: str) -> Pair:
    sizes = config.counts(key, (1, 1)) if isinstance(config.values[key], list) else (config.count(key, 1),)
    return sizes[0], sizes[-1]


def _per_channel(config: Config, key: str, channels: int) -> tuple[float, ...]:
    require(key in config, f"{config.where} gives no {key}: for plain pixels in [0, 1], mean is 0 and std 1")
    values = config.numbers(key, ())
    return values * channels if len(values) == 1 else values


def _final_function(graph: Graph) -> Scores | None:
    """What has already made probabilities of the first output, if anything has."""
    node = graph.producers.get(next(iter(graph.outputs.values())))
    while node and isinstance(node.op, Reshape | Slice | Transpose):
        node = graph.producers.get(node.inputs[0])
    match node and node.op:
        case Softmax(log=False):
            return "softmax"
        case Activation("Sigmoid"):
            return "sigmoid"
    return None
