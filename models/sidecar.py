"""What an exported file doesn't say of itself, from a file beside it: preprocessing, labels and scores."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Literal, get_args

from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph
from convserve.engine.ops import Activation, Reshape, Softmax, require
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.config import Config
from convserve.models.importer.program import InputSize
from convserve.models.labels import read_labels
from convserve.models.preprocessing import Interpolation, Preprocessing

SUFFIX = ".convserve.json"

_FITS: dict[str, Literal["cover", "squash", "contain"]] = {
    "center": "cover",
    "squash": "squash",
    "border": "contain",
}
_IMAGE_SETTINGS = ("size", "resize", "crop", "interpolation", "mean", "std", "channels")


class Sidecar:
    """The settings beside one model. They are read before its graph, whose input size they may settle."""

    def __init__(self, model: Path) -> None:
        path = model.with_name(model.stem + SUFFIX)
        self._config = config = Config.read(path) if path.exists() else Config({}, path.name)
        known = (*_IMAGE_SETTINGS, "labels", "scores")
        if unknown := [key for key in config.values if key not in known]:
            raise ModelError(f"{path.name} has no setting {unknown[0]!r}: there are {', '.join(known)}")
        self._size = _pair(config, "size") if "size" in config else None
        self._channels: Literal["RGB", "BGR", "L"] = config.choice("channels", "RGB", ("RGB", "BGR", "L"))

    @property
    def input_size(self) -> InputSize | None:
        return (len(self._channels), *self._size) if self._size else None

    def checkpoint(self, graph: Graph, format: Literal["onnx", "paddle"]) -> Checkpoint:
        output = next(iter(graph.outputs.values()))
        labels = read_labels(self._config, "labels", prod(output.shape))
        return Checkpoint(graph, format, None, self._preprocessing(graph), labels, self._scores(graph))

    def _preprocessing(self, graph: Graph) -> Preprocessing | None:
        config = self._config
        if not any(key in config for key in _IMAGE_SETTINGS):
            return None
        shapes = [list(value.shape[1:]) for value in graph.inputs]
        require(
            len(shapes) == 1 and len(shapes[0]) == 3,
            f"{config.where} describes an image, but the model takes {' and '.join(map(str, shapes))}",
        )
        count, height, width = shapes[0]
        channels = "L" if count == 1 and "channels" not in config else self._channels
        require(count == len(channels), f"the model takes {count} channels, not {channels}")
        for key in ("mean", "std"):
            require(
                key in config,
                f"{config.where} gives no {key}: for plain pixels in [0, 1], mean is 0 and std 1",
            )
        mean, std = (values * count if len(values) == 1 else values for values in _statistics(config))

        size = self._size or (height, width)
        # As in torchvision, one number is the shorter side and two are both sides.
        both_sides = isinstance(config.values.get("resize"), list)
        preprocessing = Preprocessing(
            size,
            _pair(config, "resize") if "resize" in config else size,
            _FITS[config.choice("crop", "squash" if both_sides else "center", _FITS)],
            config.choice("interpolation", "bilinear", get_args(Interpolation)),
            mean,
            std,
            channels,
        )
        return _at_size(preprocessing, (height, width))

    def _scores(self, graph: Graph) -> Literal["softmax", "sigmoid", "none"]:
        wanted: Literal["softmax", "sigmoid", "none"]
        wanted = self._config.choice("scores", "softmax", ("softmax", "sigmoid", "none"))
        applied = _final_function(graph)
        if applied and "scores" in self._config and wanted not in (applied, "none"):
            self._config.refuse("scores", f"{applied}, in which the model itself ends")
        return "none" if applied else wanted


def _pair(config: Config, key: str) -> Pair:
    sizes = config.counts(key, (1, 1)) if isinstance(config.values[key], list) else (config.count(key, 1),)
    return sizes[0], sizes[-1]


def _statistics(config: Config) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean = config.numbers("mean", ())
    if max(mean) > 1:
        config.refuse("mean", "for pixels in [0, 1]: divide the mean and std by 255")
    return mean, config.numbers("std", ())


def _at_size(preprocessing: Preprocessing, size: Pair) -> Preprocessing:
    """For another input size, with the same share of the image cropped away."""
    height, width = (preprocessing.resize[i] * size[i] // preprocessing.size[i] for i in (0, 1))
    return replace(preprocessing, size=size, resize=(height, width))


def _final_function(graph: Graph) -> str | None:
    """What has already made probabilities of the first output, if anything has."""
    node = graph.producers.get(next(iter(graph.outputs.values())))
    while node and isinstance(node.op, Reshape):
        node = graph.producers.get(node.inputs[0])
    match node and node.op:
        case Softmax(log=False):
            return "softmax"
        case Activation("Sigmoid"):
            return "sigmoid"
    return None
