"""Quantised ONNX files from onnxruntime's quantiser, and the means to compare our answers with onnxruntime's."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from convserve.engine.cpu.onnx_export import export
from convserve.engine.cpu.passes import optimize
from convserve.engine.cpu.session import DISABLED_OPTIMIZERS
from tests.models.onnx.files import normal


def weight(*shape):
    return normal(*shape) / np.sqrt(np.prod(shape[1:]))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, name, samples):
        self._feeds = ({name: sample[None]} for sample in samples)

    def get_next(self):
        return next(self._feeds, None)


def quantize_static(path, samples, **options):
    """Replaces the file with what onnxruntime's quantiser makes of it."""
    name = onnx.load(path).graph.input[0].name
    quantization.quantize_static(path, path, Samples(name, samples), **options)
    return path


def quantize_dynamic(path, **options):
    quantization.quantize_dynamic(path, path, **options)
    return path


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def kernels(model, folder, **settings):
    """The operators that are left once onnxruntime has optimised a model."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(model, options, **settings)
    return Counter(node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node)


def backend_kernels(graph, folder):
    return kernels(export(optimize(graph)).serialize(), folder, disabled_optimizers=DISABLED_OPTIMIZERS)
