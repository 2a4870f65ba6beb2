"""A JPEG that is decoded on the GPU gives Pillow's bytes, or is left to the host."""

import gc
import struct
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from convserve.engine.cuda.kernels.jpeg import HUFFMAN, SPAN_BYTES
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.source import struct_type
from convserve.engine.pictures import HEADER_BYTES, Picture
from convserve.models.images.decoding import ImageError
from convserve.models.images.photos import prepare_for_device
from tests.engine.cuda.harness import open_gpu
from tests.engine.cuda.jpegs import (
    AC_SYMBOLS,
    DC_SYMBOLS,
    FACTORY,
    Whole,
    any_file,
    by_device,
    by_pillow,
    fate,
    fates_of_mutants,
    recipe,
    save,
    scene,
    turned,
    with_codes,
    with_segment,
)
from tests.engine.cuda.networks import IMAGENET, Network

PHOTOS = Path(__file__).parents[4] / "shared/reference/photos"
RANDOM = np.random.default_rng(0)
PIXELS = scene(RANDOM, 40, 56)
PLAIN, RESTARTING = save(PIXELS), save(PIXELS, restart_marker_blocks=2)
SMALL = recipe((8, 8), (12, 12))


@pytest.fixture
def card(device):
    with open_gpu(device) as gpu, gpu.active():
        yield gpu


def test_the_kernels_read_the_header_that_the_host_writes():
    assert struct_type("resample", "Header").itemsize == HEADER_BYTES


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 100), marks=pytest.mark.matrix)], ids=["some", "more"]
)
def test_any_size_quality_sampling_restart_interval_and_orientation(card, seeds):
    for seed in seeds:
        assert fate(card, any_file(np.random.default_rng(seed), 100)) == "exact", seed


@pytest.mark.parametrize("orientation", range(1, 9))
def test_only_what_an_off_centre_crop_reaches_is_made_whichever_way_up(card, orientation):
    file = turned(save(scene(RANDOM, 70, 101), subsampling="4:2:0"), orientation)
    corner = recipe((9, 9), (40, 40))
    assert fate(card, file, corner) == fate(card, file, recipe((9, 9), (40, 40), fit="top-left")) == "exact"


@pytest.mark.parametrize("channels", ["BGR", "L"])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["colour", "grey"])
def test_models_of_other_channels(card, channels, pixels):
    assert fate(card, save(pixels), recipe((16, 16), (20, 20), channels)) == "exact"


@pytest.mark.parametrize("restart_rows", [0, 1])
def test_a_file_of_several_spans_with_another_file_after_it(card, restart_rows):
    file = save(scene(RANDOM, 120, 150, 90), quality=99, subsampling=0, restart_marker_rows=restart_rows)
    assert len(file) > 3 * SPAN_BYTES
    assert fate(card, file + RESTARTING + RANDOM.bytes(SPAN_BYTES), recipe((30, 30))) == "exact"


def test_a_flat_colour_which_never_falls_into_step(card):
    assert fate(card, save(np.full((200, 300, 3), (200, 30, 90), np.uint8), subsampling=0), SMALL) == "exact"


@pytest.mark.parametrize(
    "blocks",
    [lambda each: each.blocks if each.kernel == HUFFMAN else 1, lambda each: 3 * each.blocks + 1],
    ids=["too small", "too large"],
)
def test_a_grid_that_was_made_for_other_photos_gives_the_same_bytes(card, blocks):
    file = turned(save(scene(np.random.default_rng(0), 150, 170, 60), quality=95), 6)
    assert len(file) > SPAN_BYTES
    for preprocessing in Whole(), recipe((140, 140), (160, 160)):
        crop = by_device(card, prepare_for_device(file, preprocessing, FACTORY).picture, blocks)
        np.testing.assert_array_equal(crop, by_pillow(file, preprocessing), strict=True)


def with_lengths(dc, ac, spare=()):
    """A file whose codes have these lengths, in turn. Its AC table also has `spare` ones, which it never uses."""
    unused = {0xE1 + index: length for index, length in enumerate(spare)}
    dc_lengths, ac_lengths = dict(zip(DC_SYMBOLS, cycle(dc))), dict(zip(AC_SYMBOLS, cycle(ac)))
    return with_codes(np.random.default_rng(0), dc_lengths, ac_lengths | unused)


CODES = {
    # The first look-up table has the codes of up to ten bits, and the second those that begin with six ones.
    "all in the first table": with_lengths([10], [10]),
    "a bit too long for the first table": with_lengths([11], [11]),
    "all of 16 bits": with_lengths([16], [16]),
    "long codes in the second table": with_lengths([3], range(11, 17), spare=range(1, 7)),
    "long codes that begin with five ones": with_lengths([3], range(11, 17), spare=range(1, 6)),
    "long codes on both sides of six ones": with_lengths([3], [11, 12], spare=[*range(1, 6), 7, 8, 9]),
    "every code but all ones": with_lengths([3], [4], spare=range(4, 17)),
}
OVERFULL = {
    "a code of all ones": with_lengths([3], [4], spare=[*range(4, 17), 16]),
    "more codes than there are": with_lengths([3], [4], spare=[5] * 5),
    "in the DC table": with_codes(
        np.random.default_rng(0), dict.fromkeys(range(8), 3), dict.fromkeys(AC_SYMBOLS, 4)
    ),
}


