"""transformers' detectors, depth and super-resolution models, zero-shot classifiers and embedders."""

import json

import numpy as np
import pytest

import convserve
from tests.models.convert.serving import assert_serves, convert, photo

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

import transformers  # noqa: E402

from tests.models.convert import tiny_transformers as tiny  # noqa: E402
from tests.models.convert.transformers_cases import CASES, PHOTOS, check  # noqa: E402

DETECTORS = [
    case for case, (_, kind, _) in CASES.items() if kind not in ("DPT", "GLPN", "Swin2SR", "Sapiens2")
]
TAGS = ["ant", "honey bee", "cat"]


@pytest.mark.parametrize("case", DETECTORS)
def test_a_detector_gives_the_boxes_of_transformers(tmp_path, case):
    box_error, score_error = check(case, tmp_path)
    assert box_error < 0.1
    assert score_error < 1e-4


@pytest.mark.parametrize("case", [case for case in CASES if case not in DETECTORS])
def test_an_image_is_within_a_grey_level_of_transformers(tmp_path, case):
    assert check(case, tmp_path) <= 1


def test_a_padded_detector_runs_on_the_kernels(tmp_path, gpu):
    box_error, score_error = check("Detr-padded", tmp_path, "cuda", PHOTOS[:1])
    assert box_error < 2
    assert score_error < 0.02


def test_a_detector_that_runs_only_at_some_sizes_is_refused_a_size_that_follows_the_photo(tmp_path, capsys):
    processor = transformers.RTDetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 128})
    assert convert(tiny.save(tmp_path / "source", tiny.rt_detr(), processor), tmp_path / "out") == 1
    assert "it does not run on an input of [3, 64, 86]" in capsys.readouterr().err


# Processors


def vit(pooler=True):
    config = transformers.ViTConfig(**tiny.VIT)
    return tiny.with_random_weights(transformers.ViTModel, config, add_pooling_layer=pooler)


def assert_embeds(folder, processor, embed):
    with convserve.load(folder, "cpu", convert=False) as model, torch.no_grad():
        expected = embed(processor(photo(), return_tensors="pt")["pixel_values"])
        np.testing.assert_allclose(model.embed([photo()]), expected, atol=1e-4, equal_nan=False)


def test_a_processor_of_any_class_is_read_by_its_fields(tmp_path):
    model = vit()
    processor = transformers.ChineseCLIPImageProcessorPil(size={"shortest_edge": 37}, crop_size=32)
    tiny.save(tmp_path / "source", model, processor)
    saved = {"image_processor_type": "ChineseCLIPImageProcessor", "size": 37, "crop_size": 32}
    (tmp_path / "source/preprocessor_config.json").write_text(json.dumps(saved))  # without its defaults
    assert convert(tmp_path / "source", tmp_path / "out") == 0
    assert_embeds(tmp_path / "out", processor, lambda x: model(x).pooler_output)


@pytest.mark.parametrize("flags", [(), ("--input-size", "3,32,32")])
def test_a_processor_that_does_more_than_its_fields_say_is_refused_before_the_weights(
    tmp_path, capsys, flags
):
    processor = transformers.ZoeDepthImageProcessorPil(size=32, keep_aspect_ratio=False, ensure_multiple_of=1)
    tiny.save(tmp_path / "source", tiny.dpt(), processor)
    (tmp_path / "source/model.safetensors").unlink()
    assert convert(tmp_path / "source", tmp_path / "out", *flags) == 1
    assert "we cannot reproduce its ZoeDepthImageProcessor" in capsys.readouterr().err


def test_a_live_detector_keeps_its_processors_padding(tmp_path):
    build, _, fields = CASES["Detr-padded"]
    model, processor = build(), transformers.DetrImageProcessorPil(**fields)
    convserve.export(model, processor, tmp_path / "out")
    with torch.no_grad():
        expected = (
            model(**processor(PHOTOS[1], return_tensors="pt")).logits[0].softmax(1)[:, :-1].max(1).values
        )
    (found,) = convserve.load(tmp_path / "out", "cpu").predict([PHOTOS[1]], threshold=0)
    np.testing.assert_allclose([each.score for each in found], sorted(expected, reverse=True), atol=1e-4)
    with pytest.raises(convserve.ModelError, match="its processor pads photos"):
        convserve.export(torch.nn.Conv2d(3, 1, 1), processor, tmp_path / "other")


# Embeddings and tags


def test_a_vit_without_a_pooler_gives_its_class_token(tmp_path):
    model, processor = vit(pooler=False), transformers.ViTImageProcessorPil(size=32)
    assert convert(tiny.save(tmp_path / "source", model, processor), tmp_path / "out") == 0
    assert_embeds(tmp_path / "out", processor, lambda x: model(x).last_hidden_state[:, 0])


def dual_encoder(folder, name):
    saved = tiny.save_dual_encoder(folder, name)
    (folder / "tags.txt").write_text("\n".join(TAGS))
    return saved


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_without_labels_a_dual_encoder_gives_its_image_embedding(tmp_path, name):
    model, processor = dual_encoder(tmp_path / "source", name)
    assert convert(tmp_path / "source", tmp_path / "out") == 0
    assert_embeds(tmp_path / "out", processor, lambda x: model.get_image_features(x).pooler_output)


@pytest.mark.parametrize(("name", "template"), [("CLIP", None), ("Siglip", None), ("CLIP", "a sketch of {}")])
def test_tags_are_scored_as_by_the_zero_shot_pipeline(tmp_path, name, template):
    model, processor = dual_encoder(tmp_path / "source", name)
    flags = "--labels", tmp_path / "source/tags.txt", *(["--template", template] if template else [])
    assert convert(tmp_path / "source", tmp_path / "out", *flags) == 0
    pipeline = transformers.pipeline(
        "zero-shot-image-classification", model, tokenizer=tiny.tokenizer(), image_processor=processor
    )

    def scores(image):
        results = pipeline(image, TAGS, **({"hypothesis_template": template} if template else {}))
        by_label = {each["label"]: each["score"] for each in results}
        assert np.diff(sorted(by_label.values())).min() > 1e-4  # far enough apart to show a mix-up
        return torch.tensor([[by_label[tag] for tag in TAGS]])

    assert assert_serves(tmp_path / "out", scores, tolerance=1e-5) == TAGS


def test_tags_need_the_tokenizer(tmp_path, capsys):
    dual_encoder(tmp_path / "source", "CLIP")
    (tmp_path / "source/tokenizer.json").unlink()
    assert convert(tmp_path / "source", tmp_path / "out", "--labels", tmp_path / "source/tags.txt") == 1
    assert "it has no tokenizer" in capsys.readouterr().err
