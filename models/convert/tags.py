"""`Tags`: the labels and the template of a zero-shot classifier. Reading them imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from convserve.engine.errors import ModelError, require
from convserve.models.formats.label_files import read_names
from convserve.models.formats.labels import read_labels_file
from convserve.models.formats.transformers_classes import has_text_tower
from convserve.models.sources.config import Config

TEMPLATE = "This is a photo of {}."
"""The default of transformers' zero-shot pipeline."""


@dataclass(frozen=True)
class Tags:
    labels: tuple[str, ...]
    template: str
    scores: str
    """`sigmoid` for SigLIP, which scores each label alone, and `softmax` for the others."""

    @property
    def sentences(self) -> list[str]:
        return [self.template.replace("{}", label) for label in self.labels]


def read_tags(config: Config, labels: Path | None, template: str | None) -> Tags | None:
    """What `--labels` and `--template` ask of a model with a text tower. None for any other, or without labels."""
    if not (labels and has_text_tower(config)):
        return None
    template = TEMPLATE if template is None else template
    require("{}" in template, f"--template is {template!r}, which has no {{}} for the label")
    names = read_names(labels)
    if not (names and isinstance(names, list | dict)):
        raise ModelError(f"{labels.name} lists no labels")
    scores = "sigmoid" if "siglip" in config.text("model_type") else "softmax"
    require(
        len(names) > 1 or scores == "sigmoid",
        f"{labels.name} has one label, and this model scores labels against each other: add what else a photo may be",
    )
    return Tags(read_labels_file(labels, len(names)), template, scores)
