"""Finds out whether onnxruntime's uint8 × int8 kernels give wrong sums on this processor.

On x86 without VNNI they add each pair of products in 16 bits, with saturation and with no error. Its uint8 × uint8
kernels are exact everywhere, but slower, so they are used only where they are needed.
"""

from functools import cache

import numpy as np
import onnx.parser

from convserve.engine.cpu.onnx_model import OnnxModel
from convserve.engine.cpu.session import Session

LARGEST_SAFE_WEIGHT = 64
"""Two products of 255 and a weight of this size still fit in 16 bits."""

_DOT_PRODUCTS = """
<ir_version: 8, opset_import: ["": 13]>
probe (uint8[16, 64] x) => (int32[16, 16] sums) { sums = MatMulInteger(x, weight) }
"""


@cache
def int8_weights_saturate() -> bool:
    """Multiplies the largest activations by the largest weights, and checks the sums."""
    x, weight = np.full((16, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    session = Session(OnnxModel(onnx.parser.parse_model(_DOT_PRODUCTS), {"weight": weight}), threads=1)
    (sums,) = session.run(None, {"x": x})
    return not np.array_equal(sums, x.astype(np.int32) @ weight)
