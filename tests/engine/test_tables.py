import subprocess
import sys

from convserve.engine.reports.tables import table


def test_names_stay_text():
    names = ["1e3", "007", "a\nb", "\x1b[2J", "层"]
    lines = table([{"Layer": name} for name in names], numbers=()).splitlines()
    assert lines == ["Layer", "1e3", "007", r"'a\nb'", r"'\x1b[2J'", "层"]


def test_numbers_align_right_and_empty_columns_are_left_out():
    rows = [{"ms": "1.500", "Kernel": "", "Layer": "a"}, {"ms": "10.000", "Kernel": "", "Layer": "b"}]
    assert table(rows, numbers=["ms"]).splitlines() == ["    ms  Layer", " 1.500  a", "10.000  b"]
    assert table([], numbers=["ms"], style="rst") == ""


def test_models_load_without_the_table_library():
    code = "import sys; sys.modules['tabulate'] = None; import convserve.models.model"
    subprocess.run([sys.executable, "-c", code], check=True)
