"""Rewrites the `forward` of a module that has parts, or that calls attention."""

import ast
import functools
import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from . import attention, fused, masks, peepholes, source
from .dataflow import Flow, stores, target_of
from .formulas import Rotary
from .peepholes import FUSED, Block, dotted, load
from .recognition import function_in, rotary_of, takes_angles
from .records import Premises
from .tracing import globals_of

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_UNFOLLOWED = ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal


@dataclass(frozen=True)
class Rewritten:
    run: Callable[..., Any]
    does: tuple[str, ...]
    activations: frozenset[str]  # the parts that it fuses, by name
    rotations: tuple[Rotary, ...]
    unknown: tuple[str, ...]  # the functions of angles that it still calls
    adding: Callable[..., Any] | None
    adds_to_first: bool


def _value(function: Any, path: str) -> Any:
    """Return a global of a function, or an attribute of a Python module that is one."""
    name, *attributes = path.split(".")
    code = function.__code__
    value = None if name in code.co_varnames + code.co_cellvars + code.co_freevars else function.__globals__.get(name)
    for attribute in attributes:
        value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
    return value


def _choices(node: Any) -> list[str]:
    """Return the dotted names whose value an expression may have."""
    return _choices(node.body) + _choices(node.orelse) if isinstance(node, ast.IfExp) else [dotted(node)]


def _is_served(function: Any) -> bool:
    return inspect.isroutine(function) and attention.substitute(function) is not function


@functools.cache
def _callees(forward: Any) -> tuple[str, ...] | None:
    """Return the dotted names that a function may call, or None if it has no source."""
    if (tree := source.tree_of(forward)) is None:
        return None
    nodes: list[Any] = [node for node in ast.walk(tree) if isinstance(node, ast.Call) or target_of(node)]
    callees = [node.func if isinstance(node, ast.Call) else node.value for node in nodes]
    return tuple(dict.fromkeys(path for callee in callees for path in _choices(callee) if path))


def has_source(forward: Any) -> bool:
    return _callees(forward) is not None


def rewrite(forward: Any, parts: dict[str, str]) -> Rewritten | None:
    """Return a `forward` for a block whose attributes have these roles, or None if it would be the same."""
    inner = inspect.unwrap(forward)
    values = [function_in(_value(inner, path)) for path in _callees(forward) or ()]
    functions = tuple(value if inspect.isroutine(value) else None for value in values)
    helpers = tuple(value for _, value in globals_of(filter(takes_angles, functions)))
    return _rewrite(forward, tuple(parts.items()), functions, helpers)


@functools.cache
def _rewrite(forward: Any, parts: tuple[tuple[str, str], ...], *functions: Any) -> Rewritten | None:
    """`functions` is only for the cache."""
    tree = source.tree_of(forward)
    if tree is None or not tree.args.posonlyargs + tree.args.args:
        return None
    if any(isinstance(node, _UNFOLLOWED) or dotted(node) in ("locals", "eval", "exec") for node in ast.walk(tree)):
        return None
    run, block, unknown = _rewritten(forward, tree, parts)
    adding, first = _adding(forward, parts)
    if not (block.does or adding or unknown):
        return None
    activations = frozenset(path.partition(".")[2] for path in block.activations)
    return Rewritten(run, tuple(dict.fromkeys(block.does)), activations, tuple(block.rotations), unknown, adding, first)


def _adding(forward: Any, parts: Any) -> tuple[Callable[..., Any] | None, bool]:
    """Return the function that adds a residual to the result, if its last product can and no decorator sees it."""
    tree: Any = source.tree_of(forward)
    last = tree.body[-1]
    returns = [node for node in ast.walk(tree) if isinstance(node, ast.Return)]
    if hasattr(forward, "__wrapped__") or returns != [last] or last.value is None:
        return None, False
    first = isinstance(last.value, ast.Tuple) and bool(last.value.elts)
    result = last.value.elts[0] if first else last.value
    if isinstance(result, ast.Starred):
        return None, False
    total = ast.BinOp(result, ast.Add(), load(fused.RESIDUAL))
    Flow(tree).replace(result, total)
    tree.args.kwonlyargs.append(ast.arg(fused.RESIDUAL))
    tree.args.kw_defaults.append(None)
    run, *_ = _rewritten(forward, tree, parts)
    return None if total in ast.walk(tree) else run, first


