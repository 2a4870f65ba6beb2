"""`convserve convert`, on tiny models with random weights, against the libraries that made them."""

import argparse
import base64
import io
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.models.formats.readers import read_checkpoint
from tests.models.convert.serving import PRETRAINED, convert, photo

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

import safetensors.torch  # noqa: E402
import timm  # noqa: E402
import torchvision  # noqa: E402
import transformers  # noqa: E402

from benchmarks.random_weights import random_timm_model, randomize, save  # noqa: E402
from convserve.models.convert.training import contents_of, read_saved  # noqa: E402
from convserve.models.convert.weight_sets import pick_weights  # noqa: E402
from tests.models.runners import runner_of  # noqa: E402

nn = torch.nn
ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
LABELS = {"id2label": dict(enumerate(["ant", "bee", "cat"]))}


def assert_scores(folder, logits, device="cpu", tolerance=1e-4):
    model = convserve.load(folder, device, max_batch_size=2, tune=False, convert=False)
    predictions = model.predict([photo(50, 90), photo()], top_k=logits.shape[1])[1]
    scores = [each.score for each in sorted(predictions, key=lambda each: each.index)]
    np.testing.assert_allclose(scores, logits.detach().softmax(1)[0], atol=tolerance, equal_nan=False)
    model.close()
    return runner_of(model).checkpoint.labels


def timm_logits(model):
    return model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo())[None])


def pretrained(folder, kind, config, processor):
    torch.manual_seed(0)
    config.initializer_range = 0.2
    model = randomize(kind(config))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, lambda image: model(pixel_values=processor(image, return_tensors="pt")["pixel_values"])


def vit(folder):
    config = transformers.ViTConfig(**ENCODER, **LABELS, intermediate_size=32)
    processor = transformers.ViTImageProcessorPil(size=32)
    return pretrained(folder, transformers.ViTForImageClassification, config, processor)[1]


@pytest.fixture(scope="module")
def resnet():
    return random_timm_model("test_resnet", num_classes=3)


def prefixed(model, prefix):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


# Training checkpoints


class Hyperparameters(dict):
    """As Lightning keeps them."""


def test_a_training_checkpoint_becomes_a_folder_that_answers_as_timm_does(tmp_path, capsys):
    model, averaged = (random_timm_model("test_resnet", seed, num_classes=3) for seed in (0, 1))
    for each in (model, averaged):
        each.fc = nn.Sequential(nn.Dropout(), each.fc).eval()
    saved = {
        "state_dict": prefixed(model, "module.net."),
        "state_dict_ema": prefixed(averaged, "module.net."),
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
        "args": argparse.Namespace(data=Path("photos")),
        "hyper_parameters": Hyperparameters(lr=0.1),
        "best": np.float64(0.9),
    }
    torch.save(saved, tmp_path / "last.pth.tar")
    (tmp_path / "names.txt").write_text("ant\nbee\ncat\n")
    flags = "--arch", "timm/test_resnet", *PRETRAINED, "--labels", tmp_path / "names.txt"
    assert convert(tmp_path / "last.pth.tar", tmp_path / "out", *flags) == 0
    assert "took the averaged weights, state_dict_ema.module.net" in capsys.readouterr().err
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "model.convserve.json",
        "model.onnx",
    ]
    assert assert_scores(tmp_path / "out", timm_logits(averaged)) == ("ant", "bee", "cat")

    assert (
        convert(tmp_path / "last.pth.tar", tmp_path / "out", *flags, "--weights", "state_dict", "--force")
        == 0
    )
    assert_scores(tmp_path / "out", timm_logits(model))


def test_a_torchvision_checkpoint_gets_the_transforms_of_its_weights(tmp_path):
    torch.manual_seed(0)
    model = randomize(torchvision.models.squeezenet1_1(num_classes=2))
    torch.save({"model": model.state_dict(), "class_to_idx": {"wren": 1, "hen": 0}}, tmp_path / "best.pt")
    assert (
        convert(tmp_path / "best.pt", tmp_path / "out", "--arch", "torchvision/squeezenet1_1", *PRETRAINED)
        == 0
    )
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert assert_scores(tmp_path / "out", model(transform(photo())[None])) == ("hen", "wren")


