"""Recognises the modules of transformers' experts interface by what they compute, and runs them by `moe`.

The trace of the gate must hold only smooth operations and one limit. `moe` must then give the results of a miniature
of the module, under each of the interface's implementations that it is to stand in for.
"""

import functools
import itertools
import math
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._arrays._frameworks import autocast
from ..._ops.experts import moe
from .._quantized_experts import QuantizedExperts
from . import recognition, source
from .formulas import Activation, Experts
from .recognition import Dice, Subject, trying
from .records import PLAIN, Premises, attribute, bypassable, has_tensor_cores, original_class, suits
from .tracing import StandIn, Tracer, is_smooth, name_of

WEIGHTS, BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_REGISTERED = "grouped_mm", "batched_mm"  # any other has been chosen for kernels of its own
_ACTIVATIONS: dict[str, Any] = {"silu": nn.functional.silu, "gelu": nn.functional.gelu, "relu": nn.functional.relu}
_ACTIVATIONS["gelu_tanh"] = functools.partial(nn.functional.gelu, approximate="tanh")
_TOKENS, _HIDDEN, _INNER = 5, 16, 8


def _interface() -> Any:
    return getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)


def count_in(module: nn.Module) -> int | None:
    """Return how many experts a module has, if it is of the interface or quantised."""
    own = vars(module)
    return own.get("num_experts") if "has_gate" in own or isinstance(module, QuantizedExperts) else None


def recognise(module: Any, kind: Any) -> tuple[Experts, Premises] | None:
    """Return what a module computes with the `forward` of the class `kind`, and what that rests on."""
    own, parts = vars(module), module._modules
    if not own.get("has_gate") or _interface() is None or not source.is_own_forward(kind):
        return None
    shapes = Subject(module, kind).shapes
    if module._buffers or set(parts) - {"act_fn"} or set(shapes) not in ({*WEIGHTS}, {*WEIGHTS, *BIASES}):
        return None
    if any(len(shapes[name]) != 3 or shapes[name][0] != own.get("num_experts") for name in WEIGHTS):
        return None
    part = parts.get("act_fn")
    found = None if part is None else recognition.recognise(part, original_class(part))
    activation = found[0].kind if found and isinstance(found[0], Activation) else None
    if part is not None and activation is None:
        return None
    registered = {name: _interface().get(name) for name in _REGISTERED}
    key = *shapes, own["num_experts"], activation, *registered.values()
    known: Any = recognition.remembered(Subject(module, kind), key, functools.partial(_formula, activation))
    if known is None:
        return None
    formula, premises = known
    functions = *premises.functions, *((_reader(name), function) for name, function in registered.items())
    return formula, Premises(premises.methods, premises.settings, functions)


def _reader(name: str) -> Any:
    interface = _interface()
    return lambda: interface[name]


