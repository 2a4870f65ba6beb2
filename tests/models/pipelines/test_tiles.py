"""Tiles cover the photo, and every object comes out of them once."""

import base64
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.engine.regions import Rectangle, WholePhoto
from convserve.models.images.decoding import ImageTooLarge
from convserve.models.tasks.detected import Detection
from convserve.models.tasks.tiles import OVERLAP, View, merge, tiles_of
from tests.models.accuracy import loaded
from tests.models.pages import scattered_letters
from tests.models.pipelines.tiny import blotches, classifier, finder, pipeline
from tests.models.tasks.tiny import colour_finder, painted
from tests.models.tasks.tiny_text import marks, text_detector
from tests.models.wheels import LETTERS
from tests.service.servers import encode


@pytest.mark.parametrize("size", [(3000, 4000), (641, 640), (100, 5000), (1152, 1153)])
def test_tiles_are_of_one_size_and_overlap(size):
    tiles = tiles_of(size, 640)
    assert {tile.size for tile in tiles} == {(min(size[0], 640), min(size[1], 640))}
    for starts, length in ({x.top for x in tiles}, size[0]), ({x.left for x in tiles}, size[1]):
        assert (min(starts), max(starts)) == (0, max(length - 640, 0))
        assert all(np.diff(sorted(starts)) <= (1 - OVERLAP) * 640)


def test_a_photo_that_fits_in_a_tile_has_none():
    assert tiles_of((480, 640), 640) == []


def seen(objects, area, rng, smallest=0):
    """What a good detector finds in an area: each object's visible part, a little off, unless that is too small."""
    found = []
    for index, *box in objects:
        part = np.clip(box, np.tile(area.box[:2], 2), np.tile(area.box[2:], 2))
        if (part[2:] - part[:2]).min() > max(smallest, 4):
            part = np.clip(part + rng.uniform(-1, 1, 4), np.tile(area.box[:2], 2), np.tile(area.box[2:], 2))
            found.append(Detection(index, str(index), rng.uniform(0.3, 1), tuple(part.tolist())))
    return View(area, found)


@pytest.mark.parametrize(
    "whole_sees", [50, np.inf], ids=["the whole view finds large objects", "it finds nothing"]
)
@pytest.mark.parametrize("seed", range(6))
def test_objects_of_any_size_come_out_once_and_whole(seed, whole_sees):
    rng, size, objects = np.random.default_rng(seed), (1000, 1400), []
    for longest in [500] * 4 + [150] * 20 + [40] * 300:
        sides = rng.uniform(longest / 3, longest, 2)
        box = np.concatenate([corner := rng.uniform(0, size[::-1] - sides), corner + sides])
        index = int(rng.integers(2))  # objects of two classes may overlap
        if all(
            i != index or (np.minimum(box[2:], x[2:]) < np.maximum(box[:2], x[:2])).any() for i, *x in objects
        ):
            objects.append((index, *box))
    views = [
        seen(objects, WholePhoto.of(*size), rng, whole_sees),
        *(seen(objects, x, rng) for x in tiles_of(size, 300)),
    ]
    merged = np.array([(each.index, *each.box) for each in merge(views, size)])
    distances = np.abs(merged[:, None, 1:] - np.array(objects)[:, 1:]).max(2)
    assert len(merged) == len(objects)
    assert distances.min(0).max() <= 1


SIZE, LEFT, RIGHT = (100, 180), Rectangle(0, 0, 100, 100), Rectangle(80, 0, 180, 100)


def test_neighbours_that_overlap_stay_two():
    adult, child = Detection(0, "", 0.9, (84, 10, 96, 90)), Detection(0, "", 0.8, (84, 45, 96, 90))
    views = [View(area, [adult, child]) for area in (WholePhoto.of(*SIZE), LEFT, RIGHT)]
    assert merge(views, SIZE) == [adult, child]


def test_a_sliver_of_another_class_is_dropped_but_one_that_no_other_tile_found_is_kept():
    whole, sliver = Detection(0, "", 0.8, (96, 40, 116, 60)), Detection(1, "", 0.9, (93, 36, 100, 66))
    assert merge([View(LEFT, [sliver]), View(RIGHT, [whole])], SIZE) == [whole]
    assert merge([View(LEFT, [sliver]), View(RIGHT, [])], SIZE) == [sliver]


def test_a_loose_piece_is_not_a_second_object():
    piece, whole = Detection(0, "", 0.4, (76, 34, 100, 82)), Detection(0, "", 0.8, (82, 45, 109, 68))
    (found,) = merge([View(LEFT, [piece]), View(WholePhoto.of(*SIZE), [whole])], SIZE)
    assert found.score == 0.8


def test_a_weak_box_does_not_change_a_strong_ones_shape():
    whole, weak = Detection(0, "", 0.8, (86, 40, 98, 60)), Detection(0, "", 0.01, (60, 38, 100, 62))
    assert merge([View(LEFT, [weak]), View(RIGHT, [whole])], SIZE) == [whole]
    piece, weak = Detection(0, "", 0.8, (40, 40, 100, 60)), Detection(0, "", 0.01, (30, 35, 110, 70))
    assert merge([View(LEFT, [piece]), View(WholePhoto.of(*SIZE), [weak])], SIZE) == [piece]


def test_a_heap_of_boxes_is_refused_before_it_is_merged():
    heap = [Detection(0, "", 0.5, (82, 40, 98, 60))] * 3000
    with pytest.raises(ImageTooLarge, match="overlap in over 100,000 pairs"):
        merge([View(LEFT, heap), View(RIGHT, heap)], SIZE)


