"""The interface that the CPU and CUDA backends share, with their options and reports."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Literal

from PIL import Image

from convserve.engine.cut import Cut
from convserve.engine.decoded import DecodedPhoto
from convserve.engine.graph import ComputeType, FloatType, Graph
from convserve.engine.held import HeldResult, HostResult
from convserve.engine.ops import Array, Shape
from convserve.engine.pictures import Crop, Picture, PictureFactory
from convserve.engine.reports.tables import table
from convserve.engine.resizing.crop import Pixels, pixels_of

Precision = Literal["auto", "fp16", "fp32"]
"""The float type of a GPU's weights and activations. Sums are always fp32.

`auto` is fp16, except for the layers that need fp32 on the start-up samples, and for a second run of any input that
overflows.
"""


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    max_batch_size: int = 32
    tune: bool = True
    """Time the candidate kernels on this GPU. Otherwise use earlier timings, or else the cost model."""
    check: bool = True
    """Refuse a GPU whose answer differs from the CPU's."""
    buckets: Literal["all", "on demand"] = "all"
    """`all` builds the plan for every batch size at start-up, or warms up the CPU, as a server needs."""
    batch_sizes: tuple[int, ...] = ()
    """If set, the only smaller batch sizes that get plans. A benchmark uses it to tune just those that it times."""
    jpeg: Literal["auto", "device", "host"] = "auto"
    """Where a GPU's JPEGs are decoded. `auto` is the faster, or the device if `tune` is off."""
    precision: Precision = "fp16"
    """On a GPU. A graph that computes gradients or a batch's statistics needs `fp16`, as its kernels have no other."""
    fp32_layers: frozenset[str] = frozenset()
    """Layers that a GPU runs in fp32 whatever the precision."""
    check_each_launch: bool = False
    """Compare with the CPU launch by launch, as gradients need, and not at the outputs. For tensors only."""


def default_float_type(precision: Precision) -> FloatType:
    """The type of the float layers that are not singled out for fp32."""
    return "fp32" if precision == "fp32" else "fp16"


def bucket_sizes(max_batch_size: int) -> list[int]:
    """The batch sizes that a GPU has plans for: 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, and the largest.

    A batch runs in the first that holds it, so padding is under a third of any bucket above 8.
    """
    sizes = [1, 2, 4, *(size << n for n in range(max_batch_size.bit_length()) for size in (8, 12))]
    return [*(size for size in sizes if size < max_batch_size), max_batch_size]


