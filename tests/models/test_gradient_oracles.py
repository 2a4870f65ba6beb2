"""Whole networks' gradients and maps, against PyTorch's autograd and hooks."""

import copy
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from PIL import Image

import convserve

pytestmark = pytest.mark.oracle
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

from benchmarks.random_weights import random_timm_model, save  # noqa: E402

SIZE = 3, 64, 64
NETWORKS = {  # an early block and a late one
    "resnet18": ["maxpool", "layer3.1"],
    "mobilenetv2_100": ["blocks.1.0", "blocks.5"],
    "mobilenetv3_large_100": ["blocks.2.0", "blocks.5"],
    "convnext_atto": ["stem", "stages.2.blocks.3"],
}
OTHERS = {
    "seresnext26d_32x4d": ["layer2"],
    "tf_efficientnet_b0": ["blocks.2"],
    "lcnet_050": ["blocks.2"],
    "convnext_atto_ols": ["stem"],
}
ARGUMENTS = {"seresnext26d_32x4d": {"act_layer": "silu"}}
"""Of its millions of ReLUs, one would get 5e-7 in float32 and less than 0 in float64, and so have either slope."""


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """PyTorch runs a float64 depthwise convolution a channel at a time, and its other threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a network and its saved folder, and makes each once."""

    @cache
    def built(name):
        arguments = ARGUMENTS.get(name, {})
        network = random_timm_model(name, **arguments)
        return network, save(network, tmp_path_factory.mktemp(name), model_args=arguments)

    return built


def by_autograd(network, x, seed, layers, dtype):
    """The gradients of the input, the layers' outputs and every depthwise filter; and those outputs."""
    network, outputs = copy.deepcopy(network).to(dtype), {}
    for name in layers:
        network.get_submodule(name).register_forward_hook(
            lambda _, x, y, name=name: outputs.update({name: y})
        )
    x = torch.tensor(x, dtype=dtype, requires_grad=True)
    logits = network(x)
    filters = {name: w for name, w in network.named_parameters() if name.endswith("conv_dw.weight")}
    wrt = {"input": x, **outputs, **filters}
    gradients = torch.autograd.grad(logits, list(wrt.values()), torch.tensor(seed, dtype=dtype))
    return [
        {name: tensor.detach().double().numpy() for name, tensor in named}
        for named in (zip(wrt, gradients, strict=True), outputs.items())
    ]


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def batch(count):
    random = np.random.default_rng(0)
    return (random.normal(size=shape).astype(np.float32) for shape in ((count, *SIZE), (count, 1000)))


@pytest.mark.parametrize(("name", "layers"), (NETWORKS | OTHERS).items())
def test_gradients_on_the_cpu(built, name, layers):
    (network, source), (x, seed) = built(name), batch(3)
    expected, outputs = by_autograd(network, x, seed, layers, torch.float64)
    with closing(convserve.load(source, "cpu", input_size=SIZE, max_batch_size=2)) as model:
        actual = model.gradients({"input": x}, {"logits": seed}, wrt=list(expected))
        activations = model.run({"input": x}, layers)
    errors = {key: error(actual[key], expected[key]) for key in expected}
    print(f"{name}: at most {max(errors.values()):.1e}, over {len(errors)} gradients")
    assert {key: each for key, each in errors.items() if not each <= 1e-3} == {}
    assert all(error(activations[key], outputs[key]) <= 1e-4 for key in layers)


@pytest.mark.parametrize(("name", "layers"), NETWORKS.items())
def test_gradients_on_the_kernels_are_within_twice_the_error_of_pytorchs_fp16(gpu, built, name, layers):
    (network, source), (x, seed) = built(name), batch(2)
    expected, half = (by_autograd(network, x, seed, layers, t)[0] for t in (torch.float64, torch.float16))
    with closing(
        convserve.load(source, "cuda", input_size=SIZE, tune=False, check=False, jpeg="host")
    ) as model:
        actual = model.gradients({"input": x}, {"logits": seed}, wrt=list(expected))
    errors = {key: (error(actual[key], exact), error(half[key], exact)) for key, exact in expected.items()}
    worst = max(ours / theirs for ours, theirs in errors.values())
    print(f"{name}: the input is off by {errors['input']}, and the worst ratio is {worst:.2f}")
    assert {key: pair for key, pair in errors.items() if not pair[0] <= 2 * pair[1]} == {}


@pytest.mark.parametrize(("name", "layers"), NETWORKS.items())
def test_grad_cam_and_saliency_equal_pytorchs_hooks(built, name, layers):
    (network, source), seed = built(name), np.eye(1000)[[207]]
    cells = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    photo = Image.fromarray(cells).resize((120, 90))
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config({"input_size": SIZE}, model=network)
    )
    gradients, outputs = by_autograd(network, transform(photo)[None].numpy(), seed, layers, torch.float64)
    maps = {key: (gradients[key].mean((2, 3), keepdims=True) * outputs[key]).sum(1)[0] for key in layers}
    maps = {key: shares.clip(min=0) for key, shares in maps.items()}
    maps[None] = np.abs(gradients["input"][0]).max(0)

    with closing(convserve.load(source, "cpu", input_size=SIZE)) as model:
        for layer, expected in maps.items():
            (found,) = model.explain([photo], 207, layer=layer, method="gradcam" if layer else "saliency")
            span = np.ptp(expected)
            np.testing.assert_allclose(
                found.values, (expected - expected.min()) / span, 0, 1e-3, False, layer
            )
            np.testing.assert_allclose(found.range, (expected.min(), expected.max()), 0, 1e-3 * span)
