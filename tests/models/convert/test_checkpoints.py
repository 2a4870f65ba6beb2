"""Training checkpoints as people save them give the training code's answer, or a refusal that says what to add."""

import argparse
import copy
import json

import numpy as np
import pytest
import yaml

import convserve
from tests.models.convert.serving import PRETRAINED, assert_serves, convert, photo

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

import safetensors.torch  # noqa: E402
import timm  # noqa: E402
import torchvision  # noqa: E402
from torchvision import transforms as T  # noqa: E402

from benchmarks.random_weights import random_timm_model, randomize  # noqa: E402

nn = torch.nn
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SMALL = "--preprocess", "stretch", "--input-size", "3,32,32"


def resnet(seed=0, num_classes=3, **arguments):
    return random_timm_model("test_resnet", seed, num_classes=num_classes, **arguments)


def steps(*geometry, statistics=((0.5,) * 3, (0.5,) * 3)):
    """With test_resnet's own mean and std, unless told otherwise."""
    return T.Compose([*geometry, T.ToTensor(), T.Normalize(*statistics)])


def scores_of(model, transform=None, ending=lambda logits: logits.softmax(1)):
    transform = transform or steps(T.Resize((32, 32)))
    return lambda image: ending(model.eval()(transform(image)[None]))


def prefixed(model, prefix):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def converted(tmp_path, out, capsys):
    """Saves a checkpoint and converts it. Returns all that the command said."""

    def run(saved, *flags, arch="timm/test_resnet", status=0):
        torch.save(saved, tmp_path / "last.ckpt")
        actual = convert(tmp_path / "last.ckpt", out, "--arch", arch, *flags)
        said = "".join(capsys.readouterr())
        assert actual == status, said
        return said

    return run


@pytest.fixture
def refused(converted, out):
    def run(saved, *flags, **options):
        said = converted(saved, *flags, status=1, **options)
        assert not list(out.glob("*"))
        return said

    return run


# Preprocessing


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "pickled with its pretrained_cfg"])
def test_a_checkpoint_that_does_not_record_its_preprocessing_is_refused_with_the_choices(refused, whole):
    model = resnet()
    said = refused({"model": model if whole else model.state_dict(), "args": argparse.Namespace(lr=0.1)})
    assert "--preprocess stretch for Resize((160, 160))" in said
    assert "--preprocess crop for Resize(182) then CenterCrop(160)" in said
    assert "bilinear Resize(168) then CenterCrop(160)" in said


@pytest.mark.parametrize(
    ("flags", "geometry", "words"),
    [
        (["stretch"], [T.Resize((160, 160))], "stretch the photo to 160x160 (bilinear)"),
        (["stretch", "--input-size", "3,32,48"], [T.Resize((32, 48))], "stretch the photo to 32x48"),
        (
            ["crop", "--input-size", "3,56,56"],
            [T.Resize(64), T.CenterCrop(56)],
            "resize the shorter side to 64 (bilinear), crop the centre 56x56",
        ),
    ],
)
def test_the_chosen_preprocessing_is_served_and_described(converted, out, flags, geometry, words):
    model = resnet()
    said = converted(model.state_dict(), "--preprocess", *flags)
    assert words in said
    assert "Checked on 4 test pictures of different shapes: our pixels are within 0.0 of 255" in said
    assert_serves(out, scores_of(model, steps(*geometry)))


def test_a_torchvision_model_can_be_stretched_to_any_shape(converted, out):
    torch.manual_seed(0)
    model = randomize(torchvision.models.squeezenet1_1(num_classes=2))
    converted(model, "--preprocess", "stretch", "--input-size", "3,48,64", arch="torchvision/squeezenet1_1")
    assert_serves(out, scores_of(model, steps(T.Resize((48, 64)), statistics=IMAGENET)))


