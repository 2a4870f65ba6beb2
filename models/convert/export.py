"""Writes a model as a folder of ONNX and settings."""

import io
import json
import logging
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import torch

from convserve.engine.errors import ModelError
from convserve.models.convert.comparison import compare
from convserve.models.convert.original import Original, blamed
from convserve.models.formats.settings.sidecar import SUFFIX

log = logging.getLogger(__name__)

MODEL = "model.onnx"
SETTINGS = f"model{SUFFIX}"
_OPSET = 18


def export(original: Original, folder: Path) -> float:
    """Returns the relative error against the original. Unless that is small, it raises and writes nothing.

    PyTorch's tracing exporter takes seconds and its newer one can take minutes, so the newer is used only for models
    that the other cannot export.
    """
    folder.mkdir(parents=True, exist_ok=True)
    original.network.eval()
    try:
        return _export(original, folder, dynamo=False)
    except _ExporterFailed as error:
        log.info("trying PyTorch's slower exporter, because %s", error)
    return _export(original, folder, dynamo=True)


class _ExporterFailed(ModelError):
    """PyTorch wrote no file."""


def _export(original: Original, folder: Path, dynamo: bool) -> float:
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as name:
        draft = Path(name)
        _write_onnx(original, draft / MODEL, dynamo)
        settings = {key: value for key, value in original.settings.items() if value is not None}
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in settings.items())
        (draft / SETTINGS).write_text("{\n" + ",\n".join(lines) + "\n}\n")
        error = compare(original, draft / MODEL)
        for file in draft.iterdir():
            file.replace(folder / file.name)
    return error


def _write_onnx(original: Original, path: Path, dynamo: bool) -> None:
    """Exports at batch 1, from which the importer takes any batch. Several sizes leave the height and width open."""
    example = torch.zeros(1, original.channels, *original.sizes[0])
    with torch.no_grad(), blamed(f"it does not run on an input of {list(example.shape[1:])}"):
        original.network(example)
    # The network is in evaluation mode already. Being told so, the tracer would fold away what `adapt` needs.
    options: dict[str, object] = {} if dynamo else {"training": torch.onnx.TrainingMode.PRESERVE}
    if len(original.sizes) > 1:
        free = torch.export.Dim.DYNAMIC
        options |= (
            {"dynamic_shapes": [{2: free, 3: free}]}
            if dynamo
            else {"dynamic_axes": {"input": {2: "height", 3: "width"}}}
        )
    # With gradients off, PyTorch's attention layer would take a fused path that has no ONNX form.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            blamed("PyTorch cannot export it"),
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            redirect_stdout(io.StringIO()),
        ):
            torch.onnx.export(
                original.network,
                (example,),
                str(path),
                input_names=["input"],
                output_names=list(original.outputs),
                opset_version=_OPSET,
                dynamo=dynamo,
                **options,
            )
    except ModelError as error:
        raise _ExporterFailed(str(error)) from error