@pytest.mark.parametrize(
    "saved",
    [
        lambda model: model.state_dict(),
        lambda model: {"state_dict": prefixed(model, "model._orig_mod.") | {"loss.weight": torch.ones(3)}},
        lambda model: {"epoch": 3, "model": model},
        lambda model: nn.DataParallel(model),
    ],
    ids=["bare", "compiled, beside a loss", "whole model", "wrapped whole model"],
)
def test_weights_are_found_however_they_were_saved(tmp_path, resnet, saved):
    torch.save(saved(resnet), tmp_path / "saved.pth")
    found = pick_weights(contents_of(read_saved(tmp_path / "saved.pth")), resnet, ["fc"], None).weights
    expected = {name: x for name, x in resnet.state_dict().items() if "num_batches" not in name}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_nothing_that_a_pickle_names_is_run(tmp_path, resnet):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"model": resnet.state_dict(), "callback": Touches()}, tmp_path / "last.ckpt")
    assert "model.fc.weight" in contents_of(read_saved(tmp_path / "last.ckpt")).tensors
    torch.save({"callback": Touches()}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(convserve.ModelError, match="weights_only"):
        read_saved(tmp_path / "old.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("saved", "arch", "complaint"),
    [
        (lambda x: x, None, "add --arch timm/NAME"),
        (lambda x: x, "timm/test_resnat", "has no architecture 'test_resnat'; it has test_resnet"),
        (lambda x: x, "timm/test_vit", "have the names of this architecture's weights"),
        (lambda x: {"epoch": 1}, "timm/test_resnet", "it holds no tensors"),
        (lambda x: x | {"layer5.0.conv1.weight": torch.ones(1)}, "timm/test_resnet", "left over: layer5"),
        (
            lambda x: x | {"bn1.bias": torch.ones(1)},
            "timm/test_resnet",
            "of another shape: bn1.bias ([1], not",
        ),
        (lambda x: {"teacher": x, "student": x}, "timm/test_resnet", "among teacher, student with --weights"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(tmp_path, capsys, resnet, saved, arch, complaint):
    torch.save(saved(dict(resnet.state_dict())), tmp_path / "saved.pth")
    assert convert(tmp_path / "saved.pth", tmp_path / "out", *(["--arch", arch] if arch else [])) == 1
    assert complaint in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("fault", ["network", "preprocessing"])
def test_a_conversion_that_differs_from_the_original_is_not_kept(
    tmp_path, capsys, monkeypatch, resnet, fault
):
    if fault == "network":  # one that behaves otherwise while it is traced
        forward = type(resnet).forward
        monkeypatch.setattr(
            type(resnet), "forward", lambda m, x: forward(m, x) * (1 + torch.jit.is_tracing() / 100)
        )
    else:
        create = timm.data.create_transform
        monkeypatch.setattr(
            timm.data, "create_transform", lambda *a, **k: create(*a, **k | {"crop_pct": 0.9})
        )
    torch.save(resnet.state_dict(), tmp_path / "saved.pth")
    assert convert(tmp_path / "saved.pth", tmp_path / "out", "--arch", "timm/test_resnet", *PRETRAINED) == 1
    assert "differs from" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


# Folders


def test_a_timm_folder_with_windows_in_its_batch_runs_on_the_kernels(tmp_path, gpu):
    arguments = {
        "img_size": 32,
        "window_size": 2,
        "patch_size": 8,
        "embed_dim": 8,
        "depths": (2,),
        "num_heads": (2,),
    }
    model = random_timm_model("swin_tiny_patch4_window7_224", num_classes=3, **arguments)
    model.pretrained_cfg["input_size"] = 3, 32, 32
    assert convert(save(model, tmp_path / "swin", model_args=arguments), tmp_path / "out") == 0
    assert [node.op.type for node in read_checkpoint(tmp_path / "out").graph.nodes].count("Attention") == 2
    assert_scores(tmp_path / "out", timm_logits(model), "cuda", 2e-3)


def test_a_folder_is_converted_once_by_a_subprocess_and_served_without_torch(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = vit(tmp_path / "vit")
    with pytest.raises(convserve.ModelError, match=r"run `convserve convert .*vit --output converted`"):
        read_checkpoint(tmp_path / "vit")
    script = "import convserve, sys; convserve.load(sys.argv[1], 'cpu'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "vit"], check=True)
    with caplog.at_level(logging.INFO):
        read_checkpoint(tmp_path / "vit", convert=True)
    assert "being converted" not in caplog.text
    assert assert_scores(tmp_path / "vit", run(photo()).logits) == ("ant", "bee", "cat")

    vit(tmp_path / "vit")  # new files make the conversion stale
    with pytest.raises(convserve.ModelError, match="convserve convert"):
        read_checkpoint(tmp_path / "vit")


def test_a_folder_whose_config_changes_while_its_weights_are_read_is_refused(tmp_path, monkeypatch, capsys):
    vit(tmp_path / "vit")
    load, config = safetensors.torch.load, tmp_path / "vit/config.json"

    def load_as_a_copy_arrives(data):
        config.write_text(config.read_text().replace('"bee"', '"wasp"'))
        return load(data)

    monkeypatch.setattr(safetensors.torch, "load", load_as_a_copy_arrives)
    assert convert(tmp_path / "vit", tmp_path / "out") == 1
    assert "config.json changed while it was being read" in capsys.readouterr().err


def test_a_conversion_of_newer_files_is_not_cached_for_the_older(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    vit(tmp_path / "vit")
    config, older = tmp_path / "vit/config.json", tmp_path / "older.json"

    def convert_as_a_copy_arrives(command, **options):
        config.rename(older)
        config.write_text(older.read_text().replace('"bee"', '"wasp"'))
        return subprocess.CompletedProcess(command, convert(*command[-2:]), b"", b"")

    monkeypatch.setattr(subprocess, "run", convert_as_a_copy_arrives)
    with pytest.raises(convserve.ModelError, match="changed while it was being converted"):
        read_checkpoint(tmp_path / "vit", convert=True)
    older.replace(config)
    with pytest.raises(convserve.ModelError, match="convserve convert"):
        read_checkpoint(tmp_path / "vit")


def test_a_pickle_in_a_folder_is_converted_only_by_the_command(tmp_path):
    run, weights = vit(tmp_path / "vit"), tmp_path / "vit/model.safetensors"
    torch.save(safetensors.torch.load_file(weights), tmp_path / "vit/pytorch_model.bin")
    weights.unlink()
    with pytest.raises(convserve.ModelError, match="run `convserve convert"):
        convserve.load(tmp_path / "vit", "cpu")
    assert convert(tmp_path / "vit", tmp_path / "out") == 0
    assert_scores(tmp_path / "out", run(photo()).logits)


def test_remote_code_and_missing_weights_are_refused(tmp_path, capsys):
    vit(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    remote = {"model_type": "mine", "architectures": ["MyModel"], "auto_map": {"AutoModel": "mine.MyModel"}}
    for changes, complaint in ((remote, "no remote code is run"), ({"num_hidden_layers": 2}, "is missing")):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        assert convert(tmp_path, tmp_path / "out") == 1
        assert complaint in capsys.readouterr().err


def test_a_model_without_a_head_gives_its_pooled_output(tmp_path):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 30}, crop_size=24)
    _, run = pretrained(tmp_path, transformers.Dinov2Model, transformers.Dinov2Config(**ENCODER), processor)
    assert convert(tmp_path, tmp_path / "out") == 0
    embedding = convserve.load(tmp_path / "out", "cpu").embed([photo()])
    np.testing.assert_allclose(embedding, run(photo()).pooler_output.detach(), atol=1e-4, equal_nan=False)


def test_a_segmenter_gives_the_mask_of_transformers(tmp_path):
    one_stage = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    config = transformers.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=8, **one_stage, **LABELS)
    processor = transformers.SegformerImageProcessorPil(size=32)
    _, run = pretrained(tmp_path, transformers.SegformerForSemanticSegmentation, config, processor)
    assert convert(tmp_path, tmp_path / "out") == 0
    (expected,) = processor.post_process_semantic_segmentation(run(photo()), [photo().size[::-1]])
    assert len(expected.unique()) > 1
    (result,) = convserve.load(tmp_path / "out", "cpu").predict([photo()])
    np.testing.assert_array_equal(Image.open(io.BytesIO(base64.b64decode(result.mask))), expected)
