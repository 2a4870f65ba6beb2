import os

import pytest

from convserve.engine.cores import available_cores, available_memory


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "125000 50000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "12800000 100000"}, 64),
        (version_1("-1"), 64),
        (version_1("400000"), 4),
        (version_1("150000"), 2),
    ],
)
def test_the_containers_limit_is_rounded_up_and_bounded_by_the_node(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert available_cores(tmp_path) == cores


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_the_containers_memory_is_bounded_by_the_nodes(tmp_path, name):
    whole = available_memory(tmp_path)
    (tmp_path / "memory").mkdir()
    for limit, size in (("4096", 4096), ("max", whole), (str(2 * whole), whole)):
        (tmp_path / name).write_text(f"{limit}\n")
        assert available_memory(tmp_path) == size
