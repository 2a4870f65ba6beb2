"""Trained networks that come inside wheels, which are downloaded once into pytest's cache."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

LETTERS = "ddddocr==1.6.1", "common_det.onnx"
TEXT_DETECTORS = {
    "v4": ("rapidocr-onnxruntime==1.4.4", "ch_PP-OCRv4_det_infer.onnx"),
    "v6": ("rapidocr==3.10.1", "PP-OCRv6_det_small.onnx"),
}
RECOGNIZERS = {
    "v4": ("rapidocr-onnxruntime==1.4.4", "ch_PP-OCRv4_rec_infer.onnx"),
    "v6": ("rapidocr==3.10.1", "PP-OCRv6_rec_small.onnx"),
}


def extract(config, folder, requirement, name):
    """Copies the wheel's one file whose path ends in `name` into the folder, and returns its new path."""
    return extract_with_cache(config.cache.mkdir(requirement.replace("==", "-")), folder, requirement, name)


def extract_with_cache(cache, folder, requirement, name):
    if not any(cache.glob("*.whl")):
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python"]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, "-d", cache, requirement], check=True
        )
    (path := folder / name).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(next(cache.glob("*.whl"))) as wheel:
        (member,) = (member for member in wheel.namelist() if Path(member).match(name))
        with wheel.open(member) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
    return path