def batch_size_at(graph: Graph, first: Graph, max_batch_size: int) -> int:
    """The largest batch at a further input size: it has at most twice the values of a full one at the first size."""
    ours, theirs = (prod(each.inputs[0].shape) for each in (graph, first))
    return min(max(2 * max_batch_size * theirs // ours, 1), max_batch_size)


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
    compute_type: ComputeType | None = None
    """None for a step that is no part of the network, such as decoding a JPEG."""
    cut: Cut | None = None
    """For the one step in which onnxruntime runs the rest of the model on the host."""


@dataclass(frozen=True)
class LaunchReport:
    kernel: str
    layers: list[str]
    config: dict[str, int]
    blocks: int
    threads: int
    shared_bytes: int
    activation_bytes: int
    """What the launch reads and writes for the whole batch: each byte once, with scratch, without weights."""
    compute_type: ComputeType


@dataclass(frozen=True)
class PlanReport:
    arch: str
    batch_size: int
    chosen_by: Literal["timings", "cost model"]
    launches: list[LaunchReport]
    activation_bytes_per_image: int
    arena_bytes: int
    slices: int = 1
    """Above 1, the requested batch runs as this many batches of `batch_size`, because that was timed as faster."""
    cut: Cut | None = None
    """If the launches compute only the first part of the model."""

    def __str__(self) -> str:
        rows = [
            {
                "#": str(number),
                "Kernel": launch.kernel,
                "Type": launch.compute_type,
                "Blocks": f"{launch.blocks:,}",
                "MB/image": f"{launch.activation_bytes / self.batch_size / 1e6:.3f}",
                "Layers": ", ".join(launch.layers),
            }
            for number, launch in enumerate(self.launches, 1)
        ]
        return (
            f"{table(rows, numbers=('#', 'Blocks', 'MB/image'))}\n\n"
            f"{len(rows)} launches for {self.arch} at batch {self.batch_size}, chosen by {self.chosen_by}"
            f"{f', and run {self.slices} times' if self.slices > 1 else ''}\n"
            f"Activations: {self.activation_bytes_per_image / 1e6:.1f} MB an image (counted)\n"
            f"Arena: {self.arena_bytes / 1e6:.1f} MB"
        ) + (f"\n{self.cut}" if self.cut else "")


class Backend(ABC):
    """Runs one graph. Every method may be called from any thread, and blocks until it is done.

    A batch holds 1 to `max_batch_size` samples. Results are float32, in the source model's layout.
    """

    device: str
    """`cpu` or `cuda:N`."""
    precision: Precision = "fp32"
    fp32_layers: frozenset[str] = frozenset()
    """On a GPU, the layers that were kept in fp32 because fp16 overflowed or was too inaccurate."""
    layer_types: Mapping[str, ComputeType] | None = None
    """On a GPU, the type that each layer computes in. On the CPU, see `Graph.declared_type`."""
    max_batch_size: int
    lanes: int
    """How many concurrent runs keep the device busy: with two, one is staged while the other computes."""

    picture_factory = PictureFactory()

    def prepare(self, image: Image.Image | Pixels, crop: Crop) -> Picture:
        """Does the host's share of the work on one RGB or L image, for `run_pictures`."""
        return self.picture_factory.pixels(
            pixels_of(image) if isinstance(image, Image.Image) else image, crop
        )

    @abstractmethod
    def run_pictures(
        self,
        pictures: Sequence[Picture],
        extras: Collection[str] = (),
        outputs: Collection[str] | None = None,
    ) -> dict[str, Array]:
        """The graph's outputs, or only the named ones, and the named extras.

        If the batch has JPEGs, `DECODE_FAILED` also says for each row whether the GPU failed to decode it.
        """

    @contextmanager
    def borrow_results(
        self, pictures: Sequence[Picture], extras: Collection[str], outputs: Collection[str]
    ) -> Iterator[dict[str, Array]]:
        """`run_pictures` without its copies. The arrays may be float16 and strided, and last only for the block."""
        yield self.run_pictures(pictures, extras, outputs)

    @contextmanager
    def hold_results(
        self,
        pictures: Sequence[Picture],
        extras: Collection[str],
        outputs: Collection[str],
        held: Collection[str],
    ) -> Iterator[tuple[dict[str, Array], dict[str, HeldResult]]]:
        """`run_pictures`, except that the results named in `held` stay on the device, until the block ends.

        A sample that overflows fp16 is not run again: it has NaN in whatever depends on the overflow.
        """
        results = self.run_pictures(pictures, extras, outputs)
        on_device: dict[str, HeldResult] = {name: HostResult(results.pop(name)) for name in held}
        yield results, on_device

    def decode_photos(self, jpegs: Sequence[Picture]) -> list[DecodedPhoto | None]:
        """Decodes a batch of whole JPEGs from `picture_factory.jpeg`, in RGB, and keeps them on the device.

        None stands for one that it cannot decode or has no memory for, which the host must decode instead.
        """
        return [None] * len(jpegs)

    @abstractmethod
    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The graph's outputs for tensors, whose names and shapes the caller has checked."""

    @abstractmethod
    def trace(self, picture: Picture) -> list[Step]:
        """Runs one picture a step at a time, and times each. Raises DecodeFailed if the GPU cannot decode its JPEG."""

    @abstractmethod
    def close(self) -> None:
        """Frees the backend's memory. No run may be in flight, or follow."""

    def at_size(self, graph: Graph) -> "Backend":
        """A backend for the same network's `graph` at another input size, which shares this one's weights.

        It is ready for a batch of one, and takes pictures and tensors. Other threads' batches keep running meanwhile.
        Closing it frees what it alone holds, and must come before closing this one.
        """
        raise NotImplementedError

    def make_plans(self, batch_size: int, pictures: bool) -> None:
        """On a GPU, makes and checks the plans for all batches of pictures, or of tensors, up to this size.

        A run makes its own plan if that is missing, so this is for callers whose runs must not wait.
        """
        return

    def largest_planned(self, pictures: bool) -> int:
        """Batches of pictures, or of tensors, up to this size run without waiting for a plan. It may be zero."""
        return self.max_batch_size

    @property
    def own_bytes(self) -> int:
        """For a backend from `at_size`, about how much memory closing it would free, on the host and the GPU."""
        return 0

    def time_batch(self, batch_size: int, repeats: int) -> list[float] | None:
        """On a GPU, the milliseconds of each of `repeats` runs of the last batch's kernels, without its copies."""
        return None

    def plan(self, batch_size: int) -> PlanReport | None:
        """On a GPU, the launches that run a batch of this size, even if it exceeds `max_batch_size`."""
        return None

    @property
    def device_bytes(self) -> int:
        """The GPU memory that this backend holds."""
        return 0
