"""The host's CPU time for each image on the CUDA path, beside a Pillow pipeline's.

    python -m benchmarks.server.host_cpu                       # on a GPU
    python -m tests.emulator -m benchmarks.server.host_cpu     # without one

Ours is decoding, staging into pinned memory and top-k. Theirs is decoding, resizing, normalising and top-k,
as in rivals.py. Neither side counts HTTP, the network's run or the calls into the CUDA driver: once the answer
has been checked, those calls are replaced by ones that do nothing, which leaves the emulator's work out too.
It needs the `clients` extra.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import thread_time
from unittest.mock import patch

import numpy as np

import convserve
from benchmarks.server import photos
from benchmarks.server.load import report
from benchmarks.server.near_free import save_near_free
from benchmarks.server.rivals import Classifier, export_for_rivals
from convserve.engine.cuda.runtime import Stream
from convserve.models.images import open_image

TARGET = 0.5
TOLERANCE = 5e-3
DRIVER_CALLS = ("upload", "download", "copy", "run", "replay", "mark", "wait_for", "finish")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    photos.add_argument(parser)
    args = parser.parse_args()

    files = photos.read_photos(args.photos)
    batches = [files[start : start + args.batch_size] for start in range(0, len(files), args.batch_size)]
    with tempfile.TemporaryDirectory() as folder:
        source = save_near_free(Path(folder))
        ours = convserve.load(source, "cuda", max_batch_size=args.batch_size, tune=False)
        theirs = Classifier(export_for_rivals(source, Path(folder, "rivals")))

    for batch in batches:  # every batch size that will be used is built here
        pictures = [ours.prepare(open_image(file)).picture for file in batch]
        for file, found in zip(batch, ours.backend.run_pictures(pictures)["logits"], strict=True):
            logits = theirs.run(theirs.preprocess(file))
            if not np.linalg.norm(found - logits) <= TOLERANCE * np.linalg.norm(logits):
                raise SystemExit("the GPU's logits differ from onnxruntime's")

    rounds = defaultdict(list)
    with patch.multiple(Stream, **dict.fromkeys(DRIVER_CALLS, lambda *args, **kwargs: None)):
        for _ in range(args.rounds):
            spent: defaultdict[str, float] = defaultdict(float)
            for batch in batches:
                times = [thread_time()]
                prepared = [ours.prepare(open_image(file)) for file in batch]
                times.append(thread_time())
                ours.classify(prepared)
                times.append(thread_time())
                for file in batch:
                    theirs.preprocess(file)
                    theirs.postprocess(logits)
                times.append(thread_time())
                for stage, seconds in zip(("decode", "stage", "theirs"), np.diff(times), strict=True):
                    spent[stage] += seconds
            for stage, seconds in spent.items():
                rounds[stage].append(1000 * seconds / len(files))

    decode, stage, pillow = map(median, rounds.values())
    print(f"CPU ms an image, in batches of {args.batch_size} (median of {args.rounds} rounds)\n")
    print(f"convserve       {decode + stage:6.2f}  (decoding {decode:.2f}, staging and top-k {stage:.2f})")
    print(f"Pillow, NumPy   {pillow:6.2f}")
    ratio = (decode + stage) / pillow
    return report({f"{ratio:.2f} of theirs (target {TARGET})": ratio <= TARGET})


if __name__ == "__main__":
    sys.exit(main())
