"""The kernels. Each `.cu` file has a like-named launcher, which offers the ways it could compute a span."""

from convserve.engine.cuda.kernels import (
    bottleneck,
    depthwise,
    elementwise,
    gather,
    global_pool,
    ingest,
    interpolate,
    inverted_residual,
    normalize,
    pool,
    resnet_unit,
    stem,
)

LAUNCHERS = (
    resnet_unit.launches,
    depthwise.launches,
    stem.launches,
    bottleneck.launches,
    inverted_residual.launches,
    pool.launches,
    global_pool.launches,
    elementwise.launches,
    normalize.launches,
    interpolate.launches,
    gather.launches,
    ingest.launches,
)