def _formula(part: str | None, subject: Subject) -> Experts | None:
    """`part` is the activation of the module's `act_fn`, if that is a module."""
    given: dict[str, Any] = {} if part is None else {"act_fn": _ACTIVATIONS[part]}
    nodes, tracer = [], Tracer()
    with trying():
        traced = StandIn(subject.module, {} if part is None else {"act_fn": nn.functional.silu}, subject.read)
        nodes = tracer.run(traced._apply_gate, tracer.symbol("input", torch.float32))
    clamps = [node for node in nodes if name_of(node) == "clamp"]
    limits = {abs(bound) for bound in _numbers(clamps)} - {math.inf}
    if not nodes or len(limits) > 1 or 0 in limits or not is_smooth(node for node in nodes if node not in clamps):
        return None
    limit, dice = float(limits.pop()) if limits else None, Dice()
    count, transposed = subject.shapes[WEIGHTS[0]][0], bool(StandIn(subject.module, {}, subject.read).is_transposed)
    weights = dict(zip(WEIGHTS, (dice(count, 2 * _INNER, _HIDDEN) / 4, dice(count, _HIDDEN, _INNER)), strict=True))
    if BIASES[0] in subject.shapes:
        weights |= {name: dice(*weights[of].shape[:2]) for name, of in zip(BIASES, WEIGHTS, strict=True)}
    weights = {name: each.mT.contiguous() if transposed and name in WEIGHTS else each for name, each in weights.items()}
    x = (
        dice(_TOKENS, _HIDDEN)
        * torch.linspace(0.5, 3 * (limit or 4), _TOKENS, dtype=torch.float32, device="cpu")[:, None]
    )
    shares, chosen = dice(_TOKENS, count).topk(min(count, 2))

    def theirs(implementation: str, training: bool) -> Any:
        settings = {"config": SimpleNamespace(_experts_implementation=implementation), "training": training}
        with trying(), torch.random.fork_rng([]), torch.device("cpu"):
            stand_in = StandIn(subject.module, given | weights | settings, subject.read)
            return subject.forward(stand_in, x.clone(), chosen.clone(), shares.clone())

    results = {name: [theirs(name, False), theirs(name, True)] for name in ("eager", *_REGISTERED)}
    gates = [(kind, 1.0) for kind in _ACTIVATIONS] + [("swiglu_oai", float(alpha)) for alpha in _numbers(nodes)]
    for (activation, alpha), interleaved in itertools.product(gates, (False, True)):
        form = functools.partial(Experts, activation, interleaved, alpha, limit, transposed, len(weights) > 2, part)
        ours = _mix(form(()), x, chosen, shares, *map(weights.get, WEIGHTS + BIASES))
        agreeing = tuple(name for name, both in results.items() if all(_agree(ours, each) for each in both))
        if "eager" in agreeing and len(agreeing) > 1:
            return form((None, *agreeing))
    return None


def _numbers(nodes: list[fx.Node]) -> set[float]:
    return {value for node in nodes for value in (*node.args, *node.kwargs.values()) if type(value) in (int, float)}  # type: ignore[misc]


def _agree(ours: Tensor, theirs: Any) -> bool:
    if not isinstance(theirs, Tensor) or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    return bool(((ours - theirs).abs() <= 1e-5 * ours.abs().amax(1, keepdim=True)).all())


def _mix(formula: Experts, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Any, down: Any, *biases: Any) -> Any:
    if formula.transposed:
        gate_up, down = gate_up.mT, down.mT
    return moe(
        x,
        gate_up,
        down,
        chosen,
        shares,
        *biases,
        activation=formula.activation,
        interleaved=formula.interleaved,
        alpha=formula.alpha,
        limit=formula.limit,
    )


def is_as_recognised(module: Any, formula: Experts) -> bool:
    """Return whether what no premise covers still holds: the module's parts, and its implementation."""
    if module.config._experts_implementation not in formula.implementations:
        return False
    if len(module._modules) != (formula.part is not None):  # a parametrisation is one more
        return False
    if formula.part is None:
        return True
    record = bypassable(module._modules.get("act_fn"))
    return record is not None and type(record.formula) is Activation and record.formula.kind == formula.part


def run(module: Any, record: Any, x: Any, chosen: Any, shares: Any) -> Any:
    """Return the experts' result, or None where their own `forward` must."""
    formula, force = record.formula, record.force
    if not (suits(x, force) and suits(shares, force) and type(chosen) in PLAIN and is_as_recognised(module, formula)):
        return None
    weights = [attribute(module, name) for name in (WEIGHTS + BIASES if formula.biased else WEIGHTS)]
    for weight in weights:
        if type(weight) not in PLAIN or not (weight.dtype == x.dtype or autocast.may_be_on()):
            return None
    if x.dim() != 2 or weights[0].size(0) != module.num_experts or not (force or has_tensor_cores(weights[0])):
        return None
    return _mix(formula, x, chosen, shares, *weights).to(x.dtype)
