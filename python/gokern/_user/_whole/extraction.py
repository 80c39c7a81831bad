"""One text with the device code of a source and of the files that it includes, each line under its own number."""

import dataclasses
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..._runtime._errors import CompileError
from . import headers, tokens
from .declarations import Declaration, Reader
from .reach import device_code
from .tokens import Directive, Macro

FOLDER_ADVICE = 'Give a header\'s folder as options=["-I..."]; Kernel.from_file also looks beside the file.'

_INCLUDED = re.compile(r'#\s*include\s*([<"])([^>"\n]+)')
_FIXED_WIDTH = re.compile(r"u?int(?:\d+|ptr)_t")
_DEFINED = re.compile(r"\bdefined (?:\( )?\w+")
# nvcc has these from the host's compiler, and NVRTC has not. Defining them would change the toolkit's headers too.
_PLATFORM = re.compile(rf"\b__(?:linux|unix|{platform.machine()})__\b")


class Skipped(NamedTuple):
    """Something that was left out of a source. `kind` is "include", "function", "variable" or "type"."""

    kind: str
    name: str
    file: str
    line: int

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name} at {self.file}:{self.line}>"


class Extraction(NamedTuple):
    text: str
    skipped: list[Skipped]
    missing: list[str]  # the skipped includes that were not found, other than well-known ones


def is_program(source: str) -> bool:
    """Return whether a source has a `main` and a launch whatever the macros are, and so cannot compile as it is."""
    if "<<<" not in source or "main" not in source:
        return False
    code, directives = tokens.read(source)
    spans = [(d.within[0].token.start, d.token.start) for d in directives if d.kind == "endif" and d.within]
    marks = (token for token in code if token.text in ("<<<", "main"))
    return len({token.text for token in marks if not any(a < token.start < b for a, b in spans)}) == 2


def read_source(path: str | os.PathLike[str]) -> str:
    """Return a file's text. Bytes that are not UTF-8, as in a comment in another encoding, become U+FFFD."""
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"Kernel: {os.fspath(path)} holds NUL characters, as UTF-16 does; save it as UTF-8")
    return text


@dataclasses.dataclass(eq=False)
class _File:
    name: str
    text: str
    code: list[tokens.Token]
    directives: list[Directive]
    includes: dict[int, "_File | str"] = dataclasses.field(default_factory=dict)  # by where each directive starts
    declarations: list[Declaration] = dataclasses.field(default_factory=list)
    is_fragment: bool = False  # of another file's declaration

    def line(self, place: int) -> int:
        return 1 + self.text.count("\n", 0, place)

    def guard(self) -> Directive | None:
        """Return the conditional that keeps the file from being read twice."""
        first = [d for d in self.directives if d.kind != "pragma"][:2]
        guarded = len(first) == 2 and first[1].kind == "define" and {*first[1].words[:1]} & {*first[0].words}
        if not guarded or not (first[0].kind == "ifndef" or "!" in first[0].words):
            return None
        last = self.directives[-1]
        whole = last.within[:1] == (first[0],) and all(token.end < last.token.start for token in self.code[-1:])
        return first[0] if whole else None

    def holder(self, place: int) -> Declaration | None:
        """Return the declaration that a place is within."""
        return next((d for d in self.declarations if d.start < place < d.end), None)

    def conditions(self, directive: Directive) -> list[Directive]:
        guard = self.guard()
        return [condition for condition in directive.within if condition is not guard]


def _values(options: Sequence[str], flags: str) -> list[str]:
    return re.findall(rf"\0(?:{flags})[= \0]*([^\0]+)", "\0".join(["", *options]))


def _folders(options: Sequence[str]) -> list[str]:
    return [*_values(options, "-I|--include-path"), "."]


