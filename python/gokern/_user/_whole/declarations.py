"""A file's declarations: where each begins and ends, what it declares and what it mentions."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import pairwise

from .tokens import NESTING, Macro, Token, closing, expand

_CLASSES = ("struct", "class", "union", "enum")
_ATTRIBUTES = {
    "__align__", "__attribute__", "__cluster_dims__", "__declspec", "__launch_bounds__", "__maxnreg__", "_Pragma",
    "alignas", "decltype", "noexcept",
}  # fmt: skip


@dataclasses.dataclass(eq=False)
class Declaration:
    """Of a namespace or a class. Its `kind` is "function", "type", "variable", "using" or "assertion"."""

    start: int
    end: int
    kind: str = "variable"
    names: list[str] = dataclasses.field(default_factory=list)
    owner: str = ""  # the class or namespace, of a function that is a member or is defined as Owner::name
    head: set[str] = dataclasses.field(default_factory=set)  # its words outside brackets, before any initialiser
    words: list[str] = dataclasses.field(default_factory=list)  # with macros expanded, and without its methods'
    methods: list["Declaration"] = dataclasses.field(default_factory=list)


def _after_angles(words: Sequence[str], i: int) -> int:
    depth = 0
    while i < len(words) and words[i] not in ("{", ";"):
        depth += (words[i] == "<") - (words[i] == ">")
        i = (closing(words, i) if words[i] == "(" else i) + 1
        if depth == 0:
            break
    return i


def _outline(words: Sequence[str], i: int, stop: int) -> Iterator[int]:
    """Yield the places outside brackets, templates' arguments and attributes. A bracket's own place stands for it."""
    valued = False  # after "=", where "<" may be a comparison
    while i < stop:
        word = words[i]
        if word in _ATTRIBUTES and "(" in words[i + 1 : i + 2]:
            i = closing(words, i + 1) + 1
        elif word == "<" and not valued:
            i = _after_angles(words, i)
        elif word == "operator":
            yield i
            i += 2
            while i < stop and words[i] not in ("(", ";"):
                i += 1
        else:
            yield i
            valued = word == "=" or (valued and word != ",")
            i = (closing(words, i) if NESTING.get(word) == 1 else i) + 1


def _end(words: Sequence[str], start: int, stop: int) -> int:
    """Return the place of a declaration's last word."""
    called = valued = False
    for i in _outline(words, start, stop):
        if words[i] in (";", "}"):
            return i if words[i] == ";" else max(i - 1, start)
        called |= words[i] == "(" and not (i > 1 and words[i - 2] in _CLASSES and words[i - 1].isupper())
        valued |= words[i] == "="
        if words[i] == "{" and called and not valued:
            end = closing(words, i)
            if not {",", "{", "catch"} & {*words[end + 1 : end + 2]}:  # as after a member's initialiser
                return end
    return stop - 1


def _describe(found: Declaration, words: Sequence[str]) -> None:
    """Add what some words declare, which are one declaration with no macro in it."""
    places = list(_outline(words, 0, len(words)))
    outline = [words[i] for i in places]
    head = outline[: min((n for n, word in enumerate(outline) if word in ("=", "{")), default=len(outline))]
    found.head |= {*head}
    if "static_assert" in head:
        found.kind = "assertion"
        return
    if head[:2] == ["using", "namespace"]:
        found.kind, found.names = "using", [word for word in head[2:] if word.isidentifier()]
        return
    if "(" in head:
        n = head.index("(")
        inner = words[places[n] : closing(words, places[n])]
        if "*" in inner[1:2]:  # a pointer to a function or an array
            found.names += [word for word in inner if word.isidentifier() and word != "const"][:1]
        elif n and "typedef" not in head:
            before = [word for word in head[:n] if word != "~"]
            found.kind, found.owner = "function", before[-3] if len(before) > 2 and before[-2] == "::" else ""
            found.names.append(head[n - 1])
            return
    if {"typedef", "using", "namespace", "concept"} & {*head} or (
        {*_CLASSES} & {*head} and ("{" in outline or len(head) <= 3 or "template" in head) and "=" not in outline
    ):
        found.kind = "type"
    valued = False
    for word, after in pairwise(outline):
        if not valued and word.isidentifier() and after in (";", ",", "=", "[", "{", ":", "final", "("):
            found.names += [word] * (word not in _CLASSES)
        valued = word == "=" or (valued and word != ",")
    if "enum" in head and "{" in outline:
        first = places[outline.index("{")]
        body = words[first : closing(words, first)]
        found.names += [word for before, word in pairwise(body) if before in ("{", ",")]


