"""The report's parts, most valuable first, and their budgets.

To add a part, write a generator of records (see benchmarks/tables.py) and list it here. It puts every figure
that comes from a clock under `timing`, and sets `ok` to false in a record that shows something wrong.
"""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from benchmarks import comparison
from benchmarks.processes import Task
from benchmarks.report import jpegs, measurements, suite
from benchmarks.report.settings import Settings
from convserve.engine.cores import available_cores

BUDGET_SECONDS = 520
"""For the machine and all the stages. What is left of 9 minutes is for starting and ending processes."""
DETECTOR_BATCH_SIZES = (1, 32)


@dataclass(frozen=True)
class Part:
    """A section of the report."""

    name: str
    title: str
    method: str
    tasks: list[Task]
    optional: bool = False
    """Whether it only saves time for the others, so that the report is whole without it."""


@dataclass(frozen=True)
class Stage:
    """Tasks that run side by side. A task that times anything has a stage to itself."""

    seconds: float
    """Its own budget. It may also spend what earlier stages have left."""
    tasks: list[Task]
    overdraft: float = 0
    """What it may take from later stages' budgets."""


def machine() -> Part:
    return Part("machine", "Machine", "", [Task("machine", measurements.machine)])


def machine_stage(part: Part) -> Stage:
    return Stage(25, part.tasks, overdraft=45)  # a first import from a cold disk can be slow


def plan(settings: Settings) -> tuple[list[Part], list[Stage]]:
    """The parts after the machine, in the order in which they are read, and the stages in which they run."""
    networks = ["mobilenetv2_035"] if settings.quick else list(comparison.AIMS)
    half_the_cores = min(max(available_cores() // 2, 1), 8)

    shapes = dict.fromkeys(networks, (settings.batch_sizes, settings.size))
    if not settings.quick:
        shapes[comparison.DETECTOR] = DETECTOR_BATCH_SIZES, comparison.DETECTOR_SIZE

    # torch.compile takes half a minute a row, so the rows compile side by side while nothing is being timed.
    rows = [(name, count, size) for name, (counts, size) in shapes.items() for count in counts]
    compilers = 0 if settings.emulated else min(max(available_cores() * 5 // 8, 1), len(rows))
    one_thread = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    ahead = [
        Task(
            f"torch.compile {index + 1}",
            partial(comparison.compile_ahead, rows[index::compilers]),
            comparison.NEEDS,
            one_thread,
        )
        for index in range(compilers)
    ]
    rival = {"compile_mode": "default"}
    if settings.emulated:
        rival = {"compile_mode": None, "torch_device": "cpu", "timed": False}
    ratios = [
        Task(
            name,
            partial(comparison.compare, name, *shape, settings.tune, **rival),
            comparison.NEEDS,
            one_thread,
        )
        for name, shape in shapes.items()
    ]
    shards = [
        Task(
            f"share {index + 1} of {half_the_cores}",
            partial(suite.run_share, index, half_the_cores, settings.quick, settings.emulated),
            ["pytest"],
        )
        for index in range(half_the_cores)
    ]
    full_size = networks if not settings.quick and all(map(find_spec, comparison.NEEDS)) else []
    checkpoints = Task("checkpoints", partial(measurements.save_random_models, settings, full_size))
    photos = Task("photos", partial(measurements.photos, settings))
    rates = Task("jpegs", partial(jpegs.rates, settings))
    launches = Task("launches", partial(measurements.launches, settings))
    cold, untuned, warm = (
        Task(name, partial(measurements.start, settings, name, tune), environment=settings.caches("starts"))
        for name, tune in [("cold", settings.tune), ("warm, with --no-tune", False), ("warm", settings.tune)]
    )

    parts = [
        Part("ratios", "Beside PyTorch", comparison.METHOD, ratios),
        Part("photos", "Photos, against the CPU", measurements.PHOTOS_METHOD, [photos]),
        Part("jpegs", "JPEGs, end to end", jpegs.METHOD, [rates]),
        Part("suite", "Kernel suite", suite.METHOD, shards),
        Part("starts", "Start times", measurements.START_METHOD, [cold, untuned, warm]),
        Part("launches", "Each launch, beside the cost model", measurements.LAUNCHES_METHOD, [launches]),
        Part("preparation", "Preparation", "", [checkpoints, *ahead], optional=True),
    ]
    stages = [
        Stage(90, [checkpoints, *ahead, *shards], overdraft=10),
        Stage(100, ratios[:1], overdraft=20),
        Stage(45, [photos], overdraft=35),  # enough to go on with tuning that the ratios left unfinished
        Stage(15, [rates], overdraft=35),
        Stage(80, ratios[1:2], overdraft=45),
        Stage(20, [launches], overdraft=45),
        Stage(65, [cold], overdraft=45),
        Stage(10, [untuned], overdraft=45),
        Stage(15, [warm], overdraft=45),
        Stage(55, ratios[2:]),  # last, so that the detector's is the time that the others may overdraw
    ]
    return parts, stages
