"""timm models with random weights that expose errors. Needs torch and timm, and no network.

timm's own initialisation zeroes the residual branches, which hides whatever is wrong in them, and large
batch-norm scales amplify fp16 rounding until it hides everything else.
"""

import warnings
from pathlib import Path
from typing import Any

import timm
import torch


def random_timm_model(name: str, seed: int = 0, **kwargs: Any) -> torch.nn.Module:
    """In evaluation mode, on the CPU. `kwargs` go to `timm.create_model`."""
    torch.manual_seed(seed)
    return randomize(timm.create_model(name, pretrained=False, **kwargs), kwargs.get("in_chans", 3))


@torch.no_grad()
def randomize(model: torch.nn.Module, channels: int = 3, size: tuple[int, int] = (64, 64)) -> torch.nn.Module:
    """Draws every 1-D parameter from U(0.1, 0.5), and takes the moving statistics from random images."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.uniform_(0.1, 0.5)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
    if norms:
        model.train()(torch.randn(4, channels, *size))
    return model.eval()


def save(model: torch.nn.Module, folder: str | Path, **config: Any) -> Path:
    """As timm saves a model for the hub. `config` adds to config.json: `label_names`, for one."""
    timm.models.save_for_hf(model, folder, model_config=config, safe_serialization=True)
    return Path(folder)


def export(model: torch.nn.Module, folder: str | Path, size: int, open_size: bool = False) -> Path:
    """As an ONNX file, by the older exporter: the newer needs onnxscript, and takes far longer."""
    path, example = Path(folder, "model.onnx"), (torch.zeros(1, 3, size, size),)
    names = {"input_names": ["input"], "output_names": ["output"]}
    axes = {"input": {2: "height", 3: "width"}, "output": {2: "rows", 3: "columns"}} if open_size else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, example, path, **names, dynamic_axes=axes, dynamo=False)
    return path
