"""The Helm chart's values: their defaults, and what the schema lets users set."""

import json
from pathlib import Path

import yaml

from tests.release.facts import assert_still_offered

CHART = Path(__file__).parents[2] / "deploy/chart"


def defaults(value, path):
    if isinstance(value, dict):
        yield f"{path}: object"
        for key, item in value.items():
            yield from defaults(item, f"{path}.{key}")
    else:
        yield f"{path} = {json.dumps(value)}"


def accepted(schema, path):
    for keyword in ("type", "enum"):
        choices = schema.get(keyword, [])
        yield from (
            f"{path} takes {choice!r}" for choice in (choices if isinstance(choices, list) else [choices])
        )
    for key, item in schema.get("properties", {}).items():
        yield from accepted(item, f"{path}.{key}")
    for keyword in ("items", "additionalProperties"):
        if isinstance(schema.get(keyword), dict):
            yield from accepted(schema[keyword], f"{path}[]")


def test_values_keep_their_types_and_defaults():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert_still_offered("chart", [*defaults(values, "values"), *accepted(schema, "values")])
