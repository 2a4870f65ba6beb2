"""What the default plans of ResNet-50 and MobileNetV2 do, counted on the emulator. None of it is a timing.

python -m tests.emulator -m tests.engine.cuda.counts
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.plan import Plan, arrange
from convserve.engine.cuda.planning.report import report
from tests import emulator
from tests.engine.cuda.harness import open_gpu
from tests.engine.cuda.networks import IMAGENET, least_traffic, mobilenet_v2, planned, resnet50


@dataclass
class Counts:
    plan: Plan
    touched_bytes: list[int]
    """The distinct bytes of the arena that each launch read or wrote."""
    bank_conflicts: int
    """In main loops."""
    sector_use: dict[str, float]
    """For each launch, the share of the global bytes fetched that it asked for, input bytes aside."""
    issued_share: float
    """mma work issued, over that which the network needs."""


def count(network, batch_size, run_at=None, normalization=IMAGENET):
    """For the plan of `batch_size`, whose kernels may be run on a smaller batch to save time."""
    graph = fuse(network)
    plan, _ = planned(graph, batch_size, normalization=normalization)
    if run_at:
        smaller = {problem.span: problem for problem in planned(graph, run_at)[1]}
        choices = []
        for problem, chosen in plan.choices:
            alike = (launch for launch in smaller[problem.span].estimates if launch.kernel == chosen.kernel)
            choices.append((smaller[problem.span], min(alike, key=lambda launch: prod(launch.grid))))
        plan = arrange(graph, choices)

    with open_gpu(0) as gpu, gpu.active(), gpu.compiling(launch.kernel for launch in plan.launches):
        arena = gpu.put(np.zeros(plan.arena_bytes, np.uint8))
        calls = [gpu.call(launch, lambda buffer: arena + plan.offsets[buffer]) for launch in plan.launches]
        with emulator.counting() as records:
            for call in calls:
                gpu.stream.run(call)

    def touched(record):
        edges = np.concatenate([record.read.ranges, record.written.ranges]).clip(
            arena, arena + plan.arena_bytes
        )
        starts, stops = edges[edges[:, 0].argsort()].T
        reached = np.maximum.accumulate(np.r_[arena, stops[:-1]])
        return int(np.maximum(stops - np.maximum(starts, reached), 0).sum())

    def sector_use(record):
        sites = [site for site in record.sites if site.sectors and site.bytes_per_thread > 1]
        return sum(site.bytes_used for site in sites) / sum(site.bytes_fetched for site in sites)

    useful = plan.spec.batch_size * sum(node.macs for node in network.nodes)
    return Counts(
        plan,
        [touched(record) for record in records],
        sum(site.bank_conflicts for record in records for site in record.sites if site.in_main_loop),
        {f"{i} {launch.label}": sector_use(records[i]) for i, launch in enumerate(plan.launches)},
        sum(record.mma_macs for record in records) / useful,
    )


def main():
    print(
        "| Network | Batch | Launches | Activation MB an image | Least possible | Arena MB an image ", end=""
    )
    print("| Bank conflicts | Worst sector use | Issued ÷ useful mma |\n" + "|---" * 9 + "|")
    for name, network in {"ResNet-50": resnet50(), "MobileNetV2": mobilenet_v2()}.items():
        for batch_size in (1, 8, 64):
            counts = count(network, batch_size)
            plan = report(counts.plan)
            assert counts.touched_bytes == [launch.activation_bytes for launch in plan.launches]
            print(
                f"| {name} | {batch_size} | {len(plan.launches)} | {plan.activation_bytes_per_image / 1e6:.1f} "
                f"| {report(least_traffic(fuse(network), batch_size)).activation_bytes_per_image / 1e6:.1f} "
                f"| {plan.arena_bytes / batch_size / 1e6:.1f} | {counts.bank_conflicts} "
                f"| {min(counts.sector_use.values()):.1%} | {counts.issued_share:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
