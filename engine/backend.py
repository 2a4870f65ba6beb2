"""What every backend offers: a graph in, a callable out."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from PIL import Image

from convserve.engine.cuda.report import PlanReport
from convserve.engine.ops import Array, Shape
from convserve.engine.pictures import Crop, Picture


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


@dataclass(frozen=True)
class Step:
    """One executed step of a traced run."""

    layers: list[str]
    input_shapes: list[Shape]
    output_shapes: list[Shape]
    start_ms: float
    ms: float
    macs: int
    bytes: int
    """The activations and weights that the step reads and writes, each once."""
    kernel: str | None = None
    config: dict[str, int] | None = None


class Backend(ABC):
    """Runs one graph. Every method may be called from any thread, and blocks until it is done.

    A batch holds 1 to `max_batch_size` samples. Results are float32, in the source model's layout.
    """

    device: str
    """`cpu` or `cuda:N`."""
    max_batch_size: int
    lanes: int
    """How many concurrent runs keep the device busy: with two, one is staged while the other computes."""

    @abstractmethod
    def prepare(self, image: Image.Image, crop: Crop) -> Picture:
        """Does the host's share of the work on one RGB or L image, for `run_pictures`."""

    @abstractmethod
    def run_pictures(self, pictures: Sequence[Picture], extras: Collection[str] = ()) -> dict[str, Array]:
        """The graph's outputs, and those of its extras that are named."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The graph's outputs for tensors, whose names and shapes the caller has checked."""

    @abstractmethod
    def trace(self, picture: Picture) -> list[Step]:
        """Runs one picture a step at a time, and times each."""

    @abstractmethod
    def close(self) -> None:
        """Frees the backend's memory. No run may be in flight, or follow."""

    def time_batch(self, batch_size: int, repeats: int) -> list[float] | None:
        """On a GPU, the milliseconds of each of `repeats` runs of the last batch's kernels, without its copies."""
        return None

    def plan(self, batch_size: int) -> PlanReport | None:
        """On a GPU, the launches that run a batch of this size, or would if one so large were allowed."""
        return None

    @property
    def device_bytes(self) -> int:
        """The GPU memory that this backend holds."""
        return 0
