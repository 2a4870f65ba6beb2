"""Tells a Hugging Face id from a path, without importing the hub's client."""

import os
import re

from convserve.models.sources.weights import PICKLE_SUFFIXES

MODEL_SUFFIXES = (
    ".safetensors",
    ".onnx",
    ".pdmodel",
    ".pdiparams",
    ".json",
    ".yaml",
    ".yml",
    *PICKLE_SUFFIXES,
)
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)


def hub_id(source: str | os.PathLike[str]) -> re.Match[str] | None:
    """`owner/name` is a hub id, unless it exists here or is named like a model file."""
    if not isinstance(source, str) or os.path.lexists(source) or source.lower().endswith(MODEL_SUFFIXES):
        return None
    return _HUB_ID.fullmatch(source)
