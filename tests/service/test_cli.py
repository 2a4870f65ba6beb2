"""The commands other than `serve`."""

import json
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from convserve.engine import devices
from convserve.engine.cpu.backend import CpuBackend
from convserve.service.cli import main
from tests.models.checkpoints import save_tiny_resnet
from tests.models.runners import classify, runner_of
from tests.models.test_model import photos

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT.parent / "shared" / "reference"
CPU = "--device", "cpu"


@pytest.fixture
def album(tmp_path):
    """Its files, in the order of their names."""
    files = [tmp_path / "album" / name for name in ("a.jpg", "b.PNG", "sub/c.webp", "z é.bmp")]
    files[2].parent.mkdir(parents=True)
    for file, photo in zip(files, photos(4), strict=True):
        photo.save(file)
    return files


@pytest.fixture
def run(capsys):
    """A command's exit status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_predict_prints_each_file_and_its_classes(run, tiny, library, album):
    (expected,) = library.predict(album[0], top_k=2)
    lines = [str(album[0]), *(f"{each.score:8.2%}  {each.label}" for each in expected)]
    assert run("predict", tiny, album[0], "--top-k", 2, *CPU) == (0, "\n".join(lines) + "\n", "")


def test_a_folder_is_searched_in_order_without_its_clutter(run, tiny, library, album):
    folder = album[0].parent
    for clutter in ("._a.jpg", "labels.csv"):
        (folder / clutter).write_text("no image")
    (folder / "sub" / "loop").symlink_to(folder)
    status, out, err = run("predict", tiny, folder, "--json", "--max-batch-size", 3, *CPU)
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 0
    assert [line["file"] for line in lines] == list(map(str, album))
    for line, expected in zip(lines, library.predict(album), strict=True):
        assert line["predictions"] == [
            {"index": each.index, "label": each.label, "score": pytest.approx(each.score, 1e-4)}
            for each in expected
        ]
    assert f"ignored {folder / 'labels.csv'}" in err


def test_embeddings_skip_and_report_bad_files(run, tiny, library, album, tmp_path):
    album[1].write_bytes(album[1].read_bytes()[:200])
    saved = tmp_path / "features.npy"
    status, out, err = run(
        "predict", tiny, album[0].parent, "gone.jpg", "--embeddings", saved, "--json", *CPU
    )
    good = [album[0], *album[2:]]
    assert (status, len(out.splitlines())) == (1, 3)
    assert f"skipped {album[1]}: the PNG file is cut off" in err
    assert "skipped gone.jpg: the file cannot be read" in err
    assert "processed 3 of 5 images" in err
    assert json.loads((tmp_path / "features.files.json").read_text()) == list(map(str, good))
    expected = [
        result.embedding
        for result in classify(library, list(runner_of(library).prepare_all(good)), embedding=True)
    ]
    np.testing.assert_allclose(np.load(saved), expected, atol=1e-5, strict=True)


def test_a_second_run_on_one_embeddings_name_is_refused_and_the_first_stays_whole(
    run, tiny, library, album, tmp_path, monkeypatch
):
    saved, run_pictures, second = tmp_path / "features.npy", CpuBackend.run_pictures, []

    def start_second_run(*arguments):
        monkeypatch.undo()
        second.extend(run("predict", tiny, *album[:0:-1], "--embeddings", saved, *CPU))
        return run_pictures(*arguments)

    monkeypatch.setattr(CpuBackend, "run_pictures", start_second_run)
    assert run("predict", tiny, *album[:2], "--embeddings", saved, *CPU)[0] == 0
    assert (second[0], f"another run is writing {saved}" in second[2]) == (1, True)
    assert json.loads((tmp_path / "features.files.json").read_text()) == list(map(str, album[:2]))
    np.testing.assert_allclose(np.load(saved), library.embed(album[:2]), atol=1e-5, strict=True)


def test_a_run_that_reads_no_photo_keeps_the_earlier_embeddings(run, tiny, album, tmp_path):
    (saved := tmp_path / "features.npy").write_bytes(b"earlier")
    album[0].write_text("not a picture")
    assert run("predict", tiny, album[0], "--embeddings", saved, *CPU)[0] == 1
    assert (saved.read_bytes(), sorted(os.listdir(tmp_path))) == (b"earlier", ["album", saved.name])  # noqa: PTH208


def test_an_interrupted_run_is_quiet_and_keeps_the_earlier_embeddings(
    run, tiny, album, tmp_path, monkeypatch
):
    saved = tmp_path / "features.npy"
    saved.write_bytes(b"earlier")
    monkeypatch.setattr(
        CpuBackend, "run_pictures", lambda *_: signal.default_int_handler(signal.SIGINT, None)
    )
    assert run("predict", tiny, *album, "--embeddings", saved, *CPU) == (130, "", "")
    assert [(file.name, file.read_bytes()) for file in tmp_path.glob("features*")] == [
        (saved.name, b"earlier")
    ]


def test_control_characters_in_names_and_labels_stay_text(run, album, tmp_path):
    folder = save_tiny_resnet(tmp_path / "model", classes=2)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "label_names": ["\x1b[2Jcat", "猫\x9b"]}))
    odd = album[0].rename(tmp_path / os.fsdecode(b"two\nlines\xff.jpg"))
    _, out, err = run("predict", folder, odd, "\x1b]0;title\x07.jpg", *CPU)
    assert all(line.isprintable() for line in (out + err).split("\n"))
    assert all(text in out for text in (r"two\nlines\udcff.jpg", r"\x1b[2Jcat", r"猫\x9b"))
    assert json.loads(run("predict", folder, odd, "--json", *CPU)[1])["file"] == str(odd)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "required: COMMAND"),
        (["predict", "MODEL", "PHOTO", "--top-k", "0"], 2, "--top-k: must be a whole number"),
        (["predict", "MODEL", "PHOTO", "--embeddings", "a.jpg"], 2, "ends in .npy"),
        (["predict", "MODEL", "PHOTO", "--embeddings", "no/such/a.npy"], 1, "cannot write no/such/a.npy"),
        (["predict", "MODEL", "PHOTO", "--device", "tpu"], 2, "must be auto, cpu, cuda or cuda:N"),
        (["predict", "MODEL", "EMPTY"], 1, "there are no images in"),
        (["predict", "./nothing", "PHOTO"], 1, "cannot load ./nothing"),
        (["summary", "MODEL", "--input-size", "224"], 2, "such as 3,224,224"),
        (["plan", "MODEL", "--arch", "hopper"], 2, "such as sm_90"),
        (["bench", "MODEL", "--batch-size", "1,,2"], 2, "must be a whole number"),
        (["trace", "MODEL", "gone.jpg"], 1, "gone.jpg: the file cannot be read"),
    ],
)
def test_an_error_is_one_line(run, tiny, album, tmp_path, arguments, status, cause):
    (tmp_path / "empty").mkdir()
    paths = {"MODEL": tiny, "PHOTO": album[0], "EMPTY": tmp_path / "empty"}
    actual, out, err = run(*(paths.get(argument, argument) for argument in arguments))
    assert (actual, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("convserve: error: ")
    assert cause in err


@pytest.mark.parametrize("command", ["serve", "predict", "summary", "plan", "check", "bench", "trace"])
def test_every_command_has_help(run, command):
    status, out, _ = run(command, "--help")
    assert (status, out.split()[:3]) == (0, ["usage:", "convserve", command])


def test_a_closed_pipe_is_quiet(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        command = [sys.executable, "-m", "convserve", "summary", tiny]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, cwd=ROOT, timeout=120)
    assert (done.returncode, done.stderr) == (141, b"")


def test_summary_opens_no_backend(run, tiny, library, monkeypatch):
    monkeypatch.delattr(devices, "open_backend")
    assert run("summary", tiny) == (0, f"{library.summary()}\n", "")
    summary = json.loads(run("summary", tiny, "--json", "--batch-size", 4, "--input-size", "3,64,48")[1])
    assert summary["layers"][0]["input_shapes"] == [[4, 3, 64, 48]]
    assert summary["total_params"] == library.summary().total_params


def test_trace_gives_a_table_json_or_a_timeline(run, tiny, album):
    command = "trace", tiny, album[0], *CPU
    steps = json.loads(run(*command, "--json")[1])["steps"]
    assert steps[0]["layers"] == ["conv1"]
    assert len(json.loads(run(*command, "--chrome")[1])["traceEvents"]) == len(steps)
    assert len(run(*command)[1].splitlines()) == len(steps) + 2


@pytest.mark.parametrize(("replays", "alone"), [(None, []), ([4.0, 1.0, 2.0], ["2.000", "2,000.0"])])
def test_bench_gives_latency_and_throughput_by_batch_size(run, tiny, monkeypatch, replays, alone):
    monkeypatch.setattr("convserve.service.cli.bench.perf_counter", count(step=0.125).__next__)
    monkeypatch.setattr(CpuBackend, "time_batch", lambda *_: replays)
    status, out, _ = run("bench", tiny, "--batch-size", "1,4", "--seconds", 1, *CPU)
    assert status == 0
    assert out.splitlines()[-1].split() == ["4", "4", "125.000", "125.000", "32.0", *alone]


def test_plan_opens_no_backend(run, tiny, monkeypatch):
    monkeypatch.delattr(devices, "open_backend")
    plan = json.loads(run("plan", tiny, "--json", "--arch", "sm_86", "--batch-size", 8)[1])
    assert any(launch["layers"][:3] == ["conv1", "bn1", "act1"] for launch in plan["launches"])
    assert plan["arena_bytes"] > 0
    assert "layer1.0.conv1" in run("plan", tiny)[1]


@pytest.mark.matrix
def test_check_passes_a_sound_gpu_and_fails_a_faulty_one(run, tiny, emulator):
    assert run("check", tiny, "--no-tune")[0] == 0
    with emulator.inject(corrupt="resnet_unit"):
        status, out, _ = run("check", tiny, "--no-tune")
    assert status == 1
    assert "the first layer that is off is 'layer1.0." in out


@pytest.mark.matrix
def test_bench_and_trace_run_on_the_gpu(run, tiny, album, gpu):
    on_gpu = "--device", "cuda", "--no-tune"
    assert "GPU alone ms" in run("bench", tiny, "--batch-size", 1, "--seconds", 1, *on_gpu)[1]
    assert "resnet_unit" in run("trace", tiny, album[0], *on_gpu)[1]


@pytest.mark.matrix
@pytest.mark.skipif(not REFERENCE.exists(), reason="needs the reference photos")
def test_resnet50_on_the_emulator_gives_timms_answer():
    with np.load(REFERENCE / "logits.npz") as reference:
        photo, logits = REFERENCE / "photos" / reference["files"][0], reference["resnet50.a1_in1k"][0]
    predict = "predict", "timm/resnet50.a1_in1k", photo, "--device", "cuda", "--no-tune"
    command = [
        sys.executable,
        "-m",
        "tests.emulator",
        "-m",
        "convserve",
        *predict,
        "--json",
        "--top-k",
        "1000",
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=900)
    assert done.returncode == 0, done.stderr
    predictions = json.loads(done.stdout)["predictions"]
    assert predictions[0]["index"] == logits.argmax()
    recovered = np.log([each["score"] for each in sorted(predictions, key=lambda each: each["index"])])
    recovered += (logits - recovered).mean()  # softmax forgets an offset
    assert np.linalg.norm(recovered - logits) / np.linalg.norm(logits) < 5e-3
