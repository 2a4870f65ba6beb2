"""Recognises an ONNX export of one of torchvision's detectors, which has no metadata."""

from collections.abc import Iterator
from itertools import islice

from convserve.models.formats.importer.program import Program

IMAGE_SETTINGS = {"keep_shape": {"max_pixels": 4096 * 4096}, "resizer": "opencv", "mean": 0, "std": 1}
"""The network resizes its own input, as floats. To resize a photo's bytes first would round them, and move boxes."""
_TRANSFORM = ["Sub", "Div", "Resize"]
_MOVES = {"Split", "SplitToSequence", "SequenceAt", "Gather", "Squeeze", "Unsqueeze", "Reshape", "Cast"}


def implied_settings(program: Program) -> dict[str, object]:
    """The layout, if the file normalises and resizes its input, and has the outputs of a detector.

    The outputs alone prove nothing: Detectron's are the same, but it takes BGR in [0, 255].
    """
    if len(program.inputs) != 1 or not 3 <= len(program.outputs) <= 5:
        return {}
    steps = list(islice(_steps_from(program, program.inputs[0].tensor), len(_TRANSFORM)))
    suppresses = any(call.type in ("NonMaxSuppression", "If") for call in program.calls)
    return {"layout": "torchvision"} if steps == _TRANSFORM and suppresses else {}


def _steps_from(program: Program, tensor: str) -> Iterator[str]:
    """The operators that compute on a tensor, one after the other."""
    for call in program.calls:
        if tensor in call.inputs[:1] and call.type != "Shape":
            tensor = call.outputs[0]
            if call.type not in _MOVES:
                yield call.type
