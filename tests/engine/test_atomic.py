"""An output is whole, or is as it was."""

import errno
import os
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from convserve.engine.atomic import atomic_file, atomic_files, atomic_folder, require_empty
from convserve.engine.errors import InputError, ModelError
from tests.mounts import with_own_mounts

MODEL = {"weights": "new weights", "sub/settings": "new"}
WRITE_MODEL = """
import os, sys
from pathlib import Path
from convserve.engine.atomic import atomic_folder
with atomic_folder(Path(sys.argv[1]), force="force" in sys.argv) as draft:
    (draft / "weights").write_text("from another process")
    if "die" in sys.argv:
        os._exit(9)
"""


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(folder, files=MODEL, force=False):
    with atomic_folder(folder, force) as draft:
        fill(draft, files)


def contents(folder):
    """Hidden files too."""
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def test_a_new_folder_appears_whole_with_its_parents(tmp_path):
    with atomic_folder(tmp_path / "a" / "b") as draft:
        fill(draft, MODEL)
        assert not (tmp_path / "a").exists()
    assert contents(tmp_path) == {f"a/b/{name}": text for name, text in MODEL.items()}


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with suppress(KeyboardInterrupt), atomic_folder(tmp_path / "a" / "b") as draft:
        fill(draft, MODEL)
        raise KeyboardInterrupt
    with suppress(KeyboardInterrupt), atomic_file(tmp_path / "file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_run_clears_away_a_killed_runs_draft(tmp_path, exists):
    if exists:
        (tmp_path / "out").mkdir()
    assert subprocess.run([sys.executable, "-c", WRITE_MODEL, tmp_path / "out", "die"]).returncode == 9
    assert (tmp_path / "out").exists() == exists
    write(tmp_path / "out", {"other": "text"})
    assert contents(tmp_path) == {"out/other": "text"}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("force", [False, True])
def test_a_second_writer_of_a_folder_is_refused(tmp_path, exists, force):
    if exists:
        (tmp_path / "out").mkdir()
    with atomic_folder(tmp_path / "out") as draft:
        fill(draft, MODEL)
        with pytest.raises(InputError, match=r"another run is writing .*/out"):
            write(tmp_path / "out", {"other": "text"}, force)
        write(tmp_path / "neighbour")
    assert contents(tmp_path / "out") == contents(tmp_path / "neighbour") == MODEL


def test_only_force_replaces_files_and_it_keeps_the_others(tmp_path):
    fill(tmp_path, old := {"weights": "old", "sub/settings": "old", "sub/notes": "mine"})
    with pytest.raises(InputError, match=r"is not empty.*--force"):
        write(tmp_path)
    assert contents(tmp_path) == old
    write(tmp_path, force=True)
    assert contents(tmp_path) == old | MODEL


def test_a_file_that_arrives_meanwhile_is_not_replaced(tmp_path):
    with suppress(InputError), atomic_folder(tmp_path / "out") as draft:
        fill(draft, MODEL)
        fill(tmp_path, {"out/weights": "mine"})
    assert contents(tmp_path) == {"out/weights": "mine"}


def write_pair(folder):
    with atomic_files(*(folder / name for name in MODEL)) as files:
        for file, text in zip(files, MODEL.values(), strict=True):
            file.write(text.encode())


@pytest.mark.parametrize("writer", [write_pair, lambda folder: write(folder, force=True)])
@pytest.mark.parametrize("old", [dict.fromkeys(MODEL, "old"), {"sub/settings": "old"}])
def test_old_and_new_files_never_meet_and_ctrl_c_after_any_rename_restores_the_old(
    tmp_path, monkeypatch, writer, old
):
    fill(tmp_path, old)
    replace = Path.replace

    def interrupting(source, destination):
        replace(source, destination)
        visible = {name: text for name, text in contents(tmp_path).items() if name in MODEL}
        assert visible.items() <= old.items() or visible.items() <= MODEL.items()
        if next(renames) == interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupting)
    for interrupted in range(len(old) + len(MODEL)):  # noqa: B007 (the closure reads it)
        renames = count()
        with pytest.raises(KeyboardInterrupt):
            writer(tmp_path)
        assert contents(tmp_path) == old
    writer(tmp_path)
    assert contents(tmp_path) == MODEL


