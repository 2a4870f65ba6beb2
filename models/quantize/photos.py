"""Splits the photos into a tuning set and a held-out set (the "proof"). No photo is in both, not even as a copy."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.engine.errors import InputError
from convserve.engine.pictures import Picture
from convserve.engine.resizing.crop import Crop, Pixels, image_of, pixels_of
from convserve.models.images.decoding import MAX_PIXELS, ImageError, open_image
from convserve.models.images.photos import Photo, Prepared
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.quantize.progress import progress

log = logging.getLogger(__name__)

_TUNING_SHARE = 0.4
_MIN_TUNING, _MAX_TUNING = 16, 192
MIN_PROOF, _MAX_PROOF = 20, 1000
_THUMBNAIL = (32, 32)
_COPY_TOLERANCE = 8
"""Resizing a photo, or saving it again as a JPEG, moves no pixel of its thumbnail by more grey levels than this."""


@dataclass(frozen=True)
class Split:
    tuning: list[Prepared]
    proof: list[str]
    """These stay on disk until they are needed, since there may be many."""
    copies: int
    unreadable: int


def samples_needed(agreement: float) -> int:
    """With fewer samples in the proof, a single changed answer would be more than `agreement` allows."""
    return max(MIN_PROOF, ceil(round(1 / (1 - agreement), 6)))


def split_photos(files: Sequence[str], preprocessing: Preprocessing, agreement: float) -> Split:
    """Takes a repeatable random sample of the files. Raises InputError if too few are readable and distinct."""
    min_proof = samples_needed(agreement)
    wanted = _MAX_TUNING + max(_MAX_PROOF, min_proof)
    files = sorted(files)
    random.Random(0).shuffle(files)
    first: list[Prepared] = []
    distinct: list[str] = []
    thumbnails = np.empty((min(wanted, len(files)), *_THUMBNAIL, len(preprocessing.channels)), np.int16)
    copies = unreadable = 0
    for file in progress(files, "Reading photos", "photo", len(thumbnails)):
        try:
            photo, thumbnail = _read(file, preprocessing)
        except ImageError as error:
            log.warning("skipped %s: %s", file, error)
            unreadable += 1
            continue
        if _is_copy(thumbnail, thumbnails[: len(distinct)]):
            copies += 1
            continue
        thumbnails[len(distinct)] = thumbnail
        distinct.append(file)
        if len(first) < _MAX_TUNING:
            first.append(photo)
        if len(distinct) == wanted:
            break

    if len(distinct) < _MIN_TUNING + min_proof:
        skipped = (
            f", besides {copies:,} copies and {unreadable:,} unreadable files" if copies or unreadable else ""
        )
        raise InputError(
            f"too few photos to tell whether int8 keeps an agreement of {agreement:g}: that takes at least "
            f"{_MIN_TUNING + min_proof:,}, and there are {len(distinct):,}{skipped}"
        )
    tuning = max(_MIN_TUNING, min(int(len(distinct) * _TUNING_SHARE), _MAX_TUNING, len(distinct) - min_proof))
    return Split(first[:tuning], distinct[tuning:], copies, unreadable)


def _is_copy(thumbnail: Pixels, others: NDArray[np.int16]) -> bool:
    """Whether another thumbnail is the same within the tolerance. One row is compared first, which rules out most."""
    row = len(thumbnail) // 2
    similar = others[np.abs(others[:, row] - thumbnail[row]).max(axis=(1, 2)) <= _COPY_TOLERANCE]
    return bool((np.abs(similar - thumbnail).max(axis=(1, 2, 3)) <= _COPY_TOLERANCE).any())


def _read(file: str, preprocessing: Preprocessing) -> tuple[Prepared, Pixels]:
    """The photo as the network sees it, and a thumbnail of the whole."""
    thumbnails = []

    def crop_and_shrink(pixels: Pixels, crop: Crop) -> Picture:
        thumbnails.append(pixels_of(image_of(pixels).resize(_THUMBNAIL, Image.Resampling.BILINEAR)))
        return Picture.cropped(pixels, crop)

    return Photo(open_image(file), preprocessing, MAX_PIXELS).prepare(crop_and_shrink), thumbnails[0]
