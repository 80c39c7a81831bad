"""The tokens of C++ that has not been preprocessed, and its macros."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_LITERAL = r"""(?:u8|[uUL])?(?:R"(?P<fence>[^\s()]*)\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')"""
_PLAIN = rf"(?P<comment>{_COMMENT}|\\\n)|{_LITERAL}|\.?\d(?:[eEpP][+-]|'\w|[\w.])*|\w+|::|->|<<<|<<|##|[<=!]=|\S"
_DIRECTIVE = rf'^[ \t]*(?P<directive>#(?:{_COMMENT}|"(?:\\.|[^"\\\n])*"|\\[ \t]*\n|[^\n])*)'
_IN_FILE, _IN_DIRECTIVE = re.compile(f"{_DIRECTIVE}|{_PLAIN}", re.M | re.S), re.compile(_PLAIN, re.S)

NESTING = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


class Token(NamedTuple):
    text: str
    start: int
    end: int


class Directive(NamedTuple):
    kind: str  # such as "include"
    words: list[str]  # that follow it
    token: Token
    within: tuple["Directive", ...]  # the conditionals that decide whether it counts

    def opening(self) -> int:
        """Return where the innermost of those conditionals begins."""
        return next((d for d in reversed(self.within) if d.kind.startswith("if")), self).token.start


class Macro(NamedTuple):
    parameters: list[str] | None
    body: list[str]


def read(text: str) -> tuple[list[Token], list[Directive]]:
    """Return a file's code and its directives. The code is that of every branch, but for `#if 0`.

    If the first branch leaves a bracket open or closes one, so would each of the others, whose brackets are left out.
    """
    code: list[Token] = []
    directives: list[Directive] = []
    branches: list[list[Directive]] = []  # of each open conditional
    depths: list[int] = []  # of brackets, at which each began
    depth, muted, dead = 0, 0, 0  # the last two are a number of open conditionals, or zero
    for match in _IN_FILE.finditer(text):
        if match["directive"] is None:
            if match["comment"] is None and not dead and not (muted and match[0] in NESTING):
                code.append(Token(match[0], *match.span()))
                depth += NESTING.get(match[0], 0)
            continue
        _, kind, *words = [m[0] for m in _IN_DIRECTIVE.finditer(match["directive"]) if m["comment"] is None] + [""] * 2
        within = tuple(branch for conditional in branches for branch in conditional)
        directive = Directive(kind, [*filter(None, words)], Token(match["directive"], *match.span("directive")), within)
        if kind.startswith("if"):
            branches.append([directive])
            depths.append(depth)
            dead = dead or (len(branches) if directive.words == ["0"] else 0)
        elif kind.startswith(("el", "endif")) and branches:
            dead, muted = (0 if level == len(branches) else level for level in (dead, muted))
            if kind == "endif":
                del branches[-1], depths[-1]
            else:
                branches[-1].append(directive)
                muted = muted or (len(branches) if depth != depths[-1] else 0)
        elif dead:
            continue
        directives.append(directive)
    return code, directives


def macro_of(define: Directive) -> Macro:
    name, *rest = define.words
    if re.match(rf"#\s*define\s+{re.escape(name)}\(", define.token.text) and ")" in rest:
        end = rest.index(")")
        named = [word for word in rest[1:end] if word.isidentifier()]
        return Macro(named + ["__VA_ARGS__"] * ("." in rest[:end]), rest[end + 1 :])
    return Macro(None, rest)


def closing(words: Sequence[str], opening: int) -> int:
    """Return the place of the bracket that matches one, or the last place if none does."""
    depth = 0
    for i in range(opening, len(words)):
        if (depth := depth + NESTING.get(words[i], 0)) == 0:
            return i
    return len(words) - 1


def _arguments(words: Sequence[str]) -> Iterator[Sequence[str]]:
    start = i = 0
    while i < len(words):
        if words[i] == ",":
            yield words[start:i]
            start = i + 1
        i = (closing(words, i) if words[i] == "(" else i) + 1
    yield words[start:]


def expand(words: Sequence[str], macros: dict[str, list[Macro]], active: tuple[str, ...] = ()) -> list[str]:
    """Replace the macros among some words. One with several definitions becomes all of them, one after another."""
    expanded: list[str] = []
    i = 0
    while i < len(words):
        name, end = words[i], i
        definitions = macros.get(name, ()) if name not in active else ()
        if not definitions:
            expanded.append(name)
        for macro in definitions:
            given: dict[str, Sequence[str]] = {}
            if macro.parameters is not None:
                if "(" not in words[i + 1 : i + 2]:
                    expanded.append(name)
                    continue
                end = closing(words, i + 1)
                arguments = list(_arguments(words[i + 2 : end]))
                given = dict(zip(macro.parameters, arguments, strict=False))
                given["__VA_ARGS__"] = [w for a in arguments[len(macro.parameters) - 1 :] for w in (",", *a)][1:]
            body: list[str] = []
            for before, word in zip(["", *macro.body], macro.body, strict=False):
                piece = [] if word in ("#", "##") else ['""'] if before == "#" else [*given.get(word, [word])]
                if before == "##" and body and piece:
                    piece[0] = body.pop() + piece[0]
                body += piece
            expanded += expand(body, macros, (*active, name))
        i = end + 1
    return expanded
