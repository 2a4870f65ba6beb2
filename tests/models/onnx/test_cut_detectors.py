"""Detectors whose heads need onnxruntime still have every convolution of their backbone on the kernels."""

import onnx
import pytest

import convserve
from tests.models.runners import runner_of
from tests.models.tasks import torchvision_models

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")


def faster_r_cnn(path):
    """As torchvision's manual exports it: from a list of images, which it resizes, pads and normalises itself."""
    options = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 10}
    network = torchvision_models.build("fasterrcnn_mobilenet_v3_large_320_fpn", (64, 96), **options)
    torchvision_models.export(network, path, [torch.rand(3, 50, 70)])
    return network.backbone


def rt_detr(path):
    from tests.models.convert import tiny_transformers

    network = tiny_transformers.rt_detr().eval()
    torchvision_models.export(network, path, torch.rand(1, 3, 64, 64))
    return network.model.backbone


@pytest.mark.parametrize("export", [faster_r_cnn, rt_detr])
def test_every_convolution_of_the_backbone_is_in_a_launch(tmp_path, export):
    backbone = export(path := tmp_path / "model.onnx")
    convolutions = {node.name for node in onnx.load(path).graph.node if node.op_type == "Conv"}
    in_backbone = {name for name in convolutions if "/backbone/" in name}
    assert len(in_backbone) == sum(isinstance(layer, torch.nn.Conv2d) for layer in backbone.modules())
    plan = runner_of(convserve.load(path, "cpu")).plan()
    assert convolutions <= {layer for launch in plan.launches for layer in launch.layers}
    assert plan.cut.reason == "operator TopK"
