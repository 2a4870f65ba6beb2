"""A plan, as people and programs read it."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from convserve.engine.cuda.launch import Launch
from convserve.engine.cuda.plan import Plan


@dataclass(frozen=True)
class LaunchReport:
    kernel: str
    layers: list[str]
    config: dict[str, int]
    blocks: int
    threads: int
    shared_bytes: int
    activation_bytes: int
    """For the whole batch: what it reads and writes, each byte once, with scratch and without weights."""


@dataclass(frozen=True)
class PlanReport:
    arch: str
    batch_size: int
    chosen_by: Literal["timings", "cost model"]
    launches: list[LaunchReport]
    activation_bytes_per_image: int
    arena_bytes: int

    def __str__(self) -> str:
        lines = [f"{'#':>3}  {'Kernel':<17} {'Blocks':>7} {'MB/image':>9}  Layers"]
        for number, launch in enumerate(self.launches, 1):
            megabytes = launch.activation_bytes / self.batch_size / 1e6
            layers = ", ".join(name if name.isprintable() else ascii(name) for name in launch.layers)
            lines.append(f"{number:>3}  {launch.kernel:<17} {launch.blocks:>7,} {megabytes:>9.3f}  {layers}")
        return "\n".join(
            [
                *lines,
                "",
                f"{len(self.launches)} launches for {self.arch} at batch {self.batch_size}, "
                f"chosen by {self.chosen_by}",
                f"Activations: {self.activation_bytes_per_image / 1e6:.1f} MB an image (counted)",
                f"Arena: {self.arena_bytes / 1e6:.1f} MB",
            ]
        )


def configuration(launch: Launch) -> dict[str, int]:
    return {
        key.lower(): int(value)
        for key, value in launch.kernel.config
        if isinstance(value, int) and key != "SHARED_BYTES"
    }


def report(plan: Plan) -> PlanReport:
    batch_size = plan.job.batch_size
    launches = [
        LaunchReport(
            launch.kernel.name,
            problem.layers,
            configuration(launch),
            prod(launch.grid),
            launch.threads,
            launch.shared_bytes,
            launch.activation_bytes(batch_size),
        )
        for problem, launch in plan.choices
    ]
    per_image = sum(launch.activation_bytes for launch in launches) // batch_size
    chosen_by: Literal["timings", "cost model"] = "timings" if plan.timed else "cost model"
    return PlanReport(plan.job.target.arch, batch_size, chosen_by, launches, per_image, plan.arena_bytes)
