import json

import numpy as np
import pytest
from PIL import Image

from convserve.models.tasks.explanation import Explanation
from convserve.service.cli import main
from tests.service import scenes


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)).save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


def test_json_has_the_librarys_map(tiny, library, photo, capsys):
    assert main(["explain", str(tiny), photo, "--device=cpu", "--target=3", "--layer=layer1", "--json"]) == 0
    reply, (expected,) = json.loads(capsys.readouterr().out), library.explain([photo], 3, layer="layer1")
    assert (reply["index"], reply["layer"], reply["size"]) == (3, "layer1.1.act3", [60, 40])
    np.testing.assert_allclose(reply["values"], expected.values, atol=1e-6)


def test_the_map_is_sketched_and_saved_but_replaces_no_file(tiny, photo, tmp_path, capsys):
    command = ["explain", str(tiny), photo, "--device=cpu", "--method=saliency"]
    assert main([*command, f"--output={tmp_path / 'map.png'}"]) == 0
    title, *rows = capsys.readouterr().out.splitlines()
    assert (title.split()[0], title.split()[-1], len(rows)) == ("Saliency", "32×32", 14)
    assert Image.open(tmp_path / "map.png").size == (60, 40)
    assert main([*command, f"--output={photo}"]) == 1
    assert "exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("box", "hot"), [((0.25, 0, 0.75, 1), (50, 0, 75, 20)), ((0, -0.5, 1, 1.5), (50, 0, 100, 20))]
)
def test_the_map_lies_where_the_network_saw_the_photo(box, hot):
    values = np.kron([[0, 1], [0, 0]], np.ones((50, 50))).astype(np.float32)
    found = Explanation(0, "", "gradcam", "", values, (0, 1), box, size=(100, 40))
    drawn = found.draw(Image.new("RGB", found.size))
    assert drawn.getchannel("G").point(lambda level: level > 100).getbbox() == hot


def test_an_empty_map_says_that_nothing_supports_the_class(tmp_path, capsys):
    Image.new("RGB", (16, 32), "blue").save(tmp_path / "blue.png")
    model = scenes.save_vector(tmp_path, "classification")
    assert main(["explain", str(model), str(tmp_path / "blue.png"), "--target=0", "--device=cpu"]) == 0
    assert "no part of the image supports this class" in capsys.readouterr().out
