"""gokern's modules for PyTorch. Importing this also registers the operators `torch.ops.gokern.*`.

The functions of `gokern` differentiate and compile without it: they import it when they need to.
"""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("gokern.torch needs PyTorch: pip install torch", name="torch") from error

from .._runtime import _dynamo
from . import _compile_cache, _flops, _released_operators, _user_formulas, _user_kernels  # noqa: F401
from ._loading import from_pretrained
from ._modules import LayerNorm, Linear, RMSNorm
from ._patching import PatchSummary, patch, unpatch
from ._quantized_experts import QuantizedExperts
from ._quantized_experts import QuantizedStack as QuantizedStack
from ._quantized_linear import QuantizedLinear

__all__ = [
    "LayerNorm",
    "Linear",
    "PatchSummary",
    "QuantizedExperts",
    "QuantizedLinear",
    "RMSNorm",
    "from_pretrained",
    "patch",
    "unpatch",
]

_dynamo.hide()
_compile_cache.follow_the_build()
_flops.register()