def test_a_settings_file_gives_the_preprocessing_and_the_size_of_the_network(converted, out, tmp_path):
    model = random_timm_model("test_vit", num_classes=2, img_size=32)
    settings = {"size": 32, "resize": 50, "interpolation": "bicubic", "mean": 0.3, "std": 0.2}
    (tmp_path / "mine.json").write_text(json.dumps(settings | {"scores": "sigmoid", "labels": "tags.txt"}))
    (tmp_path / "tags.txt").write_text("wet\nold\n")
    said = converted(model.state_dict(), "--preprocess", tmp_path / "mine.json", arch="timm/test_vit")
    assert "There was no transform to compare" in said
    transform = steps(T.Resize(50, T.InterpolationMode.BICUBIC), T.CenterCrop(32), statistics=(0.3, 0.2))
    assert assert_serves(out, scores_of(model, transform, torch.sigmoid)) == ["wet", "old"]


def test_a_misspelt_choice_is_refused(refused):
    assert "'strech', not pretrained, stretch, crop or a settings file" in refused(
        {}, "--preprocess", "strech"
    )


def timm_args(**given):
    """Those of timm's train.py that bear on inference, with its defaults."""
    unset = dict.fromkeys(["img_size", "in_chans", "input_size", "crop_pct", "mean", "std", "gp", "bn_eps"])
    return unset | {"model": "test_resnet", "interpolation": "", "model_kwargs": {}} | given


def timm_validation(model, args):
    config = timm.data.resolve_data_config(args, model=model)
    return timm.data.create_transform(**config | {"crop_mode": None})


def test_the_arguments_that_timm_saves_in_a_checkpoint_are_followed(tmp_path, out, capsys):
    args = timm_args(img_size=40, crop_pct=0.8, mean=[0.2], gp="max", task="multilabel")
    model = resnet(global_pool="max")
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(1, 3, 32, 32)).sum().backward()
    optimizer.step()
    saver = timm.utils.CheckpointSaver(model, optimizer, argparse.Namespace(**args), checkpoint_dir=tmp_path)
    saver.save_checkpoint(0, metric=0.5)
    assert convert(tmp_path / "model_best.pth.tar", out, "--arch", "timm/test_resnet") == 0
    assert "from the arguments that timm's train.py saved in it" in capsys.readouterr().out
    assert_serves(out, scores_of(model, timm_validation(model, args), torch.sigmoid))


def test_the_args_yaml_beside_a_checkpoint_is_followed_if_it_is_for_that_architecture(
    converted, refused, out, tmp_path
):
    model, args = resnet(), timm_args(input_size=[3, 32, 48], interpolation="bilinear")
    for other in ({"model": "resnet50"}, {"naflex_loader": True}, {"apex_amp": False}):
        (tmp_path / "args.yaml").write_text(yaml.safe_dump(args | other))
        assert "--preprocess stretch" in refused(model.state_dict())
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(args))
    converted(model.state_dict())
    assert_serves(out, scores_of(model, timm_validation(model, args)))


def references_args(**given):
    """Those of torchvision's references/classification/train.py that bear on inference."""
    sizes = {"val_resize_size": 45, "val_crop_size": 40, "train_crop_size": 32}
    return argparse.Namespace(**sizes, interpolation="bicubic", weights=None, **given)


def test_the_arguments_that_torchvisions_references_save_are_followed(converted, out):
    torch.manual_seed(0)
    model, averaged = (randomize(torchvision.models.squeezenet1_1(num_classes=2)) for _ in range(2))
    saved = {
        "model": model.state_dict(),
        "model_ema": torch.optim.swa_utils.AveragedModel(averaged).state_dict(),
        "args": references_args(model="squeezenet1_1"),
    }
    assert "torchvision's train.py" in converted(saved, arch="torchvision/squeezenet1_1")
    transform = steps(T.Resize(45, T.InterpolationMode.BICUBIC), T.CenterCrop(40), statistics=IMAGENET)
    assert_serves(out, scores_of(averaged, transform))


@pytest.mark.parametrize("pickled", [True, False], ids=["pickled", "by torchvision's references"])
def test_a_googlenet_that_is_known_to_be_trained_from_scratch_does_not_rescale_its_input(
    converted, out, pickled
):
    torch.manual_seed(0)
    model = torchvision.models.googlenet(num_classes=3, aux_logits=False, init_weights=False)
    randomize(model, 3, (32, 32))
    saved = model if pickled else {"model": model.state_dict(), "args": references_args(model="googlenet")}
    converted(saved, *SMALL, arch="torchvision/googlenet")
    assert_serves(out, scores_of(model, steps(T.Resize((32, 32)), statistics=IMAGENET)))


