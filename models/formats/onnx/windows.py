"""Converters for the ONNX operators that slide a window over an image."""

from dataclasses import replace
from functools import wraps
from typing import Any, Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.engine.window import Window
from convserve.models.families.padding import same_padding, split_padding
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import Ints, floats, image_size, integers, pair
from convserve.models.formats.importer.program import Constant
from convserve.models.formats.importer.translate import Converter

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def also_1d(converter: Converter) -> Converter:
    """Lets a 2-D converter take a sequence as an image of one row, as ECA's channel attention needs."""

    @wraps(converter)
    def convert(b: Builder, x: Value, *weights: Constant | None, **attributes: Any) -> Any:
        if len(x.shape) != 3:
            return converter(b, x, *weights, **attributes)
        for name in attributes.keys() & {"dilations", "kernel_shape", "strides"}:
            attributes[name] = [1, *attributes[name]]
        for name in attributes.keys() & {"pads", "output_padding"}:
            attributes[name] = [width for along in attributes[name] for width in (0, along)]
        if attributes.get("output_shape"):
            attributes["output_shape"] = [1, attributes["output_shape"][-1]]
        row = b.view(x, (*x.shape[:2], 1, x.shape[2]))
        y = converter(
            b, row, *(w[:, :, None] if w is not None and w.ndim == 3 else w for w in weights), **attributes
        )
        return b.view(y, (*y.shape[:2], y.shape[3]))

    return convert


def _window(x: Value, size: Ints, strides: Ints, pads: Ints, dilations: Ints, auto_pad: AutoPad) -> Window:
    image = image_size(x)
    window = Window(pair(size), pair(strides), dilation=pair(dilations))
    if auto_pad in ("NOTSET", ""):
        return replace(window, padding=(*pair(pads[:2]), *pair(pads[2:])))
    require(not any(pads), "it has both pads and auto_pad")
    if auto_pad == "VALID":
        return window
    return replace(window, padding=same_padding(image, window, auto_pad == "SAME_LOWER"))


def conv(
    b: Builder,
    x: Value,
    weight: Constant,
    bias: Constant | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (1, 1),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (0, 0, 0, 0),
    strides: Ints = (1, 1),
) -> Value:
    window = _window(x, kernel_shape or weight.shape[2:], strides, pads, dilations, auto_pad)
    return b.apply(ops.Conv(floats(weight), None if bias is None else floats(bias), window, group), x)


def conv_transpose(
    b: Builder,
    x: Value,
    weight: Constant,
    bias: Constant | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (1, 1),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (0, 0),
    output_shape: Ints = (),
    pads: Ints = (0, 0, 0, 0),
    strides: Ints = (1, 1),
) -> Value:
    window = _window(x, kernel_shape or weight.shape[2:], strides, pads, dilations, auto_pad)
    op = ops.ConvTranspose(floats(weight), None if bias is None else floats(bias), window, group)
    op = replace(op, output_padding=pair(output_padding))
    if output_shape or auto_pad.startswith("SAME"):
        op = replace(op, window=replace(window, padding=(0, 0, 0, 0)))
        full = np.array(op.output_shape(x.shape)[2:])
        excess = full - (pair(output_shape[-2:]) if output_shape else np.multiply(x.shape[2:], strides))
        require(bool(output_shape) or excess.min() >= 0, "its auto_pad needs a kernel as large as the stride")
        padding = split_padding(integers(np.maximum(excess, 0)), auto_pad != "SAME_UPPER")
        extra = pair(integers(op.output_padding - np.minimum(excess, 0)))
        op = replace(op, window=replace(window, padding=padding), output_padding=extra)
    return b.apply(op, x)


def pool(
    kind: Literal["Max", "Avg"],
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    storage_order: int = 0,  # of the indices, which we don't compute
    strides: Ints = (1, 1),
) -> Value:
    window = _window(x, kernel_shape, strides, pads, dilations, auto_pad)
    overhangs = bool(ceil_mode) and window.positions(*image_size(x), True) != window.positions(*image_size(x))
    require(not (overhangs and auto_pad == "VALID"), "runtimes disagree on ceil_mode with auto_pad=VALID")
    return b.pool(x, ops.Pool(kind, window, overhangs, bool(count_include_pad)))


def global_pool(kind: Literal["Max", "Avg"], b: Builder, x: Value) -> Value:
    return b.reduce(kind, x, range(2, len(x.shape)), keep=True)
