import pytest

from tests.release.files import noise, save_onnx, save_resnet


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Models and photos, where the commands run."""
    folder = tmp_path_factory.mktemp("release")
    save_resnet(folder / "tiny")
    save_onnx(folder / "plain, flat.onnx", ["Flatten"], (3, 2, 2), 12)
    save_onnx(folder / "nan.onnx", ["Log", "Flatten"], (3, 2, 2), 12, {"mean": 1, "std": 1})
    (folder / "store").mkdir()
    save_onnx(folder / "store/spare.onnx", ["Flatten"], (3, 2, 2), 12)
    (folder / "photos/inner").mkdir(parents=True)
    noise().save(folder / "photos/a.png")
    noise(seed=1).save(folder / "photos/inner/b.jpg")
    (folder / "bad.jpg").write_text("not an image")
    return folder
