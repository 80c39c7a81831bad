"""Which declarations are the device's."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

from .declarations import Declaration

_DEVICE = {"__global__", "__device__", "__constant__", "__managed__", "__shared__"}
_DEVICE_NAMESPACES = {"cooperative_groups", "cub", "cuda", "cute", "cutlass", "gk", "nvcuda"}
# Signs of the host's work, in words that are joined by spaces.
_HOST = re.compile(
    r"<<<|\b(?:(?:cuda|cu(?!C[a-z]+\b)|cublas|cufft|cusparse|cusolver|nvrtc|npp|gl|glut|sdk)[A-Z]\w* \("
    r"|(?:torch|at|c10|py|pybind11|thrust) ::|cuda(?:Error|Stream|Event)_t|CUresult|FILE|stderr|stdout|cout|cerr|throw"
    r"|(?:exit|abort|rand|srand|drand48|calloc|fopen|time|getenv|gettimeofday|sn?printf|str(?:n?cmp|len|cpy)) \("
    r"|std :: (?:vector|string|map|set|unordered_\w+|\w*stream|chrono|function|\w+_ptr|mt19937|thread|sort)"
    r"|PYBIND11_MODULE|TORCH_\w+|__host__)(?:(?<=[(:])|\b)"
)


def _is_device(d: Declaration) -> bool:
    return bool(d.head & _DEVICE) or (d.kind == "function" and "constexpr" in d.head)


def _is_specialisation(d: Declaration) -> bool:
    pairs = itertools.pairwise(itertools.takewhile(lambda word: word not in ("{", ":", "="), d.words))
    return d.words[:2] == ["template", "<"] and (d.names[0], "<") in pairs


def _mentions(d: Declaration) -> Iterator[tuple[str, bool]]:
    """Yield each name that is not a member's, and whether it may be a call."""
    own = {*d.names} if d.kind == "function" else set()
    for before, word, after in zip(["", *d.words], d.words, [*d.words[1:], ""], strict=False):
        if word in own:
            own.remove(word)
        elif word.isidentifier() and before not in (".", "->"):
            yield word, after in ("(", "<")


def _host_code(declarations: list[Declaration]) -> set[Declaration]:
    """Return what does the host's work, or calls what does."""
    plain = [d for d in declarations if not _is_device(d)]
    host = {d for d in plain if d.names == ["main"] or _HOST.search(" ".join(d.words))}
    functions = [d for d in declarations if d.kind == "function"]
    defined = [d for d in functions if "{" in d.words]
    calls = {d: {name for name, called in _mentions(d) if called} for d in functions if not _is_device(d)}
    while True:
        names = {name for d in functions if d in host for name in d.names}
        names -= {name for d in defined if d not in host and "__global__" not in d.head for name in d.names}
        more = {d for d in calls if names & (calls[d] if "{" in d.words else {*d.names})} - host
        if not more:
            return host
        host |= more


def device_code(declarations: list[Declaration], namespaces: set[str], wanted: frozenset[str]) -> set[Declaration]:
    """Return the kernels, the device's variables and the `wanted` names, and all that they reach, methods included.

    Names are matched without regard to scope or overloading, so this errs towards keeping. Source with no host code is
    kept whole, since a function or a variable with no qualifier is then the device's.
    """
    everything = declarations + [method for d in declarations for method in d.methods]
    host = _host_code(everything)
    if not host:
        return {*everything}
    by_name = collections.defaultdict(list)
    for d in declarations:
        if d.kind != "using":
            for name in d.names:
                by_name[name].append(d)
    aliases = (d for d in declarations if d.kind == "type" and "namespace" in d.head)
    namespaces = namespaces | {name for d in aliases for name in d.names}
    kept: set[Declaration] = set()
    words: set[str] = set()

    def keep(found: Iterable[Declaration]) -> None:
        queue = list(found)
        while queue:
            if (d := queue.pop()) not in kept:
                kept.add(d)
                words.update(d.words)
                for name, called in _mentions(d):
                    queue += [other for other in by_name.get(name, ()) if is_meant(other, called)]

    def is_meant(d: Declaration, called: bool) -> bool:
        if d.kind == "function":
            constant = "const" in d.head and "{" not in d.words  # `const float c(2);` reads as a prototype
            return not is_member(d) and (_is_device(d) or ((called or constant) and d not in host))
        if d.kind == "variable":
            return _is_device(d) or (bool({"const", "constexpr"} & d.head) and d not in host)
        return "template" not in d.words[:1] or "<" in d.words[1:2]  # and so is no explicit instantiation

    def is_member(d: Declaration) -> bool:
        return bool(d.owner) and d.owner not in namespaces

    def is_root(d: Declaration) -> bool:
        if d.kind == "using":
            return d.names == ["std"] or bool({*d.names[:1]} & (namespaces | _DEVICE_NAMESPACES))
        if d.kind == "assertion":
            return d not in host
        if (
            d.kind == "type" and d.names and all(map(_is_specialisation, by_name[d.names[0]]))
        ):  # of a library's template
            return d not in host
        return "__global__" in d.head or (_is_device(d) and d.kind != "function")

    def is_implied(d: Declaration) -> bool:
        """Say so of a method or an operator, which can be called without its name or by a name after a dot."""
        if d.kind != "function" or d in host:
            return False
        if is_member(d):
            special = d.names[0] in ("operator", d.owner) or "virtual" in d.head
            return d.owner in words and (_is_device(d) or special or d.names[0] in words)
        signature = d.words[: d.words.index("{")] if "{" in d.words else d.words
        types = {word for word in signature if any(other.kind == "type" for other in by_name.get(word, ()))}
        return "operator" in d.names and (_is_device(d) or bool(types & words) or not types)

    keep(filter(is_root, declarations))
    keep(d for name in wanted for d in by_name.get(name, ()) if is_meant(d, called=True))
    while more := [
        *(d for d in declarations if d not in kept and is_implied(d)),
        *(m for d in kept for m in d.methods if m not in kept and (_is_device(m) or is_implied(m))),
    ]:
        keep(more)
    return kept
