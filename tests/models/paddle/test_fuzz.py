import json
from functools import partial

import pytest

from convserve.models.formats.paddle.binary import ProgramMessage
from tests.models.fuzzing import damage_bytes, damage_message, damage_tree, refusals

each_network = pytest.mark.parametrize("name", ["activations", "windows", "shapes"])


def test_damaged_bytes_in_a_program(zoo):
    (file,) = [*zoo.glob("shapes/*.json"), *zoo.glob("shapes/*.pdmodel")]
    assert refusals(file, file, partial(damage_bytes, file.read_bytes()))


@pytest.mark.parametrize("zoo", ["pdmodel"], indirect=True)
def test_damaged_bytes_in_weights(zoo):
    file = zoo / "activations" / "inference.pdiparams"  # mostly headers
    assert refusals(file, file, partial(damage_bytes, file.read_bytes()))


@each_network
@pytest.mark.parametrize("zoo", ["json"], indirect=True)
def test_damaged_structure_in_json(zoo, name):
    file = zoo / name / "inference.json"
    document = json.loads(file.read_bytes())
    for op in document["program"]["regions"][0]["blocks"][0][
        "ops"
    ]:  # so that the damage falls on what we read
        del op["OA"]
        for result in op["O"] if op["#"] != "p" else ():
            del result["TT"]
    assert refusals(file, file, lambda rng: json.dumps(damage_tree(document, rng)).encode())


@each_network
@pytest.mark.parametrize("zoo", ["pdmodel"], indirect=True)
def test_damaged_structure_in_pdmodel(zoo, name):
    file = zoo / name / "inference.pdmodel"
    assert refusals(file, file, partial(damage_message, ProgramMessage.FromString(file.read_bytes())))
