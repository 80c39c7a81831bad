"""Decides what a module becomes, and exchanges its class for a subclass that runs that."""

import functools
import types
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._quantized_linear import QuantizedLinear
from . import blocks, experts, layers, recognition, source
from .formulas import Activation, Experts, Layer, Norm, Product
from .records import ORIGINAL as ORIGINAL
from .records import RECORD, Premises, Record, hold
from .records import original_class as original_class

_FORCE = "_gokern_force"  # all that a pickle keeps of a record


@dataclass(frozen=True)
class Plan:
    """What a module is to become."""

    kind: type[nn.Module]
    record: Record
    block: blocks.Rewritten | None = None


def objection(module: nn.Module) -> str:
    """Return why a module must be left, whatever it computes."""
    kind = original_class(module)
    if kind.__module__ == "gokern.torch":
        return "gokern's already"
    if "forward" in vars(module):
        return "its forward has been wrapped"
    if getattr(kind, "forward", None) is not nn.Module.forward and not source.is_own_forward(kind):
        return "its forward has been replaced"
    return "its class has been extended since it was patched" if hasattr(kind, ORIGINAL) else ""


def plan_layer(module: nn.Module, force: bool) -> Plan | None:
    kind: Any = original_class(module)
    if (found := recognition.recognise(module, kind) or experts.recognise(module, kind)) is None:
        return None
    formula, premises = found
    sort, run = ("experts", experts.run) if isinstance(formula, Experts) else ("layer", layers.runner(formula))
    patched = _patched_class(kind, kind.forward, sort)
    return Plan(patched, Record(force, premises, patched.forward, run, formula))


def plan_block(
    module: nn.Module, force: bool, roles: dict[nn.Module, str], skipped: Container[nn.Module] = ()
) -> Plan | None:
    kind: Any = original_class(module)
    forward = kind.forward
    if forward is nn.Module.forward or (block := blocks.rewrite(forward, blocks.roles(module, roles, skipped))) is None:
        return None
    patched, premises = _patched_class(kind, forward, "block"), Premises(((kind, "forward", forward),))
    return Plan(
        patched, Record(force, premises, patched.forward, block.run, None, block.adding, block.adds_to_first), block
    )


def role(module: nn.Module, record: Record | None) -> str:
    """Return what a part is to the block that holds it. One with a `__call__` of its own is always called."""
    if type(module) is QuantizedLinear:
        return "linear"
    if record is None or type(module).__call__ is not nn.Module.__call__:
        return ""
    if record.adding is not None:
        return "adds to first" if record.adds_to_first else "adds"
    formula: Layer | None = record.formula
    if isinstance(formula, Norm):
        return formula.kind
    return "linear" if isinstance(formula, Product) else "activation" if isinstance(formula, Activation) else ""


def carry_out(module: nn.Module, plan: Plan) -> None:
    vars(module)[RECORD], module.__class__ = plan.record, plan.kind


def undo(module: nn.Module) -> None:
    """With no record, even a class that has to stay runs the original `forward`."""
    if original_class(module) is not type(module):
        module.__class__ = original_class(module)
    for name in RECORD, ORIGINAL:
        vars(module).pop(name, None)


def _forward(kind: type[nn.Module], sort: str) -> Any:
    def of_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A layer with parts has gained a parametrisation, which must compute its weight just once."""
        record = self.__dict__.get(RECORD)
        if record is not None and len(args) == 1 and not (kwargs or self._modules) and hold(record.premises, self):
            result = record.run(self, record, args[0])
            if result is not None:
                return result
        return kind.forward(self, *args, **kwargs)

    def of_experts(self: Any, *args: Any, **kwargs: Any) -> Any:
        record = self.__dict__.get(RECORD)
        if record is not None and len(args) == 3 and not kwargs and hold(record.premises, self):
            result = record.run(self, record, *args)
            if result is not None:
                return result
        return kind.forward(self, *args, **kwargs)

    def of_block(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        record = self.__dict__.get(RECORD)
        if record is not None and hold(record.premises, self):
            return record.run(self, *args, **kwargs)
        return kind.forward(self, *args, **kwargs)

    forward = {"layer": of_layer, "experts": of_experts, "block": of_block}[sort]
    # torch.compile counts its compilations by code object, and gives up after a few.
    forward.__code__ = forward.__code__.replace(co_name="forward")
    return forward


@functools.cache
def _patched_class(kind: Any, original: Callable[..., Any], sort: str) -> type[nn.Module]:
    """Return a subclass with the same names and signature, by which tools find a model's blocks and arguments."""
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": functools.wraps(original)(_forward(kind, sort)), ORIGINAL: kind}
    members |= {"__reduce_ex__": pickled}
    return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))


def pickled(module: Any, protocol: Any) -> Any:
    if ORIGINAL not in vars(type(module)):  # a further subclass, which a copy must keep
        return object.__reduce_ex__(module, protocol)
    state = dict(module.__getstate__())
    record = state.pop(RECORD, None)
    return blank, (getattr(module, ORIGINAL),), state | {_FORCE: None if record is None else record.force}


def blank(kind: Any) -> nn.Module:
    """Return an empty module, which is patched afresh as pickle fills it. Pickled models hold this function's name."""
    return object.__new__(_blank_class(kind))


blank.__module__ = "gokern.torch._patching"


@functools.cache
def _blank_class(kind: Any) -> type[nn.Module]:
    def fill(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = kind
        module.__setstate__({name: value for name, value in state.items() if name not in (_FORCE, ORIGINAL)})
        force = state.get(_FORCE, True)  # the first release ran all that it had patched on gokern
        if force is None or objection(module):
            return
        roles = {part: role(part, vars(part).get(RECORD)) for part in module.children()}
        if plan := plan_layer(module, force) or plan_block(module, force, roles):
            carry_out(module, plan)

    members = {"__module__": kind.__module__, "__setstate__": fill}
    return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))
