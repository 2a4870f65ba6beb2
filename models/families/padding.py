"""TensorFlow's SAME padding, which ONNX, Paddle and timm's `tf_` models also use."""

from collections.abc import Sequence

from convserve.engine.window import Padding, Pair, Window


def same_padding(size: Pair, window: Window, odd_pixel_first: bool = False) -> Padding:
    """The padding with which the output has ceil(size / stride) positions."""
    totals = [
        max((-(-length // stride) - 1) * stride + span - length, 0)
        for length, stride, span in zip(size, window.stride, window.span, strict=True)
    ]
    return split_padding(totals, odd_pixel_first)


def split_padding(totals: Sequence[int], odd_pixel_first: bool) -> Padding:
    top, left = ((total + odd_pixel_first) // 2 for total in totals)
    return top, left, totals[0] - top, totals[1] - left
