"""Whether a quantised weight will be slower than a dense one, which only the planner knows."""

import numpy as np

from ..._arrays._frameworks import describe
from ..._call._dispatch import PlanOnly
from ..._runtime import _dtypes
from . import quantized_linear
from .parts import placed
from .weight import QuantizedWeight


def why_slower(q: QuantizedWeight) -> str | None:
    """Return why a product with it, on its device and in its type, is slower than a dense one, or None."""
    if str(q.device) == "meta":
        return None
    if str(q.device) == "cpu":
        return "the CPU decodes each weight at every call"
    dtype = _dtypes.as_numpy(_dtypes.CODES[q._format.dtype])
    x = placed(np.zeros(q.shape[-1], dtype), describe(q._packed, "quantized_linear", "q"))
    try:
        quantized_linear(x, q, device=PlanOnly(None, False), variant="mma")
    except ValueError as refusal:
        why = str(refusal).rpartition('"mma" ')[2]
        return f"beyond a few rows each weight is dequantised at every call, since the tensor cores' kernel {why}"
    return None
