"""A detector's host CPU time for each frame on the CUDA path, beside a FastAPI app's.

    python -m benchmarks.server.detector_cpu               # on a GPU
    python -m benchmarks.server.detector_cpu --emulated    # without one

The method is host_cpu.py's: real servers under load, every process counted, and the network left out on both sides.
The model gives what a YOLO gives for a busy scene, and both servers must first find the same boxes in it.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.server import photos
from benchmarks.server.host_cpu import CHECKED, PREDICT, load
from benchmarks.server.load import Server, serving
from benchmarks.server.near_free import OBJECTS, save_near_free_detector


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--emulated", action="store_true", help="use the tests' emulated GPU")
    parser.add_argument("--jpeg", nargs="+", choices=["device", "host"], default=["device", "host"])
    parser.add_argument("--frame", nargs=2, type=int, default=[1280, 720], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="of each round")
    photos.add_argument(parser)
    args = parser.parse_args()

    frames = photos.enlarged(photos.read_photos(args.photos), tuple(args.frame))
    with ExitStack() as stack:
        source = save_near_free_detector(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        rival = stack.enter_context(serving(["-m", "benchmarks.server.rival_detector", source], "/health"))
        servers = {"FastAPI, Pillow, NumPy": rival}
        for jpeg in args.jpeg:
            launcher = ["-m", "tests.emulator"] * args.emulated + ["-m", "benchmarks.server.driverless"]
            options = ["--device", "cuda", "--jpeg", jpeg, "--no-tune", "--no-check"]
            ours = stack.enter_context(serving([*launcher, "serve", f"model={source}", *options]))
            for frame in frames[:CHECKED]:
                require_same_boxes(ours, rival, frame)
            servers[f"convserve, --jpeg {jpeg}"] = ours

        spent = {name: Counter() for name in servers}
        for counted in [False] + [True] * args.rounds:  # the first round starts threads and touches memory
            for name, server in servers.items():
                used = load(
                    server, frames, args.seconds if counted else min(args.seconds, 1), server is not rival
                )
                spent[name].update(used if counted else {})

    kilobytes = np.mean([len(frame) for frame in frames]) / 1000
    print(
        f"CPU µs for each {args.frame[0]}x{args.frame[1]} frame of {kilobytes:.0f} KB, with {OBJECTS} boxes\n"
    )
    print(f"{'':26}{'all':>7}{'engine':>8}{'batch':>7}")
    theirs, *_ = each = [1e6 * used["all"] / used["requests"] for used in spent.values()]
    for (name, used), whole in zip(spent.items(), each, strict=True):
        row = f"{name:26}{whole:7.0f}"
        if "engine" in used:
            row += f"{1e6 * used['engine'] / used['requests']:8.1f}{used['requests'] / used['batches']:7.1f}"
            row += f"   1/{theirs / whole:.1f} of theirs"
        print(row)
    return 0


def require_same_boxes(ours: Server, rival: Server, frame: bytes) -> None:
    found, wanted = (
        json.loads(server.call("POST", path, frame)[1])["results"][0]["detections"]
        for server, path in ((ours, PREDICT), (rival, "/predict"))
    )
    np.testing.assert_equal([len(found), len(wanted)], [OBJECTS] * 2, err_msg="the number of boxes")
    for key, tolerance in {"index": 0, "score": 0.02, "box": 2}.items():
        values = ([each[key] for each in boxes] for boxes in (found, wanted))
        np.testing.assert_allclose(*values, rtol=0, atol=tolerance, err_msg=f"the servers differ in {key}")


if __name__ == "__main__":
    sys.exit(main())
