"""Far more clients than the model can serve: `python -m benchmarks.server.overload`.

The clients ignore Retry-After and try again at once. Meanwhile another process probes health on fresh
connections, as a kubelet does, and watches the server's memory.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from time import monotonic, sleep

import psutil

from benchmarks.server import photos
from benchmarks.server.load import Server, drive, for_seconds, percentile_ms, post, report, serving


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet50.a1_in1k")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--workers", type=int, default=2)
    photos.add_argument(parser)
    args = parser.parse_args()

    requests = [post("/v1/models/model/predict", photo) for photo in photos.read_photos(args.photos)]
    options = ["--device", args.device, "--workers", args.workers]
    with serving(["-m", "convserve", "serve", f"model={args.model}", *options]) as server:
        idle_mb, began = server.memory_mb(), monotonic()
        with ProcessPoolExecutor(1) as prober:
            watching = prober.submit(watch, server.process.pid, server.port, args.seconds)
            replies = drive(server, requests, args.clients, for_seconds(args.seconds))
            probes, healthy, memory = watching.result()
        seconds = monotonic() - began

    print(f"{args.clients} clients on {args.model} for {args.seconds:g} s\n")
    print(f"{'':12}{'count':>8}{'p50 ms':>10}{'p99 ms':>10}{'max ms':>10}")
    rows = {f"status {status}": replies[status] for status in sorted(replies)} | {"probes": probes}
    for name, latencies in rows.items():
        print(f"{name:12}{len(latencies):8}", *(f"{percentile_ms(latencies, p):9.0f}" for p in (50, 99, 100)))
    early, late = max(memory[: len(memory) // 2]), max(memory[len(memory) // 2 :])
    print(f"\n{len(replies.get(200, [])) / seconds:.1f} answers a second")
    print(
        f"memory: {idle_mb:.0f} MB idle, at most {early:.0f} MB in the first half and {late:.0f} MB in the second"
    )
    return report(
        {
            "every probe is answered with 200 within a second": healthy and max(probes) < 1,
            "every request is either answered or shed": 200 in replies and replies.keys() <= {200, 503},
            "memory stops growing": late <= 1.1 * early,
        }
    )


def watch(pid: int, port: int, seconds: float) -> tuple[list[float], bool, list[float]]:
    """The probes' latencies, whether all passed, and the memory at each."""
    server, go_on = Server(psutil.Process(pid), port), for_seconds(seconds)
    latencies, statuses, memory = [], set(), []
    while go_on():
        for probe in ("live", "ready"):
            began = monotonic()
            statuses.add(server.call("GET", f"/v2/health/{probe}")[0])
            latencies.append(monotonic() - began)
            memory.append(server.memory_mb())
            sleep(0.1)
    return latencies, statuses == {200}, memory


if __name__ == "__main__":
    sys.exit(main())
