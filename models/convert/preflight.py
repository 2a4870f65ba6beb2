"""Refuses what a source's configuration already rules out, before torch is imported or any weights are downloaded."""

import os
from pathlib import Path

from convserve.engine.errors import require
from convserve.models.checkpoint import InputSize, require_channels
from convserve.models.convert.tags import read_tags
from convserve.models.formats.labels import read_labels_file
from convserve.models.formats.readers import open_model_files
from convserve.models.formats.transformers_classes import (
    channels_of,
    class_name_in,
    has_labels,
    has_text_tower,
    require_convertible,
)
from convserve.models.sources.config import Config


def check_configuration(
    source: str, arch: str | None, input_size: InputSize | None, labels: Path | None, template: str | None
) -> None:
    """Raises ModelError if `read_original`, with these arguments, is sure to."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (never raises)
    has_config = path.suffix.lower() in (".json", ".safetensors") and path.with_name("config.json").exists()
    config = Config({}, "")
    if not arch and (has_config or not path.is_file()):
        model_files = open_model_files(source)
        config = Config.read(model_files.fetch("config.json"))
        if "model_type" in config and "architecture" not in config:
            require_convertible(model_files, config, input_size[1:] if input_size else None)
            require_channels(input_size, channels_of(config))
            if labels and not read_tags(config, labels, template):
                _check_labels(config, labels)
    require(
        template is None or (labels is not None and has_text_tower(config)),
        "--template goes with --labels, for a model such as CLIP or SigLIP",
    )


def _check_labels(config: Config, labels: Path) -> None:
    require(has_labels(class_name_in(config)), "it has no classifier, so it takes no --labels")
    if classes := len(config.section("id2label").values):
        read_labels_file(labels, classes)
