"""What int8 costs in accuracy, and what it gains in speed on this CPU.

PHOTOS is a folder of ImageNet JPEGs, each named for its class's index, such as 207.jpg. In the order of their names,
the first, third, fifth and so on go to `convserve quantize`. The others are used only here.

`accuracy` compares five trained classifiers with their int8 forms. `speed` times ResNet-50 from JPEG to answer, beside
Pillow with OpenVINO: `pip install --no-deps openvino`, which leaves out its telemetry.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import convserve
from benchmarks import tables
from benchmarks.predictors import OpenVinoClassifier
from benchmarks.processes import Record
from benchmarks.server.photos import enlarged
from benchmarks.tasks.cases import MODEL
from benchmarks.tasks.interfaces import INTERFACES, Contenders, Photo
from benchmarks.tasks.timing import median_ms
from convserve.engine.atomic import atomic_file, atomic_folder
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.quantize.folder import write_folder

RESNET_50 = "timm/resnet50.a1_in1k"
MODELS = (
    RESNET_50,
    "timm/resnet18.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/efficientnet_b0.ra_in1k",
)
OURS = "convserve int8"
PHOTO_SIZE = 500, 375


def quantized(model: str, photos: Sequence[Path], cache: Path) -> tuple[Path, dict[str, Any]]:
    """The int8 folder, and the command's report. Both are made only if `cache` lacks them."""
    folder, report = cache / default_name(model), cache / f"{default_name(model)}.json"
    if not report.exists():
        print(f"{model}: quantising", file=sys.stderr)
        arguments = [model, *photos, "--output", folder, "--force", "--device", "cpu", "--json"]
        command = [sys.executable, "-m", "convserve", "quantize", *map(str, arguments)]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        with atomic_file(report) as file:
            file.write(printed)
    return folder, json.loads(report.read_text())


def accuracy(model: str, photos: Sequence[Path], cache: Path) -> Record:
    folder, report = quantized(model, photos[::2], cache)
    judged = photos[1::2]
    truth = np.array([int(photo.stem) for photo in judged])
    before, after = top_classes(model, judged), top_classes(folder, judged)
    return {
        "model": default_name(model),
        "MACs_in_int8_%": 100 * report["int8_share"],
        "its_own_proof": f"{report['agreement']['value']:.1%} of {report['agreement']['samples']}",
        "other_photos": len(judged),
        "fp32_top-1_%": 100 * float(np.mean(before == truth)),
        "int8_top-1_%": 100 * float(np.mean(after == truth)),
        "same_class_%": 100 * float(np.mean(before == after)),
    }


def top_classes(model: str | Path, photos: Sequence[Path]) -> np.ndarray:
    with convserve.load(model, "cpu", max_batch_size=8) as loaded:
        return np.array([best.index for (best,) in loaded.predict(photos, top_k=1)])


def speed(args: argparse.Namespace, photos: Sequence[Path], cache: Path, scratch: Path) -> Iterator[Record]:
    """All four take turns in each round, so that a drift in the machine's speed affects them alike."""
    int8, _ = quantized(RESNET_50, photos[::2], cache)
    with atomic_folder(fp32 := scratch / "fp32") as draft:
        original = read_checkpoint(RESNET_50)
        write_folder(original, original.graph, draft)
    photo = Photo(photos[1], enlarged([photos[1].read_bytes()], PHOTO_SIZE)[0], PHOTO_SIZE)
    for interface in ("Python", "HTTP"):
        with ExitStack() as stack:
            in_int8, in_fp32 = (
                INTERFACES[interface](
                    Contenders(folder / MODEL, "cpu", "fp32", OpenVinoClassifier, "cpu", stack)
                )
                for folder in (int8, fp32)
            )
            sides: dict[str, Callable[[Photo], Any]] = {
                OURS: in_int8.ours,
                "convserve fp32": in_fp32.ours,
                "Pillow + OpenVINO, its default": in_fp32.theirs,
                "Pillow + OpenVINO, the same int8 file": in_int8.theirs,
            }
            if (
                len(
                    set((classes := {name: call(photo)[0]["index"] for name, call in sides.items()}).values())
                )
                > 1
            ):
                raise SystemExit(f"not timed, because the top classes differ: {classes}")
            rounds = [
                {name: median_ms(partial(call, photo), args.seconds) for name, call in sides.items()}
                for _ in range(args.rounds)
            ]
        for name in sides:
            yield {
                "interface": interface,
                "contender": name,
                "ms": median(each[name] for each in rounds),
                "our_int8_is_faster_by": f"{median(each[name] / each[OURS] for each in rounds):.2f}×",
            }


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.int8", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["accuracy", "speed"])
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument(
        "--cache", type=Path, help="a folder that keeps the int8 models from one run to the next"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.7, help="of each contender's turn in a round")
    args = parser.parse_args()
    photos = sorted(args.photos.glob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        if args.part == "accuracy":
            records = [accuracy(model, photos, cache) for model in MODELS]
        else:
            records = list(speed(args, photos, cache, Path(scratch)))
    print(*tables.markdown(records), sep="\n\n")


if __name__ == "__main__":
    main()
