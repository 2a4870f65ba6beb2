"""ONNX's own test cases for the operators that we accept, run through the reader and the CPU backend.

python -m tests.models.onnx.node_cases      prints the counts, and why each refused case is refused
"""

import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.errors import ModelError
from convserve.models.formats.exported import read_exported
from convserve.models.formats.onnx.operators import CONVERTERS

# Any operand of these may be computed. Of all other operators, the inputs after the first are weights.
SYMMETRIC = {"Add", "Concat", "Div", "Einsum", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum"}


def cases():
    with warnings.catch_warnings(action="ignore"):  # building the cases overflows and divides by zero
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases()
    return [case for case in every if len(case.model.graph.node) == 1 and operator(case) in CONVERTERS]


def operator(case):
    node = case.model.graph.node[0]
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def run(case, folder):
    """Returns why the case is refused, or None if it passes. A wrong answer is an AssertionError."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, expected = map(arrays, case.data_sets[0])
    feeds = {}
    for index, (declared, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        batched = operator(case) in SYMMETRIC and np.ndim(array) == np.ndim(inputs[0])
        if index == 0 or (batched and array.dtype == inputs[0].dtype):
            feeds[declared.name] = array
        else:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), declared.name))
    if operator(case) == "LayerNormalization":  # every case also asks for the statistics that training keeps
        del model.graph.output[1:], expected[1:]
    onnx.save(model, folder / "case.onnx")
    try:
        graph = read_exported([folder / "case.onnx"], None).graph
    except ModelError as error:
        return str(error)
    outputs = CpuBackend(graph, None, 1024).run(feeds)
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        if len(inputs[0]) == 1 and wanted.shape[:1] != (1,):  # at batch 1, a lost batch axis is put back
            wanted = wanted[None]
        assert actual.shape == wanted.shape, case.name
        assert wanted.dtype.kind == "f", case.name
        # We compute in float32 whatever the file's type, so half precision's own rounding is the limit there.
        half = np.float16 in (wanted.dtype, np.asarray(inputs[0]).dtype)
        atol = 1e-3 if half else max(case.atol, 1e-6)
        np.testing.assert_allclose(actual, wanted, case.rtol, atol, err_msg=case.name)
    return None


REASONS = {
    "not float": ("only float inputs", "with to=", "casts to a type that is not float"),
    "3-D": ("spatial axes",),
    "no batch axis, or work across it": (
        "batch axis",
        "they are not one batch",
        "one sample of the batch",
        "transA",
        "not a single matrix",
    ),
    "training mode, or outputs for training": ("training", "output 2 of"),
    "empty tensors": ("size 0", "slice is empty", "cannot be split"),
    "no output computed from an input": ("not computed from the values",),
    "not a product of two matrices": ("not a product of two",),
    "quantised outputs, or not eight bits a tensor": (
        "quantised integers",
        "only uint8 and int8",
        "each channel or block",
    ),
    "runtimes disagree": ("runtimes disagree",),
}


def reason(refusal):
    return next((name for name, signs in REASONS.items() if any(sign in refusal for sign in signs)), refusal)


def outcomes():
    """The cases under "passed" and under each reason for refusal."""
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for case in cases():
            refusal = run(case, Path(folder))
            found[reason(refusal) if refusal else "passed"].append(case)
    return found


if __name__ == "__main__":
    found = outcomes()
    print(f"onnx {onnx.__version__}: {sum(map(len, found.values()))} cases of {len(CONVERTERS)} operators")
    for outcome, members in sorted(found.items(), key=lambda item: -len(item[1])):
        counts = ", ".join(f"{name} {count}" for name, count in Counter(map(operator, members)).items())
        print(f"{len(members):4}  {outcome}: {counts}")