# Layers without weights


def with_head(*layers):
    """`layers` stand around the classifier, which is None among them."""
    model = resnet()
    model.fc = nn.Sequential(*(layer or model.fc for layer in layers))
    return model


@pytest.mark.parametrize(
    ("build", "ending"),
    [
        (lambda: with_head(nn.Dropout(), None, nn.Sigmoid()), lambda x: x),
        (lambda: nn.Sequential(resnet(), nn.Sigmoid()), lambda x: x),
        (lambda: with_head(None, nn.LogSoftmax(1)), torch.exp),
    ],
    ids=["sigmoid in the head", "sigmoid after the model", "log softmax"],
)
def test_a_pickled_model_keeps_its_own_ending(converted, out, build, ending):
    model = build()
    converted({"model": model, "loss": nn.BCELoss(), "transform": T.Resize(32)}, *SMALL)
    assert_serves(out, scores_of(model, ending=ending))


def with_setting(layer, name, value):
    model = resnet()
    setattr(model.get_submodule(layer), name, value)
    return model


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: with_head(nn.Tanh(), None), "Tanh at fc.0"),
        (lambda: with_head(None, nn.ReLU()), "ReLU at fc.1"),
        (lambda: with_head(nn.Sigmoid(), None), "Sigmoid at fc.0"),
        (lambda: nn.ModuleDict({"net": resnet(), "act": nn.Sigmoid()}), "Sigmoid at act"),
        (lambda: resnet(act_layer=nn.SiLU), "SiLU at conv1.2"),
        (lambda: resnet(global_pool="max"), "AdaptiveMaxPool2d at global_pool.pool"),
        (lambda: with_setting("conv1.0", "stride", (1, 1)), "stride (1, 1) at conv1.0, not (2, 2)"),
        (lambda: with_setting("bn1", "eps", 1e-3), "eps 0.001 at bn1, not 1e-05"),
        (lambda: with_setting("maxpool", "ceil_mode", True), "ceil_mode True at maxpool, not False"),
    ],
)
def test_other_layers_that_change_a_pickled_models_answer_are_refused_by_name(refused, build, named):
    said = refused(build(), *SMALL)
    assert named in said
    assert "convserve.export" in said


@pytest.mark.parametrize(
    "save",
    [
        lambda: with_head(None, nn.Sigmoid()).state_dict(),
        lambda: dict(with_head(None, nn.Sigmoid()).state_dict()),
        lambda: nn.ModuleDict({"net": resnet(), "sigmoid": nn.Sigmoid()}).state_dict(),
        lambda: {"state_dict": nn.ModuleDict({"net": resnet(), "final_act": nn.Sigmoid()}).state_dict()},
        lambda: with_setting("", "sigmoid", nn.Sigmoid()).state_dict(),
    ],
    ids=["in the head", "without a list of layers", "beside", "as an activation", "in a subclass"],
)
def test_a_state_dict_that_may_have_a_layer_after_its_classifier_must_be_told_which(
    converted, refused, out, tmp_path, save
):
    said = refused(save(), *SMALL)
    (tmp_path / "mine.json").write_text(said[said.index("{") : said.index("}") + 1])
    converted(save(), "--preprocess", tmp_path / "mine.json")
    assert_serves(out, scores_of(resnet(), ending=torch.sigmoid))


def test_a_state_dict_that_shows_a_layer_before_the_architecture_is_refused(converted, refused):
    saved = nn.Sequential(T.Normalize(0.4, 0.2), resnet()).state_dict()
    assert "add --weights 1" in refused(saved, *SMALL)
    converted(saved, *SMALL, "--weights", "1")


# Averaged weights


class Averager:
    def __init__(self, parameters):
        self.shadow_params = parameters


def parameters(model):
    return [parameter.detach() for parameter in model.parameters()]


