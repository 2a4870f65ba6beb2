"""A model as its own library runs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from convserve.engine.errors import ModelError
from convserve.engine.window import Pair


@dataclass(frozen=True)
class Original:
    network: torch.nn.Module
    """From a batch of images to a tensor, or to a tuple with one for each of `outputs`."""
    transform: Callable[[Image.Image], torch.Tensor] | None
    """The library's own preprocessing, from an RGB image to one sample. None at a size for which it has none."""
    settings: dict[str, Any]
    """What the settings file is to hold."""
    classes: int
    """0 for an embedding."""
    channels: int = 3
    outputs: Sequence[str] = ("logits",)

    @property
    def sizes(self) -> list[Pair]:
        """Each height and width that the network is to take."""
        return [(height, width) for height, width in self.settings.get("sizes") or [self.settings["size"]]]

    def labelled(self, labels: Sequence[str]) -> "Original":
        return replace(self, settings=self.settings | {"labels": labels})


@contextmanager
def blamed(failure: str) -> Iterator[None]:
    """Makes a ModelError of whatever a library raises, of which there are too many kinds to list."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise ModelError(
            f"{failure}: {' '.join(str(error).split())[:300] or type(error).__name__}"
        ) from error
