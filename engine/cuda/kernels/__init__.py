"""The kernels. Each `.cu` file has a launcher, mostly like-named, which offers the ways it could compute a span."""

from convserve.engine.cuda.kernels import (
    batch_norm,
    bottleneck,
    constant,
    depthwise,
    elementwise,
    gather,
    global_pool,
    ingest,
    interpolate,
    inverted_residual,
    normalize,
    pool,
    products,
    resnet_unit,
    selections,
    stem,
)

LAUNCHERS = (
    resnet_unit.launches,
    depthwise.launches,
    stem.launches,
    bottleneck.launches,
    inverted_residual.launches,
    products.launches,
    selections.launches,
    pool.launches,
    global_pool.launches,
    elementwise.launches,
    normalize.launches,
    batch_norm.launches,
    interpolate.launches,
    gather.launches,
    constant.launches,
    ingest.launches,
)
