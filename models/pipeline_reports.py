"""A pipeline's summary, plan and trace: those of its networks, one after the other.

A layer's name begins with the keys that lead to its network, as in `detector/conv1` and `then/conv1`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import TypeVar

from convserve.engine.backend import PlanReport, Step
from convserve.engine.cut import Cut
from convserve.engine.reports.summary import Sizes, Summary
from convserve.models.trace import Trace

T = TypeVar("T")


def joined_summaries(summaries: Sequence[Summary]) -> Summary:
    """The totals are for one photo and one region."""
    if len(summaries) == 1:
        return summaries[0]
    sizes = zip(*(astuple(each.size_mb) for each in summaries), strict=True)
    return Summary(
        [replace(x, name=prefix + x.name) for prefix, each in _prefixed(summaries) for x in each.layers],
        sum(each.total_params for each in summaries),
        sum(each.trainable_params for each in summaries),
        sum(each.non_trainable_params for each in summaries),
        sum(each.macs for each in summaries),
        Sizes(*(round(sum(each), 2) for each in sizes)),
        _first_cut([each.cut for each in summaries]),
    )


def joined_plans(plans: Sequence[PlanReport]) -> PlanReport:
    if len(plans) == 1:
        return plans[0]
    return replace(
        plans[0],
        launches=[
            replace(launch, layers=[prefix + name for name in launch.layers])
            for prefix, each in _prefixed(plans)
            for launch in each.launches
        ],
        activation_bytes_per_image=sum(each.activation_bytes_per_image for each in plans),
        arena_bytes=sum(each.arena_bytes for each in plans),
        cut=_first_cut([each.cut for each in plans]),
    )


def joined_traces(traces: Sequence[Trace]) -> Trace:
    """Each network was traced on the whole photo, which stands in for one region."""
    if len(traces) == 1:
        return traces[0]
    steps: list[Step] = []
    for prefix, each in _prefixed(traces):
        began = steps[-1].start_ms + steps[-1].ms if steps else 0.0
        steps += [
            replace(step, layers=[prefix + name for name in step.layers], start_ms=began + step.start_ms)
            for step in each.steps
        ]
    return Trace(steps)


def _first_cut(cuts: Sequence[Cut | None]) -> Cut | None:
    """Its share of the MACs is that of its own network."""
    return next((replace(cut, layer=prefix + cut.layer) for prefix, cut in _prefixed(cuts) if cut), None)


def _prefixed(reports: Sequence[T]) -> Iterator[tuple[str, T]]:
    for index, each in enumerate(reports):
        yield "then/" * index + "detector/" * (index < len(reports) - 1), each
