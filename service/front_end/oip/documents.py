"""The replies to the protocol's calls other than infer, as plain data with the protocol's own field names."""

import asyncio
from typing import Any

from convserve.engine.ops import Shape
from convserve.models.tensors import TensorType
from convserve.service.front_end.oip import VERSION, photos
from convserve.service.front_end.oip.tensors import datatype_of
from convserve.service.front_end.registry import Registry
from convserve.service.front_end.served_model import ServedModel
from convserve.service.shared.errors import Refusal
from convserve.service.shared.state import LoadedModel, ModelInfo
from convserve.service.shared.statistics import Counts, totals
from convserve.version import VERSION as SERVER_VERSION

Document = dict[str, Any]

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
]
_DURATIONS = {
    "success": "request",
    "fail": "failures",
    "queue": "queue",
    "compute_input": "decode",
    "compute_infer": "inference",
}


def check_version(version: str) -> None:
    if version != VERSION:
        raise Refusal(404, f"there is no version {version!r}: every model has the one version {VERSION}")


def why_not_ready(registry: Registry, name: str) -> str | None:
    """None for a model that is serving. Raises for a name that is unknown."""
    if name in registry.state.known and name not in registry.serving:
        return f"{name} is {'still loading' if name in registry.state.loading else 'not loaded'}"
    registry.get(name)
    return registry.state.unready


def server_metadata() -> Document:
    return {"name": "convserve", "version": SERVER_VERSION, "extensions": _EXTENSIONS}


def model_metadata(model: ServedModel) -> Document:
    """The model's own tensors come first, as many clients take the first input and the first output."""
    info, listed = model.info, tensors(model.info)
    if info.preprocessing and info.inputs and not model.settings.plain_metadata:
        listed["inputs"].append({"name": photos.input_name(info), "datatype": "BYTES", "shape": [-1]})
        if photos.gives_results(info):
            listed["outputs"].append({"name": photos.output_name(info), "datatype": "BYTES", "shape": [-1]})
    return {"name": info.name, "versions": [VERSION], "platform": "convserve", **listed}


def tensors(model: ModelInfo) -> Document:
    """The model's own tensors. A pipeline's are the photos and their results."""
    if model.parts:
        return {
            "inputs": [{"name": photos.IMAGE, "datatype": "BYTES", "shape": [-1]}],
            "outputs": [{"name": photos.RESULT, "datatype": "BYTES", "shape": [-1]}],
        }
    sides = {
        "inputs": (model.signature.inputs, model.inputs),
        "outputs": (model.signature.outputs, model.outputs),
    }
    return {
        side: [
            {
                "name": name,
                "datatype": datatype_of(tensor.dtype),
                "shape": _declared(model, tensor, usual[name]),
            }
            for name, tensor in types.items()
        ]
        for side, (types, usual) in sides.items()
    }


def _declared(model: ModelInfo, tensor: TensorType, usual: Shape) -> list[int]:
    """A tensor's shape, with -1 for the sizes that vary. `usual` is its shape at the model's first input size."""
    if not tensor.has_rank:  # which the protocol cannot say
        return [-1]
    follows_photos = model.preprocessing and model.preprocessing.keep_shape
    if model.signature.batched and not follows_photos:
        # Other sizes may run, but clients read here what to resize to, and the model was made for this one.
        return [-1, *(size or -1 for size in usual[1:])]
    return [-1 if size is None else size for size in tensor.shape]


def model_config(model: ModelInfo) -> Document:
    """The part of Triton's model configuration that its clients read.

    It lists only the model's own tensors, since Ultralytics' client sends every input and asks for every output.
    """
    batched = model.signature.batched and not model.parts
    inputs, outputs = (
        [
            {
                "name": tensor["name"],
                "data_type": "TYPE_" + tensor["datatype"].replace("BYTES", "STRING"),
                "dims": tensor["shape"][1:] if batched else tensor["shape"],
            }
            for tensor in side
        ]
        for side in tensors(model).values()
    )
    for entry in inputs:
        entry["format"] = _image_format(entry["dims"])
    return {
        "name": model.name,
        "platform": "convserve",
        "backend": "convserve",
        "max_batch_size": model.max_batch_size if batched else 0,
        "input": inputs,
        "output": outputs,
        "dynamic_batching": {"max_queue_delay_microseconds": 0},
        "parameters": {"metadata": {"string_value": repr(dict(model.metadata))}} if model.metadata else {},
    }


def _image_format(dims: list[int]) -> str:
    """Where an image's channels are, by which Triton's image client lays out its pixels."""
    match dims:
        case (1 | 3, _, _):
            return "FORMAT_NCHW"
        case (_, _, 1 | 3):
            return "FORMAT_NHWC"
    return "FORMAT_NONE"


def statistics(registry: Registry, name: str | None = None) -> Document:
    """Totals since the named model, or each model, was last loaded, over all protocols."""
    models = [registry.get(name)] if name else registry.serving.values()
    counts = registry.counters.counts()
    return {"model_stats": [_statistics(model.loaded, counts) for model in models]}


def _statistics(model: LoadedModel, counts: Counts) -> Document:
    name = model.info.name
    since = {key: cells - model.counts_before.get(key, 0) for key, cells in totals(counts, name).items()}

    def duration(kind: str, *labels: int) -> dict[str, int]:
        *buckets, seconds = since[kind, name, *labels].tolist()
        return {"count": int(sum(buckets)), "ns": round(seconds * 1e9)}

    rows, stats = int(since["rows", name][0]), {field: duration(kind) for field, kind in _DURATIONS.items()}
    stats["compute_output"] = stats["success"] | {"ns": 0}  # a run includes fetching its outputs
    stats["cache_hit"] = stats["cache_miss"] = {"count": 0, "ns": 0}  # perf_analyzer reads these
    sizes = sorted(int(key[2]) for key in since if key[0] == "batch" and since[key][0])
    return {
        "name": name,
        "version": VERSION,
        "last_inference": int(1000 * counts["last", name].max()) if rows else 0,
        "inference_count": rows,
        "execution_count": sum(duration("batch", size)["count"] for size in sizes),
        "inference_stats": stats,
        "batch_stats": [{"batch_size": size, "compute_infer": duration("batch", size)} for size in sizes],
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
