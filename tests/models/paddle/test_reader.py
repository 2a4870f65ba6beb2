import json
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import convserve
from convserve import ModelError
from convserve.models.formats.paddle.binary import ProgramMessage
from convserve.models.formats.readers import read_checkpoint
from tests.models.accuracy import assert_close

REFERENCE = Path(__file__).parents[4] / "shared" / "reference" / "paddle"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="needs the reference models")
each_format = pytest.mark.parametrize("format", ["json", "pdmodel"])
each_model = pytest.mark.parametrize("name", ["lenet", "lenet_two_inputs", "units"])


def refusal(path):
    with pytest.raises(ModelError) as caught:
        read_checkpoint(path)
    return str(caught.value)


def program_of(folder):
    return next(file for file in folder.iterdir() if file.suffix in (".json", ".pdmodel"))


@pytest.mark.parametrize("name", ["activations", "windows", "shapes"])
def test_every_op_gives_what_paddle_does(zoo, name):
    expected = np.load(zoo / name / "expected.npz")
    outputs = convserve.load(zoo / name, "cpu").run({"x": expected["x"]})
    assert len(outputs) == len(expected) - 1
    for index, output in enumerate(outputs.values()):
        wanted = expected[f"arr_{index}"]
        np.testing.assert_allclose(output, wanted, 1e-4, 1e-5, err_msg=f"output {index}", strict=True)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["activations", "windows", "shapes"])
@pytest.mark.parametrize("zoo", ["json"], indirect=True)
def test_every_op_gives_what_paddle_does_on_the_kernels(gpu, zoo, name):
    expected = np.load(zoo / name / "expected.npz")
    with closing(convserve.load(zoo / name, "cuda", tune=False, check=False)) as model:
        outputs = model.run({"x": expected["x"]})
    for index, output in enumerate(outputs.values()):
        assert_close(output.reshape(2, -1), expected[f"arr_{index}"].reshape(2, -1), 5e-3)


@needs_reference
@each_model
@each_format
@pytest.mark.parametrize(
    ("device", "tolerance"), [("cpu", 1e-4), pytest.param("cuda", 5e-3, marks=pytest.mark.matrix)]
)
def test_the_reference_models_match_paddle(name, format, device, tolerance):
    inputs = dict(np.load(REFERENCE / name / format / "expected.npz"))
    expected = inputs.pop("output")
    with closing(convserve.load(REFERENCE / name / format, device, tune=False)) as model:
        (output,) = model.run(inputs).values()
    assert_close(output, expected, tolerance)


@needs_reference
@each_model
@each_format
def test_parameter_totals_are_paddles(name, format):
    ours = str(convserve.load(REFERENCE / name / format, "cpu").summary())
    totals = re.findall(r".*params: .*", (REFERENCE / name / "summary.txt").read_text())
    assert re.findall(r".*params: .*", ours) == totals
    assert len(totals) == 3


@needs_reference
@each_format
def test_lenet_has_paddles_rows_shapes_and_sizes(format):
    summary = convserve.load(REFERENCE / "lenet" / format, "cpu").summary()
    paddles = (REFERENCE / "lenet" / "summary.txt").read_text()
    rows = re.findall(r"(\w+)-\d+ +(\[\[.*\]\]) +(\[.*\]) +([\d,]+)", paddles)
    assert [
        (x.type, str(x.input_shapes), str(x.output_shape), f"{x.params:,}") for x in summary.layers
    ] == rows
    assert re.findall(r".*\(MB\).*", str(summary)) == re.findall(r".*\(MB\).*", paddles)


def test_a_model_is_named_by_its_folder_its_program_or_its_weights(zoo):
    folder = zoo / "shapes"
    for source in folder, program_of(folder), folder / "inference.pdiparams":
        checkpoint = read_checkpoint(source)
        assert checkpoint.format == "paddle"
        assert checkpoint.graph.nodes[1].name == "linear_0"


def test_weights_that_are_missing_cut_off_or_another_models_are_named(zoo):
    weights = zoo / "shapes" / "inference.pdiparams"
    data = weights.read_bytes()
    for damaged, complaint in [
        (data[:-1], "inference.pdiparams is cut off or damaged at linear_1.w_0"),
        (data + data, "holds more than this model's weights"),
        ((zoo / "windows" / weights.name).read_bytes(), "belongs to another model"),
    ]:
        weights.write_bytes(damaged)
        assert complaint in refusal(weights.parent)
    weights.unlink()
    assert "its weights, inference.pdiparams, are not beside it" in refusal(program_of(weights.parent))


def test_a_cut_off_program_is_named(zoo):
    program = program_of(zoo / "shapes")
    program.write_bytes(program.read_bytes()[:1000])
    assert f"{program.name} is cut off or is not a Paddle program" in refusal(program)


def test_another_json_file_is_no_program(tmp_path):
    (tmp_path / "labels.json").write_text(json.dumps(["cat"]))
    assert "labels.json is not a Paddle program" in refusal(tmp_path / "labels.json")


def test_unsupported_ops_and_layouts_are_refused_together(zoo):
    program = program_of(zoo / "activations")
    data = program.read_bytes()
    for old, new in (b"gelu", b"selu"), (b"tanh", b"atan"), (b"NCHW", b"NHWC"):
        data = data.replace(old, new)
    program.write_bytes(data)
    complaint = refusal(program)
    assert all(
        part in complaint for part in ("operator selu", "operator atan", "prelu with data_format='NHWC'")
    )


@pytest.mark.parametrize("zoo", ["pdmodel"], indirect=True)
def test_legacy_hints_are_ignored_but_fusions_and_extra_inputs_are_refused(zoo):
    path = program_of(zoo / "windows")
    program = ProgramMessage.FromString(path.read_bytes())
    conv = next(op for op in program.blocks[0].ops if op.type == "conv2d")
    conv.attributes.add(name="workspace_size_MB", int=512)
    fused = conv.attributes.add(name="fuse_relu", bool=False)
    path.write_bytes(program.SerializeToString())
    assert read_checkpoint(path).graph.nodes[0].op.type == "Conv2D"
    fused.bool = True
    conv.inputs.add(name="ResidualData", tensors=["x"])
    path.write_bytes(program.SerializeToString())
    assert re.search("conv2d with fuse_relu=True .*conv2d with ResidualData=", refusal(path))
