"""`convserve quantize` on tiny networks. Agreement is measured again here, through `convserve.load`."""

import json
import shutil
from functools import partial
from math import comb
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import convserve
from convserve.engine.backend import Options
from convserve.models.formats.readers import read_checkpoint
from convserve.models.quantize import speed
from convserve.models.quantize.photos import split_photos
from convserve.service.cli import main
from tests.models.checkpoints import save_tiny_mobilenet, save_tiny_resnet
from tests.models.onnx.files import original_outputs
from tests.models.quantize import tiny
from tests.models.quantize.tiny import BODY, MAP, POOLED, SIDE, network, photo, save_photos, weight

CLASSIFIER = {"task": "classification", "labels": ["ant", "bee", "cat", "dog"]}
NEW_PHOTOS = [photo(seed) for seed in range(1000, 1060)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("photos"), range(100))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "int8"


@pytest.fixture
def run(capsys, photos, output):
    return lambda model, *flags, photos=photos: tiny.quantize(capsys, model, photos, output, *flags)


@pytest.fixture
def report(run):
    def reported(model, *flags, **options):
        status, printed, notices = run(model, "--json", *flags, **options)
        assert status == 0, notices
        return json.loads(printed)

    return reported


@pytest.fixture
def refusal(run, output):
    def refused(model, *flags, **options):
        status, printed, notices = run(model, *flags, **options)
        assert (status, printed) == (1, "")
        assert not output.exists()
        return notices

    return refused


@pytest.fixture
def classifier(tmp_path):
    return network(tmp_path / "float", CLASSIFIER, 8 * weight(4, 16))


def answers(model, **options):
    with convserve.load(model, "cpu") as loaded:
        return loaded.predict(NEW_PHOTOS, **options)


