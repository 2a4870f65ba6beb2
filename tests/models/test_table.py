import re
from itertools import product
from pathlib import Path

from convserve.models.families.table import ARCHITECTURES


def test_the_manual_lists_exactly_the_architectures_that_load():
    manual = (Path(__file__).parents[2] / "docs/reference/formats.md").read_text("utf-8")
    table = manual.partition("| Family | Names |")[2].partition("\n\n")[0]
    listed = [
        "".join(parts)
        for pattern in re.findall("`(.*?)`", table)
        for parts in product(*(part.split(",") for part in re.split("[{}]", pattern)))
    ]
    assert sorted(listed) == sorted(ARCHITECTURES)
