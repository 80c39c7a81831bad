"""Words for what a patched module runs on its present device and in its present type, or for why it runs torch."""

from torch import Tensor, nn

from .classes import Plan
from .formulas import Activation, Convolution, Experts, Norm, Product
from .layers import APPROXIMATIONS, is_depthwise
from .records import FLOATS, has_tensor_cores

_ON_TENSOR_CORES = "linear", "convolution", "moe", "attention", "mask"


def unusable(module: nn.Module) -> str:
    """Return why gokern cannot read a module's own weights, if it cannot."""
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or parameter.dtype not in FLOATS or parameter.is_sparse:
            return "its weights are not plain floats"
        if not (parameter.is_cuda or parameter.is_cpu):
            return f"its weights are on the {parameter.device.type} device"
    return ""


def _slower(work: str, weight: Tensor) -> str:
    if not weight.is_cuda:
        return "not on a GPU"
    if has_tensor_cores(weight) or not any(word in work for word in _ON_TENSOR_CORES):
        return ""
    return "tuned for Hopper alone" if weight.itemsize == 2 else "torch is faster in float32 and float64"


def describe(module: nn.Module, plan: Plan, weight: Tensor, is_fused: bool) -> tuple[str, str]:
    """Return what a module runs, or else "" and why. `weight` is its own or the model's."""
    formula, block, force = plan.record.formula, plan.block, plan.record.force
    if why := unusable(module):
        return "", why
    if isinstance(formula, Activation) and formula.kind not in APPROXIMATIONS and not is_fused:
        return "", "torch is as fast, with no product to fuse it into"
    if isinstance(formula, Convolution) and not (force or _slower("linear", weight) or is_depthwise(formula, weight)):
        return "", "cuDNN is as fast, except at depthwise filters"
    if block is not None:
        works, unknown = list(block.does), [f"{name} is not recognised" for name in block.unknown]
    elif isinstance(formula, Norm | Activation):
        works, unknown = [formula.kind], []
    elif isinstance(formula, Experts):
        if (chosen := vars(module)["config"]._experts_implementation) not in formula.implementations:
            return "", f"its implementation is {chosen!r}"
        works, unknown = ["moe"], []
    else:
        works, unknown = ["linear" if isinstance(formula, Product) else "convolution"], []
    if running := [work for work in works if force or not _slower(work, weight)]:
        return "; ".join([", ".join(running), *unknown]), ""
    return "", _slower(works[0], weight) if works else "; ".join(unknown)
