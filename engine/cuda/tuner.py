"""Decides which candidates to time, within a budget."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

from tqdm import tqdm

from convserve.engine.cuda.launch import Launch
from convserve.engine.cuda.plan import Choice, Timings, Verdict
from convserve.engine.cuda.problems import Problem

log = logging.getLogger(__name__)

BUDGET_SECONDS = 45.0


def schedule(problems: Iterable[Problem], known: Timings) -> list[Choice]:
    """In rounds: every problem's likeliest candidate, then every one's second, and so on.

    Wherever the budget ends, it has been spent on the candidates most likely to win, and the next
    start goes on from there.
    """
    distinct = {problem.signature: problem for problem in problems}
    queues = [[(problem, launch) for launch in problem.estimates] for problem in distinct.values()]
    choices = (choice for round_ in zip_longest(*queues) for choice in round_ if choice)
    return [
        (problem, launch)
        for problem, launch in choices
        if launch.label not in known.get(problem.signature, {})
    ]


def tune(
    choices: Sequence[Choice],
    measure: Callable[[Problem, Launch], Verdict],
    budget: float = BUDGET_SECONDS,
    clock: Callable[[], float] = time.monotonic,
) -> Timings:
    """The verdicts on as many of the choices as the budget allows."""
    deadline = clock() + budget
    timings: dict[str, dict[str, Verdict]] = {}
    log.info("timing %d candidate launches on this GPU, for up to %.0f s", len(choices), budget)
    with tqdm(choices, "Tuning", unit="launch", leave=False, disable=None) as progress:
        for done, (problem, launch) in enumerate(progress):
            if clock() > deadline:
                log.info(
                    "tuning ran out of time after the likeliest %d candidates; the next start goes on", done
                )
                break
            verdict = timings.setdefault(problem.signature, {})[launch.label] = measure(problem, launch)
            if verdict == "wrong":
                log.warning("discarded %s, whose output is wrong for %r", launch.label, problem.layers)
    return timings
