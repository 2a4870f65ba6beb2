"""Input sizes other than a model's own: by the settings `keep_shape` and `sizes`, or one that a caller forces."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from math import prod
from typing import get_args

from convserve.engine.errors import ModelError, require
from convserve.engine.sharing import share_weights
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.formats.importer.program import Program
from convserve.models.images.keep_shape import KeepShape, PadWith, Rounding
from convserve.models.sources.config import Config

log = logging.getLogger(__name__)

MAX_SIZES = 8
"""Each size must be tuned and checked at every batch size, and more sizes mean emptier batches."""


def read_keep_shape(settings: Config) -> KeepShape | None:
    """The rule in the `keep_shape` setting, if there is one."""
    if "keep_shape" not in settings:
        return None
    rule = Config(settings.section("keep_shape").values, f"{settings.where}'s keep_shape")
    known = [field.name for field in fields(KeepShape)]
    if unknown := [key for key in rule.values if key not in known]:
        raise ModelError(f"{rule.where} has no setting {unknown[0]!r}: there are {', '.join(known)}")
    scales = [key for key in ("shorter", "min_shorter", "inside", "nearest", "height") if key in rule]
    require(len(scales) < 2, f"{rule.where} has {' and '.join(scales)}, but only one can give the scale")
    require(
        ("height" in rule) == ("widths" in rule), f"{rule.where} needs both height and widths, or neither"
    )
    keep_shape = KeepShape(
        shorter=rule.count("shorter", 0) or None,
        min_shorter=rule.count("min_shorter", 0) or None,
        longer=rule.count("longer", 0) or None,
        inside=rule.sides("inside") if "inside" in rule else None,
        nearest=rule.sides("nearest") if "nearest" in rule else None,
        height=rule.count("height", 0) or None,
        widths=tuple(sorted(rule.counts("widths", (), any_length=True))),
        shrink_to=rule.count("shrink_to", 0) or None,
        strip_ratio=rule.count("strip_ratio", 0) or None,
        round=rule.choice("round", "down", get_args(Rounding)),
        multiple=rule.count("multiple", 1),
        pad_to=rule.sides("pad_to")
        if isinstance(rule.values.get("pad_to"), list)
        else rule.count("pad_to", 1),
        min_padding=rule.count("min_padding", 0) if rule.values.get("min_padding") else 0,
        pad_with=rule.choice("pad_with", "mean", get_args(PadWith)),
        centered=rule.flag("centered", False),
        max_pixels=rule.count("max_pixels", 0) or None,
    )
    if prod(keep_shape.usual_size) > keep_shape.max_input_pixels:
        rule.refuse("max_pixels", f"enough for a usual photo's input, which is {list(keep_shape.usual_size)}")
    return keep_shape


def read_sizes(settings: Config) -> list[Pair]:
    """The distinct sizes in the `sizes` setting, in order. A single number is a square's side."""
    expected = f"a list of at most {MAX_SIZES} sizes, such as [[384, 640], [640, 384], 640]"
    listed: list[object] = settings.get(
        "sizes", [], lambda value: isinstance(value, list) and 0 < len(value) <= MAX_SIZES, expected
    )
    if len(listed) == 2 and not any(isinstance(size, list) for size in listed):
        settings.refuse("sizes", f"clear: write [{listed}] for one size, or [height, width] for each of two")
    sizes = []
    for size in listed:
        one = Config(
            {"a size": size if isinstance(size, list) else [size, size]}, f"{settings.where}'s sizes"
        )
        height, width = one.counts("a size", (1, 1))
        sizes.append((height, width))
    return list(dict.fromkeys(sizes))


def at_sizes(program: Program, sizes: Sequence[Pair], read: Callable[[InputSize], Checkpoint]) -> Checkpoint:
    """The checkpoint that `read` gives at the first size, with its graphs at the others."""
    require_sizes(program, sizes, "sizes")
    channels = program.inputs[0].sizes[1]

    def read_at(size: Pair) -> Checkpoint:
        try:
            return read((channels or 3, *size))
        except ModelError as error:
            raise ModelError(
                f"it cannot be resized to {list(size)}, as sizes in its settings asks: {error}"
            ) from None

    return join_sizes(read_at(sizes[0]), map(read_at, sizes[1:]))


def open_sides(program: Program) -> int:
    """How many of the input's height and width the file leaves open. 0 unless it takes one image."""
    match [declared.sizes for declared in program.inputs]:
        case [[_, _, height, width]]:
            return [height, width].count(None)
    return 0


def require_sizes(program: Program, sizes: Iterable[Pair], setting: str) -> None:
    """Raises ModelError unless the file's input may have each of these sizes, which `setting` asks for."""
    shapes = [declared.sizes[1:] for declared in program.inputs]
    require(
        [len(shape) for shape in shapes] == [3],
        f"its settings give {setting}, but it does not take one image",
    )
    fixed = shapes[0][1:]
    for size in sizes:
        require(
            all(side in (None, wanted) for side, wanted in zip(fixed, size, strict=True)),
            f"it cannot be resized to {list(size)}, as {setting} in its settings asks: the file fixes its input at "
            f"[{', '.join(str(side or '?') for side in fixed)}]. Export it with a dynamic height and width "
            f"(dynamic=True for Ultralytics, dynamic_shapes for torch.onnx.export), or remove {setting}",
        )


def join_sizes(first: Checkpoint, others: Iterable[Checkpoint]) -> Checkpoint:
    """One checkpoint that takes several input sizes, from the same model read at each."""
    if first.preprocessing is None:
        raise ModelError(f"several input sizes are for photos, and {first.why_no_images}")
    by_size = {first.preprocessing.size: first}
    for other in others:
        require_same_length(first, other)
        height, width = other.size
        by_size[height, width] = replace(other, graph=share_weights([first.graph, other.graph])[1])
    sizes = list(by_size)
    rule = first.preprocessing.keep_shape
    chooses_size = rule and {(rule.height, width) for width in rule.widths} == set(sizes)
    preprocessing = replace(
        first.preprocessing, sizes=tuple(sizes), keep_shape=rule if chooses_size else None
    )
    return replace(
        first,
        preprocessing=preprocessing,
        read_at=lambda size: by_size.get(size) or first.at(size),
        own_size=sizes[0],
    )


def require_same_length(first: Checkpoint, other: Checkpoint) -> None:
    """Raises ModelError if a model's classes, values or embedding are not as many at another input size."""
    require(
        _vector_length(other) == _vector_length(first),
        f"it cannot be resized to {list(other.size)}: "
        f"it then gives {_vector_length(other)} values, not {_vector_length(first)}",
    )


def _vector_length(checkpoint: Checkpoint) -> int:
    """The length of a vector output, which must be the same at every input size. 0 for other kinds of output."""
    spatial = checkpoint.task in ("detection", "segmentation", "image", "text")
    return 0 if spatial else prod(checkpoint.graph.outputs[checkpoint.main_output].shape)


def warn_if_resized(name: str, checkpoint: Checkpoint) -> None:
    """Warns if --input-size, which applies to every model of a server, has replaced this model's own size."""
    size = checkpoint.size
    if checkpoint.own_size and checkpoint.own_size != size:
        log.warning(
            "--input-size applies to every model, so %s runs at %dx%d in place of its own %dx%d, which can ruin "
            'its answers. If the flag was meant for another model, drop it, and put "size" or "sizes" in that '
            "model's NAME.convserve.json",
            name,
            *size,
            *checkpoint.own_size,
        )
