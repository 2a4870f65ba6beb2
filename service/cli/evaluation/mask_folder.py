"""Pairs a folder of true masks with their photos, and reads the masks."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from convserve.engine.errors import InputError
from convserve.service.cli.evaluation.class_folders import SPLIT, subfolders
from convserve.service.cli.files import images_in
from convserve.service.cli.terminal import notice

_MASK_FOLDERS = ("masks", "annotations", "labels", "SegmentationClass")
_PHOTO_FOLDERS = ("images", "JPEGImages")
_MASK_SUFFIX = re.compile(r"[_-](mask|label|gt|seg)$")


def paired_masks(folder: Path, photos: Path | None) -> dict[str, str]:
    """Each photo's mask. `folder` holds the masks, or else a folder of them beside one of photos."""
    if not folder.is_dir():
        raise InputError(f"a segmenter is measured on a folder of masks, and {folder} is a file")
    folder = next((folder / name for name in _MASK_FOLDERS if (folder / name).is_dir()), folder)
    if splits := [each.name for each in subfolders(folder) if SPLIT.fullmatch(each.name)]:
        raise InputError(f"{folder} holds parts of a data set: name one, such as {folder / splits[-1]}")
    photos = photos or _photos_beside(folder.absolute())
    masks = images_in(folder)
    if photos.samefile(folder):  # as Roboflow exports them
        photo_files = [file for file in masks if not _MASK_SUFFIX.search(Path(file).stem)]
        masks = sorted(set(masks) - set(photo_files))
    else:
        photo_files = images_in(photos)
    by_name: dict[str, list[str]] = {}
    for photo in photo_files:
        by_name.setdefault(_name(photo, photos), []).append(photo)
    pairs: dict[str, str] = {}
    for mask in masks:
        name = _name(mask, folder)
        found = by_name.get(name) or by_name.get(_MASK_SUFFIX.sub("", name), [])
        if len(found) != 1 or found[0] in pairs:
            raise InputError(f"{mask} needs one photo of its own name in {photos}, with no other mask")
        pairs[found[0]] = mask
    if not pairs:
        raise InputError(f"there are no masks in {folder}")
    if unlabelled := sum(map(len, by_name.values())) - len(pairs):
        notice(f"photos without a mask are left out, and there are {unlabelled:,}")
    return pairs


def _photos_beside(masks: Path) -> Path:
    """`images` in place of the masks' folder, or of its parent, as with masks/val and images/val."""
    for name in _PHOTO_FOLDERS:
        for photos in (masks.parent / name, masks.parent.parent / name / masks.name):
            if photos.is_dir() and photos != masks:
                return photos
    raise InputError(
        f"there is no folder `images` beside the masks in {masks}: name the photos' folder with --photos"
    )


def _name(file: str, folder: Path) -> str:
    return str(Path(file).relative_to(folder).with_suffix(""))


def read_mask(file: str) -> NDArray[np.uint8]:
    """A mask's values, upright. They are a palette's indices, or else its grey levels."""
    try:
        with Image.open(file) as image:
            values = np.asarray(ImageOps.exif_transpose(image))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"the mask {file} cannot be read ({error})") from None
    if values.ndim == 3:
        colours = values[..., : 1 if values.shape[2] == 2 else 3]  # without alpha
        if (colours != colours[..., :1]).any():
            raise InputError(
                f"the mask {file} has colours: save each pixel's class as a grey level or a palette index"
            )
        values = values[..., 0]
    if ((as_bytes := values.astype(np.uint8)) != values).any():
        raise InputError(f"the mask {file} has values that are no whole numbers from 0 to 255")
    return as_bytes
