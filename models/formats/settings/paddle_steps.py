"""The preprocessing steps in an inference.yml, as far as PaddleClas and PaddleOCR write them alike."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from convserve.models.sources.config import Config

_NO_EFFECT = (
    "return_numpy",
    "to_np",
    "channel_first",
    "order",
    "output_fp16",
    "channel_num",
    "size",
    "backend",
)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class UnsupportedStep(Exception):
    """A preprocessing step that is valid, but that we don't reproduce."""


def section_of(file: Config, section: Config) -> Config:
    """The section, under a name that tells an error's reader which file it is in."""
    return Config(section.values, f"{section.where} of {file.where}")


def read_steps(
    file: Config, order: Sequence[str], required: str, skipped: Collection[str] = ()
) -> dict[str, Config]:
    """The steps by name. They must be some of `order`, in that order, apart from the `skipped`."""

    def named(value: object) -> bool:
        return isinstance(value, list) and all(isinstance(step, dict) and len(step) == 1 for step in value)

    section = section_of(file, file.section("PreProcess"))
    listed: list[dict[str, Any]] = section.get("transform_ops", [], named, "a list of named steps")
    listed = [step for step in listed if step.keys().isdisjoint(skipped)]
    names = [name for step in listed for name in step]
    for name in names:
        if name not in order:
            raise UnsupportedStep(f"the step {name}")
    if names != [name for name in order if name in names] or required not in names:
        raise UnsupportedStep(f"the steps {names}")
    return {
        name: section_of(file, Config(step, file.where).section(name)) for step in listed for name in step
    }


def normalization(step: Config | None) -> dict[str, Any]:
    """Our `mean` and `std` for a NormalizeImage, which computes (pixel × scale - mean) / std, or for none."""
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    scale = 1.0
    if step:
        mean, std, scale = (
            step.numbers("mean", _IMAGENET_MEAN),
            step.numbers("std", _IMAGENET_STD),
            _scale(step),
        )
    return {
        key: [value / (255 * scale) for value in values] for key, values in (("mean", mean), ("std", std))
    }


def require_all_read(steps: Mapping[str, Config]) -> None:
    """Raises UnsupportedStep for a key that may change the pixels, and that nothing has read."""
    for name, step in steps.items():
        step.ignore(*_NO_EFFECT)
        if step.unread:
            raise UnsupportedStep(f"{step.unread[0]} in {name}")


def _scale(step: Config) -> float:
    """The factor on pixels: a number, or a quotient such as "1.0/255.0", which PaddleClas hands to `eval`."""
    if not isinstance(text := step.values.get("scale"), str):
        return step.positive("scale", 1 / 255)
    step.ignore("scale")
    numerator, _, denominator = text.partition("/")
    try:
        scale = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        step.refuse("scale", "a number or a quotient of two")
    return Config({"scale": scale}, step.where).positive("scale", 1)
