"""Checks that a model written with --force won't be mixed up with another model's files in the same folder."""

from collections.abc import Collection, Iterable
from pathlib import Path

from convserve.engine.errors import InputError
from convserve.models.formats.exported import exported_models


def require_no_other_model(folder: Path, written: Collection[str], read_with: Iterable[str]) -> None:
    """Raises InputError if a file that stays in `folder` would be loaded with the new model, or in its place.

    Args:
        written: the names of the new model's files, which replace any that are there.
        read_with: the names of the files that loading such a model looks for.
    """
    if not folder.is_dir():
        return
    for file in (*map(folder.joinpath, read_with), *exported_models(folder)):
        if file.name not in written and file.exists():
            raise InputError(
                f"{file} is another model's, and would be loaded with the new one: "
                "delete it, or name another folder"
            )
