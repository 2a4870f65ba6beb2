"""Decides which candidates to time, within a budget."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence

from tqdm import tqdm

from convserve.engine.cuda.launch import Launch
from convserve.engine.cuda.planning.plan import Choice, Timings, Verdict
from convserve.engine.cuda.planning.problems import Problem

log = logging.getLogger(__name__)

BUDGET_SECONDS = 45.0


def schedule(problems: Iterable[Problem], known: Timings) -> list[Choice]:
    """The candidates that have no verdict yet, in the order in which to time them.

    First comes one established launch for each problem, the largest batch's first, so that every plan has a safe
    timed choice. The rest follow by their estimated cost relative to that launch's. So if the budget runs out,
    it has been spent on the likeliest winners, and the next start continues with the rest.
    """

    def rank(choice: Choice) -> tuple[float, int]:
        problem, launch = choice
        safe = (problem.established or list(problem.estimates))[0]
        first = launch is safe and not launch.needs_timing
        return 0 if first else problem.estimates[launch] / problem.estimates[safe], -problem.spec.batch_size

    distinct = {problem.signature: problem for problem in problems}.values()
    untimed = ((p, launch) for p in distinct for launch in p.estimates if p.key(launch) not in known)
    return sorted(untimed, key=rank)


def tune(
    choices: Sequence[Choice],
    measure: Callable[[Problem, Launch], Verdict | None],
    budget: float = BUDGET_SECONDS,
    clock: Callable[[], float] = time.monotonic,
) -> Timings:
    """The verdicts on as many of the choices as the budget allows. `measure` gives None if it cannot tell now."""
    deadline = clock() + budget
    timings: Timings = {}
    log.info("timing %d candidate launches on this GPU, for up to %.0f s", len(choices), budget)
    with tqdm(choices, "Tuning", unit="launch", leave=False, disable=None) as progress:
        for n, (problem, launch) in enumerate(progress):
            if clock() > deadline:
                log.info("tuning ran out of time after %d candidates; the next start times the rest", n)
                break
            if (verdict := measure(problem, launch)) is not None:
                timings[problem.key(launch)] = verdict
            if verdict == "wrong":
                log.warning("discarded %s, whose output is wrong for %r", launch.label, problem.layers)
    return timings
