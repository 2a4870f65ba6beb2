"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from convserve.engine.errors import ModelError

Pair = tuple[int, int]
"""Height, then width."""

Padding = tuple[int, int, int, int]
"""Top, left, bottom, right."""


@dataclass(frozen=True)
class Window:
    """How a filter of `size` taps slides over an image."""

    size: Pair
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)

    def __post_init__(self) -> None:
        if min(*self.size, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            raise ModelError(
                f"sizes, strides and dilations must be positive and padding not negative: {self}"
            )

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def span(self) -> Pair:
        """The filter's extent in pixels, including the gaps of its dilation."""
        return (self.size[0] - 1) * self.dilation[0] + 1, (self.size[1] - 1) * self.dilation[1] + 1

    def under(self, tap: Sequence[int], positions: Sequence[int]) -> tuple[range, ...]:
        """The lines and columns of the padded image that one filter tap reads, for an output of size `positions`."""
        axes = zip(tap, positions, self.stride, self.dilation, strict=True)
        return tuple(range(at * gap, at * gap + (n - 1) * step + 1, step) for at, n, step, gap in axes)

    def positions(self, height: int, width: int, ceil_mode: bool = False) -> Pair:
        """The output size. `ceil_mode` keeps a last, overhanging window, unless it starts past the image."""

        def along(axis: int, length: int) -> int:
            before, after, stride = self.padding[axis], self.padding[axis + 2], self.stride[axis]
            travel = length + before + after - self.span[axis]
            if not ceil_mode:
                return travel // stride + 1
            last = -(-travel // stride)
            return last if last * stride >= length + before else last + 1

        return along(0, height), along(1, width)
