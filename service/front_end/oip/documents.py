"""What the protocol's other calls answer, as plain data with the protocol's own field names."""

import asyncio
from dataclasses import asdict
from typing import Any

from convserve.engine.ops import Shape
from convserve.service.front_end.oip import VERSION
from convserve.service.front_end.registry import Registry
from convserve.service.shared.errors import Forbidden, UnknownModel
from convserve.service.shared.state import ModelInfo
from convserve.service.shared.statistics import Statistics
from convserve.version import VERSION as SERVER_VERSION

Document = dict[str, Any]

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
]


def check_version(version: str) -> None:
    if version != VERSION:
        raise UnknownModel(f"there is no version {version!r}: every model has the one version {VERSION}")


def check_loading(registry: Registry) -> None:
    if not registry.settings.allow_load:
        raise Forbidden("loading and unloading are off: start the server with --allow-load")


def why_not_ready(registry: Registry, name: str) -> str | None:
    """None for a model that is serving. Raises for a name that is unknown."""
    if name in registry.state.known and name not in registry.serving:
        return f"{name} is {'still loading' if name in registry.state.loading else 'not loaded'}"
    registry.get(name)
    return registry.state.unready


def server_metadata() -> Document:
    return {"name": "convserve", "version": SERVER_VERSION, "extensions": _EXTENSIONS}


def model_metadata(model: ModelInfo) -> Document:
    inputs, outputs = (
        [{"name": name, "datatype": "FP32", "shape": [-1, *shape[1:]]} for name, shape in shapes.items()]
        for shapes in (model.inputs, model.outputs)
    )
    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": "convserve",
        "inputs": inputs,
        "outputs": outputs,
    }


def model_config(model: ModelInfo) -> Document:
    """The part of Triton's model configuration that its clients read."""
    inputs, outputs = (
        [{"name": name, "data_type": "TYPE_FP32", "dims": list(shape[1:])} for name, shape in shapes.items()]
        for shapes in (model.inputs, model.outputs)
    )
    for entry, shape in zip(inputs, model.inputs.values(), strict=True):
        entry["format"] = _image_format(shape)
    return {
        "name": model.name,
        "platform": "convserve",
        "backend": "convserve",
        "max_batch_size": model.max_batch_size,
        "input": inputs,
        "output": outputs,
        "dynamic_batching": {"max_queue_delay_microseconds": 0},
    }


def _image_format(shape: Shape) -> str:
    """Where an image's channels are, by which Triton's image client lays out its pixels."""
    match shape:
        case (_, 1 | 3, _, _):
            return "FORMAT_NCHW"
        case (_, _, _, 1 | 3):
            return "FORMAT_NHWC"
    return "FORMAT_NONE"


def statistics(registry: Registry, name: str | None = None) -> Document:
    """Totals since the named model, or each model, was last loaded, over all protocols."""
    models = [registry.get(name)] if name else registry.serving.values()
    return {"model_stats": [_statistics(model.info.name, registry.statistics(model)) for model in models]}


def _statistics(name: str, counted: Statistics) -> Document:
    return {
        "name": name,
        "version": VERSION,
        "last_inference": counted.last_inference_ms,
        "inference_count": counted.rows,
        "execution_count": sum(duration.count for duration in counted.batches.values()),
        "inference_stats": asdict(counted.requests),
        "batch_stats": [
            {"batch_size": size, "compute_infer": asdict(duration)}
            for size, duration in sorted(counted.batches.items())
        ],
    }


async def repository_index(registry: Registry, only_ready: bool) -> list[Document]:
    """The models that are serving, and those that could be loaded."""
    names = await asyncio.to_thread(registry.catalog.sources)
    entries = [_entry(registry, name) for name in sorted({*names, *registry.serving})]
    return [entry for entry in entries if entry["state"] == "READY" or not only_ready]


def _entry(registry: Registry, name: str) -> Document:
    state, reason = "UNAVAILABLE", registry.state.outage or "unloaded"
    if name in registry.serving and not registry.state.outage:
        state, reason = "READY", ""
    elif name in registry.state.loading:
        state, reason = "LOADING", ""
    return {"name": name, "version": VERSION, "state": state, "reason": reason}
