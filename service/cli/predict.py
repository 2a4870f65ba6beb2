"""`convserve predict`: files and folders in, the answers of the model's task out."""

import json
import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np
from tqdm import tqdm

from convserve.models.checkpoint import TaskName
from convserve.models.tasks.classification import Classified
from convserve.models.tasks.task import Result
from convserve.service.cli.drawing import Drawings
from convserve.service.cli.embeddings import saving_embeddings
from convserve.service.cli.files import images_among
from convserve.service.cli.loading import loaded
from convserve.service.cli.spreadsheet import Spreadsheet
from convserve.service.cli.terminal import notice
from convserve.service.shared.text import printable


def predict(args: Namespace) -> int:
    """Goes on past a bad file, and then returns 1."""
    files = images_among(args.images)
    done = 0
    with (
        saving_embeddings(args.embeddings) if args.embeddings else nullcontext() as embeddings,
        loaded(args, min(args.max_batch_size, len(files))) as model,
        tqdm(files, unit="image", leave=False, disable=True if len(files) == 1 else None) as progress,
    ):
        options = model.task.options(
            args.top_k,
            embedding=embeddings is not None,
            threshold=args.threshold,
            iou=args.iou,
            max_detections=args.max_detections,
        )
        drawings = Drawings(args.draw, files, model) if args.draw else None
        spreadsheet = Spreadsheet(model.task.name)
        for file, result in zip(progress, model.predict_each(files, options), strict=True):
            if isinstance(result, Exception):
                notice(f"skipped {file}: {result}")
                continue
            done += 1
            for warning in model.task.photo_warnings(result):
                notice(f"{file}: {warning}")
            with tqdm.external_write_mode():
                if args.csv:
                    spreadsheet.add(file, result)
                else:
                    print(_as_json(file, result) if args.json else _as_text(file, model.task.name, result))
                sys.stdout.flush()
            if embeddings:
                embeddings.append(file, result.embedding)
            if drawings:
                drawings.save(file, result)
    if len(files) > 1:
        verb = "classified" if model.task.name == "classification" else "read"
        notice(f"{verb} {done:,} of {len(files):,} images")
    return 0 if done == len(files) else 1


def _as_json(file: str, result: Result) -> str:
    parts = result.to_json()
    if isinstance(result, Classified):  # a classifier's embedding is only for its own file
        parts.pop("embedding", None)
    return json.dumps({"file": file, **parts}, default=_plain)


def _plain(part: Any) -> object:
    return part.tolist() if isinstance(part, np.ndarray) else asdict(part)


def _as_text(file: str, task: TaskName, result: Any) -> str:
    match task:
        case "classification":
            lines = [f"{each.score:8.2%}  {each.label}" for each in result.predictions]
        case "regression":
            lines = [f"{each.score:8.6g}  {each.label}" for each in result.predictions]
        case "detection":
            lines = [
                f"{each.score:8.2%}  {each.label}  {[*map(round, each.box)]}" for each in result.detections
            ]
        case "segmentation":
            lines = [f"{each.fraction:8.2%}  {each.label}" for each in result.segments]
        case "embedding":
            start = ", ".join(f"{value:.4g}" for value in result.embedding[:4])
            lines = [f"{len(result.embedding):8,}  values, starting {start}"]
    return "\n".join(map(printable, [file, *(lines or ["  nothing found"])]))
