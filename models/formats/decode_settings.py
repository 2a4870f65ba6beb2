"""Reads the settings that say how an image file becomes 8-bit RGB. No training library records them."""

from dataclasses import replace
from typing import get_args

from convserve.models.images.decoding import Transparency
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import Folder, ModelFiles

DECODE_SETTINGS = ("bit_depth", "transparency")


def with_decode_settings(recipe: Preprocessing, config: Config, place: str) -> Preprocessing:
    """The preprocessing with the `DECODE_SETTINGS` of `config`. Errors tell the user to set them in `place`."""
    return replace(
        recipe,
        bit_depth=config.choice("bit_depth", None, range(8, 17)),
        transparency=config.choice("transparency", "white", get_args(Transparency)),
        settings_place=place,
    )


def stated_decode_settings(config: Config) -> dict[str, object]:
    """Those of the `DECODE_SETTINGS` that `config` gives, to carry into a settings file."""
    return {key: config.values[key] for key in DECODE_SETTINGS if key in config}


def place_in(model_files: ModelFiles, config: Config) -> str:
    """Describes where the user can edit `config`: one of the model's files, or `pretrained_cfg` in config.json."""
    place = '"pretrained_cfg" in config.json' if config.where == "pretrained_cfg" else config.where
    if isinstance(model_files, Folder):
        return place
    return f"{place}, in a folder to which you have downloaded the model, and load that folder"
