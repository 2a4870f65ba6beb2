"""Ultralytics' best.pt, and torchvision's detectors and segmenters. `library_cases` has more, to run by hand."""

import pytest

import convserve
from convserve.engine.cut import host_part
from convserve.engine.ops import Conv
from convserve.models.formats.readers import read_checkpoint
from tests.models.convert import library_cases
from tests.models.convert.serving import convert
from tests.models.tasks import torchvision_models

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "name", ["yolov8n-cls", "yolo26n-sem", "yolov8n-rtdetr", "fasterrcnn.onnx", "lraspp"]
)
def test_the_answers_are_those_of_the_library(tmp_path, name):
    library_cases.check(library_cases.CASES[name](tmp_path), "cpu")


def test_best_pt_keeps_the_photos_shape_warns_of_unpickling_and_leaves_nothing_beside_it(tmp_path, capsys):
    case = library_cases.CASES["yolov8n-pose"](tmp_path)
    assert "unpickling" in capsys.readouterr().err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["best.pt", "converted"]
    library_cases.check(case, "cpu")

    assert convert(tmp_path / "best.pt", tmp_path / "other", "--arch", "timm/resnet18") == 1
    assert "describes itself: leave out --arch" in capsys.readouterr().err


def test_faster_rcnn_gives_its_boxes_and_has_every_convolution_before_the_cut(tmp_path):
    import onnx

    case = library_cases.CASES["fasterrcnn-mobilenet"](tmp_path)
    library_cases.check(case, "cpu")
    graph = read_checkpoint(case.model).graph
    in_file = sum(node.op_type == "Conv" for node in onnx.load(case.model / "model.onnx").graph.node)
    assert host_part(graph)
    assert sum(isinstance(node.op, Conv) for node in graph.nodes) == in_file > 50


def original_of(folder, name, weights, **options):
    from convserve.models.convert.sources import read_original

    torch.save(weights, folder / "model.pth")
    return read_original(str(folder / "model.pth"), f"torchvision/{name}", **options)


def test_a_published_checkpoint_has_old_names_frozen_norms_without_epsilon_and_cocos_classes(tmp_path):
    import torchvision

    name = "retinanet_resnet50_fpn"
    network = torchvision.models.get_model(name, weights=None, weights_backbone=None).eval()
    torch.nn.init.constant_(network.backbone.body.bn1.running_var, 1e-5)
    weights = {
        key.replace("_blocks.0.0.", "_blocks.0."): tensor
        for key, tensor in network.state_dict().items()
        if not key.endswith("num_batches_tracked")
    }
    original = original_of(tmp_path, name, weights)
    assert original.settings["labels"][:2] == ["__background__", "person"]

    frozen = torchvision.ops.FrozenBatchNorm2d(64, eps=0)
    frozen.load_state_dict(network.backbone.body.bn1.state_dict())
    backbone, x = original.network.network.backbone, torch.rand(1, 64, 2, 2)
    torch.testing.assert_close(backbone.body.bn1(x), frozen(x))
    torch.testing.assert_close(backbone.fpn.state_dict(), network.backbone.fpn.state_dict())


def test_an_ssdlite_that_began_from_imagenets_weights_has_a_wider_tail(tmp_path, monkeypatch):
    import torchvision

    name, backbone = "ssdlite320_mobilenet_v3_large", torchvision.models.mobilenet_v3_large().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: backbone)
    weights = torchvision.models.get_model(name, num_classes=3).state_dict()
    original = original_of(tmp_path, name, weights)
    assert original.classes == 3
    torch.testing.assert_close(original.network.network.state_dict(), weights)

    with pytest.raises(convserve.ModelError, match="prepares its own photos: leave out --preprocess"):
        original_of(tmp_path, name, weights, preprocess="stretch")


def test_a_segmenter_asks_how_its_photos_were_prepared(tmp_path):
    name = "lraspp_mobilenet_v3_large"
    weights = torchvision_models.build(name, (64, 64)).state_dict()
    with pytest.raises(convserve.ModelError, match=r"--preprocess pretrained for Resize\(520\)"):
        original_of(tmp_path, name, weights)
    with pytest.raises(convserve.ModelError, match="add --input-size"):
        original_of(tmp_path, name, weights, preprocess="stretch")
