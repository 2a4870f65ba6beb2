"""Damages files, from a seed. A reader must load what results, or refuse it with a ModelError."""

import copy
import os
import random

from convserve import ModelError
from convserve.models.formats.readers import read_checkpoint

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
ODD_INTEGERS = [-(2**31), -5, -1, 0, 1, 2, 3, 7, 2**31 - 1]
ODD_VALUES = [*ODD_INTEGERS, 10**30, 0.5, float("nan"), float("inf"), None, True, "", "x", [], [[]], [0], {}]


def damage_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 8)]
        case 2:
            data[at:at] = rng.randbytes(rng.randint(1, 8))
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def damage_tree(document, rng):
    """Drops or replaces one item of nested lists and dicts, which still parses and so reaches further."""

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    document = copy.deepcopy(document)
    node, key = rng.choice(list(places(document)))
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return document


def damage_message(message, rng):
    """The same for a protobuf message: drops a field or an item, or replaces an integer."""

    def places(node):
        for field, value in node.ListFields():
            yield node, field.name
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from places(child)

    message = copy.deepcopy(message)
    node, name = rng.choice(list(places(message)))
    value = getattr(node, name)
    if type(value) is int and not node.DESCRIPTOR.fields_by_name[name].enum_type:
        setattr(node, name, rng.choice(ODD_INTEGERS))
    elif not hasattr(value, "append"):
        node.ClearField(name)
    elif type(value[0]) is int and rng.random() < 0.7:
        value[rng.randrange(len(value))] = rng.choice(ODD_INTEGERS)
    else:
        del value[rng.randrange(len(value))]
    return message.SerializeToString()


def refusals(source, file, damage):
    """How many damaged versions of `file` make `source` be refused. Any other exception fails the test."""
    count = 0
    for seed in range(ROUNDS):
        file.write_bytes(damage(random.Random(seed)))
        try:
            read_checkpoint(source)
        except ModelError:
            count += 1
        except Exception as error:
            raise AssertionError(f"seed {seed} raised {error!r}") from error
    return count
