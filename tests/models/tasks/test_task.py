"""What a process without the graph or a backend can do with a task."""

import io
import pickle

import numpy as np
import pytest
from PIL import ExifTags, Image

from convserve.engine.ops import GLOBAL_AVERAGE, Linear, Reshape
from convserve.models.images.decoding import MAX_PIXELS, ImageError, open_image
from convserve.models.images.photos import Photo
from convserve.models.tasks.classification import FEATURES, TOP, ClassOptions
from convserve.models.tasks.task import OutputError
from tests.models.runners import runner_of
from tests.models.test_model import UNCHANGED, chain, photos

WEIGHT = np.random.default_rng(0).standard_normal((7, 3), np.float32)
MIXED = [ClassOptions(2, embedding=True), ClassOptions(7), ClassOptions(1, heatmap=True)]


@pytest.fixture(scope="module")
def model():
    return chain(GLOBAL_AVERAGE, Reshape((1, 3)), Linear(WEIGHT, None))


def computed(model, batch):
    needs = {name for options in MIXED for name in runner_of(model).task.needed_outputs(options)}
    return runner_of(model).compute([each.picture for each in batch], needs).value, [
        each.geometry for each in batch
    ]


def test_a_pickled_task_gives_each_photo_of_a_batch_what_it_asked_for(model):
    pickled = pickle.dumps((runner_of(model).task, runner_of(model).backend.picture_factory))
    assert b"numpy" not in pickled
    task, picture_factory = pickle.loads(pickled)
    batch = [
        Photo(image, task.require_preprocessing(), MAX_PIXELS).prepare(picture_factory.pixels)
        for image in photos(3)
    ]
    results = task.postprocess(*computed(model, batch), MIXED, "fp32")
    for prepared, options, result in zip(batch, MIXED, results, strict=True):
        pooled = prepared.picture.pixels.mean((0, 1)) / 255
        best = np.argsort(-WEIGHT @ pooled)[: options.top_k].tolist()
        assert [prediction.index for prediction in result.predictions] == best
        assert result.embedding == (pytest.approx(pooled, 1e-5) if options.embedding else None)
        assert (result.heatmap is not None) == options.heatmap


@pytest.mark.filterwarnings("error")
def test_a_non_finite_output_fails_only_the_photo_that_needs_it(model):
    outputs, geometries = computed(model, [runner_of(model).prepare(image) for image in photos(3)])
    outputs[TOP][0, 1] = np.nan
    outputs[FEATURES][1] = np.nan
    results = runner_of(model).task.postprocess(outputs, geometries, MIXED, "fp32")
    assert [isinstance(result, OutputError) for result in results] == [True, False, False]


def test_the_default_is_five_classes_or_all_there_are(model):
    assert runner_of(model).task.check_options(ClassOptions()).top_k == 5
    assert runner_of(chain(GLOBAL_AVERAGE)).task.check_options(ClassOptions()).top_k == 3


def test_bad_files_keep_their_places_among_the_results(model):
    first, second = photos(2)
    results = list(runner_of(model).predict_each([b"", first, b"junk", second], ClassOptions()))
    assert [isinstance(result, ImageError) for result in results] == [True, False, True, False]
    assert [result.predictions for result in results[1::2]] == model.predict([first, second])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_the_geometry_is_that_of_the_upright_photo(model, format):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (16, 8)).save(file, format, exif=exif.tobytes())
    geometry = (
        Photo(open_image(file.getvalue()), UNCHANGED, MAX_PIXELS)
        .prepare(runner_of(model).backend.prepare)
        .geometry
    )
    assert (geometry.size, geometry.box) == ((8, 16), (0, 0.25, 1, 0.75))


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_only_a_long_list_of_classes_fetches_the_whole_output(scores):
    model, options = chain(Reshape((1, 48, 1, 1)), scores=scores), [ClassOptions(10), ClassOptions(11)]
    assert [runner_of(model).task.needed_outputs(each) for each in options] == [(TOP,), ("output",)]
    photo = runner_of(model).prepare(
        Image.new("RGB", (4, 4), (10, 200, 30))
    )  # each value ties with fifteen others
    assert list(runner_of(model).compute([photo.picture], [TOP]).value) == [TOP]
    short, long = (result.predictions for result in runner_of(model).predict_batch([photo] * 2, options))
    assert [each.index for each in long] == list(range(16, 27))
    assert [vars(each) for each in short] == [pytest.approx(vars(each)) for each in long[:10]]
