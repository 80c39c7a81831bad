"""From a function to its syntax tree, and from a changed tree back to a function."""

import __future__

import ast
import bisect
import builtins
import copy
import dis
import functools
import inspect
import tokenize
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType
from typing import Any

# These vary with where a function is compiled, and not with what it does.
_FILLERS = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP"})


def is_own_forward(kind: type) -> bool:
    """Return whether a class's `forward` was written in it or in a base, and not put there by other code."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    function = isinstance(vars(owner)["forward"], FunctionType) and inspect.unwrap(vars(owner)["forward"])
    return isinstance(function, FunctionType) and function.__code__.co_qualname.endswith(f"{owner.__name__}.forward")


def tree_of(function: Any) -> ast.FunctionDef | None:
    """Return the tree of a function within its decorators, or None if there is no source that compiles to it."""
    while hasattr(function, "__wrapped__"):
        if not isinstance(function, FunctionType) or not _cells_of_wrapped(function):
            return None
        function = function.__wrapped__  # type: ignore[attr-defined]
    return copy.deepcopy(_parsed(function.__code__, function.__code__.co_filename))


@functools.cache
def _parsed(code: CodeType, file: str) -> ast.FunctionDef | None:
    """`file` is for the cache, since code in two files can be equal."""
    try:
        lines, first = inspect.getsourcelines(code)
        header = "if True:\n" if lines[0][0].isspace() else ""  # keeps the columns, and what is within strings
        found: Any = ast.parse(header + "".join(lines)).body[0]
        tree = ast.increment_lineno(found.body[0] if header else found, first - 1 - bool(header))
        if not isinstance(tree, ast.FunctionDef):
            return None
        tree.decorator_list = []
        return tree if _instructions(_compiled(tree, code, ())) == _instructions(code) else None
    except (OSError, SyntaxError, IndexError, AttributeError, tokenize.TokenError):
        return None


def _instructions(code: CodeType) -> list[Any]:
    kept = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    offsets = [each.offset for each in kept]

    def argument(each: dis.Instruction) -> Any:
        if isinstance(each.argval, CodeType):
            return _instructions(each.argval)
        if each.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, each.argval)
        if each.opname == "KW_NAMES":
            return code.co_consts[each.arg or 0]
        return type(each.argval), each.argval

    return [code.co_varnames, *((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(each)) for each in kept)]


def _compiled(tree: ast.FunctionDef, original: CodeType, names: Iterable[str]) -> CodeType:
    """Compile a function within one that has the original's free variables, and these."""
    module: Any = ast.parse(f"def scope({', '.join([*original.co_freevars, *names])}): pass")
    module.body[0].body = [tree]
    # Never run. Python compiles a call of an imported name's attribute otherwise than that of a method.
    imported = {"sys", *original.co_names} - {*original.co_varnames, *dir(builtins)}
    module.body.append(ast.Import([ast.alias(name) for name in imported]))
    flags = original.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, dont_inherit=True)
    for name in "scope", tree.name:
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    return code.replace(co_qualname=original.co_qualname)


def _cells_of_wrapped(function: Any) -> list[int]:
    wrapped = CellType(function.__wrapped__)
    return [i for i, cell in enumerate(function.__closure__ or ()) if _is_function(cell) and cell == wrapped]


def _is_function(cell: CellType) -> bool:
    try:
        return isinstance(cell.cell_contents, FunctionType)
    except ValueError:
        return False


def rebuilt(function: Any, tree: ast.FunctionDef, values: dict[str, Any]) -> Callable[..., Any]:
    """Return a function with another body, which also sees `values`. It keeps its globals, closure and decorators."""
    code, cells = function.__code__, list(function.__closure__ or ())
    if hasattr(function, "__wrapped__"):
        inner = CellType(rebuilt(function.__wrapped__, tree, values))
        for i in _cells_of_wrapped(function):
            cells[i] = inner
    else:
        named = dict(zip(code.co_freevars, cells, strict=True)) | {name: CellType(values[name]) for name in values}
        code = _compiled(tree, code, values)
        cells = [named[name] for name in code.co_freevars]
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, tuple(cells))
    result.__kwdefaults__ = function.__kwdefaults__
    return result
