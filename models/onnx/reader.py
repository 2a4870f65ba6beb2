"""An ONNX file as a checkpoint."""

from pathlib import Path

from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.importer.translate import translate
from convserve.models.onnx.file import parse
from convserve.models.onnx.operators import dialect
from convserve.models.sidecar import Sidecar


def read_onnx(path: Path, input_size: InputSize | None = None) -> Checkpoint:
    program, opset = parse(path)
    sidecar = Sidecar(path, "onnx", input_size)
    graph = translate(program, dialect(opset), program.input_shapes(input_size, sidecar.input_size))
    return sidecar.checkpoint(graph)