AVERAGES = {
    "a list": lambda raw, ema: {
        "state_dict": prefixed(raw, "model."),
        "ema": {"decay": 0.9, "shadow_params": parameters(ema)},
    },
    "a list with buffers": lambda raw, ema: {"model": raw.state_dict(), "ema": [*ema.state_dict().values()]},
    "a pickled averager": lambda raw, ema: {"model": raw.state_dict(), "ema": Averager(parameters(ema))},
    "named, without buffers": lambda raw, ema: {
        "state_dict": raw.state_dict(),
        "callbacks": {"EMACallback": {"weights": dict(ema.named_parameters())}},
    },
    "Lightning's WeightAveraging": lambda raw, ema: {
        "state_dict": prefixed(ema, "model."),
        "current_model_state": prefixed(raw, "model."),
    },
    # That callback copies its averages into the model when training ends, and then renews the batch norms there.
    "Lightning's StochasticWeightAveraging": lambda raw, ema: {
        "state_dict": prefixed(ema, "model."),
        "callbacks": {"StochasticWeightAveraging": {"average_model_state": prefixed(raw, "model.")}},
    },
}


def raw_and_averaged(averaged_layer=""):
    raw = with_head(nn.Dropout(), None)
    averaged = copy.deepcopy(raw)
    for parameter in averaged.get_submodule(averaged_layer).parameters():
        parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
    return raw, averaged


@pytest.mark.parametrize("form", AVERAGES)
def test_averaged_weights_are_served_in_whatever_form_they_were_kept(converted, out, form):
    raw, averaged = raw_and_averaged()
    assert "takes the others" in converted(AVERAGES[form](raw, averaged), *SMALL)
    assert_serves(out, scores_of(averaged))


def test_a_list_of_averages_may_leave_out_frozen_layers(converted, out):
    raw, averaged = raw_and_averaged("fc")
    converted({"model": raw.state_dict(), "ema": parameters(averaged.fc)}, *SMALL)
    assert_serves(out, scores_of(averaged))


def test_averages_that_could_belong_to_several_layers_are_refused(converted, refused, out):
    raw, averaged = raw_and_averaged()
    saved = {"model": raw.state_dict(), "ema": parameters(averaged.layer1[0].conv2)}
    assert "doesn't say which layer each is for" in refused(saved, *SMALL)
    converted(saved, *SMALL, "--weights", "model")
    assert_serves(out, scores_of(raw))


# Heads of the user's own


@pytest.mark.parametrize(
    "saved",
    [
        lambda: nn.Sequential(resnet(num_classes=0), nn.Linear(96, 3)).state_dict(),
        lambda: nn.Sequential(resnet(num_classes=10), nn.Linear(10, 3)),
        lambda: {"body": resnet(num_classes=0).state_dict(), "head": nn.Linear(96, 3).state_dict()},
        lambda: prefixed(resnet(num_classes=0), "body.") | {"prototypes": torch.ones(3, 96)},
        lambda: with_head(None, nn.ReLU(), nn.Linear(3, 2)).state_dict(),
        lambda: (
            prefixed(nn.Sequential(*list(resnet().children())[:-1]), "feature_extractor.")
            | prefixed(nn.Linear(96, 3), "classifier.")
        ),
    ],
    ids=[
        "beside",
        "after the classifier",
        "saved apart",
        "a bare parameter",
        "two layers",
        "feature_extractor",
    ],
)
def test_a_head_of_its_own_is_refused_and_pointed_to_export(refused, saved):
    assert "convserve.export(model, transform, folder)" in refused(saved(), *SMALL)


@pytest.mark.parametrize("name", ["temperature", "mean"])
def test_a_tensor_that_the_models_own_forward_uses_is_refused(refused, name):
    model = nn.ModuleDict({"net": resnet()})
    model.register_buffer(name, torch.tensor(2.0))
    assert f"({name})" in refused(model.state_dict(), *SMALL)


def test_what_training_keeps_beside_a_model_is_no_layer(converted, out):
    model = resnet()
    layers = {"net": model, "head": model.fc, "ce": nn.CrossEntropyLoss(torch.ones(3)), "acc": nn.Identity()}
    saved = {
        "state_dict": nn.ModuleDict(layers).state_dict(),
        "classifier": model.fc,
        "normalization": {"mean": torch.ones(3) / 2, "std": torch.ones(3) / 2},
        "sampler": {"weight": torch.ones(3)},
    }
    converted(saved, *SMALL)
    assert_serves(out, scores_of(model))


