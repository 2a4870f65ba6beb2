"""The report's parts, most valuable first, and their budgets.

To add a part, write a generator of records (see benchmarks/tables.py) and list it here. It puts every figure
that comes from a clock under `timing`, and sets `ok` to false in a record that shows something wrong.
"""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from benchmarks import comparison
from benchmarks.processes import Task
from benchmarks.report import int8, jpegs, measurements, suite
from benchmarks.report.settings import Settings
from convserve.engine.cores import available_cores

BUDGET_SECONDS = 515
"""For the machine and all the stages. What is left of 9 minutes is for starting and ending processes."""
DETECTOR_BATCH_SIZES, VIT_BATCH_SIZES = (1, 32), (1, 64)
MOST_PROCESSES = 16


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
    networks = ["mobilenetv2_035"] if settings.quick else ["resnet50", "mobilenetv2_100"]
    cores = min(available_cores(), MOST_PROCESSES)

    shapes = dict.fromkeys(networks, (settings.batch_sizes, settings.size))
    if not settings.quick:
        shapes[comparison.DETECTOR] = DETECTOR_BATCH_SIZES, comparison.DETECTOR_SIZE
        shapes[comparison.VIT] = VIT_BATCH_SIZES, settings.size

    # torch.compile takes half a minute a row, so the rows compile side by side while nothing is being timed.
    rows = [(name, count, size) for name, (counts, size) in shapes.items() for count in counts]
    compilers = 0 if settings.emulated else min(cores, len(rows))
    one_thread = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    ahead = [
        Task(
            f"torch.compile {index + 1}",
            partial(comparison.compile_ahead, rows[index::compilers]),
            comparison.NEEDS,
            one_thread | {"OMP_NUM_THREADS": "1"},  # or each would spin a thread on every core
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
            f"share {index + 1} of {cores}",
            partial(suite.run_share, index, cores, settings.quick, settings.emulated),
            ["pytest"],
        )
        for index in range(cores)
    ]
    full_size = networks if not settings.quick and all(map(find_spec, comparison.NEEDS)) else []
    checkpoints = Task("checkpoints", partial(measurements.save_random_models, settings, full_size))
    photos = Task("photos", partial(measurements.photos, settings))
    quantized = Task("int8", partial(int8.beside_fp16, settings))
    rates = Task("jpegs", partial(jpegs.rates, settings))
    launches = Task("launches", partial(measurements.launches, settings))
    cold, untuned, warm = (
        Task(name, partial(measurements.start, settings, name, tune), environment=settings.caches("starts"))
        for name, tune in [("cold", settings.tune), ("warm, with --no-tune", False), ("warm", settings.tune)]
    )

    parts = [
        Part("ratios", "Beside PyTorch", comparison.METHOD, ratios),
        Part("int8", "int8 beside fp16", int8.METHOD, [quantized]),
        Part("photos", "Photos, against the CPU", measurements.PHOTOS_METHOD, [photos]),
        Part("jpegs", "JPEGs, end to end", jpegs.METHOD, [rates]),
        Part("suite", "Kernel suite", suite.METHOD, shards),
        Part("starts", "Start times", measurements.START_METHOD, [cold, untuned, warm]),
        Part("launches", "Each launch, beside the cost model", measurements.LAUNCHES_METHOD, [launches]),
        Part("preparation", "Preparation", "", [checkpoints, *ahead], optional=True),
    ]
    stages = [
        Stage(65, [checkpoints, *ahead], overdraft=25),
        *(
            Stage(seconds, [task], overdraft=45)
            for seconds, task in zip((70, 50, 90, 40), ratios, strict=False)
        ),
        Stage(45, [quantized], overdraft=45),
        Stage(15, [photos], overdraft=45),
        Stage(15, [rates], overdraft=45),
        Stage(10, [launches], overdraft=45),
        Stage(40, [cold], overdraft=30),
        Stage(10, [untuned], overdraft=30),
        Stage(10, [warm], overdraft=30),
        Stage(30, shards),  # last, since the timings matter most
    ]
    return parts, stages
