import zipfile
from pathlib import Path

import pytest


@pytest.fixture(params=["json", "pdmodel"])
def zoo(request, tmp_path):
    """A folder for each network of export_zoo.py, in one format."""
    with zipfile.ZipFile(Path(__file__).with_name(f"zoo_{request.param}.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path
