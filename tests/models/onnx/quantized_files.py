"""Quantised ONNX files from onnxruntime's quantiser, and the means to compare our answers with onnxruntime's."""

from collections import Counter

import numpy as np
import onnx
from onnxruntime import quantization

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
