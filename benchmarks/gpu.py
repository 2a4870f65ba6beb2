"""convserve beside PyTorch at its best, on the GPU alone: `python -m benchmarks.gpu`.

It needs torch, timm and CuPy, but no network and nothing of ours installed. The weights are random. At each
batch size, every logit is compared with PyTorch's in fp32. A row whose error is too large gets no speed-up,
and fails the run.

Both sides then replay a CUDA graph on inputs already on the device, between events, and the table gives the
medians. PyTorch runs in fp16, channels-last, with batch norm folded and cuDNN autotuned. CUDA_VISIBLE_DEVICES
picks the GPU.
"""

import argparse
import logging
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median
from time import monotonic

import numpy as np
import torch

from benchmarks import pytorch
from benchmarks.random_weights import random_timm_model, save
from convserve.engine.devices import Options
from convserve.models.model import Model
from convserve.models.sources import read_checkpoint

MODELS = ["resnet50", "mobilenetv2_100", "efficientnet_b0", "mobilenetv3_large_100"]
TOLERANCE = 5e-3
RIVAL_TOLERANCE = 5e-2
"""Only enough to show that PyTorch, which rounds to fp16 after every op, was timed on the same network."""
WARM_UP, REPEATS = 20, 100
HEADER = """\
| Model | Batch | Our error | PyTorch's | Our ms | PyTorch's | Our images/s | PyTorch's | Speed-up |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


@dataclass(frozen=True)
class Side:
    error: float
    ms: float


@dataclass(frozen=True)
class Row:
    model: str
    batch_size: int
    ours: Side
    theirs: Side

    @property
    def correct(self) -> bool:
        return self.ours.error <= TOLERANCE and self.theirs.error <= RIVAL_TOLERANCE

    def __str__(self) -> str:
        sides = self.ours, self.theirs
        cells = [
            *(f"{side.error:.1e}" for side in sides),
            *(f"{side.ms:.3f}" for side in sides),
            *(f"{self.batch_size * 1000 / side.ms:,.0f}" for side in sides),
            f"{self.theirs.ms / self.ours.ms:.2f}x" if self.correct else "WRONG",
        ]
        return f"| {self.model} | {self.batch_size} | {' | '.join(cells)} |"


def worst_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The worst image's relative L2 error or, if larger, the worst logit's as a share of its image's peak."""
    assert actual.shape == expected.shape, f"logits of shape {actual.shape}, not {expected.shape}"
    errors = [
        np.linalg.norm(actual - expected, order, axis=1) / np.linalg.norm(expected, order, axis=1)
        for order in (2, np.inf)
    ]
    return float(np.max(errors))  # NaN if any is


def random_images(count: int, size: int) -> np.ndarray:
    """Noise with a contrast and a tint for each image, so that each has its own logits.

    The contrast stays below that of the noise that set the batch norms' statistics. Above it, EfficientNet's
    random weights amplify fp16 rounding alone past the tolerance.
    """
    random = np.random.default_rng(0)
    images = random.standard_normal((count, 3, size, size), np.float32)
    images *= random.uniform(0.6, 0.85, (count, 1, 1, 1)).astype(np.float32)
    images += random.uniform(-0.1, 0.1, (count, 3, 1, 1)).astype(np.float32)
    return images


def compare(name: str, args: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    network = random_timm_model(name)
    images = random_images(max(args.batch_sizes), args.size)
    expected = pytorch.reference(network, images, device)
    rival = pytorch.at_its_best(network, device)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = read_checkpoint(save(network, folder), images.shape[1:])
    # As a server loads it, with one tuning budget for all batch sizes, but for tensors only, like the rival.
    options = Options("cuda", max_batch_size=len(images), tune=not args.no_tune, buckets="all")
    ours = Model(name, replace(checkpoint, preprocessing=None), options)
    with closing(ours):
        for size in args.batch_sizes:
            batch, replays = images[:size], WARM_UP + REPEATS
            results = [
                (ours.run({"input": batch})["logits"], ours.backend.time_batch(size, replays)),
                pytorch.time_replays(rival, batch, device, replays, args.compile),
            ]
            sides = (
                Side(worst_error(logits, expected[:size]), median(ms[WARM_UP:])) for logits, ms in results
            )
            yield Row(name, size, *sides)


def print_rows(name: str, args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("convserve").setLevel(logging.INFO)
    wrong = False
    for row in compare(name, args, torch.device("cuda")):
        print(row, flush=True)
        wrong |= not row.correct
    sys.exit(int(wrong))


def run_for(seconds: float, function: Callable[..., None], *arguments: object) -> str | None:
    """What went wrong, if anything. In its own process, a hang or a sticky CUDA error costs one model."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    try:
        process.join(seconds)
        if process.exitcode is None:
            return f"stopped after its {seconds:.0f} s of the budget"
        return "failed" if process.exitcode else None
    finally:
        process.kill()
        process.join()


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME", help="timm's architectures")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8, 64, 256], metavar="N")
    parser.add_argument("--size", type=int, default=224, help="the images' height and width")
    parser.add_argument("--no-tune", action="store_true", help="choose our kernels without timing them")
    parser.add_argument(
        "--compile",
        nargs="?",
        const="default",
        choices=["default", "max-autotune-no-cudagraphs"],
        help="put PyTorch through torch.compile too; raise the budget, or choose fewer rows",
    )
    parser.add_argument("--budget", type=float, default=450, metavar="SECONDS", help="(default: 450)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    deadline = monotonic() + args.budget
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and PyTorch finds none")
    print(
        f"{torch.cuda.get_device_name()}; fp16, {args.size}x{args.size}; medians of {REPEATS} replays. "
        f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, "
        f"{f'torch.compile ({args.compile})' if args.compile else 'eager'}; "
        f"convserve {'untuned' if args.no_tune else 'tuned'}.\n\n{HEADER}",
        flush=True,
    )
    # The first model compiles kernels that the others reuse, so it may take more than an even share.
    reserved = 0.7 * args.budget / len(args.models)
    problems = []
    for index, name in enumerate(args.models, 1):
        seconds = deadline - monotonic() - reserved * (len(args.models) - index)
        if problem := run_for(seconds, print_rows, name, args):
            problems.append(f"{name} {problem}")
    if problems:
        print(f"\nIncomplete: {'; '.join(problems)}.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
