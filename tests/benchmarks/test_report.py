"""The report: the whole command on the emulator, and what it does when things go wrong."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from benchmarks import processes, tables
from benchmarks.processes import ROOT, Task
from benchmarks.report import __main__ as command
from benchmarks.report import document, parts, suite
from benchmarks.report.settings import Settings
from benchmarks.server.photos import read_photos
from tests.benchmarks.bare_machine import BareMachine
from tests.models.checkpoints import save_tiny_resnet

FULL = Settings(Path("scratch"), quick=False, emulated=False, photos=None, weights=None)


def run(*options):
    arguments = [sys.executable, "-m", "benchmarks.report", *map(str, options)]
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=False)


def read(folder):
    return json.loads((folder / "report.json").read_text()), (folder / "report.md").read_text()


def assert_passed_without_a_timing(finished, folder):
    report, text = read(folder)
    assert finished.returncode == 0, text + finished.stderr
    assert (report["emulated"], report["finished"], report["ok"]) == (True, True, True)
    keys = {key for part in report["parts"].values() for record in part["records"] for key in record}
    assert {key for key in keys if re.search(r"timing|timed|speed|second|(^|_)(ms|us)$", key)} == set()
    assert not re.search(r"\d ?(ms|µs|s|seconds|x|×)\b(?!\d)|Speed up", text)
    assert "Emulated: nothing was timed" in text
    return report["parts"], text


@pytest.mark.matrix
def test_the_quick_report_runs_on_the_emulator_by_itself(emulator, tmp_path):
    finished = run("--out", tmp_path, "--quick")
    sections, text = assert_passed_without_a_timing(finished, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.json", "report.md"]
    assert {section["status"] for name, section in sections.items() if name != "ratios"} == {"passed"}
    assert sections["ratios"]["status"] == "passed" or "it needs torch" in text
    assert sum(record.get("passed", 0) for record in sections["suite"]["records"]) == len(suite.QUICK)
    assert [record["start"] for record in sections["starts"]["records"]][::2] == ["cold", "warm"]
    assert {record["batch"] for record in sections["launches"]["records"] if "batch" in record} == {1, 4}
    assert [record["decoded_on_the_gpu"] for record in sections["jpegs"]["records"]] == [0, 2]
    rows = sections["int8"]["records"]
    assert [(row["batch"], row["ok"], row["int8_launches"] > 0) for row in rows] == [
        (1, True, True),
        (4, True, True),
    ]
    assert "RANDOM" in text
    assert "DRAWN" in text


@pytest.mark.oracle
def test_the_quick_report_takes_photos_weights_and_torch(emulator, tmp_path):
    pytest.importorskip("timm")
    photos = tmp_path / "photos"
    photos.mkdir()
    first, second, *_ = read_photos(None)
    for name, data in {
        "a|b.JPEG": first,
        "broken.jpg": first[:500],
        "c.jpg": second,
        "list.txt": b"",
    }.items():
        (photos / name).write_bytes(data)
    weights = save_tiny_resnet(tmp_path / "birds")
    finished = run("--out", tmp_path / "out", "--quick", "--photos", photos, "--weights", weights)
    sections, text = assert_passed_without_a_timing(finished, tmp_path / "out")
    assert [(row["batch"], row["ok"]) for row in sections["ratios"]["records"]] == [(1, True), (4, True)]
    assert [row["photo"] for row in sections["photos"]["records"] if "photo" in row] == ["a|b.JPEG", "c.jpg"]
    assert "Skipped broken.jpg" in text
    assert "| birds |" in text
    assert not re.search("RANDOM|DRAWN", text)


@pytest.fixture(scope="module")
def stock_machine(tmp_path_factory):
    """A fresh checkout on a machine with PyTorch, to which only what the report asks for has been added."""
    pytest.importorskip("timm")
    packages = "cupy-cuda12x", "pillow", "onnx", "onnxruntime", "torch", "timm", "pytest", "tabulate"
    return BareMachine(tmp_path_factory.mktemp("machine"), packages)


@pytest.mark.oracle
def test_the_stock_machine_lacks_everything_else(stock_machine):
    hidden = [
        "simplejpeg",
        "pillow_heif",
        "fastapi",
        "pydantic",
        "orjson",
        "hypothesis",
        "psutil",
        "xdist",
        "grpc",
    ]
    hidden.append("convserve.engine.resizing._native")
    program = "import sys, importlib.util; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    assert stock_machine.python("-c", program, "timm", *hidden).stdout == "timm\n"


@pytest.mark.oracle
def test_the_quick_report_passes_on_a_stock_machine_and_says_what_it_went_without(
    emulator, stock_machine, tmp_path
):
    finished = stock_machine.python("-m", "benchmarks.report", "--quick", "--out", tmp_path)
    sections, text = assert_passed_without_a_timing(finished, tmp_path)
    assert {section["status"] for section in sections.values()} == {"passed"}
    assert sum(record.get("passed", 0) for record in sections["suite"]["records"]) == len(suite.QUICK)
    for missing in "native resizer", "simplejpeg", "hypothesis":
        assert missing in text


@pytest.mark.oracle
def test_on_a_stock_machine_the_kernel_suite_is_collected_and_skips_what_needs_more(stock_machine):
    def pytest_on(*arguments):
        finished = stock_machine.python("-m", "pytest", "-q", "-rs", "-m", "not oracle", *arguments)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    assert "could not import 'hypothesis'" in pytest_on(suite.FOLDER, "--collect-only")
    assert "it needs nvidia-cuda-nvdisasm" in pytest_on(f"{suite.FOLDER}/test_machine_code.py")


@pytest.mark.matrix
def test_without_a_gpu_the_full_report_says_what_to_do(emulator, tmp_path):
    finished = run("--out", tmp_path)
    report, _ = read(tmp_path)
    assert (finished.returncode, report["ok"], report["emulated"]) == (1, False, False)
    assert "--quick runs on the emulator" in finished.stderr


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--photos", "there is no image in"),
        ("--weights", "there is no config.json"),
        ("--budget", "invalid float"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(tmp_path, capsys, option, message):
    with pytest.raises(SystemExit):
        command.parse(["--out", str(tmp_path / "out"), option, str(tmp_path)])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_when_every_part_hangs_each_gets_its_turn_and_the_run_takes_under_9_minutes(tmp_path, monkeypatch):
    turns, written = [], []

    def hang(tasks, seconds, environment, emulated, on_change):
        turns.append(seconds + 0.5 * len(tasks))  # each is waited for after it is killed
        for task in tasks:
            task.status, task.reason = "stopped", "it hung"
        on_change()
        written.append(read(tmp_path)[0])

    monkeypatch.setattr(parts, "available_cores", lambda: 16)
    monkeypatch.setattr(processes, "run", hang)
    monkeypatch.setattr(command, "monotonic", lambda: sum(turns))
    assert not command.Run(FULL, tmp_path, 0, parts.BUDGET_SECONDS)()
    assert sum(turns) < 9 * 60 - 15
    assert min(turns) > 5
    assert {section["status"] for section in read(tmp_path)[0]["parts"].values()} == {"stopped"}
    assert (written[1]["finished"], written[1]["parts"]["starts"]["status"]) == (False, "not run")


def test_whatever_is_timed_has_the_machine_to_itself():
    sections, stages = parts.plan(FULL)
    timed = [task for part in sections if part.name not in ("suite", "preparation") for task in part.tasks]
    assert all([task] in [stage.tasks for stage in stages] for task in timed)


@pytest.mark.parametrize("emulated", [False, True])
def test_a_wrong_row_fails_the_report_and_only_a_real_one_has_timings(tmp_path, emulated):
    row = {"photo": "<b>|_x_.jpg", "error": float("nan"), "ok": False, "timing": {"our_ms": 1.25}}
    part = parts.Part("photos", "Photos", "", [Task("photos", print, status="done", records=[row])])
    document.write(document.contents([part], quick=False, emulated=emulated, finished=True), tmp_path)
    report, text = read(tmp_path)
    assert (report["ok"], report["parts"]["photos"]["status"]) == (False, "failed")
    assert report["parts"]["photos"]["records"][0]["error"] == "NaN"
    assert r"| \<b\>\|\_x\_.jpg | nan | **NO** |" in text
    assert ("1.250" in text, "timing" in report["parts"]["photos"]["records"][0]) == (not emulated,) * 2


SUITE = """
import pytest

