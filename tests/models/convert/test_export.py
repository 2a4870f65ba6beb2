"""`convserve.export`, against the live model behind its own transform."""

import base64
import copy
import io

import numpy as np
import pytest
from PIL import Image

import convserve
from tests.models.convert.serving import assert_serves, photo

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

import timm  # noqa: E402
import torchvision  # noqa: E402
import transformers  # noqa: E402
from torchvision import transforms as T  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

from benchmarks.random_weights import random_timm_model, randomize  # noqa: E402

nn = torch.nn
STATISTICS = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALIZED = [T.ToTensor(), T.Normalize(*STATISTICS)]
CROPPED = T.Compose([T.Resize(37), T.CenterCrop(32), *NORMALIZED])
STRETCHED = T.Compose([T.Resize((32, 48)), *NORMALIZED])


def two_layer_head():
    body = random_timm_model("test_resnet", num_classes=0)
    return nn.Sequential(body, nn.Linear(96, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3)).eval()


def small(*ending, channels=3):
    """Its head sees where things are, so that a wrong crop changes the answer."""
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten()
    return randomize(nn.Sequential(*layers, nn.Linear(72, 3), *ending), channels, (32, 32))


def scores_of(model, transform, ending=lambda logits: logits.softmax(1)):
    return lambda image: ending(model(transform(image)[None]))


@pytest.mark.parametrize("transform", [CROPPED, STRETCHED], ids=["cropped", "stretched"])
def test_a_head_of_two_layers_answers_as_torch_does(tmp_path, transform):
    model = two_layer_head()
    report = convserve.export(model, transform, tmp_path, labels=np.array(["ant", "bee", "cat"]))
    assert "Checked on 4 test pictures of different shapes" in str(report)
    assert assert_serves(tmp_path, scores_of(model, transform)) == ["ant", "bee", "cat"]


def test_a_sigmoid_head_behind_a_stretch_answers_as_torch_does_on_the_cpu_and_the_kernels(tmp_path, gpu):
    model = nn.Sequential(two_layer_head(), nn.Sigmoid())
    convserve.export(model, STRETCHED, str(tmp_path))
    assert_serves(tmp_path, scores_of(model, STRETCHED, lambda x: x))
    assert_serves(tmp_path, scores_of(model, STRETCHED, lambda x: x), "cuda", 2e-3)


@pytest.mark.parametrize(
    ("ending", "scores", "expected"),
    [
        ([], "sigmoid", torch.sigmoid),
        ([nn.Softmax(1)], None, lambda x: x),
        ([nn.LogSoftmax(1)], None, torch.exp),
    ],
    ids=["multi-label logits", "softmax", "log softmax"],
)
def test_scores_follow_the_modules_ending_or_the_caller(tmp_path, ending, scores, expected):
    model = small(*ending)
    convserve.export(model, CROPPED, tmp_path, scores=scores)
    assert_serves(tmp_path, scores_of(model, CROPPED, expected))


class Percentages(nn.Module):
    def forward(self, x):
        return 100 * x.softmax(1)


def test_a_model_whose_photos_would_be_refused_is_not_written(tmp_path):
    model = small(Percentages())
    with pytest.raises(convserve.ModelError, match="always adds up to 100"):
        convserve.export(model, CROPPED, tmp_path)
    assert not list(tmp_path.iterdir())
    convserve.export(model, CROPPED, tmp_path, scores="none")
    assert_serves(tmp_path, scores_of(model, CROPPED, lambda x: x))


def test_logits_that_happen_to_look_like_probabilities_get_their_softmax(tmp_path):
    model = small()
    model[-1].weight.data /= 100
    convserve.export(model, CROPPED, tmp_path)
    assert_serves(tmp_path, scores_of(model, CROPPED))


def timm_transform(size=32, **options):
    return timm.data.create_transform(size, interpolation="bicubic", **options)


FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
EXACT = {
    "v2": v2.Compose([v2.RGB(), v2.Resize(40), v2.CenterCrop(32), *FLOATS, v2.Normalize(*STATISTICS)]),
    "not normalised": T.Compose([T.Resize([32, 32], T.InterpolationMode.NEAREST), T.ToTensor()]),
    "not scaled": v2.Compose([v2.Resize((32, 32)), v2.PILToTensor(), v2.ToDtype(torch.float32)]),
    "nested, normalised twice": T.Compose([CROPPED, T.Normalize(0.2, 2)]),
    "of pretrained weights": torchvision.models.ResNet18_Weights.DEFAULT.transforms(
        crop_size=32, resize_size=35
    ),
    "timm's centre": timm_transform(),
    "timm's oblong centre": timm_transform((3, 32, 30)),
    "timm's squash": timm_transform(crop_mode="squash"),
    "timm's border": timm_transform(crop_mode="border", crop_pct=1.0),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_transform_of_pillow_images_is_reproduced(tmp_path, name):
    model = small()
    convserve.export(model, EXACT[name], tmp_path)
    assert_serves(tmp_path, scores_of(model, EXACT[name]))


@pytest.mark.parametrize("grayscale", [[T.Grayscale()], []], ids=["made grey", "grey already"])
def test_a_model_of_one_channel_takes_grey(tmp_path, grayscale):
    model = small(channels=1)
    transform = T.Compose([*grayscale, T.Resize((32, 32)), T.ToTensor(), T.Normalize([0.13], [0.3])])
    convserve.export(model, transform, tmp_path)
    assert_serves(tmp_path, scores_of(model, lambda image: transform(image.convert("L"))))


def to_rgb(image):
    """Leaves an RGB image alone."""
    return image if image.mode == "RGB" else image.convert("RGB")


@pytest.mark.parametrize("step", [T.Lambda(lambda x: x.convert("RGB")), to_rgb, v2.Lambda(to_rgb), v2.RGB()])
def test_a_step_that_converts_to_rgb_is_reproduced_and_drops_transparency(tmp_path, step):
    transform = T.Compose([step, STRETCHED])
    convserve.export(nn.Flatten(), transform, tmp_path, task="embedding")
    image = photo()
    image.putalpha(100)
    (actual,) = convserve.load(tmp_path, "cpu").embed([image])
    np.testing.assert_allclose(actual, transform(image).flatten(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("grey", "channels"),
    [
        ([T.Grayscale(3)], 3),
        ([v2.Grayscale(3)], 3),
        ([T.Lambda(lambda x: x.convert("L")), to_rgb], 3),
        ([T.Lambda(lambda x: x.convert("L"))], 1),
    ],
)
def test_grey_is_served_in_as_many_channels_as_the_transform_makes(tmp_path, gpu, grey, channels):
    model = small(channels=channels)
    normalize = T.Normalize(*(values[:channels] for values in STATISTICS))
    transform = T.Compose([*grey, T.Resize(37), T.CenterCrop(32), T.ToTensor(), normalize])
    convserve.export(model, transform, tmp_path)
    assert_serves(tmp_path, scores_of(model, transform))
    if isinstance(grey[0], T.Grayscale):
        assert_serves(tmp_path, scores_of(model, transform), "cuda", 2e-3)


def test_only_a_transform_that_resizes_bytes_may_be_two_levels_off_at_a_few_pixels(tmp_path):
    def lighten_a_pixel(resize, inputs, resized):
        if torch.is_tensor(resized):
            resized[0, 0, 0] = resized[0, 0, 0] + 2
        else:
            resized.putpixel((0, 0), tuple(value + 2 for value in resized.getpixel((0, 0))))

    resize = v2.Resize((64, 64))
    resize.register_forward_hook(lighten_a_pixel)
    with pytest.raises(convserve.ModelError, match=r"differs from its transform, by 2\.0 of 255"):
        convserve.export(two_layer_head(), v2.Compose([resize, *FLOATS]), tmp_path)
    convserve.export(two_layer_head(), v2.Compose([v2.ToImage(), resize, *FLOATS]), tmp_path)
    convserve.export(two_layer_head(), transformers.ConvNextImageProcessor(), tmp_path, force=True)


ROUNDED = {
    "grey from floats": T.Compose([T.ToTensor(), T.Grayscale(3), T.Resize((32, 32))]),
    "grey after the resize": T.Compose([T.Resize((112, 112)), T.Grayscale(), T.ToTensor()]),
    "grey after the resize, in three channels": T.Compose([T.Resize((32, 32)), T.Grayscale(3), *NORMALIZED]),
    "floats": T.Compose([*NORMALIZED, T.Resize((32, 32))]),
    "without antialiasing": T.Compose([T.ToTensor(), T.Resize((32, 32), antialias=False)]),
    "bytes": v2.Compose([v2.ToImage(), v2.Resize(36), v2.CenterCrop(32), *FLOATS]),
    "given tensors": nn.Sequential(T.Resize((32, 32)), T.ConvertImageDtype(torch.float32)),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_a_transform_that_resizes_tensors_is_reproduced_but_for_rounding(tmp_path, name):
    convserve.export(nn.Flatten(), ROUNDED[name], tmp_path, task="embedding")
    image = photo(400, 300)
    expected = ROUNDED[name](T.PILToTensor()(image) if name == "given tensors" else image).flatten()
    model = convserve.load(tmp_path, "cpu")
    one_level = 1 / 255 / (min(STATISTICS[1]) if "Normalize" in repr(ROUNDED[name]) else 1)
    np.testing.assert_allclose(model.embed([image])[0], expected, rtol=0, atol=one_level * 1.001)


def test_a_transformers_model_brings_its_own_task_and_labels(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    meaning = {"id2label": {0: "wet", 1: "old"}, "problem_type": "multi_label_classification"}
    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **sizes, **meaning)
    torch.manual_seed(0)
    model = randomize(transformers.ViTForImageClassification(config))
    processor = transformers.ViTImageProcessorPil(size=32)
    convserve.export(model, processor, tmp_path / "vit")
    labels = assert_serves(
        tmp_path / "vit", lambda x: model(**processor(x, return_tensors="pt")).logits.sigmoid()
    )
    assert labels == ["wet", "old"]
    assert model.config._attn_implementation == "sdpa"
    # The default processors resize tensors, which rounds otherwise.
    model, processor = two_layer_head(), transformers.CLIPImageProcessor()
    convserve.export(model, processor, tmp_path / "clip")
    assert_serves(
        tmp_path / "clip", lambda x: model(processor(x, return_tensors="pt").pixel_values).softmax(1)
    )


class Squeezed(nn.Module):
    def forward(self, x):
        return x.squeeze()


def test_one_squeezed_logit_is_scored_by_sigmoid(tmp_path):
    model = small(nn.Linear(3, 1), Squeezed())
    convserve.export(nn.Sequential(torch.compile(model)), CROPPED, tmp_path)
    assert_serves(tmp_path, scores_of(model, CROPPED, lambda logit: logit.sigmoid().reshape(1, 1)))


class Blur:
    def __call__(self, image):
        return image


def trim_black_borders(image):
    """It would leave every test picture as it is."""
    return image.convert("RGB").crop(image.getbbox())


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ([T.Resize((32, 32)), T.RandomHorizontalFlip(0.01)], "RandomHorizontalFlip is random"),
        ([v2.Resize((32, 32)), v2.ColorJitter(0.1)], "ColorJitter is random"),
        ([timm_transform(is_training=True)], "RandomResizedCropAndInterpolation is random"),
        ([T.Resize((32, 32)), T.Pad(2)], "Pad is not one that we can reproduce"),
        ([T.Resize((32, 32)), T.Lambda(trim_black_borders)], "Lambda is not one"),
        ([trim_black_borders, T.Resize((32, 32))], "trim_black_borders is not one"),
        ([T.Resize((32, 32)), Blur()], "Blur is not one"),
        ([v2.ToImage(), v2.Grayscale(3)], "Grayscale is not one.*rounds down"),
        ([STRETCHED, T.Grayscale(3)], "Grayscale is not one"),
        ([T.CenterCrop(100), T.Resize(32)], "CenterCrop is not one"),
        ([T.Resize(32)], "Resize keeps each photo's shape"),
        ([], "has no Resize"),
    ],
)
def test_a_step_that_is_random_or_cannot_be_reproduced_is_refused_by_name(tmp_path, steps, complaint):
    with pytest.raises(convserve.ModelError, match=complaint):
        convserve.export(small(), T.Compose([*steps, T.ToTensor()]), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_transform_that_differs_only_on_tall_photos_is_caught(tmp_path):
    resize = T.Resize((32, 32))
    resize.register_forward_pre_hook(lambda _, x: x[0].rotate(90) if x[0].height > x[0].width else None)
    with pytest.raises(convserve.ModelError, match="our preprocessing differs from its transform"):
        convserve.export(small(), T.Compose([resize, T.ToTensor()]), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_module_and_torch_are_left_as_they_were(tmp_path):
    model = small().to(torch.bfloat16).train()
    model[0].eval()
    model.last_loss = model[0].weight.sum()  # which deepcopy alone refuses
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [layer.training for layer in model.modules()]
    convserve.export(nn.DataParallel(model), CROPPED, tmp_path)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [layer.training for layer in model.modules()] == modes
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.backends.mha.get_fastpath_enabled()
    assert_serves(tmp_path, scores_of(model.float().eval(), CROPPED))


def test_a_body_is_never_taken_for_a_classifier(tmp_path):
    body = random_timm_model("test_resnet", num_classes=0)
    with pytest.raises(convserve.ModelError, match='add task="embedding"'):
        convserve.export(nn.Sequential(body), CROPPED, tmp_path)
    convserve.export(body, CROPPED, tmp_path)
    expected = body(CROPPED(photo())[None]).detach()
    np.testing.assert_allclose(convserve.load(tmp_path, "cpu").embed([photo()]), expected, rtol=0, atol=1e-4)


class Segmenter(nn.Conv2d):
    def forward(self, x):
        return {"out": super().forward(x), "aux": x}


def test_a_map_is_served_only_once_its_task_is_told(tmp_path):
    torch.manual_seed(0)
    model = Segmenter(3, 4, 1)
    with pytest.raises(convserve.ModelError, match='add task="segmentation"'):
        convserve.export(model, STRETCHED, tmp_path)
    convserve.export(model, STRETCHED, tmp_path, task="segmentation")
    (result,) = convserve.load(tmp_path, "cpu").predict([photo(48, 32)])
    mask = Image.open(io.BytesIO(base64.b64decode(result.mask)))
    np.testing.assert_array_equal(mask, model(STRETCHED(photo(48, 32)))["out"].argmax(0))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"labels": ["hen", "owl"]}, "labels has 2 names, and the model has 3 classes"),
        ({"labels": {"hen": 1, "owl": 2, "jay": 3}}, "does not number the classes 0 to 2"),
        ({"labels": {"hen", "owl", "jay"}}, "has no order"),
        ({"labels": 3}, "labels is 3, not the classes' names"),
        ({"task": "classify"}, "task is 'classify', not one of classification"),
        ({"scores": "softmax"}, "not sigmoid, in which the model itself ends"),
    ],
)
def test_arguments_that_do_not_fit_the_model_are_refused(tmp_path, arguments, complaint):
    with pytest.raises((convserve.ModelError, convserve.InputError), match=complaint):
        convserve.export(small(nn.Sigmoid()), CROPPED, tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_a_model_that_needs_the_slower_exporter_prints_nothing(tmp_path, capfd):
    model = small(nn.RMSNorm(3), nn.Linear(3, 3))
    convserve.export(model, CROPPED, tmp_path)
    assert capfd.readouterr().out == ""
    assert_serves(tmp_path, scores_of(model, CROPPED))
