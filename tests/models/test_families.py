"""Every architecture that loads, against timm and transformers on random weights."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from convserve.engine.reports.summary import summarize
from convserve.models.families.table import ARCHITECTURES
from convserve.models.formats.readers import read_checkpoint
from tests.models.accuracy import assert_close, logits
from tests.models.checkpoints import save_tiny_resnet

pytestmark = pytest.mark.oracle
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

from benchmarks.random_weights import random_timm_model, randomize, save  # noqa: E402

SIZE = 65, 44
"""Odd and even lengths meet each strided layer, so "same" padding and ceil mode take both forms."""


def assert_matches(model, source, size=SIZE, device="cpu", channels=3):
    x = np.random.default_rng(0).normal(size=(2, channels, *size)).astype(np.float32)
    checkpoint = read_checkpoint(source, (channels, *size))
    with torch.no_grad():
        expected = model(torch.from_numpy(x))
    expected = getattr(expected, "logits", expected).numpy()
    assert_close(logits(checkpoint, x, device), expected, 1e-4 if device == "cpu" else 5e-3)
    return checkpoint


@pytest.fixture
def folder():
    """Removed at once: the checkpoints of one run come to gigabytes."""
    with TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_listed_name_matches_timm(name, folder):
    # Widths are read from the weights, so narrowing the deepest ResNets, of up to 1.9 GB, spares only time.
    narrow = {"channels": (16, 32, 48, 64)} if re.search(r"resnex?t\d{3}", name) else {}
    model = random_timm_model(name, num_classes=37, **narrow)
    checkpoint = assert_matches(model, save(model, folder))
    assert summarize(checkpoint.graph).trainable_params == sum(p.numel() for p in model.parameters())


def test_the_table_leaves_out_no_member_of_its_families():
    members = (
        r"(wide_|se)?resnex?t\d+[cdst]?(_2|_\d+x\d+d)?",
        r"mobilenetv2_.*|(tf_)?mobilenetv3_(small|large)_.*|(tf_)?efficientnet_(b|lite)[0-4]|lcnet_.*",
        r"convnext_(atto|femto|pico|nano|tiny|small|base)(_ols|_hnf)?",
    )
    elsewhere = set(timm.list_models(module="byobnet"))  # resnet51q and the like share only the name
    assert {name for name in timm.list_models() if re.fullmatch("|".join(members), name)} - elsewhere == set(
        ARCHITECTURES
    )


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("resnet18", {"in_chans": 1, "num_classes": 1, "act_layer": "silu", "global_pool": "max"}),
        ("resnet18", {"in_chans": 5, "stem_type": "deep_tiered", "avg_down": True, "global_pool": "avgmax"}),
        ("resnet26", {"layers": (1, 2, 1, 1), "cardinality": 4, "base_width": 8, "block_reduce_first": 2}),
        ("resnet10t", {"global_pool": "catavgmax", "stem_width": 16}),
        ("seresnet18", {"channels": (16, 16, 24, 40), "act_layer": "leaky_relu", "drop_path_rate": 0.1}),
        ("mobilenetv2_050", {"depth_multiplier": 0.5, "act_layer": "mish", "pad_type": "same"}),
        ("lcnet_050", {"bn_eps": 0.1}),
        ("tf_efficientnet_b0", {"act_layer": "gelu", "pad_type": "", "channel_divisor": 4}),
        ("mobilenetv3_small_050", {"act_layer": "relu6", "global_pool": "catavgmax"}),
        ("convnext_atto", {"depths": (1, 2, 1, 1), "act_layer": "gelu_tanh", "norm_eps": 0.1}),
        ("convnext_atto", {"dims": (8, 16, 24, 32), "stem_type": "overlap", "head_norm_first": True}),
        ("convnext_atto", {"conv_mlp": False, "global_pool": "max"}),
    ],
    ids=str,
)  # fmt: skip
def test_model_args_are_honoured(name, args, folder):
    model = random_timm_model(name, **args)
    assert_matches(model, save(model, folder), channels=args.get("in_chans", 3))


def test_the_tiny_checkpoint_is_one_that_timm_loads(folder):
    assert_matches(timm.create_model(f"local-dir:{save_tiny_resnet(folder)}", pretrained=True).eval(), folder)


def test_a_fine_tuned_model_keeps_its_label_names(folder):
    save(random_timm_model("lcnet_035", num_classes=3), folder, label_names=["cat", "dog", "hen"])
    assert read_checkpoint(folder).labels == ("cat", "dog", "hen")


def test_a_timm_model_fine_tuned_through_transformers_loads(folder):
    import transformers

    config = transformers.TimmWrapperConfig(architecture="lcnet_035", id2label={0: "cat", 1: "dog", 2: "hen"})
    model = randomize(transformers.TimmWrapperForImageClassification(config))
    model.save_pretrained(folder)
    assert assert_matches(model, folder).labels == ("cat", "dog", "hen")


def test_mobilenet_v2_has_paddles_totals(folder):
    summary = summarize(read_checkpoint(save(random_timm_model("mobilenetv2_100"), folder)).graph)
    assert (summary.total_params, summary.trainable_params) == (3_538_984, 3_504_872)
    assert round(summary.macs / 1e9, 2) == 0.30


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_type": "basic", "hidden_act": "silu", "downsample_in_first_stage": True},
        {"downsample_in_bottleneck": True, "num_channels": 1, "problem_type": "multi_label_classification"},
    ],
    ids=str,
)
def test_transformers_resnet_matches_in_each_of_its_forms(settings, folder):
    import transformers

    labels = {0: "cat", 1: "dog", 2: "hen"}
    config = transformers.ResNetConfig(
        depths=[2, 1, 2], hidden_sizes=[16, 32, 48], id2label=labels, **settings
    )
    model = randomize(transformers.ResNetForImageClassification(config), config.num_channels)
    model.save_pretrained(folder, max_shard_size="50KB")
    checkpoint = assert_matches(model, folder, channels=config.num_channels)
    assert checkpoint.labels == ("cat", "dog", "hen")
    assert checkpoint.scores == ("sigmoid" if config.problem_type else "softmax")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("mobilenetv2_100", (224, 224)),
        ("resnet18d", SIZE),
        ("wide_resnet50_2", SIZE),
        ("resnext50_32x4d", SIZE),
        ("seresnet18", SIZE),
        ("seresnext26d_32x4d", SIZE),
        ("mobilenetv3_large_100", SIZE),
        ("efficientnet_b0", SIZE),
        ("tf_efficientnet_lite0", SIZE),
        ("lcnet_100", SIZE),
        ("convnext_atto", SIZE),
    ],
)
def test_each_family_matches_timm_on_the_kernels(gpu, name, size, folder):
    model = random_timm_model(name)
    assert_matches(model, save(model, folder), size, "cuda")
