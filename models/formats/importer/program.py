"""An exported file's contents, in terms that every format shares."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from convserve.engine.cut import OPEN
from convserve.engine.errors import ModelError, require
from convserve.engine.ops import Shape
from convserve.models.checkpoint import InputSize, Tail
from convserve.models.tensors import Signature

Constant = np.ndarray
OPEN_BATCH = (1, 13)
"""The batch sizes at which a program is checked, if its file leaves the batch open."""
READ_AS_FLOATS = ("float", "uint8")
"""The types of input that our graph computes with. Only the host reads any other."""


@dataclass(frozen=True)
class OpCall:
    """One use of an operator, whose `type` is the format's own. A tensor named "" is an omitted optional one."""

    name: str
    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]

    @property
    def reads(self) -> set[str]:
        """The call's inputs, and whatever its branches read, if it is an If."""
        branches = [value for value in self.attributes.values() if isinstance(value, Program)]
        return set(self.inputs).union(*(inner.reads for branch in branches for inner in branch.calls))


def needed_calls(
    calls: Sequence[OpCall], tensors: Iterable[str], given: Collection[str] = ()
) -> list[OpCall]:
    """The calls that compute these tensors, if the `given` ones are known already."""
    wanted, needed = set(tensors), []
    for call in reversed(calls):
        if any(name and name in wanted and name not in given for name in call.outputs):
            wanted.update(call.reads)
            needed.append(call)
    return needed[::-1]


@dataclass(frozen=True)
class Input:
    name: str
    tensor: str
    sizes: Sequence[int | None]
    """The batch first. None is a size that the file leaves open."""
    type: str = "float"
    """Either "float", or "uint8" for bytes that are only moved until they become floats. Or else what it is."""
    has_batch: bool = True
    """False for a scalar, or another input that all the samples share. `sizes` then gets a leading 1."""
    layout: Literal["as is", "channels last", "one image"] = "as is"
    """How the file's own input differs from `sizes`. One image is [channels, height, width], with no batch axis."""


@dataclass(frozen=True)
class Program:
    inputs: Sequence[Input]
    constants: Mapping[str, Constant]
    calls: Sequence[OpCall]
    outputs: Mapping[str, str]
    """The tensor behind each output's name."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    tail: Tail | None = None
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """For constants that are stored in a separate file, each one's name in that file."""
    declared: Signature | None = None
    """The types and shapes that the file gives its inputs and outputs, if they may be other than float32."""

    def batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes to check the program at: the file's fixed size, or two samples of a dynamic one."""
        require(bool(self.inputs), "the model has no input")
        for declared in self.inputs:
            require(bool(declared.sizes), f"input {declared.name} is a scalar, and has no batch axis")
        fixed = {size for each in self.inputs if each.has_batch and (size := each.sizes[0]) is not None}
        require(
            len(fixed) < 2, f"the inputs' first axes have sizes {sorted(fixed)}, so they are not one batch"
        )
        return tuple(fixed) or OPEN_BATCH

    def input_shapes(
        self, size: InputSize | None, default: InputSize | None, may_stay_open: bool = False
    ) -> list[Shape]:
        """Each input's shape for one sample. `size`, or else `default`, fills in an image's dynamic sizes.

        Those of any other input are `OPEN`, and so may an image's be if it takes no photos.
        """
        shapes = [_input_shape(declared, size or default, may_stay_open) for declared in self.inputs]
        if size and (1, *size) not in shapes:
            fixed = " and ".join(",".join(map(str, shape[1:])) for shape in shapes)
            raise ModelError(
                f"the input size is {','.join(map(str, size))}, but the file fixes it at {fixed}"
            )
        return shapes


def _input_shape(declared: Input, size: InputSize | None, may_stay_open: bool) -> Shape:
    sizes = declared.sizes[1:]
    is_image = declared.type in READ_AS_FLOATS and len(sizes) == 3
    if is_image and size:
        sizes = [known or given for known, given in zip(sizes, size, strict=True)]
    if is_image and None in sizes and not may_stay_open:
        shown = ", ".join(str(known or "?") for known in sizes)
        example = ",".join(str(known or usual) for known, usual in zip(sizes, (3, 224, 224), strict=False))
        raise ModelError(
            f"input {declared.name} has shape [batch, {shown}], with sizes left open: "
            f"give them, as in --input-size {example}"
        )
    return 1, *(known or OPEN for known in sizes)
