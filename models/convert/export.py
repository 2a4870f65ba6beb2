"""Writes a model as a folder of ONNX and settings."""

import io
import json
import logging
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from convserve.engine.atomic import atomic_folder
from convserve.engine.errors import ModelError
from convserve.engine.window import Pair
from convserve.models.convert.comparison import compare
from convserve.models.convert.original import Original, Transform, as_model_error
from convserve.models.convert.report import Report, report_on
from convserve.models.formats.converted import MODEL, SETTINGS
from convserve.models.formats.exported import read_exported

log = logging.getLogger(__name__)

_OPSET = 18
_ODD_PHOTO = 150, 203


def export(original: Original, folder: Path, force: bool = False) -> Report:
    """Writes the folder if the result matches the original. Otherwise it raises ModelError and writes nothing."""
    original.network.eval()
    with atomic_folder(folder, force) as draft, torch.autocast("cpu", enabled=False):
        _write_settings(original, draft / SETTINGS)
        if original.write_onnx:
            original.write_onnx(draft / MODEL)
            return _checked(original, draft)
        # PyTorch's tracing exporter takes seconds and its newer one can take minutes, so the newer is the fallback.
        try:
            _write_onnx(original, draft / MODEL, dynamo=False)
        except _ExporterFailed as error:
            log.info("trying PyTorch's slower exporter, because %s", error)
            _write_onnx(original, draft / MODEL, dynamo=True)
        return _checked(original, draft)


def _checked(original: Original, folder: Path) -> Report:
    checkpoint = read_exported([folder / MODEL], None)
    return report_on(checkpoint, original.transform, compare(original, checkpoint))


class _ExporterFailed(ModelError):
    """PyTorch wrote no file."""


def _write_settings(original: Original, path: Path) -> None:
    settings = original.transform.settings | original.settings
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in settings.items() if value is not None
    )
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _example_size(transform: Transform) -> Pair:
    """An export keeps the branches that its example takes, and models take short cuts for squares and even sizes."""
    rule = transform.keep_shape
    return rule.sizes_for(*_ODD_PHOTO)[1] if rule else transform.sizes[0]


def _write_onnx(original: Original, path: Path, dynamo: bool) -> None:
    """Exports at batch 1, which the importer generalises. The height and width are dynamic if they may vary."""
    network, channels = original.network, original.channels
    if grey_layer := original.transform.grey_layer:
        network, channels = torch.nn.Sequential(grey_layer, network).eval(), grey_layer.in_channels
    example = torch.zeros(1, channels, *_example_size(original.transform), dtype=torch.float32, device="cpu")
    with torch.no_grad(), as_model_error(f"it does not run on an input of {list(example.shape[1:])}"):
        network(example)
    # The network is in eval mode already. TrainingMode.EVAL would also fold the batch norms, which `adapt` needs.
    options: dict[str, object] = {} if dynamo else {"training": torch.onnx.TrainingMode.PRESERVE}
    if original.transform.size_is_open:
        free = torch.export.Dim.DYNAMIC
        options |= (
            {"dynamic_shapes": [{2: free, 3: free}]}
            if dynamo
            else {"dynamic_axes": {"input": {2: "height", 3: "width"}}}
        )
    # With gradients off, PyTorch's attention layer would take a fused path that has no ONNX form.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            as_model_error("PyTorch cannot export it"),
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            redirect_stdout(io.StringIO()),
            # When the tracer fails, it prints its whole graph from C++, and has no option against that.
            patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True),
        ):
            torch.onnx.export(
                network,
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
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
