"""Lets a quantised model load the state dicts of the first release, which quantised other layers.

That left experts and subclasses of linear layers dense, and quantised routers. Rounding a state dict's weights as they
load would lose some of it, so the layers become what it has instead.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..._ops.quantized import quantize
from .._quantized_experts import QuantizedExperts
from .._quantized_linear import QuantizedLinear
from . import classes, quantizing
from .records import RECORD

_DENSE = "_gokern_dense"  # a quantised module's earlier class, its parameters' shapes, and its parts
_CODES = "weight.codes"
_ALWAYS_QUANTIZED = "torch.nn.modules.linear.Linear", "transformers.pytorch_utils.Conv1D"


def prepare(model: nn.Module, modules: Collection[nn.Module]) -> None:
    """Note what is needed of the unpatched modules of a model that are about to be quantised."""
    new = [each for each in modules if f"{type(each).__module__}.{type(each).__qualname__}" not in _ALWAYS_QUANTIZED]
    for module in new:
        shapes = {name: None if each is None else tuple(each.shape) for name, each in module._parameters.items()}
        vars(module)[_DENSE] = type(module), shapes, dict(module._modules)
    if new or (modules and quantizing._routers(model)):
        model.register_load_state_dict_pre_hook(follow_state_dict)  # type: ignore[no-untyped-call]


def follow_state_dict(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Run before any layer loads. Pickled models hold this function's name."""
    if not any(key.endswith(_CODES) for key in state):  # an unquantised model's is refused, as ever
        return
    routers, trains = quantizing._routers(model), all(each.requires_grad for each in model.parameters())
    modules: dict[str, Any] = dict(model.named_modules())
    record: Any = next((vars(each)[RECORD] for each in modules.values() if RECORD in vars(each)), None)
    for name, module in modules.items():
        own = f"{prefix}{name}." if name else prefix
        if _DENSE in vars(module) and type(module) in (QuantizedExperts, QuantizedLinear):
            shapes = vars(module)[_DENSE][1]
            if all(getattr(state.get(own + key), "shape", None) == shape for key, shape in shapes.items()):
                _become_dense(module, trains)
                for each in (*module.children(), module) if record else ():  # unless the model has been unpatched
                    if plan := classes.plan_layer(each, record.force):
                        classes.carry_out(each, plan)
        elif module in routers and classes.original_class(module) is nn.Linear and own + _CODES in state:
            weight = quantize(module.weight.detach(), bits=8)  # in case the saved one is refused
            classes.undo(module)
            del module.weight
            module.__class__ = QuantizedLinear
            module._hold(weight._packed, weight._order, weight._format)


def _become_dense(module: Any, trains: bool) -> None:
    """The weights are zeros until they have loaded."""
    kind, shapes, parts = vars(module)[_DENSE]
    held = (module.down if isinstance(module, QuantizedExperts) else module).weight
    parameters = {
        name: module._parameters[name]
        if name in module._parameters
        else nn.Parameter(torch.zeros(shape, dtype=held.dtype, device=held.device), trains)
        for name, shape in shapes.items()
    }
    for name in "_packed", "_order":
        module._buffers.pop(name, None)
    del vars(module)[_DENSE]
    module.__class__, module._parameters, module._modules = kind, parameters, dict(parts)
    module.train(module.training)
