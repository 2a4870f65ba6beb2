"""The host's CPU time for each JPEG request on the CUDA path, beside a FastAPI app's.

    python -m benchmarks.server.host_cpu               # on a GPU
    python -m benchmarks.server.host_cpu --emulated    # without one

Both are real servers under load over loopback, and every process of each is counted, with its time in the operating
system. Both leave the network out: ours makes no calls into the CUDA driver once its answers have been checked (see
driverless.py), and theirs repeats one set of logits. It needs the `clients` extra. For a short run: `--rounds 1`.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.predictors import Classifier
from benchmarks.server import photos
from benchmarks.server.load import Server, drive, for_seconds, post, report, serving
from benchmarks.server.near_free import save_near_free
from benchmarks.server.rivals import export_for_rivals, load_classifier
from convserve.engine.cores import available_cores
from convserve.service.supervisor.server import default_workers

TARGET, GOAL = 8, 13
"""The rival's CPU time over ours."""
ENGINE_TARGET_US = 40
CORES = 16
"""Those of a typical GPU host."""
CHECKED = 2
"""As many as driverless.py really runs."""
CONNECTIONS = 128
PREDICT = "/v1/models/model/predict"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--emulated", action="store_true", help="use the tests' emulated GPU")
    parser.add_argument("--jpeg", choices=["device", "host"], default="device")
    parser.add_argument(
        "--workers",
        nargs="+",
        type=int,
        default=sorted({default_workers(1, available_cores()), default_workers(1, CORES)}),
        help=f"(default: this machine's, and that of {CORES} cores)",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each round")
    photos.add_argument(parser)
    args = parser.parse_args()

    files = photos.read_photos(args.photos)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = save_near_free(folder)
        exported = export_for_rivals(source, folder / "rivals")
        rival = stack.enter_context(
            serving(["-m", "benchmarks.server.rivals", "fastapi", exported, "--replay"], "/health")
        )
        ours = {}
        for workers in args.workers:
            launcher = ["-m", "tests.emulator"] * args.emulated + ["-m", "benchmarks.server.driverless"]
            options = [
                "--device",
                "cuda",
                "--jpeg",
                args.jpeg,
                "--workers",
                workers,
                "--no-tune",
                "--no-check",
            ]
            ours[workers] = stack.enter_context(serving([*launcher, "serve", f"model={source}", *options]))
            check(ours[workers], files[:CHECKED], load_classifier(exported))

        spent = {name: Counter() for name in ("rival", *ours)}
        for counted in [False] + [True] * args.rounds:  # the first round starts threads and touches memory
            for name, server in {"rival": rival, **ours}.items():
                used = load(server, files, args.seconds if counted else min(args.seconds, 1), name != "rival")
                spent[name].update(used if counted else {})

    theirs = 1e6 * spent["rival"]["all"] / spent["rival"]["requests"]
    print(f"CPU µs for each request of {np.mean([len(file) for file in files]) / 1000:.0f} KB\n")
    print(f"{'':26}{'all':>7}{'engine':>8}{'batch':>7}\n{'FastAPI, Pillow, NumPy':26}{theirs:7.0f}")
    verdicts = {}
    for workers in ours:
        used = spent[workers]
        whole, engine = (1e6 * used[part] / used["requests"] for part in ("all", "engine"))
        batch, name = used["requests"] / used["batches"], f"convserve, --workers {workers}"
        print(f"{name:26}{whole:7.0f}{engine:8.1f}{batch:7.1f}")
        verdicts[f"{name}: 1/{theirs / whole:.1f} of theirs (target 1/{TARGET}, goal 1/{GOAL})"] = (
            theirs / whole >= TARGET
        )
        claim = f"{name}: the engine takes {engine:.0f} µs an image (target {ENGINE_TARGET_US})"
        verdicts[f"{claim}, which allows {1e6 / engine:,.0f} a second"] = engine <= ENGINE_TARGET_US
    return report(verdicts)


def check(server: Server, files: list[bytes], rival: Classifier) -> None:
    for file in (files * CHECKED)[:CHECKED]:
        ours = rival.from_json(json.loads(server.call("POST", PREDICT, file)[1])["results"][0])
        found, wanted = ([entry["score"] for entry in answer] for answer in (ours, rival.predict(file)))
        np.testing.assert_allclose(
            found, wanted, rtol=0.02, err_msg="the GPU's scores differ from onnxruntime's"
        )


def load(server: Server, files: list[bytes], seconds: float, is_ours: bool) -> dict[str, float]:
    """One round's requests, the CPU seconds of all processes and, for ours, the engine's and its batches."""

    def totals() -> dict[str, float]:
        if not is_ours:
            return {"all": server.cpu_seconds()}
        (engine,) = [one for one in server.process.children() if not one.connections("tcp")]
        (batches,) = re.findall(rb"convserve_batch_size_count\S* (\S+)", server.call("GET", "/metrics")[1])
        return {"all": server.cpu_seconds(), "engine": sum(engine.cpu_times()[:2]), "batches": float(batches)}

    requests = [post(PREDICT if is_ours else "/predict", file) for file in files]
    before = totals()
    replies = drive(server, requests, CONNECTIONS if is_ours else 32, for_seconds(seconds))
    if replies.keys() != {200}:
        raise SystemExit(f"requests failed, with the statuses {list(replies)}")
    return {"requests": len(replies[200])} | {name: total - before[name] for name, total in totals().items()}


if __name__ == "__main__":
    sys.exit(main())
