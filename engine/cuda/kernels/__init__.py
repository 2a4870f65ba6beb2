"""The kernels. Each `.cu` file has a Python launcher, usually of the same name, which lists candidate launches.

Activations are channels-last (vectors.cuh), and the tensor-core kernels are built from tiles.cuh. The terms are:

chunk    eight channels of one pixel, which is 16 bytes in fp16: the unit of loads and stores
pitch    the number of chunks in a pixel
spacing  the stride between pixels, in chunks. It exceeds the pitch in a view
line     a row of an image. "Row" is kept for a row of a matrix, which in a convolution is one output pixel
tap      one position in a filter
slab     32 output channels
run      the input channels that one mma consumes: 16 in fp16, 32 in int8
step     one iteration of a GEMM's main loop over K
sums     accumulators
held     kept in registers

`config.cuh` is not a file: `Kernel.source` replaces it with the launcher's compile-time constants and types.
"""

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
