"""JPEGs over HTTP, beside a plain FastAPI app and LitServe: `python -m benchmarks.server.serving`.

Everything runs on the CPU, and needs the `clients` extra. A model's servers are all started, checked to give
the same answers, and then loaded in turn for several short rounds, so that a drift in the machine's speed
falls on all alike. CPU time is that of the whole process tree. The clients share the machine.
For a short run: `--cases near-free --rounds 1`.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

import numpy as np

from benchmarks.server import photos
from benchmarks.server.load import Server, drive, for_seconds, percentile_ms, post, report, serving
from benchmarks.server.near_free import save_near_free
from benchmarks.server.rivals import export_for_rivals

TARGETS = {
    "near-free": {1: 1.25, 32: 1.6},
    "near-free-12mp": {8: 2.0},
    "resnet18": {1: 0.95, 32: 1.0},
}
"""For each case and number of connections, our throughput over the best rival's."""
RIVALS = {
    "FastAPI": ["fastapi", "--spin"],
    "FastAPI, no spinning": ["fastapi"],
    "LitServe, no spinning": ["litserve"],
}
"""onnxruntime's idle threads spin by default, which can take cores from decoding. convserve turns that off."""


@dataclass(frozen=True)
class Contender:
    server: Server
    path: str
    bodies: list[bytes]
    kind: str = "image/jpeg"

    def top_scores(self) -> list[list[float]]:
        replies = (self.server.call("POST", self.path, body, self.kind)[1] for body in self.bodies[:32])
        return [[p["score"] for p in json.loads(reply)["results"][0]["predictions"]] for reply in replies]


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0
    cpu_seconds: float = 0

    @property
    def throughput(self) -> float:
        return len(self.latencies) / self.seconds

    def add_round(self, contender: Contender, connections: int, seconds: float) -> None:
        requests = [post(contender.path, body, contender.kind) for body in contender.bodies]
        cpu, began = contender.server.cpu_seconds(), monotonic()
        replies = drive(contender.server, requests, connections, for_seconds(seconds))
        self.seconds += monotonic() - began
        self.cpu_seconds += contender.server.cpu_seconds() - cpu
        self.latencies += replies.pop(200, [])
        if replies:
            raise SystemExit(f"requests failed, with the statuses {list(replies)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--connections", nargs="+", type=int, help="in place of those that have targets")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of each round")
    photos.add_argument(parser)
    args = parser.parse_args()

    verdicts, files = {}, photos.read_photos(args.photos)
    for case in args.cases:
        with ExitStack() as stack:
            model = case.removesuffix("-12mp")
            contenders = start(model, files if model == case else photos.enlarged(files), stack)
            for connections in args.connections or TARGETS[case]:
                tallies = {name: Tally() for name in contenders}
                for _ in range(args.rounds):
                    for name, contender in contenders.items():
                        tallies[name].add_round(contender, connections, args.seconds)
                title = f"{case}, {connections} at once"
                print_table(title, tallies)
                ratio = tallies["convserve"].throughput / max(tallies[name].throughput for name in RIVALS)
                target = TARGETS[case].get(connections, 1.0)
                verdicts[f"{title}: {ratio:.2f}× the best rival's throughput (target {target}×)"] = (
                    ratio >= target
                )
    return report(verdicts)


def start(model: str, files: list[bytes], stack: ExitStack) -> dict[str, Contender]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    source = save_near_free(folder) if model == "near-free" else "timm/resnet18.a1_in1k"
    exported = export_for_rivals(source, folder / "rivals")
    ours = stack.enter_context(serving(["-m", "convserve", "serve", f"model={source}", "--device", "cpu"]))
    contenders = {"convserve": Contender(ours, "/v1/models/model/predict", files)}
    for name, options in RIVALS.items():
        server = stack.enter_context(
            serving(["-m", "benchmarks.server.rivals", *options, exported], "/health")
        )
        if "litserve" in options:
            head = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="photo.jpg"\r\n\r\n'
            forms = [head + file + b"\r\n--boundary--\r\n" for file in files]
            contenders[name] = Contender(server, "/predict", forms, "multipart/form-data; boundary=boundary")
        else:
            contenders[name] = Contender(server, "/predict", files)

    expected = contenders["convserve"].top_scores()
    for name, contender in contenders.items():
        np.testing.assert_allclose(
            contender.top_scores(), expected, atol=1e-4, err_msg=f"{name} answers otherwise"
        )
        Tally().add_round(contender, connections=8, seconds=0.2)  # starts its threads and sizes its buffers
    return contenders


def print_table(title: str, tallies: dict[str, Tally]) -> None:
    print(f"\n{title:26}{'requests/s':>12}{'p50 ms':>10}{'p99 ms':>10}{'CPU ms each':>13}")
    for name, tally in tallies.items():
        p50, p99 = (percentile_ms(tally.latencies, percent) for percent in (50, 99))
        cpu_ms = 1000 * tally.cpu_seconds / len(tally.latencies)
        print(f"{name:26}{tally.throughput:12.1f}{p50:10.1f}{p99:10.1f}{cpu_ms:13.2f}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