class _Extractor:
    def __init__(
        self, source: str, name: str, options: Sequence[str], toolkit: Sequence[str], wanted: frozenset[str]
    ) -> None:
        self._folders = [folder for folder in _folders(options) if not os.path.isfile(f"{folder}/cuda_runtime.h")]
        self._toolkit = [*toolkit, *_folders(options)]
        self._files: dict[str, _File] = {}
        self._macros: dict[str, list[Macro]] = {}
        self._skipped: dict[Skipped, None] = {}
        self._missing: dict[str, bool] = {}  # and whether each may define macros for the kernels
        self._done: set[_File] = set()  # that are sure to have been included by now
        given = [value.replace("=", " ", 1) for value in _values(options, "-[DU]|--(?:un)?define-macro")]
        self._load("", "options", "".join(f"#define {macro}\n" for macro in given))
        self._main = self._load(name, "", source.replace("\r\n", "\n"))
        namespaces: set[str] = set()
        for file in self._files.values():
            reader = Reader(file.code, self._macros)
            file.declarations = list(reader.declarations())
            namespaces |= reader.namespaces
        self._merge_fragments()
        self._all = [d for file in self._files.values() for d in file.declarations]
        self._kept = device_code(self._all, namespaces, wanted)
        self._words = {word for d in self._kept for word in d.words} | wanted

    def _load(self, name: str, path: str, text: str) -> _File:
        file = self._files[path] = _File(name, text, *tokens.read(text))
        for directive in file.directives:
            if directive.kind == "define" and directive.words:
                known = self._macros.setdefault(directive.words[0], [])
                if (macro := tokens.macro_of(directive)) not in known:
                    known.append(macro)
            elif match := _INCLUDED.match(directive.token.text):
                file.includes[directive.token.start] = self._find(match[2], path if match[1] == '"' else "")
        return file

    def _merge_fragments(self) -> None:
        """Make a file that is included within a declaration, such as a table's numbers, a part of that one."""
        for file in list(self._files.values()):
            for place, target in file.includes.items():
                if isinstance(target, _File) and (holder := file.holder(place)):
                    self._merge(target, holder, set())

    def _merge(self, fragment: _File, holder: Declaration, seen: set[_File]) -> None:
        seen.add(fragment)
        fragment.declarations, fragment.is_fragment = [], True
        holder.words += tokens.expand([token.text for token in fragment.code], self._macros)
        for target in fragment.includes.values():
            if isinstance(target, _File) and target not in seen:
                self._merge(target, holder, seen)

    def _find(self, header: str, beside: str) -> _File | str:
        if headers.UNREAD.fullmatch(header):
            return header
        for folder in [os.path.dirname(beside), *self._folders] if beside else self._folders:
            if os.path.isfile(name := os.path.join(folder, header)):
                path = os.path.realpath(name)
                return self._files.get(path) or self._load(os.path.normpath(name), path, read_source(path))
        return header

    def _skip(self, kind: str, name: str, file: _File, place: int) -> None:
        self._skipped[Skipped(kind, name, file.name, file.line(place))] = None

    def _skip_include(self, header: str, file: _File, directive: Directive) -> None:
        self._skip("include", header, file, directive.token.start)
        found = any(os.path.isfile(os.path.join(folder, header)) for folder in self._toolkit)
        if not found and not headers.WELL_KNOWN.fullmatch(header):
            own = directive.words[0] != "<" or "config" in header.lower()
            if own or file is self._main or self._kept.intersection(file.declarations):
                self._missing[header] = own or not headers.SAMPLES.fullmatch(header)

    def _cuts(self, file: _File) -> list[tuple[int, int]]:
        cuts = []
        for whole in file.declarations:
            for d in whole.methods if whole in self._kept else [whole]:
                if d not in self._kept:
                    cuts.append((d.start, d.end))
                    if d.names and d.kind != "using":
                        self._skip(d.kind, "::".join(filter(None, (d.owner, d.names[0]))), file, d.start)
        return cuts

    def _render(self, file: _File, open_files: tuple[_File, ...], certain: bool, *, hosted: bool = False) -> str:
        """Return a file with its host code blanked, and the user's includes in their places.

        One that is `hosted`, or included within host code, gives only its macros.
        """
        once = any(d.kind == "pragma" and d.words == ["once"] for d in file.directives)
        if file in open_files or file in self._done:
            return ""
        if certain and (once or file.guard()):
            self._done.add(file)
        cuts, letters = [(0, len(file.text))] if hosted else self._cuts(file), list(file.text)
        for start, end in cuts:
            letters[start:end] = [letter if letter == "\n" else "" for letter in file.text[start:end]]
        for method in (method for whole in file.declarations for method in whole.methods if "virtual" in method.head):
            if (method.start, method.end) in cuts:  # its class must keep the pointer to its table, and so its layout
                letters[method.start] = f"virtual void gk_left_out_{method.start}() {{}}"
        name = file.name.replace("\\", "\\\\").replace('"', '\\"')
        for directive in file.directives:
            text, start, end = directive.token
            in_cut = hosted or any(first < start < last for first, last in cuts)
            target, lines = file.includes.get(start), []
            if directive.kind.startswith(("if", "elif")):
                text = _PLATFORM.sub("__CUDACC__", text)
            if directive.kind == "pragma" and (in_cut or directive.words == ["once"]):
                text = "\n" * text.count("\n")
            elif target is not None:
                if isinstance(target, _File):
                    sure = certain and not file.conditions(directive)
                    lines = [self._render(target, (*open_files, file), sure, hosted=in_cut)]
                elif not in_cut and (file.is_fragment or file.holder(start)):
                    lines = [text]  # for the compiler to find or to miss
                elif isinstance(target, str) and not in_cut and headers.is_needed(target, self._words):
                    lines = headers.include(target, self._words)
                else:
                    self._skip_include(target, file, directive)
                text = "\n".join([*lines, f'#line {file.line(end) + 1} "{name}"'])
            elif directive.kind.startswith(("el", "endif")) and self._holds_include(file, directive):
                text += f'\n#line {file.line(end) + 1} "{name}"'  # one in a branch that is not taken has no effect
            letters[start:end] = [text] + [""] * (end - start - 1)
        body = f'#line 1 "{name}"\n{"".join(letters)}\n'
        mark = f"GK_ONCE_{list(self._files.values()).index(file)}"
        return f"#ifndef {mark}\n#define {mark}\n{body}#endif" if once else body

    @staticmethod
    def _holds_include(file: _File, branch: Directive) -> bool:
        return any(branch.opening() < start < branch.token.start for start in file.includes)

    def _through_macros(self, words: set[str]) -> set[str]:
        """Return some words, and all that their macros mention."""
        found: set[str] = set()
        while words := words - found:
            found |= words
            macros = (macro for word in words for macro in self._macros.get(word, ()))
            words = {word for macro in macros for word in macro.body if word not in (macro.parameters or ())}
        return found

    def _undecided(self) -> list[str]:
        """Return the macros that choose among device code, and that only a missing header could define."""
        deciding: list[Directive] = []
        used: set[str] = set()
        for file in self._files.values():
            spans = [(d.start, d.end) for d in file.declarations if d in self._kept]
            used |= {token.text for token in file.code if any(a <= token.start < b for a, b in spans)}
            for d in file.directives:
                if d.kind == "endif" and d.within and d.within[-1] is not file.guard():
                    encloses = any(a < d.token.start and d.opening() < b for a, b in spans)
                    deciding += file.conditions(d) * encloses
        defines = [(file, d) for file in self._files.values() for d in file.directives if d.kind == "define"]
        tested: set[str] = set()
        while True:  # a macro that is tested may itself be chosen by a test
            reached = self._through_macros(used) | tested
            deciding += [c for file, d in defines if {*d.words[:1]} & reached for c in file.conditions(d)]
            valued = {
                w for d in deciding if d.kind in ("if", "elif") for w in _DEFINED.sub("", " ".join(d.words)).split()
            }
            if (more := self._through_macros(valued).union(*(d.words for d in deciding))) == tested:
                break
            tested = more
        certain = {
            word for file in self._files.values() for d in file.directives
            if d.kind in ("define", "undef") and not any({*d.words[:1]} & {*c.words} for c in file.conditions(d))
            for word in d.words[:1]
        }  # fmt: skip
        certain |= {"defined", "CUDA_VERSION", "CUDART_VERSION"}
        return sorted({w for w in tested if w.isidentifier() and w[0] != "_"} - certain)

    def extraction(self) -> Extraction | None:
        undeclared = self._words - {name for d in self._kept for name in d.names if d.kind != "using"}
        tests = (d for file in self._files.values() for d in file.directives if d.kind.startswith(("if", "el")))
        prelude = headers.implied(undeclared | {w for d in tests for w in d.words if w.endswith("_VERSION")})
        # The C library has its own spelling of these, which the source's would contradict.
        if any("libc" in line for line in prelude):
            self._kept -= {d for d in self._all if d.kind == "type" and any(map(_FIXED_WIDTH.fullmatch, d.names))}
        text = "\n".join([*prelude, self._render(self._main, (), True)])
        skipped = sorted(self._skipped, key=lambda s: (s.file != self._main.name, s.file, s.line))
        missing = [*self._missing]
        if not (prelude or skipped or len(self._files) > 2):
            return None
        if missing and all(s.kind == "include" for s in skipped):  # there is no host code that they could be for
            raise CompileError(f"Kernel: cannot find {', '.join(missing)}. {FOLDER_ADVICE}")
        if (own := [header for header in missing if self._missing[header]]) and (macros := self._undecided()):
            raise CompileError(
                f"Kernel: cannot find {', '.join(own)}, which may define {', '.join(macros)}, on which the kernels "
                f"depend. {FOLDER_ADVICE} Or settle each macro with -D or -U."
            )
        return Extraction(text, skipped, missing)


def extract(
    source: str, name: str, options: Sequence[str], toolkit: Sequence[str], wanted: frozenset[str]
) -> Extraction | None:
    """Return a source's device code, or None if that is the source.

    `toolkit` has the folders of CUDA's headers, and `wanted` the words in the kernels' names, as of `k<Sum>`.
    """
    return _Extractor(source, name, options, toolkit, wanted).extraction()
