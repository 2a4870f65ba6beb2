"""`convserve predict --draw`."""

import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from convserve.service.cli import main
from tests.service import scenes


@pytest.fixture
def draw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("turned.jpg").write_bytes(scenes.turned_photo())
    return lambda model, *words: main(["predict", str(model), "--device", "cpu", *words])


def test_boxes_are_drawn_on_the_upright_photo(draw, tmp_path):
    assert draw(scenes.save_detector(tmp_path), "turned.jpg", "--draw", "out") == 0
    picture = Image.open("out/turned.png")
    assert (picture.size, dict(picture.getexif())) == ((64, 128), {})
    edges = []
    for left, top, right, bottom in (scenes.RED, scenes.BLUE):
        sides = [(left, top + 16), (right - 1, top + 16), (left + 16, bottom - 1)]
        (edge,) = {picture.getpixel(point) for point in sides}
        assert picture.getpixel((left + 16, top + 16)) != edge != picture.getpixel((32, 72))
        edges.append(edge)
    assert edges[0] != edges[1]


def test_a_mask_tints_each_class_but_the_first_on_the_upright_photo(draw, tmp_path):
    Path("turned.png").write_bytes(scenes.turned_photo("PNG"))
    assert draw(scenes.save_segmenter(tmp_path), "turned.png", "--draw", "out") == 0
    pixels = np.asarray(Image.open("out/turned.png")).astype(int)
    rest = np.ones((128, 64), bool)
    for left, top, right, bottom in (scenes.RED, scenes.BLUE):
        rest[top:bottom, left:right] = False
    assert (pixels[rest] == 128).all(), "class 0 keeps the photo's own grey"
    assert (pixels[~rest][:, 1] > 25).all(), "neither square has any green of its own"


def test_no_drawing_replaces_a_photo_or_another_drawing(draw, tmp_path, capsys):
    photos = [Path("in", name) for name in ("a.png", "a.jpg", "a-2.png", "sub/a.png")]
    photos[-1].parent.mkdir(parents=True)
    for photo in photos:
        photo.write_bytes(scenes.turned_photo())
    Path("in/broken.jpg").write_bytes(b"no photo")
    assert draw(scenes.save_detector(tmp_path), "in", "--draw", "in") == 1
    assert all(photo.read_bytes() == scenes.turned_photo() for photo in photos)
    drawn = {str(path.relative_to("in")) for path in Path("in").rglob("*.png") if path not in photos}
    assert drawn == {"a-2-2.png", "a-3.png", "a-4.png", "sub/a-2.png"}
    assert "drew in/a.jpg as in/a-3.png" in capsys.readouterr().err


def test_a_model_with_nothing_to_draw_is_refused(draw, tiny, capsys):
    assert draw(tiny, "turned.jpg", "--draw", "out") == 1
    assert "tiny's task is classification" in capsys.readouterr().err
    assert not Path("out").exists()


def commands(tmp_path):
    Path("out").mkdir()
    classifier = scenes.save_vector(tmp_path, "classification")
    return {
        "predict": ["predict", str(scenes.save_detector(tmp_path)), "turned.jpg", "--draw=out"],
        "explain": ["explain", str(classifier), "turned.jpg", "--output=out/turned.png"],
    }


def while_encoding(monkeypatch, event):
    """Has `event` happen when a PNG's header has been written, and its pixels not yet."""
    write_chunk = PngImagePlugin.putchunk

    def save(image, file, name):
        def chunk(file, kind, *data):
            write_chunk(file, kind, *data)
            if kind == b"IHDR":
                event()

        PngImagePlugin._save(image, file, name, chunk)

    Image.init()
    monkeypatch.setitem(Image.SAVE, "PNG", save)


@pytest.mark.usefixtures("draw")
@pytest.mark.parametrize("command", ["predict", "explain"])
def test_ctrl_c_leaves_no_cut_off_picture(command, tmp_path, monkeypatch):
    words = commands(tmp_path)[command]
    while_encoding(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    assert main([*words, "--device=cpu"]) == 130
    assert list(Path("out").iterdir()) == []


@pytest.mark.usefixtures("draw")
@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize(
    ("command", "status", "saved"), [("predict", 0, {"turned-2.png"}), ("explain", 1, set())]
)
def test_a_file_that_takes_the_name_meanwhile_is_not_replaced(
    command, status, saved, hard_links, tmp_path, monkeypatch
):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "as on a memory card's FAT")

    words = commands(tmp_path)[command]
    while_encoding(monkeypatch, lambda: Path("out/turned.png").write_text("mine"))
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    assert main([*words, "--device=cpu"]) == status
    assert Path("out/turned.png").read_text() == "mine"
    assert {path.name for path in Path("out").iterdir()} == {"turned.png", *saved}


def test_no_drawing_reaches_a_photo_through_a_link(draw, tmp_path):
    Path("a.png").write_bytes(photo := scenes.turned_photo("PNG"))
    Path("out").mkdir()
    Path("out/a.png").symlink_to("../a.png")
    Path("out/a-2.png").symlink_to("../not yet.png")
    assert draw(scenes.save_detector(tmp_path), "a.png", "--draw", "out") == 0
    assert (Path("a.png").read_bytes(), Path("not yet.png").exists()) == (photo, False)
    assert Image.open("out/a-3.png").size == (64, 128)
