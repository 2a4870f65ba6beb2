"""Finds and reads the ONNX or Paddle model that a path names."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import isclose
from pathlib import Path

from convserve.engine.cut import OPEN, host_part
from convserve.engine.errors import ModelError, require
from convserve.engine.sharing import share_weights
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.formats import image_processor
from convserve.models.formats.importer.program import Program
from convserve.models.formats.importer.translate import Dialect, translate
from convserve.models.formats.onnx.file import parse_onnx
from convserve.models.formats.onnx.inputs import channels_first
from convserve.models.formats.paddle.reader import parse_paddle
from convserve.models.formats.settings.optimum import saved_settings
from convserve.models.formats.settings.sidecar import SUFFIX, Sidecar
from convserve.models.formats.settings.sizes import at_sizes, open_sides, require_sizes
from convserve.models.formats.settings.torchvision import implied_settings
from convserve.models.images.keep_shape import KeepShape

_SIDE = 224
"""The first height and width of a model that takes only tensors, if nothing says what they are."""


def exported_models(path: Path) -> list[Path]:
    """The model files that a path names: itself, the program beside a .pdiparams, or an export folder's."""
    if not path.is_dir():
        require(not path.name.endswith(SUFFIX), "it holds a model's settings: name the model beside it")
        if path.suffix.lower() == ".pdiparams":
            programs = [
                file for suffix in (".json", ".pdmodel") if (file := path.with_suffix(suffix)).is_file()
            ]
            require(bool(programs), f"neither {path.stem}.json nor {path.stem}.pdmodel is beside it")
            return programs[:1]
        named = path.suffix.lower() in (".onnx", ".pdmodel", ".json") and path.name != "config.json"
        return [path] if named else []
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    if path / "config.json" in files and any(file.suffix == ".safetensors" for file in files):
        return []
    # If a Paddle model was saved in both formats, only the newer one counts.
    newer = [file for file in files if file.suffix == ".json" and file.with_suffix(".pdiparams") in files]
    older = [file for file in files if file.suffix == ".pdmodel" and file.with_suffix(".json") not in newer]
    return newer + older + [file for file in files if file.suffix.lower() == ".onnx"]


def read_exported(files: list[Path], input_size: InputSize | None) -> Checkpoint:
    require(len(files) == 1, f"it holds several models: name one of {', '.join(file.name for file in files)}")
    onnx = files[0].suffix.lower() == ".onnx"
    program, dialect = (parse_onnx if onnx else parse_paddle)(files[0])
    try:
        if onnx and files[0].with_name(image_processor.FILE).exists():
            return _read(files[0], program, dialect, input_size, saved_settings(files[0].parent))
    except ModelError as error:  # unsupported processor settings must not stop tensors from running
        return replace(_read(files[0], program, dialect, input_size, {}), why_no_images=str(error))
    return _read(files[0], program, dialect, input_size, implied_settings(program))


def _read(
    file: Path, program: Program, dialect: Dialect, input_size: InputSize | None, saved: Mapping[str, object]
) -> Checkpoint:
    onnx = file.suffix.lower() == ".onnx"
    sidecar = Sidecar(file, "onnx" if onnx else "paddle", input_size, program, saved)
    transposed = channels_first(program) if onnx and sidecar.describes_images else None
    program = transposed or program

    takes_only_tensors = onnx and not (sidecar.describes_images or sidecar.may_imply_size)

    def read(size: InputSize | None) -> Checkpoint:
        graph = translate(
            program, dialect, program.input_shapes(size, sidecar.input_size, takes_only_tensors)
        )
        checkpoint = replace(
            sidecar.checkpoint(graph, program, size_is_open=open_sides(program) == 2),
            channels_last=transposed is not None,
            origin=file,
        )
        if (recipe := checkpoint.preprocessing) and program.inputs[0].type == "uint8":
            require(
                not any(recipe.mean) and all(isclose(std, 1 / 255, rel_tol=1e-3) for std in recipe.std),
                "its input is uint8, which takes pixels as they are: set mean to 0 and std to 0.00392157",
            )
        return (
            resizable(checkpoint) if open_sides(program) and OPEN not in graph.inputs[0].shape else checkpoint
        )

    def resizable(first: Checkpoint) -> Checkpoint:
        # A model whose backend has no part on the host cannot get one at another size.
        alike = dialect if host_part(first.graph) else replace(dialect, cut=None)

        def read_at(size: Pair) -> Checkpoint:
            shapes = program.input_shapes((first.graph.inputs[0].shape[1], *size), None)
            return replace(first, graph=share_weights([first.graph, translate(program, alike, shapes)])[1])

        return replace(first, read_at=read_at)

    if rule := sidecar.keep_shape:
        require_sizes(
            program, [rule.usual_size, rule.sizes_for(1, 2)[1], rule.sizes_for(2, 1)[1]], "keep_shape"
        )
    elif sidecar.may_imply_size and open_sides(program) == 2:
        channels = program.inputs[0].sizes[1] or 3
        recipe = read((channels, *KeepShape().usual_size)).preprocessing
        if recipe and recipe.keep_shape:
            return read((channels, *recipe.keep_shape.usual_size))
    if takes_only_tensors and open_sides(program) and not (input_size or sidecar.input_size or sidecar.sizes):
        # Tensors may come at any size, so any will do for the first. If this one doesn't, onnxruntime runs it all.
        depth, height, width = program.inputs[0].sizes[1:]
        with suppress(ModelError):
            if depth and not (assumed := read((depth, height or _SIDE, width or _SIDE))).preprocessing:
                return assumed
    if sidecar.sizes and not input_size:
        return at_sizes(program, sidecar.sizes, read)
    own_size = sidecar.sizes[0] if sidecar.sizes else sidecar.input_size and sidecar.input_size[1:]
    return replace(read(input_size), own_size=own_size)
