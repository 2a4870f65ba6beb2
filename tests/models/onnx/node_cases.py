"""ONNX's own node tests, run through the reader and the CPU as a user's tensors are.

python -m tests.models.onnx.node_cases      prints the counts, and the cases that only onnxruntime passes
"""

import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import convserve
from convserve.engine.cut import host_part
from tests.models.runners import runner_of

OURS, HOST = "passed in our own graph", "passed with a part on the host"
NOT_TENSORS, NO_INPUT = "refused: a sequence or an optional as input or output", "refused: no input"
REFUSED, WRONG = "refused, though onnxruntime passes", "answered wrongly"
BOTH_FAIL = "onnxruntime fails it too"

# Any operand of these may be computed. Of all other operators, the inputs after the first are usually weights.
SYMMETRIC = {"Add", "Concat", "Div", "Einsum", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum"}


def cases():
    with warnings.catch_warnings(action="ignore"):  # building the cases overflows and divides by zero
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases()


def operator(case):
    """The case's operator, or "" if it has been expanded into several."""
    return case.model.graph.node[0].op_type if len(case.model.graph.node) == 1 else ""


def _arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _is_tensor(declared):
    return declared.type.HasField("tensor_type")


def _as_file(case, with_weights):
    """The case's model and its feeds. `with_weights` stores in the file the inputs that a network's file would."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, feeds = _arrays(case.data_sets[0][0]), {}
    for index, (declared, x) in enumerate(zip(model.graph.input, inputs, strict=True)):
        x = np.asarray(x) if _is_tensor(declared) else x
        is_operand = operator(case) in SYMMETRIC and np.ndim(x) == np.ndim(inputs[0])
        if with_weights and index and _is_tensor(declared) and not is_operand:
            model.graph.initializer.append(numpy_helper.from_array(x, declared.name))
        else:
            feeds[declared.name] = x
    if with_weights and operator(case) == "LayerNormalization":  # a network's has no statistics for training
        del model.graph.output[1:]
    fed = [declared for declared in model.graph.input if declared.name in feeds]
    del model.graph.input[:]
    model.graph.input.extend(fed)
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs too
    return model, feeds


def _matches(case, outputs, feeds, puts_batch_back=False):
    expected = _arrays(case.data_sets[0][1])[
        : len(outputs) if operator(case) == "LayerNormalization" else None
    ]
    for actual, wanted in zip(outputs, expected, strict=True):
        if isinstance(wanted, list) or wanted is None:
            continue  # only onnxruntime gets this far
        actual, wanted = np.asarray(actual), np.asarray(wanted)
        if puts_batch_back and wanted.shape[:1] != (1,) and len(next(iter(feeds.values()))) == 1:
            wanted = wanted[None]
        if actual.shape != wanted.shape or (actual.dtype != wanted.dtype and wanted.dtype.kind != "U"):
            return False
        if wanted.dtype.kind in "OUiub":
            is_close = np.array_equal(actual, wanted)
        else:
            # We compute in float32 whatever the file's type, so half precision's own rounding is the limit there.
            is_half = np.float16 in (wanted.dtype, *(getattr(x, "dtype", None) for x in feeds.values()))
            atol = 1e-3 if is_half else max(case.atol, 1e-6)
            is_close = np.allclose(
                actual.astype(float), wanted.astype(float), case.rtol, atol, equal_nan=True
            )
        if not is_close:
            return False
    return True


def _onnxruntime_passes(case, path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return _matches(case, onnxruntime.InferenceSession(path, options).run(None, feeds), feeds)
    except Exception:
        return False


def outcome(case, with_weights, folder):
    """One of the outcomes above. Any error but a refusal is raised."""
    model, feeds = _as_file(case, with_weights)
    onnx.save(model, path := folder / "case.onnx")
    try:
        with convserve.load(path, "cpu") as loaded:
            is_cut = host_part(runner_of(loaded).checkpoint.graph)
            outputs = loaded.run(feeds).values()
            if _matches(case, outputs, feeds, runner_of(loaded).checkpoint.signature.batched):
                return HOST if is_cut else OURS
        # Where onnxruntime itself is off, as for a random operator, the host's answer is onnxruntime's.
        return WRONG if not is_cut or _onnxruntime_passes(case, path, feeds) else BOTH_FAIL
    except (convserve.ModelError, convserve.InputError):
        if not _onnxruntime_passes(case, path, feeds):
            return BOTH_FAIL
        if not all(map(_is_tensor, (*model.graph.input, *model.graph.output))):
            return NOT_TENSORS
        return REFUSED if feeds else NO_INPUT


def outcomes(cases, with_weights):
    """The cases by outcome."""
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            try:
                found[outcome(case, with_weights, Path(folder))].append(case)
            except Exception as error:
                error.add_note(case.name)
                raise
    return found


if __name__ == "__main__":
    every = cases()
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}: {len(every)} cases")
    for with_weights in (False, True):
        print("With weights stored in the file:" if with_weights else "As they are:")
        for name, members in sorted(outcomes(every, with_weights).items(), key=lambda item: -len(item[1])):
            print(f"{len(members):5}  {name}", *(case.name for case in members if name in (REFUSED, WRONG)))
