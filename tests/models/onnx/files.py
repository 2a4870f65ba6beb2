"""ONNX files written from text, and onnxruntime's answer on them."""

import re

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import convserve
from convserve.engine.cpu.backend import CpuBackend
from tests.models.runners import runner_of


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def model(body, inputs="float[N,4,6,5] x", outputs="y", opset=17, integers=(), **constants):
    """Numbers and lists become float32 or int64, as they are written.

    Outputs are floats, but for the `integers`, which are int64 unless a dict gives each one's type.
    """
    types = integers if isinstance(integers, dict) else dict.fromkeys(integers, "int64")
    results = ", ".join(f"{types.get(name, 'float')} {name}" for name in outputs.split())
    text = f'<ir_version: 8, opset_import: ["": {opset}]> test ({inputs}) => ({results}) {{ {body} }}'
    parsed = onnx.parser.parse_model(text)
    for output in parsed.graph.output:
        output.type.tensor_type.ClearField("shape")
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        parsed.graph.initializer.append(numpy_helper.from_array(array, name))
    return parsed


def save(folder, *arguments, **options):
    onnx.save(model(*arguments, **options), folder / "model.onnx")
    return folder / "model.onnx"


def original_outputs(path, feeds):
    """A sample at a time, which suits a file exported at batch 1 too."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    samples = zip(*feeds.values(), strict=True)
    runs = [session.run(None, {name: x[None] for name, x in zip(feeds, xs, strict=True)}) for xs in samples]
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


def assert_cut(path, reason, feeds=None):
    """Checks why a file is cut, and that a request gets exactly what onnxruntime gives for it. Returns the cut."""
    with convserve.load(path, "cpu", max_batch_size=2) as loaded:
        cut, shapes = loaded.summary().cut, runner_of(loaded).checkpoint.input_shapes
        assert re.search(reason, cut.reason)
        feeds = feeds or {name: normal(2, *shape[1:]) for name, shape in shapes.items()}
        outputs = loaded.run(feeds)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    expected = onnxruntime.InferenceSession(path, options).run(None, feeds)
    for ours, theirs in zip(outputs.values(), expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
    return cut


def assert_matches_original(graph, path):
    feeds = {x.name: 3 * normal(3 + index, *x.shape[1:])[:3] for index, x in enumerate(graph.inputs)}
    outputs = CpuBackend(graph, None, 3).run(feeds)
    for actual, expected in zip(outputs.values(), original_outputs(path, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, equal_nan=False, strict=True)
