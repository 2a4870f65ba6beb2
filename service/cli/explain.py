"""`convserve explain`: shows which parts of a photo support a class."""

import os
from argparse import Namespace

from convserve.engine.errors import InputError
from convserve.models.images.decoding import ImageError, decode, open_image
from convserve.models.model import Model
from convserve.service.cli.drawing import save_new_png
from convserve.service.cli.loading import loaded
from convserve.service.cli.terminal import json_line, show
from convserve.service.shared.text import printable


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
        preprocessing = model.require_preprocessing()
    if args.output:
        save_new_png(found.draw(decode(open_image(args.image), preprocessing)), args.output)
    show(json_line(found.to_json()) if args.json else "\n".join(map(printable, found.to_text())))
    return 0