def test_naming_the_body_serves_it_alone_as_an_embedder(converted, refused, out):
    body = resnet(num_classes=0)
    saved = {"state_dict": prefixed(body, "encoder.") | prefixed(nn.Linear(96, 8), "projector.")}
    assert "add --weights state_dict.encoder" in refused(saved, *SMALL, "--weights", "state_dict")
    assert "left out state_dict.projector" in converted(saved, *SMALL, "--weights", "state_dict.encoder")
    expected = scores_of(body, ending=lambda x: x)(photo()).detach()
    np.testing.assert_allclose(convserve.load(out, "cpu").embed([photo()]), expected, rtol=0, atol=1e-4)


# Labels

NAMES = ["hen", "Zaunkönig", "owl"]


@pytest.mark.parametrize(
    "labels",
    [
        {"classes": np.array(NAMES)},
        {"class_names": np.array(NAMES, object)},
        {"class_to_idx": dict(zip(np.array(NAMES)[::-1], np.arange(3)[::-1], strict=True))},
        {"hyper_parameters": {"idx_to_class": dict(enumerate(NAMES))}},
    ],
    ids=["array", "array of objects", "NumPy scalars", "Lightning's"],
)
def test_labels_are_read_however_they_were_saved(converted, out, labels):
    converted({"model": resnet().state_dict(), **labels}, *SMALL)
    assert json.loads((out / "model.convserve.json").read_text())["labels"] == NAMES


def test_labels_of_the_wrong_count_are_refused_unless_a_file_replaces_them(converted, refused, out, tmp_path):
    saved = {"model": resnet().state_dict(), "classes": ["hen", "owl"]}
    assert "its classes has 2 names, and the model has 3 classes: add --labels" in refused(saved, *SMALL)
    (tmp_path / "names.txt").write_text("\n".join(NAMES), "utf-8")
    converted(saved, *SMALL, "--labels", tmp_path / "names.txt")
    assert json.loads((out / "model.convserve.json").read_text())["labels"] == NAMES


def test_a_pickled_model_may_hold_its_labels(converted, out):
    converted(with_setting("", "class_to_idx", {name: i for i, name in enumerate(NAMES)}), *SMALL)
    assert json.loads((out / "model.convserve.json").read_text())["labels"] == NAMES


def test_two_labels_for_one_logit_are_refused_with_the_one_to_give(refused):
    saved = {"model": resnet(num_classes=1).state_dict(), "classes": ["hen", "owl"]}
    assert "one score, so name only the class whose target was 1" in refused(saved, *SMALL)


# The output


def test_force_replaces_only_the_model_and_only_with_one_that_converts(converted, out):
    out.mkdir()
    mine = {"model.onnx": "old", "model.convserve.json": "old", "notes.txt": "mine"}
    for name, text in mine.items():
        (out / name).write_text(text)
    model = resnet()
    overflowing = model.state_dict() | {"fc.bias": torch.full([3], torch.inf)}
    converted(overflowing, *PRETRAINED, "--force", status=1)
    assert {file.name: file.read_text() for file in out.iterdir()} == mine
    converted(model.state_dict(), *SMALL, "--force")
    assert (out / "notes.txt").read_text() == "mine"
    assert_serves(out, scores_of(model))


def test_force_may_write_beside_the_checkpoint_and_over_a_model_with_external_data(tmp_path):
    model = resnet()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "best.safetensors")
    arguments = tmp_path / "best.safetensors", tmp_path, "--arch", "timm/test_resnet", *SMALL, "--force"
    (tmp_path / "model.onnx").write_text("old")
    (tmp_path / "model.onnx.data").write_text("old")
    assert convert(*arguments) == 0
    assert_serves(tmp_path, scores_of(model))


def test_a_checkpoint_that_training_rewrites_while_it_is_read_is_refused(refused, tmp_path, monkeypatch):
    load = torch.load

    def load_as_training_saves(*arguments, **options):
        torch.save({"model": resnet(1).state_dict()}, tmp_path / "last.ckpt")
        return load(*arguments, **options)

    monkeypatch.setattr(torch, "load", load_as_training_saves)
    assert "last.ckpt changed while it was being read" in refused(resnet().state_dict(), *SMALL)
