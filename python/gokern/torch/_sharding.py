"""Runs an operation on DTensors: each rank calls it on its own shards, and autograd follows as for any local call.

An operation's signature names its arrays' axes. Along each dimension of the mesh, a call is cut along one name, by
which its largest argument is already sharded. All else is gathered, so an operation is right even with no rule.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._call import _entry
from ._operation import Operation
from ._shapes import is_run, patterns

Axis = tuple[str, int]  # a name, and for a run of axes the place from its end

# The names along which a call may be cut, but for an axis that `dim` names. A result without one is a partial sum.
_CUTS = {
    "add mul saxpy astype gelu bias_gelu silu_mul gelu_mul rotary": ("...", "shape"),
    "softmax log_softmax cumsum sort blur1d": ("shape",),
    "layer_norm rms_norm add_layer_norm add_rms_norm": ("rows",),
    "linear": ("rows", "n", "k"),
    "matmul": ("...", "m", "n", "k"),
    "attention attention_varlen": ("batch", "heads"),
    "embedding": ("shape", "width"),
}
RULES = {operation: names for operations, names in _CUTS.items() for operation in operations.split()}


def _named(terms: Sequence[str], rank: int) -> list[Axis]:
    """Return the names of an array's axes. One that broadcasts may lack the first ones."""
    singles = [term for term in terms if not is_run(term)]
    if rank < len(singles):
        terms = singles = [term for term in singles if not term.endswith("?")] or singles
    axes = []
    for term in terms:
        name = term.strip("*?").replace("kv_heads", "heads")
        axes += [(name, place) for place in range(len(singles) - rank, 0)] if is_run(term) else [(name, 0)]
    return axes[len(axes) - rank :] if rank <= len(axes) else []


def _axes(operation: Operation, args: Sequence[Any]) -> tuple[dict[int, list[Axis]], Sequence[Sequence[str]]]:
    """Return the names of each DTensor's axes, by its place, and the results' patterns."""
    if operation.name not in RULES:
        return {}, ()
    inputs, outputs = patterns(operation.declared)
    places = [i for i, param in enumerate(operation.declared.params) if param.role in ("tensor", "operand")]
    given = [(i, terms) for i, (_, terms) in zip(places, inputs, strict=True) if isinstance(args[i], DTensor)]
    axes = {i: _named(terms, args[i].dim()) for i, terms in given}
    vectors = operation.name in ("linear", "matmul") and min(args[1].dim(), args[operation.name == "linear"].dim()) < 2
    fits = not vectors and all(len(axes[i]) == args[i].dim() for i in axes)
    return (axes, [terms for _, terms in outputs]) if fits else ({}, ())


def _choose(operation: Operation, args: Sequence[Any], axes: dict[int, list[Axis]], mesh: Any) -> list[Any]:
    """Return, for each dimension of the mesh, the axis that it cuts and that axis's length, or None."""
    named, cuts = dict(zip(operation.names, args, strict=True)), list[Any]()
    for along in range(mesh.ndim):
        cuts.append(None)
        for i in sorted(axes, key=lambda i: -args[i].numel()):
            placement = args[i].placements[along]
            if type(placement) is not Shard:
                continue
            axis, length = axes[i][placement.dim], args[i].size(placement.dim)
            lengths = {args[j].size(names.index(axis)) for j, names in axes.items() if axis in names}
            if axis[0] not in RULES[operation.name] or (axis[0] == "k" and named.get("activation") is not None):
                continue
            if "dim" in named and (named["dim"] - placement.dim) % args[i].dim() == 0:
                continue
            if axis[0] == "heads":  # a group of query heads stays with its keys
                parts = math.prod(
                    mesh.size(each) for each, cut in enumerate(cuts) if each == along or (cut and cut[0] == axis)
                )
                fits, length = named["k"].size(1) % parts == 0, named["q"].size(1)
            else:  # lengths that do not fit are refused as the caller gave them
                fits = length > 1 and lengths <= {length, 1}
            if fits:
                cuts[-1] = axis, length
                break
    return cuts


def _local(x: Any, names: Sequence[Axis], cuts: Sequence[Any]) -> Any:
    """Return this rank's part. One that each rank uses whole, in a call that is cut, gets a partial gradient."""
    places = [names.index(cut[0]) if cut and cut[0] in names else None for cut in cuts]
    placements = [Replicate() if place is None or x.size(place) == 1 else Shard(place) for place in places]
    gradients = [Partial() if cut and each.is_replicate() else each for cut, each in zip(cuts, placements, strict=True)]
    if tuple(placements) != x.placements:
        x = x.redistribute(placements=placements)
    return x.to_local(grad_placements=gradients)


def _whole(local: Tensor, names: Sequence[Axis], cuts: Sequence[Any], mesh: Any) -> Any:
    shape, placements = list(local.shape), list[Any]()
    for cut in cuts:
        if cut and cut[0] in names:
            shape[names.index(cut[0])] = cut[1]
        placements.append(Replicate() if not cut else Shard(names.index(cut[0])) if cut[0] in names else Partial())
    like = torch.empty_permuted(shape, local.dim_order(), device="meta")
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())


def _is_shared(name: str, x: Tensor) -> bool:
    """Return whether each rank may use a plain tensor as it is: a number, or dropout's seed."""
    return name == "seed" or not (x.dim() or x.requires_grad)


def _own_seed(seed: Tensor, cuts: Sequence[Any], mesh: Any) -> Tensor:
    """Return dropout's seed: one for the ranks that hold the same part, and another for each other part."""
    firsts = DTensor.from_local(seed, mesh, [Replicate()] * mesh.ndim, run_check=True)  # the check is a broadcast
    part = 0
    for along, cut in enumerate(cuts):
        part = part * mesh.size(along) + (mesh.get_local_rank(along) if cut else 0)
    return torch.add(firsts.to_local(), part)


def call(operation: Operation, device: Any, variant: Any, args: Sequence[Any]) -> Any:
    mesh = next(arg.device_mesh for arg in args if isinstance(arg, DTensor))
    for param, arg in zip(operation.declared.params, args, strict=True):
        if isinstance(arg, DTensor) and arg.device_mesh != mesh:
            raise ValueError(f"{operation.name}: {param.shown} is on {arg.device_mesh}, but must be on {mesh}")
        if isinstance(arg, Tensor) and not isinstance(arg, DTensor) and not _is_shared(param.name, arg):
            raise TypeError(f"{operation.name}: {param.shown} is a plain tensor, but must be a DTensor beside others")
    axes, outputs = _axes(operation, args)
    cuts, values, addends = _choose(operation, args, axes, mesh), list(args), list[Any]()
    if operation.name == "linear" and any(cut and cut[0][0] == "k" for cut in cuts):  # each is added once
        for place in map(operation.names.index, ("bias", "residual")):
            addends, values[place] = [*addends, values[place]], None
    values = [_local(x, axes.get(i, ()), cuts) if isinstance(x, DTensor) else x for i, x in enumerate(values)]
    if "seed" in operation.names and values[place := operation.names.index("seed")] is not None:
        values[place] = _own_seed(values[place], cuts, mesh)
    found = _entry.call(operation.name, None, device, variant, *values)
    results = [
        _whole(local, _named(outputs[i], local.dim()) if outputs else (), cuts, mesh)
        for i, local in enumerate(found if isinstance(found, tuple) else (found,))
    ]
    for addend in addends:
        if addend is not None:
            results[0] = _entry.call("add", None, device, None, results[0], addend)
    return tuple(results) if isinstance(found, tuple) else results[0]
