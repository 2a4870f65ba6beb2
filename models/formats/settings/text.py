"""How to read the two networks of OCR, a DB text detector and a CTC recogniser. The defaults are RapidOCR's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from convserve.engine.cut import OPEN
from convserve.engine.errors import ModelError, require
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Detector
from convserve.models.formats.label_files import read_text
from convserve.models.formats.labels import labels_file
from convserve.models.formats.settings.endings import final_function
from convserve.models.sources.config import Config

SETTINGS = ("pixel_threshold", "unclip_ratio", "dilate")

_PIXELS: dict[str, Any] = {"resizer": "opencv", "mean": 0.5, "std": 0.5, "channels": "BGR"}
DETECTOR_IMAGE_SETTINGS = _PIXELS | {
    "crop": "squash",
    "keep_shape": {
        "shrink_to": 2000,
        "min_shorter": 736,
        "longer": 8 * 736,
        "strip_ratio": 8,
        "round": "paddle",
        "multiple": 32,
        "pad_with": "black",
        "centered": True,
    },
}
_LINE_HEIGHT = 48
LINE_WIDTHS = (320, 384, 456, 544, 648, 776, 928, 1104, 1320, 1576, 1880, 2248, 2680, 3200, 4480, 6400, 9600)
"""The first, and as many more as a model keeps planned. Up to 3200, padding is at most a sixth of the input."""
_MAX_UNCLIP_RATIO = 100


def read_text_detector(checkpoint: Checkpoint, settings: Config) -> tuple[Checkpoint, Detector]:
    shape, graph = checkpoint.main_output_shape, checkpoint.graph
    require(
        len(shape) in (3, 4) and set(shape[:-2]) == {1} and OPEN not in shape,
        f"its output {checkpoint.main_output} has shape {list(shape)}, "
        "but the layout db is [batch, 1, height, width]",
    )
    usual = Detector("db", classes=1, oriented=True, threshold=0.5, iou=None, max_detections=1000)
    detector = replace(
        usual,
        pixel_threshold=settings.zero_to_one("pixel_threshold", usual.pixel_threshold),
        unclip_ratio=settings.positive("unclip_ratio", usual.unclip_ratio),
        dilate=settings.flag("dilate", usual.dilate),
    )
    if detector.unclip_ratio > _MAX_UNCLIP_RATIO:
        settings.refuse("unclip_ratio", f"a ratio such as {usual.unclip_ratio}")
    asks_sigmoid = settings.choice("scores", "none", ("sigmoid", "none")) == "sigmoid"
    is_squashed = final_function(graph, graph.outputs[checkpoint.main_output]) == "sigmoid"
    return replace(checkpoint, scores="sigmoid" if asks_sigmoid and not is_squashed else "none"), detector


def recognizer_image_settings(
    stated: Config, declared: Sequence[int | None], sizes: Sequence[Pair]
) -> Config:
    """A recogniser's image settings, with defaults for those that aren't stated.

    `declared` is the file's input shape, and `sizes` are any that the settings or the caller have fixed.
    """
    require(len(declared) == 4, f"it takes {list(declared[1:])}, not one image of a line of text")
    is_last = declared[1] not in (1, 3) and declared[3] in (1, 3)
    channels, height, width = (declared[3], *declared[1:3]) if is_last else declared[1:]
    stated = stated.with_defaults(_PIXELS | {"channels": "L" if channels == 1 else "BGR"})
    rule = stated.section("keep_shape").values
    if "resize" in stated or "crop" in stated or rule.keys() - {"height", "widths", "pad_with"}:
        return stated
    rule = {"height": height or _LINE_HEIGHT, "widths": list(LINE_WIDTHS), **rule}
    if width:
        rule["widths"] = [width]
    if sizes:
        require(len({rows for rows, _ in sizes}) == 1, "a recogniser's sizes must all have the same height")
        rule |= {"height": sizes[0][0], "widths": [columns for _, columns in sizes]}
    return Config({**stated.values, "keep_shape": rule}, stated.where)


def read_alphabet(
    classes: int, labels: Config, metadata: Mapping[str, str], folder: Path, settings_file: str
) -> tuple[str, ...]:
    """The text of each of a recogniser's classes: a blank, the listed characters, and perhaps a space."""
    if file := labels_file(labels, "labels", folder):
        characters, source = _lines(read_text(file, newline="")), file.name
    elif "labels" in labels:
        expected = "a list of characters in quotes, or the name of a text file with one on each line"
        characters, source = labels.get("labels", [""], _is_alphabet, expected), labels.where
    elif "character" in metadata:
        characters, source = _lines(metadata["character"]), "its metadata"
    else:
        raise ModelError(
            f'its alphabet is missing: in {settings_file}, set "labels" to the name of the dictionary that it was '
            f"trained with, a text file beside the model with one of its {classes - 2:,} or {classes - 1:,} "
            "characters on each line"
        )
    if len(characters) == classes and characters[0] in ("", "blank", "<blank>"):
        characters = characters[1:]
    require(
        classes - len(characters) in (1, 2),
        f"{source} lists {len(characters):,} characters, but the model's {classes:,} classes need {classes - 1:,} "
        f"after the blank, or {classes - 2:,} if the last class is a space: "
        f'in {settings_file}, set "labels" to the dictionary that it was trained with',
    )
    return ("", *characters, " ")[:classes]


def _is_alphabet(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def _lines(text: str) -> list[str]:
    """Only a newline ends a line, and nothing is stripped: spaces and Unicode's separators may be characters."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")
