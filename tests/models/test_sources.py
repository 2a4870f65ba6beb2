"""Local checkpoints as users save them, whole or damaged."""

import json
import pickle
import shutil
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.errors import ModelError
from convserve.models.formats import converted
from convserve.models.formats.readers import default_name, read_checkpoint
from tests.models.checkpoints import save_tiny_mobilenet, save_tiny_resnet


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_resnet(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


def configure(folder, section=None, **settings):
    config = json.loads((folder / "config.json").read_text())
    (config[section] if section else config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))


def change_weights(folder, changes):
    """None removes a weight."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors"
    )


def tensors(source):
    nodes = read_checkpoint(source).graph.nodes
    return np.concatenate(
        [array.ravel() for node in nodes for array in node.op.parameters + node.op.statistics]
    )


def refusal(source, input_size=None):
    with pytest.raises(ModelError) as caught:
        read_checkpoint(source, input_size)
    message = str(caught.value)
    assert message.startswith(f"cannot load {source}: ")
    assert "\n" not in message
    return message


@pytest.mark.parametrize("save", [save_tiny_resnet, save_tiny_mobilenet])
def test_the_tiny_checkpoints_tell_images_apart(save, tmp_path):
    graph = read_checkpoint(save(tmp_path)).graph
    images = np.random.default_rng(0).normal(size=(8, 3, 32, 32)).astype(np.float32)
    logits = CpuBackend(graph, None, 8).run({"input": images})["logits"]
    assert len(set(logits.argmax(1))) >= 3
    assert logits.std(0).min() > 0.3
    assert np.abs(logits).max() < 20


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("timm/resnet50.a1_in1k", "resnet50.a1_in1k"),
        ("timm/resnet50.a1_in1k@refs/pr/3", "resnet50.a1_in1k"),
        ("/models/birds.v2/", "birds.v2"),
        ("./birds@2x", "birds@2x"),
        ("exports/birds.v2.onnx", "birds.v2"),
        ("exports/inference.pdmodel", "inference"),
    ],
)
def test_the_default_name_is_the_last_part_without_suffix_or_revision(source, name):
    assert default_name(source) == name


def test_a_folder_is_found_however_it_is_written(folder, monkeypatch):
    expected = tensors(folder)
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder.parent.parent)
    like_a_hub_id = f"{folder.parent.name}/tiny"
    for source in (
        like_a_hub_id,
        f"{folder}/",
        "~/tiny",
        folder / "config.json",
        folder / "model.safetensors",
    ):
        np.testing.assert_array_equal(tensors(source), expected)
    monkeypatch.chdir(folder)
    assert default_name(".") == "tiny"


@pytest.mark.parametrize("source", ["resnet50", "./a/b", "/no/where", "a/b/c", "exports/model.onnx", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(source):
    assert "no such file or folder" in refusal(source)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_weights_of_other_precisions_are_read_exactly(folder, dtype):
    expected = tensors(folder).astype(dtype).astype(np.float32)
    change_weights(
        folder, {name: value.astype(dtype) for name, value in load_file(folder / "model.safetensors").items()}
    )
    np.testing.assert_array_equal(tensors(folder), expected, strict=True)


def test_sharded_weights_are_joined(folder, original):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({name: weights[name] for name in weights if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    np.testing.assert_array_equal(tensors(folder), tensors(original))
    (folder / "model-1.safetensors").unlink()
    assert "no file 'model-1.safetensors'" in refusal(folder)


def test_a_shard_outside_the_folder_is_not_read(folder):
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"fc.bias": "../other.safetensors"}}'
    )
    assert "no file '../other.safetensors'" in refusal(folder)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model.", "net.backbone."])
def test_the_prefix_of_whatever_wrapped_the_model_is_dropped(folder, original, prefix):
    weights = load_file(folder / "model.safetensors")
    save_file({prefix + name: value for name, value in weights.items()}, folder / "model.safetensors")
    np.testing.assert_array_equal(tensors(folder), tensors(original))


@pytest.mark.parametrize("place", ["fc.1.", "fc.0.1."])
def test_a_classifier_behind_dropout_is_the_classifier(folder, original, place):
    weights = load_file(folder / "model.safetensors")
    save_file({name.replace("fc.", place): x for name, x in weights.items()}, folder / "model.safetensors")
    np.testing.assert_array_equal(tensors(folder), tensors(original))


def test_a_head_of_two_layers_is_refused_as_its_activation_is_unknown(folder):
    weights = {name.replace("fc.", "fc.0."): x for name, x in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"fc.2.weight": np.eye(10, dtype=np.float32)}, folder / "model.safetensors")
    assert "the weight fc.weight is missing" in refusal(folder)


def test_without_the_extra_a_refusal_is_the_command_to_run(folder, monkeypatch):
    monkeypatch.setattr(converted, "EXTRA", ["a_package_that_is_not_installed"])
    (folder / "config.json").write_text('{"architecture": "densenet121"}')
    spaced = folder.rename(folder.with_name("my birds"))
    with pytest.raises(ModelError) as refused:
        read_checkpoint(spaced, convert=True)
    command = f"pip install 'convserve[convert]' && convserve convert '{spaced}' --output converted"
    assert f"`{command}`" in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_by_any_editor_keeps_its_labels(folder, encoding):
    config = json.loads((folder / "config.json").read_text()) | {"label_names": list("猫犬éßabcdef")}
    text = json.dumps(config, ensure_ascii=False, indent=2)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    assert read_checkpoint(folder).labels == tuple("猫犬éßabcdef")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"layer2.0.bn2.running_var": None}, "the weight layer2.0.bn2.running_var is missing"),
        ({"fc.bias": None}, "the weight fc.bias is missing"),
        (
            {"layer1.1.conv2.weight": np.ones((8, 8, 5, 5))},
            "layer1.1.conv2: its weight has shape [8, 8, 5, 5], not [8, 8, 3, 3]",
        ),
        (
            {"layer1.1.conv2.weight": np.ones((8, 4, 3, 3))},
            "layer1.1.conv2: its weight has shape [8, 4, 3, 3], not [8, 8, 3, 3]",
        ),
        ({"conv1.weight": np.ones(())}, "conv1: its weight has shape [], not four axes"),
        ({"bn1.bias": np.ones(63)}, "bn1: its bias has shape [63], not [64]"),
        (
            {"fc.weight": np.ones((7, 64)), "fc.bias": np.ones(7)},
            "config.json has 10 classes, but the weight of fc has 7",
        ),
        ({"conv1.bias": np.ones(64)}, "resnet50 does not use the weight 'conv1.bias'"),
        (
            {"layer1.2.conv1.weight": np.ones(1), "x": np.ones(1)},
            "does not use the weight 'layer1.2.conv1.weight' or 1 more",
        ),
        ({"fc.bias": np.full(10, np.nan)}, "'fc.bias' holds NaN or infinity"),
        ({"fc.bias": np.ones(10, np.int8)}, "'fc.bias' is I8"),
        ({"fc.bias": np.ones(0)}, "'fc.bias' is empty"),
    ],
)
def test_a_wrong_weight_is_named(folder, changes, complaint):
    change_weights(folder, changes)
    assert complaint in refusal(folder)


def test_a_missing_block_is_not_taken_for_a_shallower_network(folder):
    change_weights(
        folder, {name: None for name in load_file(folder / "model.safetensors") if "layer1.1." in name}
    )
    assert "layer1.1.conv1.weight is missing" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "length"),
    [("config.json", 0), ("config.json", 50), *(("model.safetensors", length) for length in (0, 5, 200, -1))],
)
def test_a_cut_off_file_is_named(folder, name, length):
    (folder / name).write_bytes((folder / name).read_bytes()[:length])
    assert f"{name} is cut off" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert f"there is no {name}" in refusal(folder)


def test_a_clone_without_git_lfs_is_recognised(folder):
    (folder / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    )
    assert "git lfs pull" in refusal(folder)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model_best.pth.tar", "best.pt", "model.safetensors"])
def test_a_pickle_is_refused_with_the_way_out(folder, name):
    (folder / "model.safetensors").unlink()
    with zipfile.ZipFile(folder / name, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    for source in (folder, folder / name):
        assert "is a pickle" in refusal(source)
        assert (".bin" if name == "model.safetensors" else f"convert {source} --output") in refusal(source)


@pytest.mark.parametrize(
    ("section", "settings", "complaint"),
    [
        (None, {"architecture": "resnetblur50"}, "'resnetblur50' is not built in: run `"),
        (None, {"architecture": None}, "neither timm's `architecture` nor transformers' `model_type`"),
        (None, {"architecture": None, "model_type": "vit"}, "names no class in `architectures`"),
        (None, {"num_classes": 0}, "does not use the weight 'fc.bias'"),
        (None, {"label_names": ["cat", "dog"]}, "is ['cat', 'dog'], not names for the model's 10 classes"),
        (None, {"label_names": {"cat": 0}}, "not names for the model's 10 classes"),
        (
            "model_args",
            {"aa_layer": "blur"},
            "model_args sets 'aa_layer', which is not built in: run `",
        ),
        ("model_args", {"output_stride": 8}, "output_stride in model_args is 8"),
        ("model_args", {"act_layer": "prelu"}, "act_layer in model_args is 'prelu'"),
        ("model_args", {"in_chans": 1}, "conv1: its weight has shape [64, 3, 7, 7], not [64, 1, 7, 7]"),
        ("pretrained_cfg", {"crop_mode": "rrc"}, "crop_mode in pretrained_cfg is 'rrc', not one of 'center'"),
        ("pretrained_cfg", {"crop_pct": "0.9"}, "crop_pct in pretrained_cfg is '0.9', not a positive number"),
        ("pretrained_cfg", {"crop_pct": 87.5}, "crop_pct in pretrained_cfg is 87.5, not a fraction"),
        ("pretrained_cfg", {"mean": [123.7, 116.3, 103.5]}, "not for pixels in [0, 1]"),
        ("pretrained_cfg", {"mean": [0, 485, 0, 456, 0, 406]}, "not one number or three"),
        ("pretrained_cfg", {"input_size": [224, 224, 3]}, "not channels, height and width"),
        ("pretrained_cfg", {"std": [1, 0, 1]}, "std [1, 0, 1] is not positive"),
        ("pretrained_cfg", {"input_size": [224, 224]}, "not a list of 3 positive integers"),
    ],
)
def test_a_wrong_setting_is_named(folder, section, settings, complaint):
    configure(folder, section, **settings)
    assert complaint in refusal(folder)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
SETTINGS = [
    *(
        (None, key)
        for key in (
            "architecture",
            "num_classes",
            "global_pool",
            "label_names",
            "model_args",
            "pretrained_cfg",
        )
    ),
    *(
        ("model_args", key)
        for key in ("layers", "cardinality", "stem_type", "act_layer", "in_chans", "global_pool")
    ),
    *(
        ("pretrained_cfg", key)
        for key in ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
    ),
]


@settings(
    max_examples=100,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(setting=st.sampled_from(SETTINGS), value=JSON)
def test_no_setting_ends_in_a_traceback(folder, original, setting, value):
    shutil.copy(original / "config.json", folder)
    configure(folder, setting[0], **{setting[1]: value})
    try:
        checkpoint = read_checkpoint(folder)
    except ModelError:
        refusal(folder)
    else:
        assert checkpoint.preprocessing.crop(48, 64).size == checkpoint.graph.inputs[0].shape[2:]


def test_training_arguments_change_nothing(folder, original):
    configure(folder, "model_args", drop_rate=0.2, drop_path_rate=0.1, zero_init_last=False, aa_layer=None)
    np.testing.assert_array_equal(tensors(folder), tensors(original))


def test_a_config_from_before_pretrained_cfg_is_read(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= config.pop("pretrained_cfg") | {"crop_pct": 0.5, "labels": list("abcdefghij")}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = read_checkpoint(folder)
    assert (checkpoint.preprocessing.resize, checkpoint.labels) == ((64, 64), tuple("abcdefghij"))


def test_labels_are_the_checkpoints_own_or_else_imagenets(folder, tmp_path):
    assert read_checkpoint(folder).labels is None
    configure(folder, label_names={"9": "dog", "0": "cat"})
    assert read_checkpoint(folder).labels == ("cat", *"12345678", "dog")

    thousand = save_tiny_resnet(tmp_path / "thousand", classes=1000)
    labels = read_checkpoint(thousand).labels
    assert (len(labels), labels[0], labels[8]) == (1000, "tench, Tinca tinca", "hen")
    configure(thousand, label_names=[f"bird {index}" for index in range(1000)])
    assert read_checkpoint(thousand).labels[8] == "bird 8"


def test_a_single_logit_is_scored_by_a_sigmoid(folder, tmp_path):
    assert read_checkpoint(folder).scores == "softmax"
    assert read_checkpoint(save_tiny_resnet(tmp_path / "one", classes=1)).scores == "sigmoid"


def test_the_input_size_moves_the_graph_and_the_crop_together(folder):
    checkpoint = read_checkpoint(folder, (3, 49, 70))
    assert checkpoint.graph.inputs[0].shape == (1, 3, 49, 70)
    assert (checkpoint.preprocessing.size, checkpoint.preprocessing.resize) == ((49, 70), (56, 80))
    assert "it takes 3 channels, not the input size's 1" in refusal(folder, (1, 32, 32))
    assert "not positive channels, height and width" in refusal(folder, (3, 0, 32))


def test_the_channels_are_the_first_weights(folder):
    change_weights(folder, {"conv1.weight": np.ones((64, 1, 7, 7))})
    grey = read_checkpoint(folder)
    assert grey.graph.inputs[0].shape == (1, 1, 32, 32)
    assert (grey.preprocessing.channels, grey.preprocessing.mean) == ("L", pytest.approx((0.449,)))

    change_weights(folder, {"conv1.weight": np.ones((64, 6, 7, 7))})
    multispectral = read_checkpoint(folder)
    assert (multispectral.graph.inputs[0].shape, multispectral.preprocessing) == ((1, 6, 32, 32), None)
