"""Ops that a task appends to a network (top-k, best boxes, argmax), so that less data is copied off the device.

They are deterministic: among equal scores, the lower index ranks first. A NaN or infinite score, as an overflow leaves,
is never silently dropped. It marks its own sample's result as invalid, and affects no other sample.
"""

from dataclasses import dataclass
from math import prod
from typing import Literal

from convserve.engine.errors import require
from convserve.engine.ops import DType, Op, Shape

MAX_COUNT = 2048
"""The most rows that a ranking can have, because one thread block sorts them in shared memory."""
LEVELS = 200
INVALID_PIXEL = 255
"""The mask value of a pixel that has a NaN or infinite score."""


class Selection(Op):
    """An op whose result is discontinuous at ties, so two backends agree on it only if given identical inputs."""

    dtype: DType = "float32"
    reads_float32 = True


def _require_count(count: int, available: int) -> None:
    limit = min(available, MAX_COUNT)
    require(1 <= count <= limit, f"it can rank from 1 to {limit} rows, not {count}")


@dataclass(frozen=True)
class TopK(Selection):
    """The best classes of logits [1, classes], as rows of score and index. All are NaN if a logit is not finite."""

    count: int
    scores: Literal["softmax", "sigmoid", "none"] = "softmax"

    def output_shape(self, *inputs: Shape) -> Shape:
        require(len(inputs[0]) == 2, f"it takes logits [batch, classes], not {list(inputs[0])}")
        _require_count(self.count, inputs[0][1])
        return 1, self.count, 2


@dataclass(frozen=True)
class Candidates(Selection):
    """A detector's best boxes, as rows of the box's four numbers, its score, its class and its anchor.

    It takes boxes [1, 4, anchors], scores [1, classes, anchors] and optionally an objectness [1, 1, anchors],
    which multiplies each anchor's scores. If any score is not finite, all of the sample's rows are NaN.
    """

    count: int
    every_class: bool = False
    """Whether an anchor competes with each of its classes, and not only with its best."""

    def output_shape(self, *inputs: Shape) -> Shape:
        boxes, scores, *objectness = inputs
        anchors = boxes[-1]
        require(
            (boxes, scores[::2], len(scores)) == ((1, 4, anchors), (1, anchors), 3)
            and objectness in ([], [(1, 1, anchors)]),
            f"{[list(shape) for shape in inputs]} are not the boxes and scores of the same anchors",
        )
        require(not (objectness and self.every_class), "with an objectness, only the best class competes")
        require(anchors <= 2**24 and prod(scores) < 2**31, f"{anchors} anchors are too many to number")
        _require_count(self.count, anchors)
        return 1, self.count, 7


@dataclass(frozen=True)
class BestPerStep(Selection):
    """For scores [1, steps, classes], every step's best score and then every step's best class, as one flat row.

    A step's best score is NaN, and its class is arbitrary, if any of its scores is not finite.
    """

    def output_shape(self, *inputs: Shape) -> Shape:
        require(len(inputs[0]) == 3, f"it takes scores [batch, steps, classes], not {list(inputs[0])}")
        require(inputs[0][2] <= 2**24, f"{inputs[0][2]} classes are too many to number")
        return 1, 2 * inputs[0][1]


class Mask(Selection):
    """A selection that gives one byte per pixel. The result is flattened, so that a GPU stores it without padding."""

    dtype = "uint8"

    def output_shape(self, *inputs: Shape) -> Shape:
        require(len(inputs[0]) > 2, f"it takes [batch, channels, pixels...], not {list(inputs[0])}")
        return 1, prod(inputs[0][2:])


@dataclass(frozen=True)
class ArgMax(Mask):
    """Each pixel's best channel."""

    def output_shape(self, *inputs: Shape) -> Shape:
        shape = super().output_shape(*inputs)
        require(
            inputs[0][1] <= INVALID_PIXEL, f"a mask holds at most {INVALID_PIXEL} classes, not {inputs[0][1]}"
        )
        return shape


@dataclass(frozen=True)
class Levels(Mask):
    """Quantises each pixel's probability: counts the thresholds 0, 1 / LEVELS, 2 / LEVELS ... below 1 that it exceeds.

    So one run serves a batch whose requests ask for different thresholds.
    """

    scores: Literal["sigmoid", "none"] = "none"

    def output_shape(self, *inputs: Shape) -> Shape:
        shape = super().output_shape(*inputs)
        require(inputs[0][1] == 1, f"it takes one channel, not {inputs[0][1]}")
        return shape
