"""Measures what photos with a thousand regions cost a neighbour, who sends small ones to the same pipeline.

The detector is nearly free, and the second model is real, so that a crowded photo takes the CPU many seconds.
"""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.server.load import drive, for_requests, percentile_ms, post, report, serving
from benchmarks.server.photos import enlarged, read_photos
from benchmarks.tables import markdown
from tests.models.pipelines.tiny import crowd

REGIONS = 1000
PATH = "/v1/models/both/predict"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server.regions", description=__doc__)
    parser.add_argument("--then", default="timm/resnet50.a1_in1k", help="the second model")
    parser.add_argument("--device", default="cpu")
    args, photos = parser.parse_args(), read_photos(None)
    # Square, or some of the detector's boxes would lie in its padding, and never reach the second model.
    crowded = post(f"{PATH}?top_k=1", enlarged(photos, (3464, 3464))[0])
    small = post(f"{PATH}?max_detections=1", enlarged(photos, (432, 432))[0])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "both.yaml")).write_text(
            f"detector: {crowd(Path(folder), REGIONS)}\nthen: {args.then}\n"
        )
        with (
            serving(["-m", "convserve", "serve", path, "--device", args.device]) as server,
            ThreadPoolExecutor() as pool,
        ):
            alone = drive(server, [small], 1, for_requests(30))
            crowds = pool.submit(drive, server, [crowded], 1, for_requests(2))
            beside = drive(server, [small], 1, lambda: not crowds.done())
            (rows_run,) = re.findall(
                rb"(?m)^convserve_batch_size_sum.* (.+)$", server.call("GET", "/metrics")[1]
            )
    rows = {"neighbour alone": alone, "neighbour beside them": beside, "crowded photos": crowds.result()}
    records = [
        {"requests": name, "status": status, "count": len(seconds)}
        | {
            f"{title}_ms": f"{percentile_ms(seconds, percent):,.0f}"
            for title, percent in (("median", 50), ("worst", 100))
        }
        for name, by_status in rows.items()
        for status, seconds in by_status.items()
    ]
    print(*markdown(records), sep="\n\n")
    return report(
        {
            "every request is answered": all(list(each) == [200] for each in rows.values()),
            "every region has run": float(rows_run)
            == 2 * (REGIONS + 1) + 2 * (len(alone[200]) + len(beside[200])),
            "no neighbour waits a second": max(map(max, beside.values())) < 1,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
