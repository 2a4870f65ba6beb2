"""Parses Paddle 3's inference.json, in which every tensor is assigned once and known by a number."""

import json
from pathlib import Path
from typing import Any

from convserve.engine.errors import require
from convserve.models.formats.importer.program import Program
from convserve.models.formats.paddle.binary import read_parameters
from convserve.models.formats.paddle.calls import Calls, declared_input

_VARIADIC = ("concat", "stack", "add_n")
_TYPES = {"0.t_f32": "float32"}
_BOOKKEEPING = ("struct_name", "place", "stop_gradient", "op_role", "chunk_id", "op_callstack", "origin_id")


def parse(path: Path, weights: Path) -> Program:
    document = json.loads(path.read_bytes())
    json.dumps(document, ensure_ascii=False).encode()  # raises for a name that no reply could carry
    require(isinstance(document, dict) and "base_code" in document, f"{path.name} is not a Paddle program")
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]

    declared = {op["A"][-1]: op["O"] for op in ops if op["#"] == "p"}
    shapes = {name: tuple(result["TT"]["D"][1]) for name, result in declared.items()}
    calls = Calls(read_parameters(weights, shapes), {_tensor(each): name for name, each in declared.items()})

    # A list of tensors is a value of its own, which builtin ops make and take apart.
    lists = {_tensor(op["O"][0]): list(map(_tensor, op["I"])) for op in ops if op["#"] == "0.combine"}
    parts = {_tensor(op["I"][0]): list(map(_tensor, op["O"])) for op in ops if op["#"] == "0.split"}

    inputs, outputs = [], {}
    for op in ops:
        if op["#"] in ("p", "0.combine", "0.split"):
            continue
        kind = op["#"].removeprefix("1.").removesuffix("_")  # the dialect's prefix and the in-place suffix
        attributes = {each["N"]: _value(each["AT"]) for each in op["A"] if each["N"] not in _BOOKKEEPING}
        if kind == "mish" and "lambda" in attributes:  # a keyword in Python
            attributes["threshold"] = attributes.pop("lambda")
        operands, results = list(map(_tensor, op["I"])), list(map(_tensor, op["O"]))
        if kind == "data":
            inputs.append(
                declared_input(str(attributes["name"]), results[0], attributes["dtype"], attributes["shape"])
            )
        elif kind == "feed":  # in a program that was translated from a .pdmodel
            dtype, shape = op["O"][0]["TT"]["D"][:2]
            inputs.append(
                declared_input(str(attributes["name"]), results[0], _TYPES.get(dtype["#"], dtype["#"]), shape)
            )
        elif kind == "fetch":
            outputs[attributes["col"]] = str(attributes["name"]), operands[0]
        else:
            if kind in _VARIADIC:
                operands = [*operands[1:], *lists.get(operands[0], operands[:1])]
            operands = [calls.sizes(lists[x]) if x in lists else x for x in operands]
            calls.add(kind, operands, [part for x in results for part in parts.get(x, [x])], attributes)
    return calls.program(inputs, outputs)


def _tensor(reference: dict[str, Any]) -> str:
    """The name of a numbered tensor, or "" for number 0, which marks an omitted input."""
    return f"%{reference['%']}" if reference["%"] else ""


def _value(attribute: dict[str, Any]) -> Any:
    if "VD" in attribute:  # JSON has no infinity
        return float(attribute["VD"])
    if attribute["#"] == "0.a_array":
        return [_value(item) for item in attribute["D"]]
    return attribute["D"][1] if attribute["#"] == "1.a_scalar" else attribute.get("D")
