"""The README's first commands, as typed, in a fresh clone and environment, with the versions that pip chooses today."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.deploy.tools import free_ports
from tests.service.servers import ROOT, picture, wait_until

pytestmark = pytest.mark.deploy

TRAIN = """
import json, timm, torch
from PIL import Image
from torchvision import transforms
torch.manual_seed(0)
network = timm.create_model("resnet50", num_classes=3).eval()
torch.save({"state_dict": network.state_dict()}, "last.ckpt")
statistics = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(*statistics)
scores = network(transforms.Compose(steps)(Image.open("hen.jpg"))[None]).softmax(1)[0]
print(json.dumps([scores.argmax().item(), scores.max().item()]))
"""
LABELS = ("hen", "wren", "owl")


def first_block(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1].splitlines()


def clone(folder):
    """The files that git would give, as they are now."""
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(lambda name: os.path.lexists(ROOT / name), listed.split("\0")[:-1]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def is_ready(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/health/ready").status == 200
    except OSError:
        return False


def test_the_first_commands_install_convert_and_answer_as_torch_does(tmp_path):
    # CI names an environment that it goes on to use, so that torch's gigabytes are installed once.
    venv = Path(os.environ.get("TEST_README_VENV") or tmp_path / "venv").absolute()
    subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
    (port,) = free_ports(1)
    environment = os.environ | {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "CONVSERVE_PORT": str(port)}
    environment.pop("PYTHONPATH", None)
    where = {"cwd": clone(tmp_path / "clone"), "env": environment}

    def shell(line):
        done = subprocess.run(line, shell=True, capture_output=True, text=True, **where)
        assert done.returncode == 0, f"{line}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done.stdout

    install, convert, serve = first_block("sh")
    shell(install)
    shell("pip check")

    picture(size=(500, 375)).save(where["cwd"] / "hen.jpg")
    (where["cwd"] / "classes.txt").write_text("\n".join(LABELS))
    (tmp_path / "train.py").write_text(TRAIN)
    index, score = json.loads(shell(f"python {tmp_path / 'train.py'}"))
    shell(convert)

    with subprocess.Popen(f"exec {serve}", shell=True, **where) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_ready(port))
            curl = first_block("console")[0].removeprefix("$ ").replace("localhost:8000", f"127.0.0.1:{port}")
            reply = json.loads(shell(curl))
        finally:
            server.kill()
    (best,) = reply["results"][0]["predictions"]
    assert best == {"index": index, "label": LABELS[index], "score": pytest.approx(score, abs=1e-4)}