@pytest.mark.parametrize("name", CODES)
def test_huffman_codes_of_any_length_in_or_out_of_the_look_up_tables(card, name):
    assert fate(card, CODES[name]) == "exact"


@pytest.mark.parametrize("name", OVERFULL)
def test_an_overfull_huffman_table_is_flagged_though_its_data_would_decode(card, name):
    with pytest.raises(ImageError):
        by_pillow(OVERFULL[name], Whole())
    assert fate(card, OVERFULL[name]) == "given up"


def test_an_orientation_in_xmp(card):
    xmp = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>'
    assert prepare_for_device(with_segment(PLAIN, 0xE1, xmp), SMALL, FACTORY).geometry.size == (40, 56)
    assert fate(card, with_segment(PLAIN, 0xE1, xmp)) == "exact"


def test_a_phones_file_of_several_pictures(card, tmp_path):
    first, second = Image.fromarray(PIXELS), Image.fromarray(PIXELS[::-2, ::2])
    first.save(tmp_path / "two.mpo", save_all=True, append_images=[second])
    assert fate(card, (tmp_path / "two.mpo").read_bytes()) == "exact"


def with_size(file, height, width):
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + height.to_bytes(2) + width.to_bytes(2) + file[at + 4 :]


def with_quantizers(file, value):
    at = file.index(b"\xff\xdb") + 5
    return file[:at] + bytes([value] * 64) + file[at + 64 :]


def directory(*tags):
    """A TIFF of these tags, types and counts, whose values all lie at its start."""
    fields = b"".join(struct.pack("<HHII", *tag, 8) for tag in tags)
    return b"II*\0\x08\0\0\0" + len(tags).to_bytes(2, "little") + fields + bytes(1000)


GIVEN_UP = {
    "cut off": PLAIN[:-200],
    "no end marker": PLAIN[:-2],
    "a stray marker": PLAIN[:-200] + b"\xff\xc4" + PLAIN[-200:],
    "a restart that is not due": PLAIN[:-200] + b"\xff\xd0" + PLAIN[-200:],
    "a wrong restart number": RESTARTING.replace(b"\xff\xd2", b"\xff\xd3"),
    "a byte to spare": PLAIN[:-2] + b"\xff\0" + PLAIN[-2:],
    "too few blocks": with_size(PLAIN, 64, 56),
    "too many blocks": with_size(PLAIN, 16, 56),
    "out of range": with_quantizers(save(PIXELS, quality=100), 255),
}
NOT_TAKEN = {
    "progressive": save(PIXELS, progressive=True),
    "16-bit tables": save(PIXELS, qtables=[[300] * 64]),
    "a few bytes that claim many pixels": with_size(PLAIN, 7000, 7000),
    "endless segments": PLAIN[:2] + b"\xff\xfe\0\2" * 1000 + PLAIN[2:],
    "endless tags": with_segment(PLAIN, 0xE1, b"Exif\0\0II*\0\x08\0\0\0\xff\xff" + bytes(60_000)),
    "endless codes": with_segment(PLAIN, 0xC4, (b"\3" + bytes(16)) * 3000),
    "endless quantizers": with_segment(PLAIN, 0xDB, (b"\3" + bytes(64)) * 1000),
    "endless fractions": with_segment(
        PLAIN, 0xE1, b"Exif\0\0" + directory((0x0112, 5, 8000)) + bytes(64_000)
    ),
    "tags that share their bytes": with_segment(
        PLAIN, 0xE1, b"Exif\0\0" + directory(*((tag, 7, 60_000) for tag in range(200))) + bytes(60_000)
    ),
    "tags that share their numbers": with_segment(
        PLAIN, 0xE2, b"MPF\0" + directory(*((tag, 5, 100) for tag in range(9)))[:1000]
    ),
    "a colour profile that Pillow refuses": with_segment(PLAIN, 0xE2, b"ICC_PROFILE\0"),
    "no JPEG": b"\xff\xd8",
}


@pytest.mark.parametrize("name", GIVEN_UP)
def test_damage_is_flagged(card, name):
    assert fate(card, GIVEN_UP[name]) == "given up"


@pytest.mark.parametrize("name", NOT_TAKEN)
def test_what_is_never_sent_to_the_device(name):
    assert prepare_for_device(NOT_TAKEN[name], SMALL, FACTORY) is None