@pytest.fixture
def gpu(): ...
@pytest.fixture
def emulator(): ...

def test_right(gpu): ...
def test_wrong(gpu): assert 1 == 2, "3 wrong"
def test_skipped(gpu): pytest.skip("needs two cards")
def test_counted(gpu, emulator): assert False
def test_on_the_host(): assert False
"""


def share_of(folder, *arguments):
    suite.FOLDER = folder
    yield from suite.run_share(*arguments, quick=False, emulated=False)


@pytest.mark.matrix
def test_the_shares_of_the_suite_say_what_failed_and_what_they_skipped(tmp_path):
    (tmp_path / "test_kernels.py").write_text(SUITE)
    (tmp_path / "test_properties.py").write_text("import not_installed")
    tasks = [Task(str(index), partial(share_of, str(tmp_path), index, 2)) for index in range(2)]
    processes.run(tasks, 60)
    assert [task.status for task in tasks] == ["done", "done"]
    records = [record for task in tasks for record in tables.latest(task.records)]
    tallies = [
        [r[key] for key in ("passed", "failed", "skipped", "not_run")] for r in records if "share" in r
    ]
    assert tallies == [[1, 0, 1, 0], [0, 1, 0, 0]]
    reasons = [(record["table"], record["reason"]) for record in records if "reason" in record]
    assert reasons == [
        ("Skipped", "it needs not_installed"),
        ("Skipped", "needs two cards"),
        ("Failed", "AssertionError: 3 wrong assert 1 == 2"),
    ]
