"""`--preprocess`: how the user says that training prepared its photos, where the checkpoint does not."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

from convserve.engine.errors import require
from convserve.engine.window import Pair
from convserve.models.convert.original import Original, Transform
from convserve.models.convert.report import mean_and_std
from convserve.models.formats.labels import read_labels
from convserve.models.formats.settings.sizes import read_sizes
from convserve.models.sources.config import Config

_NAMED = ("pretrained", "stretch", "crop")
_CROP_FRACTION = 0.875


class PreprocessFlag:
    """The value of `--preprocess`, if any. A settings file is read at once, since it may set the input size."""

    def __init__(self, value: str | None) -> None:
        self._value = value
        self.given = value is not None
        self.replaces_transform = value not in (None, "pretrained")
        self.settings = Config({}, "")
        """What the file holds, if the flag names one."""
        if value is not None and value not in _NAMED:
            require(
                Path(value).is_file(),
                f"--preprocess is {value!r}, not {', '.join(_NAMED)} or a settings file",
            )
            self.settings = Config.read(Path(value))
            require(
                "mean" in self.settings and "std" in self.settings,
                f'{value} needs "mean" and "std": for plain pixels in [0, 1], they are 0 and 1',
            )

    @property
    def size(self) -> Pair | None:
        """The height and width that the file gives."""
        return self.settings.sides("size") if "size" in self.settings else None

    def applied_to(self, original: Original) -> Original:
        if not self.replaces_transform:
            return original
        if self._value in _NAMED:
            return replace(original, transform=_usual_transform(original, crop=self._value == "crop"))
        return self._with_file(original)

    def _with_file(self, original: Original) -> Original:
        """The file replaces all of the preprocessing, and whichever other settings it has."""
        file, size = self.settings, original.transform.sizes[0]
        stated = {key: value for key, value in file.values.items() if key in file}
        require(
            self.size in (None, size),
            f"--input-size and the size in {file.where} differ: give only one",
        )
        if "sizes" in file:
            stated["sizes"] = read_sizes(file)
        elif not ("keep_shape" in file and original.transform.keep_shape):
            stated["size"] = size
        if "labels" in file:  # they may be in a file beside this one
            stated["labels"] = read_labels(file, "labels", original.classes, Path(str(self._value)).parent)
        others = {key: value for key, value in original.settings.items() if key not in stated}
        return replace(original, transform=Transform(stated, file.where, None), settings=others)


def _usual_transform(original: Original, crop: bool) -> Transform:
    """The `stretch` or `crop` transform, at the architecture's input size and with its mean and std."""
    own, (height, width) = original.transform.settings, original.transform.sizes[0]
    require(
        not original.transform.size_is_open,
        "it takes several sizes: add --input-size 3,HEIGHT,WIDTH to choose one",
    )
    require(not crop or height == width, "--preprocess crop makes a square: give a settings file instead")
    resize = int(height / _CROP_FRACTION) if crop else [height, width]
    settings: dict[str, Any] = {
        "size": [height, width],
        "resize": resize,
        "crop": "center" if crop else "squash",
        "interpolation": "bilinear",
        **{key: own.get(key) for key in ("mean", "std", "channels")},
    }
    steps = [transforms.Resize(resize), transforms.CenterCrop((height, width)), transforms.ToTensor()]

    def reference(photo: Image.Image) -> torch.Tensor:
        x = transforms.Compose(steps)(photo.convert("L") if original.channels == 1 else photo)
        return transforms.Normalize(own["mean"], own["std"])(x.flip(0) if own.get("channels") == "BGR" else x)

    return Transform(settings, f"--preprocess {'crop' if crop else 'stretch'}", reference)


def ask_for_flag(original: Original) -> str:
    """The error message for a checkpoint that needs the flag. It spells out each choice's transform."""
    pretrained, (height, width) = original.transform.settings, original.transform.sizes[0]
    rows, columns = pretrained["resize"]
    resize = rows if pretrained["crop"] == "center" and rows == columns else (rows, columns)
    size = height if height == width else (height, width)
    return (
        "it doesn't record how its photos were prepared, and a wrong guess changes the answers. Find the "
        "validation transform in the training code, and add "
        f"--preprocess stretch for Resize(({height}, {width})); "
        f"--preprocess crop for Resize({int(height / _CROP_FRACTION)}) then CenterCrop({height}); or "
        f"--preprocess pretrained for that of {original.transform.source}, which is a "
        f"{pretrained['interpolation']} Resize({resize}) then CenterCrop({size}). "
        f"All three normalise by {mean_and_std(pretrained['mean'], pretrained['std'])}. "
        f"For another size, also add --input-size {original.channels},HEIGHT,WIDTH. For anything else, add "
        "--preprocess SETTINGS.json, or pass the transform itself to convserve.export(model, transform, folder)"
    )
