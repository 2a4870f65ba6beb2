"""A 1×1 convolution, put in front of the network, for greyscale transforms that preprocessing cannot reproduce.

Our preprocessing converts to grey before it resizes, and gives one channel. A transform may convert after resizing or
in floats, which rounds differently, or it may repeat grey in three channels and normalise each separately.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike

_LUMA = (0.299, 0.587, 0.114)
"""The weights of red, green and blue in Pillow's and torchvision's conversion to grey."""


def grey_layer(inputs: int, outputs: int, mean: ArrayLike, std: ArrayLike) -> torch.nn.Conv2d:
    """From grey or RGB pixels in [0, 1] to normalised grey in each of `outputs` channels."""
    means, stds = np.broadcast_to(mean, outputs), np.broadcast_to(std, outputs)
    weight = np.outer(1 / stds, _LUMA if inputs == 3 else [1])[:, :, None, None]
    layer = torch.nn.Conv2d(inputs, outputs, 1, device="meta")  # "meta" leaves the random state alone
    layer.weight, layer.bias = (
        torch.nn.Parameter(torch.tensor(values, dtype=torch.float32, device="cpu"), requires_grad=False)
        for values in (weight, -means / stds)
    )
    return layer
