"""`convserve adapt`: re-estimates a model's batch-norm statistics on unlabelled photos, and reports their drift."""

import json
import random
import shlex
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from convserve.engine.atomic import require_empty
from convserve.engine.backend import Options
from convserve.engine.batch_statistics import MovingStatistics
from convserve.engine.errors import InputError
from convserve.engine.reports.tables import table
from convserve.models.adaptation import Adaptation
from convserve.models.formats.readers import read_checkpoint
from convserve.service.cli.files import images_among
from convserve.service.cli.terminal import notice, show
from convserve.service.shared.text import printable


def adapt(args: Namespace) -> int:
    """Skips files that cannot be read, and returns 1 if there were any."""
    if not args.dry_run:
        _require_usable_output(args.output, Path(args.model), args.force)
    files = images_among(args.images)
    if args.shuffle:
        random.Random(0).shuffle(files)
    elif len(files) > args.batch_size and len({Path(file).parent for file in files}) > 1:
        notice("the last batches count most: if each folder holds one kind of photo, add --shuffle")
    adaptation = Adaptation(read_checkpoint(args.model, args.input_size, convert=True), args.momentum)
    if not args.dry_run:
        adaptation.check_output(args.output)
    size = min(args.batch_size, len(files))
    options = Options(args.device, size, not args.no_tune, not args.no_check, "on demand", jpeg="host")
    skipped = 0
    progress = tqdm(files, unit="image", leave=False, disable=None)
    for file, error in zip(progress, adaptation.run(files, options), strict=True):
        if error:
            notice(f"skipped {file}: {error}")
            skipped += 1
    if not (statistics := adaptation.statistics).batches:
        raise InputError("too few of the images could be read")
    show(_as_json(statistics) if args.json else _as_text(statistics))
    if not args.dry_run:
        adaptation.save(args.output, args.input_size, args.force)
        notice(f"the checkpoint's own statistics still weigh {args.momentum**statistics.batches:.0%}")
        notice(f"see whether it helps: convserve eval {shlex.quote(str(args.output))} FOLDER")
    return 1 if skipped else 0


def _require_usable_output(output: Path | None, model: Path, force: bool) -> None:
    if output is None:
        raise InputError("give --output DIR for the adapted model, or --dry-run for the report alone")
    if output.exists() and model.exists() and output.samefile(model if model.is_dir() else model.parent):
        raise InputError(f"{output} holds the model that is being adapted: name another folder")
    require_empty(output, force)


def _as_json(statistics: MovingStatistics) -> str:
    layers = list(map(asdict, statistics.drift()))
    return json.dumps({"images": statistics.samples, "batches": statistics.batches, "layers": layers})


def _as_text(statistics: MovingStatistics) -> str:
    drifts = statistics.drift()
    rows = [
        {
            "Layer": printable(each.layer),
            "Channels": f"{each.channels:,}",
            "Mean shift": f"{each.mean_shift:.2f}σ",
            "Spread": f"{each.spread_factor:.2f}×",
        }
        for each in drifts
    ]
    furthest = max(drifts, key=lambda each: each.mean_shift)
    return (
        f"{table(rows, numbers=('Channels', 'Mean shift', 'Spread'))}\n\n"
        f"Images: {statistics.samples:,}. Batches: {statistics.batches:,}. "
        f"The means of {printable(furthest.layer)} lie furthest from the checkpoint's."
    )
