"""Attention as exporters spell it, products, and the constants of transformers, against onnxruntime."""

import numpy as np
import pytest

from convserve.engine import devices
from convserve.engine.reports.summary import summarize
from convserve.models.formats.readers import read_checkpoint
from tests.models.onnx.files import assert_cut, assert_matches_original, normal, save
from tests.models.onnx.test_reader import layers

QKV = "float[N,2,5,4] q, float[N,2,7,4] k, float[N,2,7,6] v"
SWAP = "Transpose<perm=[0,1,3,2]>"
CONSTANTS = {
    "zero": 0.0,
    "half": 0.5,
    "bias": normal(2, 5, 7),
    "mask": np.where(np.tri(5, 7), 0, -np.inf),
    "blank": np.zeros((5, 7)),
}


def attending(folder, body):
    return save(folder, f"t = {SWAP}(k) {body}", QKV, **CONSTANTS)


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)",
        "s = MatMul(q, t) a = Div(s, half) b = Add(a, bias) c = Add(mask, b) p = Softmax(c) y = MatMul(p, v)",
        "s = MatMul(q, t) a = Add(s, bias) b = Mul(a, half) p = Softmax(b) y = MatMul(p, v)",
        """a = Mul(q, half) b = Mul(t, half) s = MatMul(a, b) c = Add(s, blank) p = Softmax(c)
           n = IsNaN(p) g = Where(n, zero, p) y = MatMul(g, v)""",
    ],
    ids=["plain", "bias and mask", "scaled last", "SDPA"],
)
def test_attention_is_one_layer_with_the_macs_of_both_products(tmp_path, body):
    path = attending(tmp_path, body)
    assert layers(path) == ["Attention"]
    summary = summarize(read_checkpoint(path).graph)
    assert (summary.macs, summary.total_params) == (2 * 5 * 7 * (4 + 6), 70 * ("bias" in body))


def test_attention_with_its_channels_first_as_in_yolo11(tmp_path):
    body = f"a = Mul(q, half) b = {SWAP}(a) s = MatMul(b, k) p = Softmax(s) t = {SWAP}(p) y = MatMul(v, t)"
    path = save(tmp_path, body, "float[N,2,4,7] q, float[N,2,4,7] k, float[N,2,6,7] v", half=0.5)
    assert layers(path) == [*["Transpose"] * 3, "Attention", "Transpose"]


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(q, t) p = Softmax<axis=2>(s) y = MatMul(p, v)",
        "s = MatMul(q, t) a = Mul(s, bias) p = Softmax(a) y = MatMul(p, v)",
        "s = MatMul(q, t) a = Div(half, s) p = Softmax(a) y = MatMul(p, v)",
        "s = MatMul(q, t) p = LogSoftmax(s) y = MatMul(p, v)",
    ],
)
def test_what_only_resembles_attention_stays_two_products(tmp_path, body):
    assert layers(attending(tmp_path, body)).count("MatMul") == 2


@pytest.mark.parametrize(
    "body",
    ["t = Transpose<perm=[0,1,3,2]>(z) y = MatMul(x, t)", "y = MatMul(left, x)", "y = MatMul(x, right)"],
)
def test_products_broadcast_their_heads_and_take_constants(tmp_path, body):
    inputs = "float[N,3,5,4] x, float[N,1,2,4] z"
    assert layers(save(tmp_path, body, inputs, left=normal(2, 5), right=normal(3, 4, 2)))[-1] == "MatMul"


def test_a_product_across_the_batch_is_left_to_the_host(tmp_path):
    assert_cut(save(tmp_path, "y = MatMul(x, x)", "float[4,4] x"), "batch axis", {"x": normal(4, 4)})


REPEATED = "s = Shape<end=1>(x) r = Concat<axis=0>(s, ones) t = Tile(token, r)"
TOKEN = {"ones": [1, 1], "token": normal(1, 1, 4), "axis": 1}


@pytest.mark.parametrize("batch", ["N", "1"])
def test_a_class_token_and_a_position_table_are_constants(tmp_path, batch):
    body = f"{REPEATED} c = Concat<axis=1>(t, x) u = CumSum(t, axis) w = Sin(u) y = Add(c, w)"
    assert layers(save(tmp_path, body, f"float[{batch},3,4] x", **TOKEN)) == ["Constant", "Concat", "Add"]


@pytest.mark.parametrize("use", ["Add(x, u)", "Concat<axis=1>(u, x)"])
def test_a_constant_that_counts_the_samples_is_left_to_the_host(tmp_path, use):
    path = save(
        tmp_path, f"{REPEATED} u = CumSum(t, axis) y = {use}", "float[N,3,4] x", **TOKEN | {"axis": 0}
    )
    assert_cut(path, "depends on the batch size")
    assert not read_checkpoint(path).signature.batched


def tiny(kind, attention):
    import transformers

    if kind == "ViT":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
        config = transformers.ViTConfig(
            **sizes, image_size=32, patch_size=8, initializer_range=0.2, attn_implementation=attention
        )
        return transformers.ViTForImageClassification(config), ["logits"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.DetrConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        backbone_config=transformers.ResNetConfig(
            depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8, out_features=["stage2"]
        ),
        d_model=32,
        num_queries=10,
        init_std=0.2,
        attn_implementation={"": attention, "backbone_config": "eager"},
    )
    return transformers.DetrForObjectDetection(config), ["logits", "pred_boxes"]


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "fused"), [("ViT", 2), ("DETR", 5)]
)  # DETR's first attends to constants alone
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_transformers_own_exports_run_fused_on_both_backends(tmp_path, gpu, kind, fused, attention):
    import torch

    torch.manual_seed(0)
    network, outputs = tiny(kind, attention)

    class Exported(torch.nn.Sequential):
        def forward(self, x):
            results = self[0](pixel_values=x)
            return tuple(results[name] for name in outputs)

    path, example = tmp_path / "model.onnx", (torch.zeros(2, 3, 32, 32),)
    names = {"input_names": ["x"], "output_names": outputs, "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(Exported(network).eval(), example, path, **names, dynamo=False)
    graph = read_checkpoint(path).graph
    assert_matches_original(graph, path)
    kernels = [launch.kernel for launch in devices.plan(graph, None, 2).launches]
    assert (kernels.count("attention"), kernels.count("matmul")) == (fused, 0)
    assert max(devices.check(graph, None, devices.Options("cuda", 2, tune=False)).errors.values()) < 2e-2
