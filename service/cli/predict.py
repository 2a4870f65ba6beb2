"""`convserve predict`: files and folders in, classes and embeddings out."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from convserve.engine.errors import InputError
from convserve.models.images import FORMATS, ImageError
from convserve.models.model import Model, Prediction, Prepared
from convserve.service.cli.embeddings import EmbeddingsFile
from convserve.service.cli.loading import loaded
from convserve.service.cli.terminal import notice, printable

_SUFFIXES = tuple(suffix for suffixes in FORMATS.values() for suffix in suffixes)


def predict(args: Namespace) -> int:
    """Goes on past a bad file, and then returns 1."""
    files = [file for path in args.images for file in (_search(path) if Path(path).is_dir() else [path])]
    if not files:
        raise InputError(f"there are no images in {', '.join(args.images)}")
    batch_size, done = min(args.max_batch_size, len(files)), 0
    with (
        EmbeddingsFile(args.embeddings) if args.embeddings else nullcontext() as embeddings,
        loaded(args, batch_size) as model,
        closing(_readable(model, files)) as images,
    ):
        model.require(embedding=embeddings is not None)
        while batch := list(islice(images, batch_size)):
            names, prepared = zip(*batch, strict=True)
            results = model.classify(prepared, args.top_k, embedding=embeddings is not None)
            with tqdm.external_write_mode():
                for name, result in zip(names, results, strict=True):
                    print((_as_json if args.json else _as_text)(name, result.predictions))
                    if embeddings and result.embedding is not None:
                        embeddings.append(name, result.embedding)
                sys.stdout.flush()
            done += len(batch)
    if len(files) > 1:
        notice(f"classified {done:,} of {len(files):,} images")
    return 0 if done == len(files) else 1


def _readable(model: Model, files: Sequence[str]) -> Generator[tuple[str, Prepared], None, None]:
    with tqdm(files, unit="image", leave=False, disable=True if len(files) == 1 else None) as progress:
        for file, prepared in zip(progress, model.prepare_all(files), strict=True):
            if isinstance(prepared, ImageError):
                notice(f"skipped {file}: {prepared}")
            else:
                yield file, prepared


def _search(folder: str) -> list[str]:
    """Its images at any depth, by name. Hidden files, such as macOS's `._` twins, don't count."""
    images: list[str] = []
    others: list[str] = []
    seen = set()
    # A folder that can't be listed stands in for its files, and is reported as unreadable in its turn.
    walk = os.walk(folder, onerror=lambda error: images.append(error.filename), followlinks=True)
    for parent, folders, names in walk:
        if (real := os.path.realpath(parent)) in seen:  # a link has led back to it
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in names:
            if not name.startswith("."):
                (images if name.lower().endswith(_SUFFIXES) else others).append(str(Path(parent, name)))
    if others:
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        notice(f"ignored {min(others)}{more}: not named like an image")
    return sorted(images)


def _as_json(file: str, predictions: list[Prediction]) -> str:
    return json.dumps({"file": file, "predictions": [asdict(prediction) for prediction in predictions]})


def _as_text(file: str, predictions: list[Prediction]) -> str:
    lines = [file, *(f"{prediction.score:8.2%}  {prediction.label}" for prediction in predictions)]
    return "\n".join(map(printable, lines))
