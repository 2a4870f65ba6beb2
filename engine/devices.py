"""Chooses the device for a graph, and opens its backend."""

import logging
import re
from dataclasses import dataclass
from typing import Literal

from convserve.engine.backend import Backend
from convserve.engine.cpu import CpuBackend
from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph
from convserve.engine.pictures import Normalization

log = logging.getLogger(__name__)

DEVICE_PATTERN = r"auto|cpu|cuda(:[0-9]+)?"


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    max_batch_size: int = 32
    tune: bool = True
    """Time the candidate kernels on this GPU. Otherwise use earlier timings, or else the cost model."""
    check: bool = True
    """Refuse a GPU whose answer differs from the CPU's."""
    buckets: Literal["all", "on demand"] = "all"
    """When each batch size is tuned and captured: a server does all at start-up, a one-off run as needed."""


def open_backend(graph: Graph, normalization: Normalization | None, options: Options) -> Backend:
    """A warmed-up backend. It takes pictures as well as tensors if there is a `normalization`."""
    if not re.fullmatch(DEVICE_PATTERN, options.device):
        raise ModelError(f"unknown device {options.device!r}: use auto, cpu, cuda or cuda:N")
    return CpuBackend(graph, normalization, options.max_batch_size)