def cosines(first, second):
    a, b = np.array(answers(first)), np.array(answers(second))
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_a_classifier_keeps_its_classes_and_labels_in_a_standard_file(classifier, report, output):
    found = report(classifier)
    assert found["agreement"]["value"] >= 0.98
    assert (found["tuning_photos"], found["agreement"]["samples"]) == (40, 60)
    assert found["int8_share"] == pytest.approx(2 * 16 / (2 * 16 + 3), abs=1e-3)
    assert list(found["float_layers"].values()) == ["few input channels", "output layer"]
    assert found["speed"]["speedup"] == found["speed"]["float_ms"] / found["speed"]["int8_ms"]
    assert found["speed"]["is_faster"] == (found["speed"]["speedup"] >= 1.05)

    before, after = ([best.label for best, *_ in answers(model)] for model in (classifier, output))
    assert len(set(before)) > 2
    assert np.mean(np.equal(before, after)) >= 0.95

    written = onnx.load(output / "model.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert {node.domain for node in written.graph.node} == {""}
    assert "BatchNormalization" not in {node.op_type for node in written.graph.node}
    weights = [onnx.numpy_helper.to_array(each) for each in written.graph.initializer if len(each.dims) == 4]
    assert [abs(each).max() for each in weights if each.dtype == np.int8] == [64, 64]


def test_plain_onnxruntime_fuses_the_file_and_gives_its_defined_answer(classifier, report, output, tmp_path):
    report(classifier)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    session = onnxruntime.InferenceSession(output / "model.onnx", options)
    assert [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node].count("QLinearConv") == 2

    pixels = np.stack([each.resize((SIDE, SIDE)) for each in NEW_PHOTOS]).transpose(0, 3, 1, 2)
    feeds = {"x": ((pixels / 255 - 0.5) / 0.25).astype(np.float32)}
    (fused,), (defined,) = session.run(["y"], feeds), original_outputs(output / "model.onnx", feeds)
    np.testing.assert_allclose(fused, defined, atol=0.002 * defined.std())
    with convserve.load(output, "cpu") as model:
        np.testing.assert_allclose(model.run(feeds)["y"], defined, atol=0.002 * defined.std())


def test_the_text_report_has_the_agreement_the_layers_and_the_speed(classifier, run, output):
    status, printed, _ = run(classifier)
    assert status == 0
    for part in ("(same top class) on 60 held-out photos", "in 2 of 4 layers", "(output layer)", "× on cpu"):
        assert part in printed
    assert printed.endswith(f"convserve serve {output}\n")


def test_the_report_says_how_low_the_agreement_may_be_on_other_photos(classifier, report):
    """At the bound, so many agreeing photos or more are about as rare as 2.5%, by the binomial distribution."""
    proof = report(classifier)["agreement"]
    count, low = proof["samples"], proof["at_least"]
    outcomes = range(round(proof["value"] * count), count + 1)
    assert 0.02 < sum(comb(count, k) * low**k * (1 - low) ** (count - k) for k in outcomes) < 0.035


@pytest.mark.matrix
def test_a_model_that_overflows_fp16_is_timed_on_a_gpu_as_it_would_be_served(
    gpu, tmp_path, report, monkeypatch
):
    monkeypatch.setattr(speed, "Options", partial(Options, tune=False))  # the emulator is too slow to tune
    monkeypatch.setattr("convserve.engine.cuda.backend.CudaBackend.time_batch", lambda *arguments: None)
    body = "huge = Conv(x, up) on = Abs(huge) back = Conv(on, down)" + BODY.replace("(x,", "(back,")
    same = np.eye(3)[..., None, None]
    source = network(
        tmp_path / "float", {"task": "embedding"}, weight(12, 16), body=body, up=same * 6e4, down=same / 6e4
    )
    assert report(source, "--device=cuda")["speed"]["device"] == "cuda:0"


def test_a_timm_folder_keeps_its_preprocessing_and_labels(tmp_path, report, output):
    source = save_tiny_mobilenet(tmp_path / "timm", classes=2)
    report(source, "--agreement=0.9")
    before, after = read_checkpoint(source), read_checkpoint(output)
    assert (after.preprocessing, after.labels) == (before.preprocessing, before.labels)


def test_a_network_that_is_mostly_stem_is_refused_at_once(tmp_path, refusal):
    assert "only 13% of its MACs can run in int8" in refusal(save_tiny_resnet(tmp_path / "timm"))


def test_an_embedder_is_judged_by_its_cosine(tmp_path, report, output):
    source = network(tmp_path / "float", {"task": "embedding"}, weight(12, 16))
    proof = report(source)["agreement"]
    assert proof["measure"] == "mean cosine"
    assert 1 - proof["value"] == pytest.approx(1 - cosines(source, output).mean(), rel=0.5)


def test_a_regression_is_judged_by_its_errors_against_each_values_spread(tmp_path, report, output):
    source = network(tmp_path / "float", {"task": "regression"}, weight(2, 16) * [[1], [1000]])
    proof = report(source)["agreement"]
    a, b = (np.array([[each.score for each in row] for row in answers(m)]) for m in (source, output))
    assert 1 - proof["value"] == pytest.approx((np.square(a - b).mean(0) / a.var(0)).max(), rel=0.7)


def test_a_classifier_with_one_logit_is_judged_by_its_side_of_one_half(tmp_path, report):
    source = network(tmp_path / "float", {"task": "classification"}, 8 * weight(1, 16))
    assert report(source)["agreement"]["measure"] == "same labels over 0.5"


def test_a_segmenter_is_judged_by_its_mask_pixels(tmp_path, report, output):
    source = network(tmp_path / "float", {"task": "segmentation"}, weight(3, 16, 1, 1), MAP)
    proof = report(source, "--agreement=0.95")["agreement"]
    a, b = (np.array([each.pixels for each in answers(model)]) for model in (source, output))
    assert 0.1 < (a > 0).mean() < 0.95
    dice = 2 * ((a == b) & (a > 0)).sum() / ((a > 0).sum() + (b > 0).sum())
    assert proof["unit"] == "mask pixels"
    assert 1 - proof["value"] == pytest.approx(1 - dice, rel=0.5)


def detector(folder, offset):
    """In YOLOv8's layout, with a box on each of 16 cells."""
    rows, columns = np.divmod(np.arange(16), 4)
    ending = """logits = Conv<strides=[4,4]>(features, head, offset) flat = Reshape(logits, shape)
        scores = Sigmoid(flat) padded = Pad(scores, pads) y = Add(padded, boxes)"""
    boxes = np.stack([4 * columns + 2, 4 * rows + 2, [4] * 16, [4] * 16, [0] * 16, [0] * 16])[None] * 1.0
    constants = {"offset": [offset] * 2, "shape": [-1, 2, 16], "pads": [0, 4, 0, 0, 0, 0], "boxes": boxes}
    return network(
        folder, {"layout": "yolov8", "threshold": 0.4, "tile": 640}, weight(2, 16, 1, 1), ending, **constants
    )


def test_a_detector_is_judged_by_matched_boxes_and_keeps_its_settings(tmp_path, report, output):
    source = detector(tmp_path / "float", -1.0)
    proof = report(source)["agreement"]
    a, b = (
        {(row, each.index, each.box) for row, boxes in enumerate(answers(model)) for each in boxes}
        for model in (source, output)
    )
    assert len(a & b) > 0.95 * len(a | b) > 100
    assert (proof["unit"], proof["photos"]) == ("boxes", 60)
    assert proof["samples"] == pytest.approx(len(a), rel=0.3)
    assert read_checkpoint(output).detector == read_checkpoint(source).detector


def test_photos_in_which_a_detector_finds_nothing_prove_nothing(tmp_path, refusal):
    assert "too few boxes to tell" in refusal(detector(tmp_path / "float", -50.0))


def marker_finder(folder):
    """A segmenter that finds pure red, which no `photo` has."""
    ending = "rest = Conv(features, head) red = Conv(x, redness, offset) y = Add(rest, red)"
    constants = {"redness": np.float32([50, -50, -50]).reshape(1, 3, 1, 1), "offset": [-295.0]}
    return network(folder, {"task": "segmentation"}, weight(1, 16, 1, 1) / 10, ending, **constants)


def test_masks_in_only_a_few_photos_prove_nothing(tmp_path, refusal):
    photos = save_photos(tmp_path / "photos", range(100))
    for seed in range(10):
        marked = photo(seed)
        marked.paste("red", (0, 0, 24, 20))
        marked.save(photos / f"{seed}.bmp")
    assert "too few photos with mask pixels" in refusal(marker_finder(tmp_path / "float"), photos=photos)


def test_one_huge_photo_does_not_outweigh_the_others_masks(tmp_path, photos, report):
    """Nothing in a flat photo is near an edge of its mask, so both models agree on all of it."""
    source = network(tmp_path / "float", {"task": "segmentation"}, weight(3, 16, 1, 1), MAP)
    ordinary = report(source, "--agreement=0.95")["agreement"]["value"]
    shutil.copytree(photos, mixed := tmp_path / "mixed")
    held_out = split_photos(
        list(map(str, mixed.iterdir())), read_checkpoint(source).preprocessing, 0.95
    ).proof
    flat = [Image.new("RGB", (SIDE, SIDE), colour) for colour in ("black", "white", "red", "lime", "blue")]
    with convserve.load(source, "cpu") as model:
        foreground = [(each.pixels > 0).mean() for each in model.predict(flat)]
    flat[np.argmax(foreground)].resize((1500, 1500)).save(held_out[0], "PNG")
    with_huge = report(source, "--agreement=0.95", "--force", photos=mixed)["agreement"]["value"]
    assert 1 - with_huge == pytest.approx(1 - ordinary, rel=0.1)


def with_a_fragile_layer(folder, branch):
    """One layer adds a large offset to half its channels, which the next node takes away. Eight bits lose the rest."""
    body = f"""{BODY.replace("features", "block")}
        fragile = Conv<pads={[branch // 2] * 4}>(block, fragile_weight, offset) features = Sub(fragile, back)"""
    offset = np.arange(16) % 2 * 2000.0
    constants = {
        "fragile_weight": weight(16, 16, branch, branch),
        "offset": offset,
        "back": offset[:, None, None],
    }
    return network(folder, {"task": "embedding"}, weight(12, 16), body=body, **constants)


def test_the_layer_that_hurts_is_found_and_left_in_float(tmp_path, report, output):
    source = with_a_fragile_layer(tmp_path / "float", 3)
    found = report(source)
    assert [name for name, reason in found["float_layers"].items() if reason == "sensitive"] == ["fragile"]
    assert cosines(source, output).min() >= 0.98


def test_nothing_is_written_if_the_layers_that_hurt_do_most_of_the_work(tmp_path, refusal):
    notices = refusal(with_a_fragile_layer(tmp_path / "float", 9))
    assert "only 18% of its MACs can run in int8" in notices
    assert "Nothing was written" in notices


def test_an_outlier_channel_costs_no_layer_its_place_in_int8(tmp_path, report):
    stem, first = weight(16, 3, 3, 3), weight(16, 16, 3, 3)
    stem[0] *= 100
    first[:, 0] /= 100
    body = BODY.replace("Add(second, a)", "Identity(second)").replace(
        "(x, stem_weight)", "(x, stem_weight, lift)"
    )
    changes = {"stem_weight": stem, "first_weight": first, "lift": [500.0] + [0.0] * 15}
    source = network(tmp_path / "float", {"task": "regression"}, weight(2, 16), body=body, **changes)
    assert report(source)["int8_layers"] == 2


def test_linear_layers_over_tokens_run_in_int8(tmp_path, report, output):
    body = """stem = Conv<strides=[4,4]>(x, stem_weight) tokens = Transpose<perm=[0,2,3,1]>(stem)
        wide = MatMul(tokens, widen) hidden = Tanh(wide) narrow = MatMul(hidden, shrink) sum = Add(narrow, tokens)
        features = Transpose<perm=[0,3,1,2]>(sum)"""
    changes = {"widen": weight(64, 16).T, "shrink": weight(16, 64).T}
    source = network(tmp_path / "float", {"task": "embedding"}, weight(12, 16), body=body, **changes)
    assert report(source)["int8_layers"] == 2
    assert cosines(source, output).min() >= 0.98


def test_copies_of_a_photo_count_once_however_they_were_saved(classifier, tmp_path, report):
    photos = save_photos(tmp_path / "photos", range(70))
    for seed in range(10):
        shutil.copy(photos / f"{seed}.bmp", photos / f"copy of {seed}.bmp")
        photo(seed).resize((400, 333)).save(photos / f"large {seed}.jpg", quality=90)
    found = report(classifier, photos=photos)
    assert (found["copies"], found["tuning_photos"] + found["agreement"]["photos"]) == (20, 70)


def test_copies_do_not_make_up_for_too_few_photos(classifier, tmp_path, refusal):
    photos = save_photos(tmp_path / "photos", range(40))
    shutil.copytree(photos, tmp_path / "backup")
    shutil.move(tmp_path / "backup", photos)
    assert "at least 66, and there are 40, besides 40 copies" in refusal(classifier, photos=photos)


def test_a_bad_photo_is_named_and_skipped(classifier, tmp_path, run):
    photos = save_photos(tmp_path / "photos", range(70))
    (photos / "broken.jpg").write_bytes(b"\xff\xd8 not a photo")
    status, printed, notices = run(classifier, photos=photos)
    assert status == 0
    assert f"skipped {photos / 'broken.jpg'}" in notices
    assert "1 unreadable" in printed


def test_a_quantised_model_is_refused(classifier, report, refusal, output, tmp_path):
    report(classifier)
    assert "quantised already" in refusal(output.rename(tmp_path / "earlier"))


def test_a_model_with_several_sizes_is_quantised_at_the_one_that_is_named(tmp_path, report, refusal, output):
    settings = CLASSIFIER | {"sizes": [[16, 16], [12, 20]]}
    source = network(tmp_path / "float", settings, 8 * weight(4, 16), inputs="float[N,3,H,W] x")
    assert "--input-size 3,16,16" in refusal(source)
    report(source, "--input-size=3,12,20")
    assert read_checkpoint(output).preprocessing == read_checkpoint(source).at_each_size()[1].preprocessing


def test_a_file_that_ends_by_choosing_a_class_is_refused(tmp_path, refusal):
    ending = POOLED.replace("y =", "logits =") + " best = ArgMax<axis=1>(logits) y = Cast<to=1>(best)"
    assert "Export it without that step" in refusal(
        network(tmp_path / "float", CLASSIFIER, weight(4, 16), ending)
    )


def test_a_channels_last_model_still_takes_channels_last_tensors(
    tmp_path, classifier, photos, capsys, report, output
):
    body = "turned = Transpose<perm=[0,3,1,2]>(x)" + BODY.replace("(x,", "(turned,")
    inputs = f"float[N,{SIDE},{SIDE},3] x"
    source = network(tmp_path / "last", CLASSIFIER, 8 * weight(4, 16), body=body, inputs=inputs)
    report(source)
    channels_first = output.with_name("first")
    assert tiny.quantize(capsys, classifier, photos, channels_first)[0] == 0
    x = (np.stack([each.resize((SIDE, SIDE)) for each in NEW_PHOTOS]) / 64 - 2).astype(np.float32)
    (actual,) = original_outputs(output / "model.onnx", {"x": x})
    (expected,) = original_outputs(channels_first / "model.onnx", {"x": x.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(actual, expected, atol=0.002 * expected.std())


def test_a_model_that_takes_no_photos_is_told_what_it_lacks(classifier, refusal):
    (classifier / "model.convserve.json").unlink()
    assert "its preprocessing is missing" in refusal(classifier)


def test_a_folder_that_is_not_empty_is_replaced_only_with_force(classifier, run, output):
    output.mkdir()
    (output / "model.onnx").write_text("earlier")
    status, _, notices = run(classifier)
    assert (status, (output / "model.onnx").read_text()) == (1, "earlier")
    assert "add --force" in notices
    assert run(classifier, "--force")[0] == 0
    assert len(answers(output)) == len(NEW_PHOTOS)


def test_not_even_force_replaces_the_original(classifier, photos, capsys):
    before = (classifier / "model.onnx").read_bytes()
    status, _, notices = tiny.quantize(capsys, classifier, photos, classifier, "--force")
    assert (status, (classifier / "model.onnx").read_bytes()) == (1, before)
    assert "holds the model that is being quantised" in notices


def test_nothing_is_written_if_the_held_out_photos_fail_the_proof(tmp_path, photos, refusal):
    """Which photos are held out follows from their names. Those alone get values far outside the calibrated ranges."""
    source = network(tmp_path / "float", {"task": "regression"}, weight(2, 16))
    (folder := tmp_path / "photos").mkdir()
    for seed in range(100):
        photo(seed).point(lambda level: 96 + level // 4).save(folder / f"{seed}.bmp")
    files = [str(file) for file in folder.iterdir()]
    for file in split_photos(files, read_checkpoint(source).preprocessing, 0.98).proof:
        shutil.copy(photos / Path(file).name, file)
    assert "int8 reaches an agreement of only" in refusal(source, photos=folder)


@pytest.mark.parametrize("value", ["98", "1", "0", "nan", "-0.5"])
def test_the_agreement_must_lie_between_0_and_1(value, capsys):
    with pytest.raises(SystemExit):
        main(["quantize", "model", "photos", "--output=int8", f"--agreement={value}"])
    assert "above 0 and below 1" in capsys.readouterr().err