def test_a_photo_over_the_limit_as_it_is_or_once_resized_is_for_the_host_to_refuse():
    assert prepare_for_device(PLAIN, SMALL, FACTORY, max_pixels=40 * 56)
    assert not prepare_for_device(PLAIN, SMALL, FACTORY, max_pixels=40 * 56 - 1)
    assert not prepare_for_device(PLAIN, recipe((64, 64)), FACTORY, max_pixels=40 * 56)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 230), marks=pytest.mark.matrix)], ids=["some", "more"]
)
def test_a_mutated_file_gives_pillows_pixels_or_goes_to_the_host(card, seeds):
    assert set(fates_of_mutants(card, seeds)) == {"exact", "given up", "not taken"}


@pytest.mark.parametrize("memory", ["ample", "short", "exhausted"])
def test_a_batch_mixes_files_and_pixels_and_goes_in_rounds(card, memory, request, monkeypatch):
    from convserve.engine.cuda.device import cropper

    if memory != "ample":  # room for the small files alone
        monkeypatch.setattr(cropper, "LARGE_SCRATCH", 6144)
    files = [PLAIN, GIVEN_UP["cut off"], save(scene(RANDOM, 90, 120), subsampling=0), RESTARTING]
    pictures = [prepare_for_device(file, SMALL, FACTORY).picture for file in files]
    pictures = [Picture.from_buffer(b"".join(each.parts())) for each in pictures] + [Picture(PIXELS[:8, :8])]
    lane = lane_for(card, 5)
    if memory == "exhausted":
        with request.getfixturevalue("emulator").inject(out_of_memory=True):
            (address,) = lane.stage_pictures(pictures).values()
    else:
        (address,) = lane.stage_pictures(pictures).values()
    crops = lane.stream.read(address, 5 * 8 * 8 * 3).reshape(5, 8, 8, 3)
    assert lane.cropper.decode_failed().tolist() == [False, True, memory == "exhausted", False, False]
    for row in (0, 3) if memory == "exhausted" else (0, 2, 3):
        np.testing.assert_array_equal(crops[row], by_pillow(files[row], SMALL))
    np.testing.assert_array_equal(crops[4], PIXELS[:8, :8])


def lane_for(card, max_batch_size):
    from convserve.engine.cuda.device.lane import Capacity, Lane

    net = Network()
    graph = net.graph(net.input(3, 8, 8))
    lane = Lane(card, Capacity.of(graph, Spec(card.target, max_batch_size, IMAGENET)))
    lane.graph = graph
    return lane


def test_batches_that_share_a_cuda_graph_get_their_own_crops_and_verdicts(card):
    lane, damaged = lane_for(card, 4), GIVEN_UP["cut off"]
    larger = save(scene(np.random.default_rng(0), 90, 120))
    crops = np.zeros((4, 8, 8, 3), np.uint8)
    for files in [PLAIN, RESTARTING, damaged, larger], [larger, damaged, PLAIN], [RESTARTING, PLAIN, larger]:
        lane.stream.fill(lane.crops, 0, crops.size)
        lane.stage_pictures([prepare_for_device(file, SMALL, FACTORY).picture for file in files])
        crops = lane.stream.read(lane.crops, crops.size).reshape(crops.shape)
        assert lane.cropper.decode_failed().tolist() == [file is damaged for file in files]
        for crop, file in zip(crops, files, strict=False):
            assert file is damaged or np.array_equal(crop, by_pillow(file, SMALL))
        assert not crops[len(files) :].any(), "an earlier batch's job ran again"


def test_a_lane_keeps_only_the_graphs_that_it_used_last(gpu, emulator):
    from convserve.engine.cuda.device.cropper import MAX_GRAPHS

    def graphs_made_and_destroyed(*widths):
        with emulator.listing_calls() as calls:
            for width in widths:  # of the crop, so each needs another graph
                lane.cropper.crop(
                    [Picture(pixels := np.full((1, width, 3), width % 256, np.uint8))], lane.crops
                )
                np.testing.assert_array_equal(lane.stream.read(lane.crops, pixels.size), pixels.reshape(-1))
        return calls.count("graphInstantiate"), calls.count("graphExecDestroy")

    gc.collect()  # earlier tests' graphs
    with open_gpu(gpu) as card, card.active():
        lane = lane_for(card, MAX_GRAPHS)
        assert graphs_made_and_destroyed(*range(1, MAX_GRAPHS + 1), 1) == (MAX_GRAPHS, 0)
        assert graphs_made_and_destroyed(MAX_GRAPHS + 1) == (1, 1)
        assert graphs_made_and_destroyed(1, 3) == (0, 0)
        assert graphs_made_and_destroyed(2) == (1, 1)


@pytest.mark.matrix
@pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the reference photos")
def test_the_reference_photos(gpu):
    with open_gpu(gpu) as card, card.active():
        fates = [fate(card, path.read_bytes()) for path in sorted(PHOTOS.iterdir())]
    assert set(fates) == {"exact"}
