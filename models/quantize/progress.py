"""Progress bars for the slow steps. They show only on a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], step: str, unit: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, step, total, leave=False, unit=unit, disable=None)
