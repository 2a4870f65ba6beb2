"""Files as torch's two exporters write them."""

import pytest

from convserve.engine import devices
from convserve.engine.cpu.backend import CpuBackend
from convserve.models.formats.readers import read_checkpoint
from tests.models.accuracy import assert_close

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

from benchmarks.random_weights import random_timm_model, save  # noqa: E402

nn, functional = torch.nn, torch.nn.functional


def assert_matches(graph, model, size):
    x = torch.randn(3, *size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(x)
    outputs = CpuBackend(graph, None, 3).run({"input": x.numpy()})
    for actual, wanted in zip(
        outputs.values(), expected if isinstance(expected, tuple) else [expected], strict=True
    ):
        assert actual.shape == wanted.shape
        assert_close(actual.reshape(3, -1), wanted.flatten(1).numpy(), 1e-4)


@pytest.fixture(scope="module")
def resnet50(tmp_path_factory):
    model = random_timm_model("resnet50")
    return model, read_checkpoint(save(model, tmp_path_factory.mktemp("resnet50")))


@pytest.mark.parametrize("dynamo", [False, True])
def test_resnet_50_plans_to_the_same_launches_as_the_timm_checkpoint(resnet50, tmp_path, dynamo):
    model, checkpoint = resnet50
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(model, example, tmp_path / "model.onnx", input_names=["input"], dynamo=dynamo)
    graph = read_checkpoint(tmp_path / "model.onnx").graph
    assert_matches(graph, model, (3, 224, 224))

    def launches(graph):
        report = devices.plan(graph, checkpoint.preprocessing.normalization, 64)
        return [(each.kernel, each.config, each.blocks, each.activation_bytes) for each in report.launches]

    assert launches(graph) == launches(checkpoint.graph)


class Assorted(nn.Module):
    """Much of what people write, in one network."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.BatchNorm2d(3), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2), nn.Hardswish()
        )
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 4, padding="same", groups=8), nn.SiLU())
        self.gate = nn.Sequential(nn.Linear(8, 8), nn.Hardsigmoid())
        self.mlp = nn.Sequential(
            nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.GELU("tanh")
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 3, 2, 1, 1, groups=2), nn.PReLU(8), nn.Mish())
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(16, 5))

    def forward(self, x):
        x = self.depthwise(self.stem(x))
        x = x * self.gate(x.mean((2, 3)))[:, :, None, None].expand_as(x)
        x = x + self.mlp(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        low = functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
        low = functional.interpolate(self.up(low), x.shape[2:], mode="bilinear")
        x = torch.cat([functional.max_pool2d(x, 3, 1, 1), low], 1).contiguous(
            memory_format=torch.channels_last
        )
        pooled = functional.adaptive_avg_pool2d(x, 1)
        logits = self.head(pooled.view(x.size(0), -1))
        embedding = functional.normalize(pooled.squeeze(-1).squeeze(-1))
        return logits.softmax(1), embedding, functional.interpolate(x, scale_factor=1.5, mode="bicubic")


@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": False, "opset_version": 11, "dynamic_axes": {"input": [0, 2, 3]}},
        {"dynamo": False, "opset_version": 17},
        {"dynamo": True, "dynamic_shapes": [{0: torch.export.Dim("batch")}]},
    ],
    ids=["opset 11, open sizes", "opset 17, batch 2", "dynamo"],
)
def test_assorted_layers_match_torch_and_are_recognised(tmp_path, options):
    torch.manual_seed(0)
    model, size = Assorted().eval(), (3, 20, 16)
    for parameter in model.parameters():  # exporters drop a scale of ones and a bias of zeros
        if parameter.ndim == 1:
            nn.init.uniform_(parameter, 0.1, 0.5)
    torch.onnx.export(
        model, (torch.zeros(2, *size),), tmp_path / "model.onnx", input_names=["input"], **options
    )
    graph = read_checkpoint(tmp_path / "model.onnx", size).graph
    assert_matches(graph, model, size)
    types = {node.op.type for node in graph.nodes}
    assert {"Hardswish", "SiLU", "Hardsigmoid", "LayerNorm", "GELU", "GELUTanh", "Mish"} <= types
    assert not {"Pad", "Sigmoid", "Erf", "Tanh", "Pow"} & types
