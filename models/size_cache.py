"""A model's backends by input size: those fixed at start-up, and a bounded cache of those planned on first use."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from convserve.engine.backend import Backend
from convserve.engine.errors import ModelError, require
from convserve.engine.forking import ForkSafeLock
from convserve.engine.graph import Graph
from convserve.engine.ops import Shape
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.decoding import ImageError
from convserve.models.images.keep_shape import MAX_INPUT_PIXELS

log = logging.getLogger(__name__)

MAX_SIZES = 16
MAX_BYTES = 1 << 30
"""Bounds the memory that the cached sizes hold beyond what they share. The newest size stays, however large."""
MAX_ATTENTION_SCORES = 2**29
"""Bounds a size that a client chooses. The CPU stores the scores, 2 GB at this limit, and it also checks a GPU."""
_NEWCOMERS = 1 / 4
"""The share of the cache that sizes used only once may take from those that have been used again."""

_may_plan = ContextVar("may_plan", default=True)


class Sized(NamedTuple):
    """A model at one input size."""

    checkpoint: Checkpoint
    graph: Graph
    """The checkpoint's graph with its task's extras, which is what the backend runs."""
    backend: Backend


class Batch(NamedTuple):
    """What a plan is made for."""

    size: Shape
    rows: int
    pictures: bool
    """False for tensors, which the runner splits if they exceed the backend's `max_batch_size`."""


class NotPlanned(Exception):
    """A batch needs a plan that has not been made, and its thread may not wait for one."""

    def __init__(self, batch: Batch, largest: int) -> None:
        super().__init__(batch, largest)
        self.batch = batch
        self.largest = largest
        """The largest batch of this size and kind that does have a plan, or 0."""


class UnsupportedSize(ImageError):
    """The network cannot run at the size that a photo or a tensor needs."""


def bounded_at(checkpoint: Checkpoint, size: Shape) -> Checkpoint:
    """`checkpoint.at`, for a size that a client chose. Raises ModelError if it would need too much memory."""
    recipe, (height, width) = checkpoint.preprocessing, size
    limit = max(MAX_INPUT_PIXELS, recipe.max_input_pixels if recipe else 0)
    require(height * width <= limit, f"that is over the limit of {limit:,} pixels")
    sized = checkpoint.at((height, width))
    # Attention within windows grows only as the area does, which is limited above.
    in_proportion = checkpoint.graph.attention_scores * height * width // prod(checkpoint.size)
    scores, limit = sized.graph.attention_scores, max(MAX_ATTENTION_SCORES, 2 * in_proportion)
    require(scores <= limit, f"its attention would compute {scores:,} scores, over the limit of {limit:,}")
    return sized


@contextmanager
def refusing_size(model_name: str, size: Shape) -> Iterator[None]:
    """Blames a ModelError on the input's size, for a model that is known to run at its first size."""
    try:
        yield
    except ModelError as error:
        raise UnsupportedSize(
            f"{model_name} cannot take an input of height {size[0]} and width {size[1]}: {error}"
        ) from None


@contextmanager
def without_planning() -> Iterator[None]:
    """Within this block, this thread's runs raise NotPlanned instead of making a plan."""
    token = _may_plan.set(False)
    try:
        yield
    finally:
        _may_plan.reset(token)


@dataclass(eq=False)
class _Entry:
    sized: Sized
    users: int = 0
    is_reused: bool = False
    can_grow: bool = True


class SizeCache:
    """Thread-safe. It plans one size at a time, with `open_size`, and never evicts a size that is in use.

    Sizes that were used only once go first, so a flood of new shapes leaves the usual ones in place.
    """

    def __init__(self, fixed: Mapping[Shape, Sized], open_size: Callable[[Shape], Sized]) -> None:
        self._fixed, self._open_size = fixed, open_size
        self._entries: dict[Shape, _Entry] = {}  # the least recently used first
        self._lock, self._planning = ForkSafeLock(), ForkSafeLock()

    @property
    def sizes(self) -> list[Shape]:
        with self._lock:
            return [*self._fixed, *self._entries]

    @contextmanager
    def use(self, batch: Batch) -> Iterator[Sized]:
        """The model at a batch's size, which stays open for the block. Raises NotPlanned, or `open_size`'s error."""
        if fixed := self._fixed.get(batch.size):
            yield fixed
            return
        entry = self._acquire(batch.size)
        if not entry and not _may_plan.get():
            raise NotPlanned(batch, largest=0)
        entry = entry or self._plan(batch.size)
        try:
            if not _may_plan.get():
                backend = entry.sized.backend
                largest = backend.largest_planned(batch.pictures)
                if largest < (batch.rows if batch.pictures else min(batch.rows, backend.max_batch_size)):
                    raise NotPlanned(batch, largest)
            yield entry.sized
        finally:
            self._release(entry)

    def grow(self, batch: Batch) -> None:
        """Makes the next larger plan on the way to this batch's, if its size is still in the cache."""
        if not (entry := self._acquire(batch.size)):
            return
        try:
            with self._planning:
                largest = entry.sized.backend.largest_planned(batch.pictures)
                if entry.can_grow and largest < min(batch.rows, entry.sized.backend.max_batch_size):
                    entry.sized.backend.make_plans(largest + 1, batch.pictures)
        except ModelError as error:
            entry.can_grow = False
            log.warning("batches of size %s stay small: %s", list(batch.size), error)
        finally:
            self._release(entry)

    def close(self) -> None:
        """Closes every backend, and the first one last, since the others share its weights."""
        for sized in (*(entry.sized for entry in self._entries.values()), *reversed([*self._fixed.values()])):
            sized.backend.close()
        self._entries.clear()

    def _acquire(self, size: Shape) -> _Entry | None:
        with self._lock:
            if entry := self._entries.pop(size, None):
                self._entries[size] = entry
                entry.is_reused |= not entry.users  # a use within the first one is no sign of demand
                entry.users += 1
            return entry

    def _plan(self, size: Shape) -> _Entry:
        with self._planning:
            if not (entry := self._acquire(size)):  # another thread may have planned it meanwhile
                entry = _Entry(self._open_size(size), users=1)
                with self._lock:
                    self._entries[size] = entry
            return entry

    def _release(self, entry: _Entry) -> None:
        with self._lock:
            entry.users -= 1
        # Only planning makes the cache grow, and closing a size is slow, so a thread that may not plan leaves it.
        while _may_plan.get() and (evicted := self._evict()):
            evicted.sized.backend.close()

    def _evict(self) -> _Entry | None:
        """Removes one size, if the cache is over a bound and has one to spare."""
        with self._lock:
            entries = self._entries
            if (
                len(entries) <= MAX_SIZES
                and sum(x.sized.backend.own_bytes for x in entries.values()) <= MAX_BYTES
            ):
                return None
            idle = [size for size in list(entries)[:-1] if not entries[size].users]
            newcomers = [size for size in idle if not entries[size].is_reused]
            candidates = newcomers if len(newcomers) >= max(int(_NEWCOMERS * len(idle)), 1) else idle
            return entries.pop(candidates[0]) if candidates else None
