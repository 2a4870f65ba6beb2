"""The two tensors that the server adds to a model's own: the input of photos, and the output of their results."""

import json
from collections.abc import Mapping, Sequence

from convserve.engine.errors import InputError
from convserve.service.front_end.decoders import Upload
from convserve.service.front_end.oip.tensors import Input
from convserve.service.front_end.results import ParsedOptions, parse_options
from convserve.service.shared.errors import Refusal
from convserve.service.shared.state import ModelInfo

IMAGE, RESULT = "image", "result"
_PREFIX = "convserve."
"""Comes before either name if the model's file has a tensor of that name."""
_PROTOCOL_PARAMETERS = {
    *("binary_data", "binary_data_output", "classification", "content_type", "headers"),
    *("priority", "sequence_end", "sequence_id", "sequence_start", "timeout"),
}
"""The parameters that belong to the protocol or its clients, and so are not options of a prediction."""
_MAX_OPTIONS_BYTES = 2**16
"""As for a query string, which is among a request's headers."""


def input_name(model: ModelInfo) -> str:
    return _PREFIX + IMAGE if IMAGE in model.inputs else IMAGE


def output_name(model: ModelInfo) -> str:
    return _PREFIX + RESULT if RESULT in model.outputs else RESULT


def default_outputs(model: ModelInfo) -> list[str]:
    """For a request that names none: the model's own tensors. A pipeline has only its results."""
    return list(model.outputs) or [RESULT]


def gives_results(model: ModelInfo) -> bool:
    try:
        model.task.options()
    except InputError:
        return False
    return True


def count(model: ModelInfo, inputs: Sequence[Input], limit: int) -> int:
    """Checks the declared shape, before any photo is read."""
    photos, shape = inputs[0], list(inputs[0].shape)
    is_named = len(inputs) == 1 and photos.name in (IMAGE, input_name(model))
    if not is_named or shape[1:] not in ([], [1]) or not any(shape[:1]):
        raise InputError(f"photos must be the only input: {IMAGE}, of BYTES, with the shape [batch]")
    if shape[0] > limit:
        raise Refusal(413, f"the request has more images than the limit of {limit}")
    return shape[0]


def uploads(photos: Input) -> list[Upload]:
    files = photos.strings()
    return [Upload(f"image {index + 1} of {len(files)}", file) for index, file in enumerate(files)]


def options(model: ModelInfo, parameters: Mapping[str, object]) -> ParsedOptions:
    """Reads `/predict`'s options. Each value becomes the text that a query string would have, for the same checks."""
    texts = {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in parameters.items()
        if name not in _PROTOCOL_PARAMETERS and value is not None
    }
    if sum(len(name) + len(text) for name, text in texts.items()) > _MAX_OPTIONS_BYTES:
        raise Refusal(413, f"the parameters have over {_MAX_OPTIONS_BYTES:,} bytes")
    return parse_options(model, texts, "the parameters")
