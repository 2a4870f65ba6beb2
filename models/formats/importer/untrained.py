"""Ops whose weights are computed from shapes and not trained, so a summary counts no parameters for them."""

from convserve.engine.ops import Array, LayerNorm, Linear


class Resample(Linear):
    """A resize or an adaptive pool along the last axis, as a matrix."""

    @property
    def parameters(self) -> tuple[Array, ...]:
        return ()


class Standardize(LayerNorm):
    """A layer norm whose scale is all ones."""

    type = "LayerNorm"

    @property
    def parameters(self) -> tuple[Array, ...]:
        return () if self.bias is None else (self.bias,)
