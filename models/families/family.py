"""What the timm reader needs of a family. Each row of the architecture table is an instance."""

from typing import Protocol, Self

from convserve.engine.graph import Value
from convserve.models.config import Config
from convserve.models.families.layers import Module


class Family(Protocol):
    @property
    def first_conv(self) -> str:
        """The layer whose weight tells the number of input channels."""

    def customized(self, args: Config) -> Self:
        """With a checkpoint's `model_args` applied. The reader refuses those that this leaves unread."""

    def build(self, net: Module, x: Value, pool: str) -> Value:
        """Records the network, with the given global pool, and returns its logits."""