class Reader:
    """Splits one file's code."""

    def __init__(self, code: list[Token], macros: dict[str, list[Macro]]) -> None:
        self._code, self._words, self._macros = code, [token.text for token in code], macros
        self.namespaces: set[str] = set()

    def declarations(self, i: int = 0, stop: int | None = None) -> Iterator[Declaration]:
        """Yield those of all namespaces, whose own braces belong to none."""
        words, stop = self._words, len(self._words) if stop is None else stop
        while i < stop:
            if words[i] in (";", "}"):
                i += 1
            elif opening := self._opening(i):
                i = opening + 1
            else:
                end = self._end_of_macro(i) or _end(self._masked(i, stop), i, stop)
                yield self._declaration(i, end)
                i = end + 1

    def _opening(self, i: int) -> int:
        """Return where the opening of a namespace, of `extern "C" {` or of a class's section ends, or zero."""
        words = self._words[i : i + 16]
        if words[0] in ("public", "private", "protected") and words[1:2] == [":"]:
            return i + 1
        if "{" not in words:
            return 0
        head = words[: words.index("{")]
        if "namespace" in head[:2] and ";" not in head:
            self.namespaces.update(head)
        elif head not in (["extern", '"C"'], ["extern", '"C++"']):
            return 0
        return i + len(head)

    def _end_of_macro(self, i: int) -> int:
        """Return where a macro ends that stands for whole declarations, and so needs no semicolon, or zero."""
        words = self._words
        if words[i] not in self._macros and not words[i].isupper():
            return 0
        end = closing(words, i + 1) if "(" in words[i + 1 : i + 2] else i
        if words[i] in self._macros:
            whole = expand(words[i : end + 1], self._macros)[-1:] in ([";"], ["}"])
        else:  # of a header that was left out
            whole = end > i and "".join(words[end + 1 : end + 2]).isidentifier() and words[end + 1] != "const"
        return end if whole else 0

    def _masked(self, i: int, stop: int) -> list[str]:
        """Return the words, with the macros in the head of a class, such as ALIGN(16), spelled as attributes."""
        words = self._words
        for j in range(i, min(i + 3, stop - 2)):
            if words[j] in _CLASSES and words[j + 1] in self._macros and words[j + 2] == "(":
                return [*words[: j + 1], "alignas", *words[j + 2 :]]
        return words

    def _declaration(self, first: int, last: int) -> Declaration:
        found = Declaration(self._code[first].start, self._code[last].end)
        found.words = words = expand(self._words[first : last + 1], self._macros)
        i = 0
        while i < len(words):  # a macro may stand for several
            end = _end(words, i, len(words))
            _describe(found, words[i : end + 1])
            i = end + 1
        opening = next((i for i in _outline(self._words, first, last) if self._words[i] == "{"), None)
        if found.kind == "type" and opening is not None and "enum" not in found.head:
            end = closing(self._words, opening)
            found.words = expand(self._words[first : opening + 1] + self._words[end : last + 1], self._macros)
            for member in self.declarations(opening + 1, end):
                if member.kind == "function":
                    member.owner = next(iter(found.names), "")
                    found.methods.append(member)
                else:
                    found.words += member.words
                    found.methods += member.methods
        return found
