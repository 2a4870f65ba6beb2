"""Describes a plan as plain data that can be printed or sent to another process."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from convserve.engine.backend import LaunchReport, PlanReport
from convserve.engine.cuda.launch import Launch
from convserve.engine.cuda.planning.plan import Plan


@dataclass(frozen=True)
class LaunchTime:
    ms: float
    estimated_cycles: float
    """What the cost model expected of the launch."""


def configuration(launch: Launch) -> dict[str, int]:
    return {
        key.lower(): int(value)
        for key, value in launch.kernel.config
        if isinstance(value, int) and key != "SHARED_BYTES"
    }


def report(plan: Plan) -> PlanReport:
    batch_size = plan.spec.batch_size
    launches = [
        LaunchReport(
            launch.kernel.name,
            problem.layers,
            configuration(launch),
            prod(launch.grid),
            launch.threads,
            launch.shared_bytes,
            launch.activation_bytes(batch_size),
            problem.span[0].compute_type,
        )
        for problem, launch in plan.choices
    ]
    per_image = sum(launch.activation_bytes for launch in launches) // batch_size
    chosen_by: Literal["timings", "cost model"] = "timings" if plan.timed else "cost model"
    return PlanReport(
        plan.spec.target.arch, batch_size, chosen_by, launches, per_image, plan.arena_bytes, plan.slices
    )
