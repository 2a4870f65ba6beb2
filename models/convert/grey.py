"""A first layer for the grey transforms that preprocessing alone cannot reproduce.

Preprocessing makes grey before it resizes, and then has one channel. A transform may make it afterwards or from floats,
which rounds otherwise, or repeat it in three channels that it normalises apart.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike

_LUMA = (0.299, 0.587, 0.114)
"""The shares of red, green and blue in Pillow's grey, and in torchvision's."""


def grey_layer(inputs: int, outputs: int, mean: ArrayLike, std: ArrayLike) -> torch.nn.Conv2d:
    """From grey or RGB pixels in [0, 1] to normalised grey in each of `outputs` channels."""
    means, stds = np.broadcast_to(mean, outputs), np.broadcast_to(std, outputs)
    weight = np.outer(1 / stds, _LUMA if inputs == 3 else [1])[:, :, None, None]
    layer = torch.nn.Conv2d(inputs, outputs, 1, device="meta")  # which draws no random numbers
    layer.weight, layer.bias = (
        torch.nn.Parameter(torch.tensor(values, dtype=torch.float32, device="cpu"), requires_grad=False)
        for values in (weight, -means / stds)
    )
    return layer
