"""Puts right-to-left text, such as Arabic or Hebrew, into the order in which it is typed and stored.

A recogniser reads from left to right, so it gives such text backwards, except for numbers and Latin words within it.
This undoes the usual cases of Unicode's bidirectional algorithm.
"""

import re
from unicodedata import bidirectional

_KINDS = {"L": "L", "R": "R", "AL": "R", "EN": "D", "AN": "D", "CS": "S", "ES": "S", "ET": "U", "NSM": "M"}
"""A letter for each bidirectional class: Left-to-right, Right-to-left, Digit, Separator, Unit (such as %) and Mark."""
_FORWARD_RUN = re.compile(r"D*L(?:[^R]*[LD])?M*U*|D+(?:SD+)*U*")
_BACKWARD_RUN = re.compile(r"M*R(?:[^L]*R)?M*")
_MIRRORED = str.maketrans("()[]{}<>«»", ")(][}{><»«")


def logical_order(text: str) -> str:
    """A line's characters, given from left to right. The line runs the way that most of its letters do."""
    kinds = "".join(_KINDS.get(bidirectional(character), " ") for character in text)
    if "R" not in kinds:
        return text
    if kinds.count("R") >= kinds.count("L"):
        return _from_the_right(text, kinds)
    characters = list(text)
    for run in _BACKWARD_RUN.finditer(kinds):
        characters[run.start() : run.end()] = _from_the_right(text[run.start() : run.end()], run[0])
    return "".join(characters)


def _from_the_right(text: str, kinds: str) -> str:
    characters = list(text.translate(_MIRRORED))
    for run in _FORWARD_RUN.finditer(kinds):  # reversed twice, so they keep their order
        characters[run.start() : run.end()] = text[run.start() : run.end()][::-1]
    return "".join(reversed(characters))
