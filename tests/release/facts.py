"""Describes values as lines of text, and compares those with the lines that the release gave."""

import os
from pathlib import Path

OFFERED = Path(__file__).with_name("offered")


def assert_still_offered(topic, facts):
    path, facts = OFFERED / f"{topic}.txt", set(facts)
    if os.environ.get("RECORD_RELEASE"):
        path.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
    released = path.read_text().splitlines()
    assert released
    gone = [fact for fact in released if fact not in facts]
    assert not gone, "\n".join(["the release offered these, which are gone or changed:", *gone])


def json_types(value, path):
    """The type of every field of a parsed JSON document."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from json_types(item, f"{path}.{key}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from json_types(item, f"{path}[]")
    else:
        yield f"{path}: {type(value).__name__}"
