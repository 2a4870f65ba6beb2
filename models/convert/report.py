"""Says in plain words what a conversion chose, and what its check compared."""

from collections.abc import Sequence
from dataclasses import dataclass

from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.convert.comparison import Differences
from convserve.models.convert.original import Transform
from convserve.models.images.keep_shape import KeepShape
from convserve.models.images.preprocessing import Preprocessing

_SCORES = {
    "softmax": ", with scores by softmax",
    "sigmoid": ", with each class scored by its own sigmoid",
    "none": ", with the model's own outputs as scores",
}


@dataclass(frozen=True, repr=False)
class Report:
    text: str
    error: float
    """The largest difference of an output from PyTorch's, in relative L2."""

    def __repr__(self) -> str:
        return self.text


def report_on(checkpoint: Checkpoint, transform: Transform, differences: Differences) -> Report:
    assert checkpoint.preprocessing
    scores = _SCORES[checkpoint.scores] if checkpoint.task == "classification" else ""
    outputs = f"the outputs are within {differences.outputs:.0e} of PyTorch's"
    if differences.pixels is None:
        compared = f"given the same input, {outputs}. There was no transform to compare that input with"
    else:
        compared = f"our pixels are within {differences.pixels:.1f} of 255 of that transform's, and {outputs}"
    lines = (
        f"Converted, for {checkpoint.task}{scores}.",
        f"Preprocessing, from {transform.source}: {_steps(checkpoint.preprocessing, transform)}.",
        f"Checked on {differences.pictures} test pictures of different shapes: {compared}.",
    )
    return Report("\n".join(lines), differences.outputs)


def _steps(recipe: Preprocessing, transform: Transform) -> str:
    if recipe.keep_shape:
        steps = [_keeping_shape(recipe.keep_shape)]
    elif recipe.sizes:
        steps = [f"fit the photo to the nearest of {', '.join(map(_dimensions, recipe.sizes))}"]
    elif recipe.fit == "squash":
        steps = [f"stretch the photo to {_dimensions(recipe.resize)}"]
    elif recipe.fit != "cover":
        steps = [f"fit the photo inside {_dimensions(recipe.resize)} and pad it"]
    elif recipe.resize[0] == recipe.resize[1]:
        steps = [f"resize the shorter side to {recipe.resize[0]}"]
    else:
        steps = [f"resize the photo to cover {_dimensions(recipe.resize)}"]
    steps[0] += f" ({recipe.interpolation}{', without antialiasing' if recipe.resizer == 'opencv' else ''})"
    if not recipe.sizes and (recipe.fit == "cover" or recipe.resize != recipe.size):
        steps.append(f"crop the centre {_dimensions(recipe.size)}")
    if transform.grey_layer:
        return ", ".join([*steps, "and have a new first layer make the normalised grey that the model takes"])
    channels = "grey" if recipe.channels == "L" else recipe.channels
    steps.append(f"normalise {channels} by {mean_and_std(recipe.mean, recipe.std)}")
    return ", ".join(steps)


def _keeping_shape(rule: KeepShape) -> str:
    if rule.shorter or rule.min_shorter:
        scale = f"with its shorter side at {rule.shorter or f'least {rule.min_shorter}'}"
    elif rule.inside:
        scale = f"and fit it inside {_dimensions(rule.inside)}"
    elif rule.nearest:
        scale = f"and scale one side to match {_dimensions(rule.nearest)}"
    else:
        scale = "and size"
    limit = f" and its longer at most {rule.longer}" if rule.longer else ""
    multiples = f", in multiples of {rule.multiple}" if rule.multiple > 1 else ""
    padding = ", and pad it" if rule.pad_to != 1 else ""
    return f"keep the photo's shape {scale}{limit}{multiples}{padding}"


def mean_and_std(mean: Sequence[float], std: Sequence[float]) -> str:
    return f"mean {[round(x, 4) for x in mean]} and std {[round(x, 4) for x in std]}"


def _dimensions(size: Pair) -> str:
    return f"{size[0]}x{size[1]}"
