"""Whether memory stays flat over many requests and reloads: `python -m benchmarks.server.soak`.

Each round reloads the model while clients send it photos, tensors and broken files. By default the model is
ResNet-18 at a small input size: its weights are real, so a leaked copy shows, yet the requests are quick.
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.server import photos
from benchmarks.server.load import drive, for_requests, post, report, serving
from convserve.engine.cores import available_cores

ALLOWED_GROWTH = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--size", type=int, default=32, help="the input's height and width")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--reloads", type=int, default=50)
    photos.add_argument(parser)
    args = parser.parse_args()

    requests = _mixture(photos.read_photos(args.photos), args.size)
    options = ["--device", args.device, "--input-size", f"3,{args.size},{args.size}", "--allow-load"]
    options += ["--workers", args.workers]
    statuses: Counter[int] = Counter()
    reloads, memory, threads, files, decoders = [], [], [], [], []
    with (
        serving(["-m", "convserve", "serve", f"model={args.model}", *options]) as server,
        ThreadPoolExecutor() as pool,
    ):
        print(f"{'requests':>9}{'reloads':>9}{'memory MB':>11}{'threads':>9}{'files':>7}")
        for done in range(1, args.reloads + 1):
            reload = pool.submit(server.call, "POST", "/v2/repository/models/model/load")
            replies = drive(server, requests, 16, for_requests(args.requests // args.reloads))
            statuses.update({status: len(latencies) for status, latencies in replies.items()})
            reloads.append(reload.result()[0])
            server.call("GET", "/v2/health/live")  # by its reply, the server has seen the clients leave
            memory.append(server.memory_mb())
            # Decoders start as they are needed, so they have a bound of their own. A front end has a socket to each.
            parts = server.process.children()
            fork_servers = [fork_server for part in parts for fork_server in part.children()]
            lasting = [server.process, *parts, *fork_servers]
            decoders.append(sum(len(fork_server.children()) for fork_server in fork_servers))
            threads.append(sum(process.num_threads() for process in lasting))
            files.append(sum(process.num_fds() for process in lasting) - decoders[-1])
            if done % 5 == 0:
                print(
                    f"{statuses.total():9}{done:9}{memory[-1]:11.0f}{threads[-1]:9}{files[-1]:7}", flush=True
                )

    # The first fifth is left out, while the allocator's pools fill.
    fifth = max(args.reloads // 5, 1)
    early, late = slice(fifth, 2 * fifth), slice(-fifth, None)
    growth = median(memory[late]) / median(memory[early]) - 1
    print(f"\nreplies by status: {dict(statuses)}")
    print(f"median memory from the second fifth of the run to the last: {growth:+.1%}")
    return report(
        {
            "every reload succeeds": set(reloads) == {200},
            "only the broken files fail": statuses.keys() == {200, 400}
            and statuses[400] == args.reloads * (args.requests // args.reloads // len(requests)),
            f"memory grows by less than {ALLOWED_GROWTH:.0%}": growth < ALLOWED_GROWTH,
            "no thread or file leaks": all(
                min(count[late]) <= max(count[early]) for count in (threads, files)
            ),
            # Two queues, for the old model and the new.
            "no decoder leaks": max(decoders) <= 4 * args.workers * available_cores(),
        }
    )


def _mixture(files: list[bytes], size: int) -> list[bytes]:
    """The last is the one broken request."""
    predict, values = "/v1/models/model/predict", 3 * size * size
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 3, size, size], "data": [0.5] * values}
    return [
        *(post(predict, file) for file in files[:16]),
        post(f"{predict}?top_k=10&embedding=true&heatmap=true", files[0]),
        post("/v2/models/model/infer", json.dumps({"inputs": [tensor]}).encode(), "application/json"),
        post(predict, files[0][: len(files[0]) // 2]),
    ]


if __name__ == "__main__":
    sys.exit(main())
