"""Keeps released_interface.txt, which describes the public interface as lines of text."""

import argparse
import ast
import importlib
import inspect
import pathlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tools.sources import Refused

RECORD = pathlib.Path(__file__).resolve().parents[1] / "tests" / "saved" / "released_interface.txt"
_NOTICE = "# Written by tools/generate.py, which refuses a change that would break a caller.\n"
MODULES = ("gokern", "gokern.bench", "gokern.torch")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# Special methods that callers do not rely on.
_INCIDENTAL = re.compile(
    r"__(init|post_init|new|del|[sd]e[tl]attr|replace|repr|str|reduce|annotate_func|[gs]etstate)__"
)


def _signature(function: Any, *, bound: bool = False) -> str:
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()][bound:]
    return str(inspect.Signature([p for p in parameters if p.kind != p.KEYWORD_ONLY or p.name[0] != "_"]))


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "gokern"


def _members(cls: type) -> Iterator[tuple[str, str]]:
    """Yield what a class, or a base of ours, defines for its users."""
    for base in filter(_is_ours, reversed(cls.__mro__)):
        members = dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
        for name, found in members.items():
            member = found if isinstance(found, classmethod | staticmethod) else getattr(found, "__wrapped__", found)
            if inspect.ismemberdescriptor(getattr(cls, name, None)):
                member = None  # a slot, though Kernel's __call__ passes for a function
            special = name.startswith("__") and (inspect.isfunction(member) or isinstance(member, property))
            if (name.startswith("_") and not special) or _INCIDENTAL.fullmatch(name):
                continue
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                yield name, _signature(getattr(cls, name), bound=inspect.isfunction(member))
            else:
                yield name, "attribute"


def _names(module: str) -> Iterator[tuple[str, str]]:
    unlisted = ["__version__", "load_ipython_extension"] if module == "gokern" else []
    for name in importlib.import_module(module).__all__ + unlisted:
        value, path = getattr(sys.modules[module], name), f"{module}.{name}"
        if not inspect.isclass(value):
            yield path, _signature(value) if callable(value) else "attribute"
            continue
        yield path, "class" if issubclass(value, BaseException) else _signature(value)
        yield from ((f"{path}.{member}", form) for member, form in _members(value))
        for base in value.__bases__:
            if base is not object and not _is_ours(base):
                yield f"{path} is a {base.__name__}", "class"


def _flags(parser: argparse.ArgumentParser, command: str) -> Iterator[tuple[str, str]]:
    yield command, "command"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(inner, f"{command} {name}")
        elif not isinstance(action, argparse._HelpAction):
            kind = type(action).__name__.strip("_").removesuffix("Action")
            for flag in action.option_strings or [action.dest]:
                yield f"{command} {flag}", f"{kind}, nargs={action.nargs}, default={action.default!r}"


def current() -> dict[str, str]:
    """Return the form of each public name: its signature, or what kind of thing it is."""
    from gokern import Kernel
    from gokern.__main__ import make_parser

    found = dict(_flags(make_parser(), "python -m gokern"))
    for module in MODULES:
        found.update(_names(module))
    found["gokern.Kernel.__call__"] = _signature(Kernel._launch_generally, bound=True)  # its twin in Python
    return found


def released() -> dict[str, str]:
    return dict(line.split(": ", 1) for line in RECORD.read_text().splitlines() if not line.startswith("#"))


def _parameters(form: str) -> Mapping[str, inspect.Parameter]:
    """Return a signature's parameters, with each default as its text."""
    tree: Any = ast.parse(f"def f{form.replace('<factory>', '...')}: pass")
    args = tree.body[0].args
    args.defaults = [ast.Constant(ast.unparse(default)) for default in args.defaults]
    args.kw_defaults = [default and ast.Constant(ast.unparse(default)) for default in args.kw_defaults]
    scope: dict[str, Any] = {}
    exec(ast.unparse(tree), scope)
    return inspect.signature(scope["f"]).parameters


def compatible(old: str, new: str) -> bool:
    """Return whether every use of the old form means the same with the new."""
    if old == new or not (old.startswith("(") and new.startswith("(")):
        return old == new
    before, after = _parameters(old), dict(_parameters(new))
    in_order = list(after.values())
    for place, was in enumerate(before.values()):
        if was.kind in _VARIADIC:
            now = next((p for p in in_order if p.kind == was.kind), None)
        elif was.kind == was.POSITIONAL_ONLY:
            now = in_order[place] if place < len(in_order) else None
        else:
            now = after.get(was.name)
        if (
            now is None
            or now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD)
            or was.default not in (was.empty, now.default)
        ):
            return False
        if was.kind in (*_POSITIONAL, was.VAR_POSITIONAL) and in_order.index(now) != place:
            return False
        after.pop(now.name, None)
    return all(p.default is not p.empty or p.kind in _VARIADIC for p in after.values())


def broken(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return a line for each released name that is gone, or has changed so as to break a caller."""
    return [
        f"{name} was {form}, but is {new.get(name, 'gone')}"
        for name, form in old.items()
        if not compatible(form, new.get(name, "gone"))
    ]


def record() -> str:
    interface = current()
    if problems := broken(released(), interface):
        raise Refused("\n".join([*problems, f"If that was never released, delete its line in {RECORD.name}."]))
    return _NOTICE + "".join(f"{name}: {form}\n" for name, form in sorted(interface.items()))
