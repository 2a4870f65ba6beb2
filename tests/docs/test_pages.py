"""The manual's links lead somewhere, and what it quotes from the code is current."""

import inspect
import re
import shlex

import pytest

import convserve
from convserve.service.cli.arguments import parse
from convserve.service.front_end.prediction import predict
from docs import generate
from tests.docs.manual import GUIDE, PAGES, blocks, prose, shell_lines
from tests.service.servers import ROOT


def links(page):
    """The file and the anchor of each link that stays within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {file for file, _ in links(page) if file in PAGES} - set(reached)
    assert set(reached) == set(PAGES)


def test_every_source_file_that_the_manual_names_exists():
    folders = "engine", "models", "service", "tests", "benchmarks"
    files = "\n".join(path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.*")) + "\n"
    named = {name for page in PAGES for name in re.findall(r"`([\w/]+\.(?:py|c|cu|cuh|proto))`", prose(page))}
    not_ours = {"NAME.py", "NAME.cu", "train.py", "references/classification/train.py", "models.py"}
    assert {name for name in named - not_ours if f"/{name}\n" not in files} == set()


def test_every_convserve_command_parses():
    commands = [
        shlex.split(command, comments=True)
        for page in PAGES
        for line in shell_lines(page)
        for command in re.findall(r"(?:^|&& |=\S+ |-m )convserve ([^>&|]*)", line)
    ]
    assert len(commands) > 30
    for command in commands:
        assert parse(command).run  # a bad one exits, with the reason


def test_the_guide_stays_within_5000_words():
    assert sum(len(page.read_text("utf-8").split()) for page in GUIDE) <= 5000


@pytest.mark.parametrize("path", generate.pages(), ids=lambda path: path.name)
def test_the_generated_reference_is_current(path):
    assert path.read_text("utf-8") == generate.pages()[path], "run `make reference`"


def test_the_internals_start_with_the_code_of_a_prediction():
    assert blocks(ROOT / "docs/internals/README.md")[0].code == inspect.getsource(predict)


def test_the_python_page_has_every_member_of_a_model_and_every_argument_of_load():
    names = {name for name in dir(convserve.Model) if not name.startswith("_")}
    names |= inspect.signature(convserve.load).parameters.keys()
    assert names <= set(re.findall(r"(?m)^\| `(\w+)", prose(ROOT / "docs/reference/python.md")))
