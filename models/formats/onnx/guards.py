"""Removes the NaN guard that torch's exporters put after the softmax of scaled dot-product attention.

The guard turns NaN into zero, for a query whose keys are all masked. But we report an overflow by letting NaN reach
the output, so the guard must go. An image with such a query then fails instead.
"""

from collections.abc import Sequence
from dataclasses import replace

from convserve.models.formats.importer.program import OpCall


def without_nan_guards(calls: Sequence[OpCall]) -> list[OpCall]:
    """Replaces each Where(IsNaN(x), anything, x) with an Identity, where x is a softmax's output."""
    softmaxes = {name for call in calls if call.type == "Softmax" for name in call.outputs}
    tested = {
        name: call.inputs[0]
        for call in calls
        if call.type == "IsNaN" and softmaxes.intersection(call.inputs[:1])
        for name in call.outputs
    }
    calls = [
        replace(call, type="Identity", inputs=call.inputs[2:])
        if call.type == "Where" and len(call.inputs) == 3 and tested.get(call.inputs[0]) == call.inputs[2]
        else call
        for call in calls
    ]
    unread = tested.keys() - {name for call in calls for name in call.inputs}
    return [call for call in calls if not unread.intersection(call.outputs)]
