"""Sends photos of many input sizes to a real server, and prints its memory, and how a known size and a neighbour fare.

    python -m tests.service.many_shapes [--model MODEL] [--device cpu|cuda|emulator] [--shapes 500]

Without a model it uses a tiny one that takes each photo at its own size. It exits with 1 unless every reply is a 200,
and each process's memory in the last quarter of the run stays within 5% of its peak in the second.
"""

import argparse
import statistics
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

from convserve.models.formats.readers import default_name, read_checkpoint
from tests.models.checkpoints import save_tiny_resnet
from tests.models.test_sizes import write
from tests.service.servers import ServerProcess, encode, picture, png

CLIENTS = 4


def distinct_photos(model, count, largest):
    """JPEGs that each need another input size, as far as the model's rule has that many."""
    recipe, by_size = read_checkpoint(model).preprocessing, {}
    for height, width in np.random.default_rng(0).integers(largest // 4, largest, (100 * count, 2)).tolist():
        by_size.setdefault(recipe.crop(height, width).size, (width, height))
    return [encode(picture(0, size), "JPEG") for size in list(by_size.values())[:count]]


def megabytes(server):
    """The resident memory of the supervisor, the engine and the front end."""
    parent = psutil.Process(server.process.pid)
    return [each.memory_info().rss >> 20 for each in (parent, *parent.children())]


def keep_asking(server, name, photo, done):
    replies = []
    while not done.wait(0.02):
        started = perf_counter()
        replies.append((server.predict(photo, name).status_code, perf_counter() - started))
    return replies


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "emulator"])
    parser.add_argument("--shapes", type=int, default=500)
    args = parser.parse_args()
    model = args.model or write(folder, None, keep_shape={"longer": 36})
    name, (known, *photos) = (
        default_name(model),
        distinct_photos(model, args.shapes + 1, 900 if args.model else 36),
    )
    emulated = args.device == "emulator"
    launcher = ("-m", "tests.emulator", "-m", "convserve") if emulated else ("-m", "convserve")
    flags = (
        ["--device", "cuda", "--no-tune", "--max-batch-size", 2] if emulated else ["--device", args.device]
    )
    neighbour, memory, statuses, done = save_tiny_resnet(folder / "tiny"), [], Counter(), threading.Event()
    with (
        ServerProcess(folder, model, neighbour, *flags, "--workers", 1, launcher=launcher) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        statuses.update(server.predict(known, name).status_code for _ in range(2))
        bystanders = {
            "the known size": server.background.submit(keep_asking, server, name, known, done),
            "the neighbour": server.background.submit(keep_asking, server, "tiny", png(), done),
        }
        try:
            for count, reply in enumerate(pool.map(lambda photo: server.predict(photo, name), photos), 1):
                statuses[reply.status_code] += 1
                memory.append(megabytes(server))
                if count % max(len(photos) // 10, 1) == 0:
                    gpu = server.metric("convserve_gpu_memory_bytes", model=name) / 2**20
                    print(f"{count} shapes: processes {memory[-1]} MB, GPU {gpu:.2f} MB")
        finally:
            done.set()
        print(f"new shapes: {dict(statuses)}")
        for who, future in bystanders.items():
            codes, seconds = zip(*future.result(), strict=True)
            statuses.update(codes)
            print(
                f"{who}: {dict(Counter(codes))}, median {statistics.median(seconds):.3f} s, most {max(seconds):.3f} s"
            )
    _, second, _, last = (quarter.max(0) for quarter in np.array_split(np.array(memory), 4))
    return int(statuses.keys() != {200} or any(last > 1.05 * second))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
