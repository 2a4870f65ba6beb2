"""Prepares a live PyTorch module for export, and runs a copy of it to find out what its outputs are."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from convserve.engine.errors import ModelError, require
from convserve.models.checkpoint import vector_length
from convserve.models.convert.comparison import sample_picture
from convserve.models.convert.original import Original, Transform, as_model_error
from convserve.models.convert.transforms import read_transform
from convserve.models.formats.transformers_classes import head_of

_MAIN_OUTPUTS = ("logits", "out")
"""The keys under which transformers' models and torchvision's segmenters return their main output."""


class _MainOutput(torch.nn.Module):  # type: ignore[misc]
    """A model that returns only the tensor to serve."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        result = self.model(pixels)
        if isinstance(result, Mapping):
            result = [result[name] for name in _MAIN_OUTPUTS if name in result] or list(result.values())
        if isinstance(result, tuple | list) and len(result) == 1:
            (result,) = result
        require(
            isinstance(result, torch.Tensor) and result.is_floating_point(),
            "it returns something other than one float tensor: wrap it in a module that returns the one to serve",
        )
        return result.reshape(1, -1) if result.ndim < 2 else result  # after a squeeze()


@dataclass(frozen=True)
class _Trial:
    """One run on a test picture."""

    output: torch.Tensor
    last_layer: torch.nn.Module | None
    """The last layer with parameters that ran."""
    ends_at_last_layer: bool
    """Whether the output is that layer's, with nothing applied to it."""

    @property
    def has_head(self) -> bool:
        return isinstance(self.last_layer, torch.nn.Linear | torch.nn.Conv2d)


def module_original(
    module: torch.nn.Module, live_transform: Any, task: str | None, labelled: bool
) -> Original:
    """Describes a live module. `task` is the caller's choice, if any, and `labelled` says whether it gave labels."""
    require(isinstance(module, torch.nn.Module), "it is not a torch.nn.Module: pass the model itself")
    require(
        not isinstance(module, torch.jit.ScriptModule), "it is TorchScript: pass the module that was scripted"
    )
    model = _copy_for_cpu(module)
    if type(model).__module__.startswith("transformers.") and head_of(type(model).__name__):
        from convserve.models.convert.from_transformers import live_original

        original = live_original(model, live_transform)
        own_task = original.settings["task"]
        require(task in (None, own_task), f"its class and config make it a model for {own_task}, not {task}")
        return original

    transform = read_transform(live_transform)
    network = _MainOutput(model).eval()
    try:
        trial = _run_once(network, transform)
    except ModelError as error:
        # A transform accepts RGB and grey alike, so only running the model shows that it needs grey.
        try:
            transform = read_transform(live_transform, grey=True)
            trial = _run_once(network, transform)
        except ModelError:
            raise error from None
    channels = 1 if transform.settings.get("channels") == "L" else 3
    channels = transform.grey_layer.out_channels if transform.grey_layer else channels
    task = task or _infer_task(model, trial, labelled)
    if task == "embedding":
        return Original(network, transform, {"task": task}, 0, channels, ["embedding"])
    shape = tuple(trial.output.shape)
    classes = vector_length(shape) or (shape[1] if len(shape) == 4 else 1)
    settings = {"task": task}
    # An output that comes straight from a linear layer is logits. For any other, the loader finds out later.
    gives_logits = trial.has_head and trial.ends_at_last_layer
    if gives_logits and task in ("classification", "segmentation"):
        settings["scores"] = "sigmoid" if classes == 1 else "softmax"
    may_be_scores = not gives_logits and bool(((trial.output >= 0) & (trial.output <= 1)).all())
    return Original(
        network, transform, settings, classes, channels, ["output" if may_be_scores else "logits"]
    )


def _copy_for_cpu(module: torch.nn.Module) -> torch.nn.Module:
    """A CPU copy in float32 and in eval mode, without DataParallel's or torch.compile's wrappers."""
    with as_model_error("it cannot be copied"):
        # With this memo, deepcopy uses no GPU memory, and accepts tensors that are not autograd leaves.
        copies = {}
        attributes = (value for layer in module.modules() for value in vars(layer).values())
        for tensor in (*module.parameters(), *module.buffers(), *filter(torch.is_tensor, attributes)):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            moved = tensor.detach().to("cpu", dtype, copy=True)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            copies[id(tensor)] = torch.nn.Parameter(moved, requires_grad=False) if is_parameter else moved
        for layer in reversed(list(module.modules())):  # the innermost wrappers first
            if isinstance(layer, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
                copies[id(layer)] = copy.deepcopy(layer.module, copies)
            elif hasattr(layer, "_orig_mod"):
                copies[id(layer)] = copy.deepcopy(layer._orig_mod, copies)
        model = copy.deepcopy(module, copies)
    model.eval()
    return model


def _run_once(network: torch.nn.Module, transform: Transform) -> _Trial:
    assert transform.reference
    with as_model_error("its transform fails on a test picture"):
        x = transform.reference(sample_picture(480, 640)).float()[None]
    last: list[Any] = [None, None]

    def remember(layer: torch.nn.Module, inputs: object, output: object) -> None:
        last[:] = layer, output.clone() if isinstance(output, torch.Tensor) else None

    leaves = (layer for layer in network.modules() if not list(layer.children()))
    hooks = [layer.register_forward_hook(remember) for layer in leaves if list(layer.parameters())]
    try:
        with torch.no_grad(), as_model_error(f"it does not run on an input of {list(x.shape[1:])}"):
            output = network(x)
    finally:
        for hook in hooks:
            hook.remove()
    layer, result = last
    return _Trial(output, layer, result is not None and torch.equal(result.flatten(), output.flatten()))


def _infer_task(model: torch.nn.Module, trial: _Trial, labelled: bool) -> str:
    shape = list(trial.output.shape)
    if not vector_length(tuple(shape)):
        require(
            labelled and len(shape) == 4,
            f'its output has shape {shape}: add task="segmentation" if that scores each pixel\'s classes',
        )
        return "segmentation"
    if labelled:
        return "classification"
    if hasattr(model, "get_classifier") and isinstance(model.get_classifier(), torch.nn.Identity):
        return "embedding"  # timm's, with num_classes=0
    # A confident classifier's probabilities have unit length too, but unlike an embedding they sum to 1.
    is_normalized = abs(trial.output.norm() - 1) < 1e-5 and abs(trial.output.sum() - 1) > 1e-2
    require(
        trial.has_head and not is_normalized,
        f"its {trial.output.numel()} outputs don't look like a classifier's: add "
        'task="embedding", task="classification" or task="regression"',
    )
    return "classification"