def test_permissions_follow_the_umask_or_the_file_that_is_replaced(tmp_path):
    (tmp_path / "private").touch(0o600)
    umask = os.umask(0o027)
    try:
        write(tmp_path / "out")
        for name in "new", "private":
            with atomic_file(tmp_path / name) as file:
                file.write(b"text")
    finally:
        os.umask(umask)
    modes = {"out": 0o750, "out/weights": 0o640, "new": 0o640, "private": 0o600}
    assert {name: (tmp_path / name).stat().st_mode & 0o777 for name in modes} == modes


def test_every_file_is_on_disk_before_it_has_its_name(tmp_path, monkeypatch):
    outputs, synced = [tmp_path / "file", *(tmp_path / "out" / name for name in MODEL)], set()

    def fsync(descriptor):
        inode = os.fstat(descriptor).st_ino
        assert inode not in {path.stat().st_ino for path in outputs if path.exists()}
        synced.add(inode)

    monkeypatch.setattr(os, "fsync", fsync)
    write(tmp_path / "out")
    with atomic_file(tmp_path / "file") as file:
        file.write(b"text")
    assert synced >= {path.stat().st_ino for path in outputs}


@pytest.mark.parametrize("dangling", [False, True])
def test_a_symlink_is_written_through(tmp_path, dangling):
    if not dangling:
        (tmp_path / "folder").mkdir()
        (tmp_path / "file").write_text("old")
    for name in "folder", "file":
        (tmp_path / f"{name}-link").symlink_to(name)
    write(tmp_path / "folder-link")
    with atomic_file(tmp_path / "file-link") as file:
        file.write(b"new")
    assert (contents(tmp_path / "folder"), (tmp_path / "file").read_text()) == (MODEL, "new")
    assert all((tmp_path / f"{name}-link").is_symlink() for name in ("folder", "file"))


def test_the_current_folder_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path())
    assert contents(Path()) == MODEL


@pytest.mark.parametrize(
    ("mount", "flag"),
    [
        ('mount -t tmpfs none "$1"; mkdir "$1/lost+found"', ""),
        ('touch "$1/weights" "$1/real"; mount --bind "$1/real" "$1/weights"', "force"),
    ],
    ids=["folder", "file"],
)
def test_a_mount_point_is_written(tmp_path, mount, flag):
    script = f'{mount}; "$2" -c "$3" "$1" {flag}; cat "$1/weights"'
    command = with_own_mounts(script, tmp_path, sys.executable, WRITE_MODEL)
    assert subprocess.check_output(command, text=True) == "from another process"


def test_what_is_not_a_regular_file_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe: it is not a regular file"), atomic_file(tmp_path / "pipe"):
        pass
    with pytest.raises(InputError, match="pipe is a file, not a folder"):
        require_empty(tmp_path / "pipe" / "out", force=True)
    fill(tmp_path, {"weights/notes": "mine"})
    with pytest.raises(InputError, match="weights is a folder"):
        write(tmp_path, force=True)
    assert contents(tmp_path) == {"weights/notes": "mine"}


def test_errors_name_the_output_and_not_its_draft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        pytest.raises(OSError, match=r"^cannot write no/a: No such file or directory$"),
        atomic_file(Path("no/a")),
    ):
        pass
    with pytest.raises(OSError, match=r"^cannot write out: No space$"), atomic_folder(Path("out")):
        raise OSError(errno.ENOSPC, "No space")
    with pytest.raises(ModelError, match=r"^cannot load out/a$"), atomic_folder(Path("out")) as draft:
        raise ModelError(f"cannot load {draft / 'a'}")
    with pytest.raises(BrokenPipeError), atomic_file(Path("a")):
        raise BrokenPipeError(errno.EPIPE, "of stdout, not of the file")
