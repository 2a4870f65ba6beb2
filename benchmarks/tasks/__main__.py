"""Times every task through every interface, one photo at a time, beside what someone would write in its place.

It needs the `oracles` extra, and the hub for four of the models. A row is timed only once both sides give the same
answers; if they don't, the exit status is 1. For a short run: `--cases yolov8n --interfaces Python`.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

os.environ.setdefault(
    "ORT_DISABLE_TELEMETRY", "1"
)  # the rivals import onnxruntime before convserve can set it

import onnxruntime
from PIL import Image

from benchmarks.server.photos import enlarged, read_photos
from benchmarks.tasks import answers, table
from benchmarks.tasks.cases import CASES, Case
from benchmarks.tasks.interfaces import INTERFACES, Contenders, Photo
from benchmarks.tasks.table import Row
from benchmarks.tasks.timing import take_turns

LOAD, SMALL = "load", "small"
PHOTO_SIZES = {SMALL: (500, 375), "12 MP": (4032, 3024)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--interfaces", nargs="+", choices=[LOAD, *INTERFACES], default=[LOAD, *INTERFACES])
    parser.add_argument(
        "--sizes", nargs="+", choices=PHOTO_SIZES, default=list(PHOTO_SIZES), help="of the photos"
    )
    parser.add_argument("--build-only", action="store_true", help="fill --models, and time nothing")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    parser.add_argument("--rival-device", help="(default: the same, which on a GPU takes onnxruntime-gpu)")
    parser.add_argument(
        "--precision", choices=["auto", "fp16", "fp32"], default="auto", help="ours, on a GPU"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each side's turn in a round")
    parser.add_argument(
        "--photos", type=Path, help="JPEGs to make the two from (default: Ultralytics' samples)"
    )
    parser.add_argument("--models", type=Path, help="a folder that keeps the models from one run to the next")
    args = parser.parse_args()
    args.rival_device = args.rival_device or args.device
    if args.rival_device != "cpu" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        parser.error("the rivals cannot use a GPU: install onnxruntime-gpu, or give --rival-device cpu")
    return args


def main() -> int:
    args, rows, mismatches = parse_arguments(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        photos = save_photos(args.photos, args.sizes, Path(scratch))
        for name in args.cases:
            model = built(CASES[name], (args.models or Path(scratch)) / name)
            taken = {size: photos[size] for size in photos if size == SMALL or CASES[name].takes_large_photos}
            if args.build_only or not taken:
                continue
            if own_photo := CASES[name].photo:
                taken = {
                    size: saved(own_photo(size != SMALL), Path(scratch, f"{size} {name}.jpg"))
                    for size in taken
                }
            for outcome in compare(CASES[name], model, taken, args):
                (rows if isinstance(outcome, Row) else mismatches).append(outcome)
    if args.build_only:
        return 0
    print(f"convserve on {args.device} / its rival on {args.rival_device}, a photo at a time.\n")
    print(table.markdown(rows), *mismatches, sep="\n\n")
    return 1 if mismatches else 0


def save_photos(source: Path | None, sizes: list[str], folder: Path) -> dict[str, Photo]:
    if source is None:
        from tests.models.tasks.yolo import library

        source = library().utils.ASSETS  # unlike noise, they have objects for a trained detector to find
    tiles = read_photos(source)
    return {name: saved(enlarged(tiles, PHOTO_SIZES[name])[0], folder / f"{name}.jpg") for name in sizes}


def saved(file: bytes, path: Path) -> Photo:
    path.write_bytes(file)
    with Image.open(path) as image:
        return Photo(path, file, image.size)


def built(case: Case, folder: Path) -> Path:
    if not (folder / case.model).exists():
        print(f"{case.title}: building the model", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        case.build(folder)
    return folder / case.model


def compare(
    case: Case, model: Path, photos: dict[str, Photo], args: argparse.Namespace
) -> Iterator[Row | str]:
    """A row for each interface, or a sentence that says how its answers differ."""
    timed = partial(take_turns, rounds=args.rounds, seconds=args.seconds)
    on_cpu = args.device == args.rival_device == "cpu"
    with ExitStack() as stack:
        contenders = Contenders(model, args.device, args.precision, case.rival, args.rival_device, stack)
        for interface in args.interfaces:
            if case.interfaces and interface not in case.interfaces:
                continue
            print(f"{case.title}: {interface}", file=sys.stderr)
            if interface == LOAD:
                contenders.load_ours().close()  # the first load pays for imports and, on a GPU, for tuning
                contenders.load_rival()
                timing = timed(lambda: contenders.load_ours().close(), contenders.load_rival)
                yield Row(case.title, interface, {next(iter(photos)): timing})
                continue
            ours, theirs = (case.interfaces or INTERFACES)[interface](contenders)
            try:
                for photo in photos.values():
                    case.require_same(ours(photo), theirs(photo), answers.tolerance_for(photo.size, on_cpu))
            except AssertionError as difference:
                yield f"**Not timed:** {case.title}, {interface}: on {photo.path.name}, {difference}."
                continue
            timings = {
                name: timed(partial(ours, photo), partial(theirs, photo)) for name, photo in photos.items()
            }
            yield Row(case.title, interface, timings)


if __name__ == "__main__":
    sys.exit(main())
