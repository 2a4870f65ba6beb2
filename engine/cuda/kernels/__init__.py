"""The kernels. Each `.cu` file has a launcher, mostly like-named, which offers the ways it could compute a span."""

from collections.abc import Iterator

from convserve.engine.cuda.kernels import (
    batch_norm,
    bottleneck,
    constant,
    depthwise,
    elementwise,
    gather,
    global_pool,
    gradients,
    ingest,
    interpolate,
    inverted_residual,
    normalize,
    pool,
    products,
    resnet_unit,
    resnet_unit_fp32,
    resnet_unit_tma,
    selections,
    stem,
    yolo_head,
)
from convserve.engine.cuda.launch import Launch, Span, Spec

_ANY_TYPE = (
    selections.launches,
    yolo_head.launches,
    pool.launches,
    global_pool.launches,
    elementwise.launches,
    normalize.launches,
    interpolate.launches,
    gather.launches,
    constant.launches,
    ingest.launches,
)
_INT8 = (resnet_unit.launches, resnet_unit_tma.launches, stem.launches, bottleneck.launches)
"""The fp16 kernels that can also read or write bytes."""
_FP16 = (
    *_INT8,
    depthwise.launches,
    inverted_residual.launches,
    products.launches,
    batch_norm.launches,
    gradients.launches,
)
_FP32 = (resnet_unit_fp32.launches, products.fp32_launches)


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    """Every way to compute a span in one launch."""
    quantized = any(value.quantization for node in span for value in (*node.inputs, node.output))
    # Some fp16 kernels always write fp32, such as those of moments and of a filter's gradient.
    widened = span[0].output.dtype == "float32" and span[0].op.dtype != "float32"
    typed = _FP32 if widened else _INT8 if quantized else _FP16
    for launcher in (*typed, *_ANY_TYPE):
        yield from launcher(span, spec)
