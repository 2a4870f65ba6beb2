"""`convserve explain`: which parts of a photo speak for a class."""

import json
import os
from argparse import Namespace

import numpy as np
from PIL import Image, ImageOps

from convserve.engine.errors import InputError
from convserve.models.images.decoding import ImageError, decode, open_image
from convserve.models.model import Model
from convserve.models.tasks.explanation import Explanation
from convserve.service.cli.loading import loaded
from convserve.service.cli.pictures import save_new_png
from convserve.service.cli.terminal import show
from convserve.service.shared.text import printable

_SHADES = " ░▒▓█"
_COLUMNS = 28
_OPACITY = 0.6


def explain(args: Namespace) -> int:
    if args.output and os.path.lexists(args.output):
        raise InputError(f"{args.output} exists: give --output a new file")
    if args.output and not args.output.parent.is_dir():
        raise InputError(f"cannot write {args.output}: there is no folder {args.output.parent}")
    try:
        open_image(args.image)  # a bad file is refused before a slow load
    except ImageError as error:
        raise ImageError(f"{args.image}: {error}") from None
    with loaded(args, max_batch_size=1) as model:
        (found,) = Model(model).explain([args.image], args.target, layer=args.layer, method=args.method)
        decode_options = model.require_preprocessing().decode_options
    if args.output:
        save_new_png(overlaid(decode(open_image(args.image), decode_options), found), args.output)
    show(json.dumps(found.to_json() | {"values": found.values.tolist()}) if args.json else _as_text(found))
    return 0


def overlaid(photo: Image.Image, found: Explanation) -> Image.Image:
    """The upright photo, coloured where the network saw it, and darkened elsewhere."""
    (width, height), (left, top, right, bottom) = found.values.shape[::-1], found.box
    across, down = width / (right - left), height / (bottom - top)
    whole_photo = -left * across, -top * down, (1 - left) * across, (1 - top) * down
    heat = _grey(found).transform(photo.size, Image.Transform.EXTENT, whole_photo, Image.Resampling.BILINEAR)
    return Image.blend(photo, ImageOps.colorize(heat, "#000004", "#fcffa4", "#bc3754"), _OPACITY)


def _grey(found: Explanation) -> Image.Image:
    return Image.fromarray(np.round(255 * found.values).astype(np.uint8))


def _as_text(found: Explanation) -> str:
    """A terminal's cells are about twice as tall as wide."""
    height, width = found.values.shape
    size = _COLUMNS, min(max(round(_COLUMNS * height / width / 2), 1), _COLUMNS)
    cells = np.asarray(_grey(found).resize(size, Image.Resampling.BILINEAR), int)
    rows = ("".join(_SHADES[cell] for cell in row) for row in cells * len(_SHADES) // (cells.max() + 1))
    method = "Saliency" if found.method == "saliency" else f"Grad-CAM at {printable(found.layer)}"
    title = f"{method} for {printable(found.label)} (class {found.index}), {width}×{height}"
    if found.method == "gradcam" and found.range[1] == 0:
        title += ", and no place speaks for this class"
    return "\n".join([title, *(f"│{row}│" for row in rows)])
