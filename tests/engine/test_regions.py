"""Regions on the host, against Pillow's crop and OpenCV's own recipe for straightening."""

import pickle

import numpy as np
import pytest

from convserve.engine.decoded import HostPhoto, RegionInput
from convserve.engine.pictures import Crop, PictureFactory
from convserve.engine.regions import Quadrilateral, Rectangle, WholePhoto

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
QUADRILATERALS = [
    ((10, 8), (70, 15), (68, 33), (7, 27)),
    ((-6.5, -4.25), (50, 2), (47, 20), (-9, 14)),  # over the photo's corner
    ((60, 5), (75, 9), (70, 70), (52, 64)),
    ((100, 70), (120, 70), (120, 80), (100, 80)),  # wholly outside
]


def every_orientation(pixels):
    """Views that all show these pixels, from memory in each of EXIF's eight orders."""
    for turned in (False, True):
        for lines, columns in (1, 1), (1, -1), (-1, 1), (-1, -1):
            stored = (pixels.swapaxes(0, 1) if turned else pixels)[::lines, ::columns].copy()
            view = stored[::lines, ::columns]
            yield view.swapaxes(0, 1) if turned else view


def straightened(pixels, corners):
    import cv2  # here, since the kernel suite imports this file on machines that lack it

    corners = np.array(corners, np.float32)
    top, right, bottom, left = np.linalg.norm(corners - np.roll(corners, -1, 0), axis=1)
    width, height = int(max(top, bottom)), int(max(left, right))
    matrix = cv2.getPerspectiveTransform(
        corners, np.float32([(0, 0), (width, 0), (width, height), (0, height)])
    )
    return cv2.warpPerspective(pixels, matrix, (width, height), None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)


def assert_same_but_for_rounding(actual, expected):
    assert actual.shape == expected.shape
    differences = np.abs(actual.astype(int) - expected)
    assert differences.max() <= 1
    assert differences.mean() < 0.01


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("corners", QUADRILATERALS)
def test_a_quadrilateral_is_straightened_as_by_opencv_however_the_photo_is_stored(corners, turned):
    expected = np.rot90(straightened(PIXELS, corners), int(turned))
    for view in every_orientation(PIXELS):
        assert_same_but_for_rounding(Quadrilateral(corners, turned).cut(view), expected)


def test_a_box_is_rounded_outwards():
    assert Rectangle.around((1.9, 2.0, 7.01, 9.0)) == Rectangle(1, 2, 8, 9)


def test_a_region_of_a_region_has_the_pixels_of_two_cuts():
    regions = (
        Rectangle(5, 3, 25, 12),
        Quadrilateral(((2, 1), (30, 4), (29, 14), (1, 11))),
        Quadrilateral(((3, 3), (30, 4), (29, 14), (3, 11))),
    )
    for outer in WholePhoto.of(60, 90), Rectangle(7, 9, 80, 50), Quadrilateral(QUADRILATERALS[0]):
        for inner in (*regions, WholePhoto.of(*outer.size)):
            assert_same_but_for_rounding(outer.part(inner).cut(PIXELS), inner.cut(outer.cut(PIXELS)))


def test_a_photo_is_the_same_in_another_process():
    whole = RegionInput(WholePhoto.of(60, 90), "RGB", Crop.whole(60, 90))
    for view in every_orientation(PIXELS):
        copy = pickle.loads(pickle.dumps(HostPhoto(view), 5))
        np.testing.assert_array_equal(copy.picture(whole, PictureFactory()).pixels, PIXELS)
