"""Reads the manual's pages."""

import re
from typing import NamedTuple

from tests.service.servers import ROOT

GUIDE = sorted((ROOT / "docs/guide").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str


def blocks(page):
    return [Block(*match) for match in _BLOCK.findall(page.read_text("utf-8"))]


def prose(page):
    return _BLOCK.sub("", page.read_text("utf-8"))


def shell_lines(page):
    return [line for block in blocks(page) if block.language == "sh" for line in block.code.splitlines()]
