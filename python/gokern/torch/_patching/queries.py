"""Says what a model's modules compute, patched or not. None means that gokern cannot tell. Hooks are not looked at."""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch import fx, nn

from . import classes, fused
from .formulas import MLP, Activation, Layer, Product, Rotary
from .tracing import StandIn, Tracer, name_of


def formula_of(layer: nn.Module) -> Layer | None:
    """Return what a norm, an activation, a dense linear layer, a convolution or dense experts compute."""
    plan = None if classes.objection(layer) else classes.plan_layer(layer, True)
    return None if plan is None else plan.record.formula


def rotary_in(block: nn.Module) -> Rotary | None:
    """Return the form of the rotary embedding that an attention block's `forward` calls, if there is just one."""
    plan = None if classes.objection(block) else classes.plan_block(block, True, {})
    forms = set(plan.block.rotations) if plan and plan.block and not plan.block.unknown else set()
    return forms.pop() if len(forms) == 1 else None


def mlp_of(block: nn.Module) -> MLP | None:
    """Return how a block is made of linear layers, dense or quantised, and an activation, if it does nothing else."""
    tracer = Tracer()

    def call(name: str, x: fx.Proxy) -> fx.Proxy:
        idle = type(block._modules[name]) in (nn.Dropout, nn.Identity)
        return x if idle else tracer.create_proxy("call_module", name, (x,), {})

    parts = {name: functools.partial(call, name) for name, part in block._modules.items() if part is not None}
    nodes, x = [], tracer.symbol("input", torch.float32)
    with contextlib.suppress(Exception):  # it needs more than one tensor, or branches on it
        if not classes.objection(block):
            stand_in: Any = StandIn(block, parts | {"training": False}, {})
            nodes = tracer.run(classes.original_class(block).forward, stand_in, x)
    if not nodes or not all(node.users for node in nodes[:-1]):
        return None

    def linear(node: Any, of: Any = None) -> Any:
        part = block._modules[node.target] if getattr(node, "op", "") == "call_module" else None
        fits = part is not None and (classes.role(part, None) == "linear" or isinstance(formula_of(part), Product))
        return node.target if fits and of in (None, node.args[0]) else None

    def activation(node: Any) -> str | None:
        if not isinstance(node, fx.Node) or any(value not in (False, "none") for value in node.kwargs.values()):
            return None
        if node.op != "call_module":
            return fused.activation_of_function(node.target)
        formula = formula_of(block.get_submodule(name_of(node)))
        return formula.kind if isinstance(formula, Activation) else None

    last: Any = nodes[-1].args[0]
    if not (down := linear(last)):
        return None
    inner = last.args[0]
    if (kind := activation(inner)) and (up := linear(inner.args[0], x.node)):
        return MLP(None, up, down, kind)
    for left, right in (inner.args, inner.args[::-1]) if inner.target is operator.mul else ():
        if not (kind := activation(left)):
            continue
        if (gate := linear(left.args[0], x.node)) and (up := linear(right, x.node)):
            return MLP(gate, up, down, kind)
        if (whole := _halved(left.args[0], right)) and (both := linear(whole, x.node)):
            return MLP(both, both, down, kind, left.args[0].args[1] == 0)
    return None


def _halved(*halves: Any) -> Any:
    """Return the node of whose last axis two nodes are the halves."""
    if any(getattr(half, "target", None) is not operator.getitem for half in halves):
        return None
    (chunk, first), (other, second) = (half.args for half in halves)
    halving = name_of(chunk) == "chunk" and (*chunk.args[1:], *chunk.kwargs.values()) == (2, -1)
    return chunk.args[0] if halving and chunk is other and (first, second) in ((0, 1), (1, 0)) else None
