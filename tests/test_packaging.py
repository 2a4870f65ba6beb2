"""What someone gets who installs the wheel, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

import convserve
from tests.models.checkpoints import save_tiny_resnet

ROOT = Path(__file__).parents[1]
FOLDERS = ("engine", "models", "service")


def install(folder, *options, **environment):
    """Builds the wheel, by default from the source archive as an installer would, and unpacks it."""
    for name in ("convserve", *FOLDERS):
        shutil.copytree(
            ROOT / name, folder / "source" / name, True, shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    build = [sys.executable, "-m", "build", "--no-isolation", *options, "--outdir", folder, folder / "source"]
    subprocess.run(build, check=True, capture_output=True, env=os.environ | environment)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel"))


def files_under(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }


def test_the_wheel_holds_every_source_file(installed):
    for name in FOLDERS:
        assert files_under(installed / "convserve" / name) == files_under(ROOT / name)
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"convserve"}
    assert (installed / "convserve" / "py.typed").exists()


def test_the_same_pixels_come_without_a_compiler_or_simplejpeg(installed, tmp_path):
    Image.effect_mandelbrot((90, 70), (-2, -1, 1, 1), 50).save(tmp_path / "photo.jpg")
    program = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
from convserve.engine.resizing import crop, host
from convserve.models.images.decoding import decode_pixels, open_image
pixels = host.resize(decode_pixels(open_image("photo.jpg")), crop.Crop((35, 45), (2, 3), (32, 32)))
print(host.native is not None, pixels.tobytes().hex())
"""

    def run(site, *missing):
        command, environment = (
            [sys.executable, "-c", program, *missing],
            os.environ | {"PYTHONPATH": str(site)},
        )
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    native, pixels = run(installed)
    assert native == "True"
    assert run(install(tmp_path, "--wheel", CC="no-such-compiler"), "simplejpeg") == ["False", pixels]


def test_the_installed_library_needs_no_web_stack_and_no_cupy_beside_a_users_own_models_py(
    installed, tmp_path
):
    checkpoint = save_tiny_resnet(tmp_path / "tiny")
    Image.linear_gradient("L").save(tmp_path / "photo.png")
    (tmp_path / "models.py").write_text("raise SystemExit('the wrong module')")
    program = """
import json, sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "pydantic", "uvicorn", "cupy", "torch"]))
import convserve
model = convserve.load("tiny")
plan = str(model._runner.plan())
print(json.dumps([convserve.__file__, model.device, model.predict(["photo.png"])[0][0].index, plan]))
"""
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    file, device, index, plan = json.loads(result.stdout)
    assert Path(file).is_relative_to(installed)
    assert (device, index) == (
        "cpu",
        convserve.load(checkpoint, "cpu").predict([tmp_path / "photo.png"])[0][0].index,
    )
    assert "resnet_unit" in plan
    assert "using the CPU, because CuPy cannot be used" in result.stderr
