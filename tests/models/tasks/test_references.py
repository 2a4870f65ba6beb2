"""Masks and boxes from other people's networks, against what their own libraries make of the same photos."""

import json
from copy import deepcopy

import numpy as np
import pytest
from PIL import Image

from tests.models.accuracy import loaded
from tests.models.tasks import yolo
from tests.models.tasks.test_segmentation import noise, planted_logits
from tests.models.tasks.tiny import SIDE, ULTRALYTICS, painted, planted, turned

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

AGREEMENT = {"cpu": 0.999, "cuda": 0.99, "cuda in fp32": 0.999}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
HEIGHT, WIDTH = 64, 96
NEAR_TIES = "DeepLabV3 settled on four images"


class UNet(nn.Module):
    def __init__(self, classes):
        super().__init__()

        def twice(inputs, width):
            convolutions = (nn.Conv2d(each, width, 3, padding=1) for each in (inputs, width))
            return nn.Sequential(
                *(nn.Sequential(each, nn.BatchNorm2d(width), nn.ReLU()) for each in convolutions)
            )

        self.down = nn.ModuleList([twice(3, 8), twice(8, 16), twice(16, 32)])
        self.widen = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.ConvTranspose2d(16, 8, 2, 2)])
        self.up, self.out = nn.ModuleList([twice(32, 16), twice(16, 8)]), nn.Conv2d(8, classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(functional.max_pool2d(x, 2) if skips else x))
        for widen, block, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, widen(x)], 1))
        return {"out": self.out(x)}


def segmenter(name):
    from torchvision.models import segmentation

    if name.startswith("U-Net"):
        return UNet(1 if name.endswith("one channel") else 3)
    build = (
        segmentation.lraspp_mobilenet_v3_large
        if name == "LR-ASPP"
        else segmentation.deeplabv3_mobilenet_v3_large
    )
    return build(weights=None, weights_backbone=None, num_classes=5)


def as_input(photos):
    pixels = np.stack([photo.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR) for photo in photos]) / 255
    return torch.tensor((pixels - IMAGENET["mean"]) / IMAGENET["std"]).float().permute(0, 3, 1, 2)


def settle(network, batch):
    """Draws the norms' scales and biases, and sets their moving statistics from a batch."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.1, 0.5)
            nn.init.uniform_(module.bias, 0.1, 0.5)
    network.train()(batch)
    return network.eval()


class Centred(nn.Module):
    """A network's scores less their median on some photos, so that random weights choose every class somewhere."""

    def __init__(self, network, batch):
        super().__init__()
        self.network = network
        self.median = network(batch)["out"].transpose(0, 1).flatten(1).median(1).values[:, None, None]

    def forward(self, x):
        return self.network(x)["out"] - self.median


def masks_of(batch, photos):
    masks = (scores.argmax(0) if len(scores) > 1 else scores[0].sigmoid() > 0.5 for scores in batch)
    return [
        np.asarray(Image.fromarray(mask.byte().numpy()).resize(photo.size, Image.Resampling.NEAREST))
        for photo, mask in zip(photos, masks, strict=False)
    ]


@pytest.fixture(scope="module")
def photos():
    return [yolo.photo("zidane").resize((413, 233)), yolo.photo("bus").resize((271, 359))]


@pytest.fixture(scope="module", params=["LR-ASPP", "DeepLabV3", NEAR_TIES, "U-Net", "U-Net of one channel"])
def masks(request, tmp_path_factory, photos):
    """An exported network, and its masks in torch: in fp32, and in torch's own fp16."""
    torch.manual_seed(0)
    others = [photo.rotate(40) for photo in photos]
    if request.param == "DeepLabV3":  # it normalises a global pool, where each image is only one sample
        others = [
            photo.crop((x, y, x + 120, y + 100)) for photo in photos for x in (0, 75, 150) for y in (0, 130)
        ]
    path, batch = tmp_path_factory.mktemp("masks") / "model.onnx", as_input(photos + others)
    with torch.no_grad():
        network = Centred(settle(segmenter(request.param), batch), batch).eval()
        torch.onnx.export(network, (batch[:1],), path, dynamo=False)
        expected = masks_of(network(batch), photos)
        halved = masks_of(deepcopy(network).half()(batch[: len(photos)].half()), photos)
    path.with_suffix(".convserve.json").write_text(json.dumps({"task": "segmentation", **IMAGENET}))
    return path, expected, halved