def _rewritten(forward: Any, tree: ast.FunctionDef, parts: Any) -> tuple[Callable[..., Any], Block, tuple[str, ...]]:
    block, values = Block(Flow(tree), {}), dict[str, Any]({FUSED: fused})
    functions = {path: _value(inspect.unwrap(forward), path) for path in _callees(forward) or ()}
    if stores(tree, block.self.id):
        return forward, block, ()
    block.roles = {f"{block.self.id}.{name}": role for name, role in parts}
    block.roles |= {path: role for path, value in functions.items() if (role := role_of_function(value))}
    served = {path: "mask" if "mask" in path else "attention" for path in functions if _is_served(functions[path])}
    for node in ast.walk(tree):
        if isinstance(target := target_of(node), ast.Name):
            value: Any = node.value  # type: ignore[attr-defined]
            if _INTERFACE in map(dotted, ast.walk(value)):
                served[target.id] = block.roles[target.id] = "attention"
            elif kinds := [served[path] for path in _choices(value) if path in served]:
                served[target.id] = kinds[0]
    peepholes.fuse(block)
    unknown = []
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        function = functions.get(path := dotted(call.func))
        if path == f"{FUSED}.attend_scaled":
            block.does.append("attention")
        elif _may_make_masks(forward, path, block.self.id):
            values[name := block.fresh()] = with_light_masks
            call.func = ast.copy_location(ast.Call(load(name), [block.self, call.func], []), call.func)
            block.does.append("mask")
        elif path in served:
            call.func = ast.copy_location(peepholes.fused("served", block.self, call.func), call.func)
            block.does.append(served[path])
        elif takes_angles(function_in(function)) and not _rotate(block, call, function, values):
            unknown.append(path)
    return source.rebuilt(forward, tree, values), block, tuple(dict.fromkeys(unknown))


def _may_make_masks(forward: Any, path: str, block: str) -> bool:
    """Return whether a callee is a method such as BERT's `_create_attention_masks`."""
    owner, _, name = path.partition(".")
    names = inspect.unwrap(forward).__globals__
    return owner == block and name.endswith("masks") and any(maker in names for maker in masks.MAKERS)


def with_light_masks(block: nn.Module, method: Any) -> Any:
    """Return a block's method with the calls that make masks served. A compiler gets dense masks anyway."""
    if torch.compiler.is_compiling() or not isinstance(method, MethodType) or method.__self__ is not block:
        return method
    return MethodType(_rewritten_method(method.__func__), block)


@functools.cache
def _rewritten_method(function: Any) -> Any:
    rewritten = rewrite(function, {}) if isinstance(function, FunctionType) else None
    return function if rewritten is None else rewritten.run


def _rotate(block: Block, call: ast.Call, callee: Any, values: dict[str, Any]) -> bool:
    function = function_in(callee)
    options = {
        each.arg: each.value.value for each in call.keywords if each.arg and isinstance(each.value, ast.Constant)
    }
    own = function.__code__.co_name == dotted(call.func).rpartition(".")[2]
    formula = rotary_of(function, **options) if own and len(options) == len(call.keywords) else None
    if formula is None or len(call.args) != formula.tensors + 2 or ast.Starred in map(type, call.args):
        return False
    values[name := block.fresh()] = fused.Rotation(callee, formula, Premises(functions=globals_of([function])))
    call.args = [block.self, load(name), call.func, *call.args]
    call.func = ast.copy_location(peepholes.fused("rotate").func, call.func)
    block.does.append("rotary")
    block.rotations.append(formula)
    return True


def role_of_function(function: Any) -> str:
    if function is nn.functional.dropout:
        return "dropout function"
    return "activation" if fused.activation_of_function(function) else ""


def roles(module: nn.Module, known: dict[nn.Module, str], skipped: Container[nn.Module]) -> dict[str, str]:
    """Return what a block's attributes are. `known` has the roles of the modules that are being patched."""
    found = {
        name: "number" if type(value) is float else role_of_function(value) for name, value in vars(module).items()
    }
    for name, part in module._modules.items():
        if part is not None and part not in skipped:
            found[name] = known.get(part) or ("dropout" if type(part) in (nn.Dropout, nn.Identity) else "")
    return {name: role for name, role in found.items() if role}
