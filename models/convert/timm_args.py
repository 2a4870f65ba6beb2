"""Reads the arguments that timm's train.py records: as `args` in each checkpoint, and as args.yaml beside them.

A pickled model's `pretrained_cfg` is not used: it describes the weights that training started from.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import timm.data
import yaml
from timm.layers import to_2tuple

from convserve.models.convert.from_timm import preprocessing_in
from convserve.models.convert.original import as_model_error
from convserve.models.convert.training import script_arguments
from convserve.models.sources.config import Config

_TRANSFORM_KEYS = ("crop_pct", "interpolation", "mean", "std")
"""train.py records all of these keys, and leaves one empty if it used the pretrained weights' value."""
_SIZE_KEYS = ("input_size", "img_size")


@dataclass(frozen=True)
class TrainingRun:
    """One run of train.py."""

    args: Mapping[str, Any]
    where: str

    @property
    def model(self) -> str:
        """The model's name, with any pretrained tag. A hub id under timm/ counts as such a name."""
        return re.sub("^hf[-_]hub:timm/", "", str(self.args["model"]))

    def trained(self, name: str) -> bool:
        """Whether it trained this architecture, whatever the tags."""
        return self.model.partition(".")[0] == name.partition(".")[0]

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The arguments of `timm.create_model` that change the outputs but cannot be read from the weights."""
        stated = {"global_pool": self.args.get("gp"), "bn_eps": self.args.get("bn_eps")}
        further = Config(self.args, self.where).section("model_kwargs").values
        return {key: value for key, value in stated.items() if value is not None} | dict(further)

    @property
    def is_multilabel(self) -> bool:
        return self.args.get("task") == "multilabel"

    def preprocessing(self, name: str) -> Config | None:
        """The run's validation preprocessing as a `pretrained_cfg`, or None if the arguments don't determine it."""
        if self.args.get("naflex_loader"):  # each photo keeps its own shape
            return None
        args = dict(self.args)
        if not any(map(args.get, _SIZE_KEYS)) and (size := self.model_arguments.get("img_size")):
            args["input_size"] = [args.get("in_chans") or 3, *to_2tuple(size)]
        stated = all(map(args.get, _TRANSFORM_KEYS)) and any(map(args.get, _SIZE_KEYS))
        # A script with --apex-amp is from before timm 0.8, when a name meant other weights and other preprocessing.
        if not stated and ("apex_amp" in self.args or not self.trained(name)):
            return None
        with as_model_error(f"timm cannot make sense of {self.where}"):
            defaults = {} if stated else timm.models.get_pretrained_cfg(self.model).to_dict()
            resolved = timm.data.resolve_data_config(args, defaults)
        # The script gives its validation loader no crop mode, so the pretrained weights' does not apply.
        resolved["crop_mode"] = self.args.get("crop_mode") or "center"
        return Config(preprocessing_in(resolved), self.where)


def find_run(saved: Any, path: Path, name: str) -> TrainingRun | None:
    """The run that wrote the checkpoint at `path`, whose architecture is `name`."""
    if (args := script_arguments(saved)) is not None:
        return _as_run(args, "the arguments that timm's train.py saved in it")
    if not (beside := path.with_name("args.yaml")).is_file():
        return None
    with as_model_error("the args.yaml beside it cannot be read"):
        run = _as_run(yaml.safe_load(beside.read_bytes()), "the args.yaml of timm's train.py beside it")
    return run if run and run.trained(name) else None


def _as_run(args: object, where: str) -> TrainingRun | None:
    """The run that these arguments describe, or None if they are another script's."""
    if not isinstance(args, Mapping) or not all(key in args for key in ("model", *_TRANSFORM_KEYS)):
        return None
    return TrainingRun(args, where)