@pytest.mark.parametrize("device", AGREEMENT)
def test_masks_are_those_of_torch(request, masks, photos, device):
    path, expected, halved = masks
    with loaded(path, device, check=False) as model:
        results = model.predict([photos[0], turned(photos[1])])
    for result, mask, in_fp16 in zip(results, expected, halved, strict=True):
        allowed = 1 - AGREEMENT[device]
        if request.node.callspec.params == {"masks": NEAR_TIES, "device": "cuda"}:
            allowed = 2 * np.mean(in_fp16 != mask)  # any rounding to fp16 tips this network's near ties
        assert result.segments[0].fraction < 0.9
        assert np.mean(result.pixels != mask) <= allowed


@pytest.mark.parametrize(
    ("device", "pixels", "score"), [("cpu", 1, 0.01), ("cuda", 2, 0.02), ("cuda in fp32", 1, 0.01)]
)
def test_detr_gives_the_boxes_of_transformers(tmp_path, photos, device, pixels, score):
    import transformers

    from tests.models.onnx.test_transformers import tiny

    class Exported(nn.Sequential):
        def forward(self, x):
            return tuple(map(self[0](pixel_values=x).get, names))

    torch.manual_seed(0)
    (network, names), batch = tiny("DETR", "eager"), as_input(photos)
    torch.onnx.export(
        Exported(network).eval(), (batch[:1],), tmp_path / "detr.onnx", output_names=names, dynamo=False
    )
    (tmp_path / "detr.convserve.json").write_text('{"layout": "detr"}')
    with torch.no_grad():
        sizes = [photo.size[::-1] for photo in photos]
        expected = transformers.DetrImageProcessor().post_process_object_detection(network(batch), 0, sizes)
    with loaded(tmp_path / "detr.onnx", device, check=False) as model:
        answers = model.predict(photos, threshold=0)
    for photo, found, wanted in zip(photos, answers, expected, strict=True):
        actual = np.array([(*each.box, each.score, each.index) for each in found])
        rows = np.c_[np.clip(wanted["boxes"].numpy(), 0, photo.size * 2), wanted["scores"], wanted["labels"]]
        assert len(actual) == len(rows) == 10
        matches = (np.abs(actual[:, None] - rows) <= [pixels] * 4 + [score, 0]).all(2)
        assert matches.any(0).all()
        assert matches.any(1).all()


def test_scaled_logits_give_the_masks_of_transformers(tmp_path, device):
    from transformers import SegformerImageProcessor
    from transformers.modeling_outputs import SemanticSegmenterOutput

    logits, sizes = noise(150, 24, 32), [(413, 233), (271, 359), (19, 13), (100, 7)]
    with loaded(planted_logits(tmp_path, logits), device, check=False) as model:
        results = model.predict(map(painted, sizes))
    outputs = SemanticSegmenterOutput(logits=torch.tensor(logits).float().expand(len(sizes), -1, -1, -1))
    expected = SegformerImageProcessor().post_process_semantic_segmentation(
        outputs, [size[::-1] for size in sizes]
    )
    for result, mask in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.pixels, mask)


@pytest.fixture(
    scope="module", params=[("detect", 0.3, 300), ("detect", 0.8, 2500), ("obb", 0.8, 2500)], ids=str
)
def crowd(request, tmp_path_factory):
    """A detector of 2,600 random boxes, a request's options, and the rows that Ultralytics keeps."""
    yolo.library()
    from ultralytics.utils.nms import non_max_suppression

    (task, iou, limit), random = request.param, np.random.default_rng(0)
    head = random.uniform([8, 8, 2, 2, 0, 0, 0, 0], [24, 24, 8, 8, 1, 1, 1, 3], (2600, 8))
    head = np.float32(head[:, : 7 + (task == "obb")].T)
    # Ultralytics keeps classes apart by moving their boxes thousands of pixels, which in fp32 rounds the corners.
    precise = torch.tensor(head).double()[None]
    (rows,) = non_max_suppression(precise, 0.25, iou, nc=3, max_det=limit, rotated=task == "obb")
    assert rows[-1, 4] < np.sort(head[4:7].max(0))[-2048]
    path = planted(tmp_path_factory.mktemp("crowd"), metadata=ULTRALYTICS | {"task": task}, y=head)
    return path, {"iou": iou, "max_detections": limit}, rows.numpy()


def test_a_crowd_gives_the_boxes_of_ultralytics(crowd, device):
    path, options, rows = crowd
    with loaded(path, device.replace("cuda", "cuda in fp32"), check=False) as model:
        (found,) = model.predict([painted((SIDE, SIDE))], **options)
    np.testing.assert_array_equal([(each.score, each.index) for each in found], rows[:, 4:6])
    if rows.shape[1] == 6:  # a turned box has its angle too, and is no pair of corners
        np.testing.assert_allclose([each.box for each in found], rows[:, :4], atol=0.006)