def test_the_pieces_of_a_mask_and_of_a_pose_are_joined():
    def piece(box, score, keypoints):
        mask = Image.new("1", (box[2] - box[0], box[3] - box[1]))
        mask.paste(1, (0, 0, mask.width, 5))
        return Detection(0, "", score, box, keypoints, mask=base64.b64encode(encode(mask)).decode())

    first = piece((30, 40, 100, 60), 0.7, ((35, 45, 0.9), (100, 50, 0.1)))
    second = piece((80, 42, 150, 60), 0.8, ((80, 45, 0.2), (140, 50, 0.8)))
    (whole,) = merge([View(LEFT, [first]), View(RIGHT, [second])], SIZE)
    assert replace(whole, mask=None) == Detection(
        0, "", 0.8, (30, 40, 150, 60), ((35, 45, 0.9), (140, 50, 0.8))
    )
    expected = np.zeros((20, 120), bool)
    expected[:5, :70] = expected[2:7, 50:] = True
    np.testing.assert_array_equal(whole.mask_pixels, expected)


def test_tilted_lines_whose_upright_boxes_overlap_are_each_joined():
    def line(start, end, top):
        corners = (
            (start, top + start / 4),
            (end, top + end / 4),
            (end, top + end / 4 + 6),
            (start, top + start / 4 + 6),
        )
        return Detection(0, "", 0.9, (start, corners[0][1], end, corners[2][1]), polygon=corners)

    views = [
        View(LEFT, [line(10, 100, 8), line(10, 100, 16)]),
        View(RIGHT, [line(80, 170, 16), line(80, 170, 24)]),
    ]
    expected = [line(10, 100, 8), line(10, 170, 16), line(80, 170, 24)]
    assert merge(views, SIZE) == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.matrix)])
def test_tiles_find_what_the_whole_photo_is_too_coarse_for(tmp_path, device):
    file = encode(
        painted((132, 57), red=(8, 8, 16, 16), blue=(116, 41, 124, 49)), "JPEG", quality=100, subsampling=0
    )
    with loaded(colour_finder(tmp_path, settings={"tile": 32, "threshold": 0.9}), device) as model:
        assert model.predict([file], tile=0) == [[]]
        found = {each.label: each.box for each in model.predict([file])[0]}
    assert found == {"red": (8, 8, 16, 16), "blue": (116, 41, 124, 49)}


def test_a_long_line_of_text_stays_one_and_the_order_is_the_reading_order(tmp_path):
    page = marks((1500, 800), (50, 100, 1400, 120), (900, 300, 1000, 320), (100, 302, 200, 322))
    model = convserve.load(text_detector(tmp_path), "cpu")
    (whole,), (tiled,) = model.predict([page]), model.predict([page], tile=736)
    np.testing.assert_allclose([each.polygon for each in tiled], [each.polygon for each in whole], atol=2)


def test_a_pipelines_file_can_turn_tiles_on(tmp_path):
    path = pipeline(
        tmp_path, colour_finder(tmp_path, settings={"threshold": 0.9}), classifier(tmp_path), tile=32
    )
    model, photo = convserve.load(path, "cpu"), painted((132, 57), blue=(116, 41, 124, 49))
    assert [(each.label, len(each.then)) for each in model.predict([photo])[0]] == [("blue", 4)]
    assert model.predict([photo], tile=0) == [[]]


def test_limits(tmp_path, caplog):
    model, photo = convserve.load(finder(tmp_path, [(12, 12, 14, 14, 0)]), "cpu"), blotches((500, 500))
    assert len(model.predict([photo], tile=32)[0]) == 20 * 20 + 1  # more than the default without tiles
    assert len(model.predict([photo], tile=32, max_detections=7)[0]) == 7
    assert "max_detections left out 394 of the 401 boxes" in caplog.text
    with pytest.raises(ImageTooLarge, match="has 1,521 tiles of 32 pixels, over the limit of 1,024"):
        model.predict([blotches((1000, 1000))], tile=32)
    with pytest.raises(convserve.InputError, match="tile must be at least 32 pixels, or 0 for none, not -1"):
        model.predict([photo], tile=-1)
    with pytest.raises(convserve.InputError, match="has no tile"):
        convserve.load(classifier(tmp_path), "cpu").predict([photo], tile=64)


@pytest.mark.matrix
@pytest.mark.parametrize(("tile", "seed"), [(416, 0), (384, 7)])
def test_a_trained_yolox_finds_each_letter_of_20_pixels_in_12_megapixels_once(fetch, tile, seed):
    (path := fetch(*LETTERS)).with_suffix(".convserve.json").write_text('{"layout": "yolox"}')
    image, letters = scattered_letters((4000, 3000), seed)
    tiles = np.array([each.box for each in tiles_of((3000, 4000), tile)])
    assert set(letters[:, 3] - letters[:, 1]) <= {19, 20}
    seams = [np.unique(tiles[:, axis::2]) for axis in (0, 1)]
    is_cut = [
        ((letters[:, [axis]] < seams[axis]) & (seams[axis] < letters[:, [axis + 2]])).any(1)
        for axis in (0, 1)
    ]
    assert np.any(is_cut, 0).sum() > 80

    model = convserve.load(path, "cpu")
    assert model.predict([image]) == [[]]
    boxes = np.array([each.box for each in model.predict([image], tile=tile)[0]])
    meets = (
        np.minimum(boxes[:, None, 2:], letters[:, 2:]) > np.maximum(boxes[:, None, :2], letters[:, :2])
    ).all(2)
    assert (meets.sum(0) == 1).all()
    assert (meets.sum(1) == 1).all()
    np.testing.assert_allclose(boxes[meets.argmax(0)], letters, atol=10)
