"""Users' CUDA source: finding its headers and its kernels, and compiling it for each GPU."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .._runtime import _devices, _library
from .._runtime._errors import CompileError
from . import _compiling, _macros
from ._whole.causes import causes
from ._whole.extraction import Extraction, Skipped, extract, is_program


def system_toolkit() -> str:
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"


def _include_folders(nvrtc: str) -> list[str]:
    """Return the toolkit's headers: those installed with this NVRTC, then a system toolkit's for what they lack."""
    root = glob.escape(os.path.dirname(os.path.dirname(nvrtc)))
    # CUDA 12 has a wheel for each part, side by side; CUDA 13's wheels share one folder.
    parts = ("cuda_runtime", "cuda_cccl", "cuda_nvcc") if root.endswith("cuda_nvrtc") else ()
    system = system_toolkit()
    roots = [root, *(os.path.join(os.path.dirname(root), part) for part in parts), glob.escape(system)]
    return [found for r in roots for tail in ("include", "include/cccl") for found in glob.glob(os.path.join(r, tail))]


class Program:
    """A source with its options. `label` is the file name that the compiler's messages show."""

    def __init__(self, source: str, options: Sequence[str], label: str) -> None:
        if not isinstance(source, str):
            raise TypeError(f"Kernel: source is of type {type(source).__name__}, but must be a string")
        if not isinstance(options, list | tuple) or not all(isinstance(option, str) for option in options):
            raise TypeError(f"Kernel: options is {options!r}, but must be a tuple of strings")
        if any("\0" in text for text in (source, *options)):
            raise ValueError("Kernel: the source and options must not hold a NUL character")
        self.source, self.options, self.label = source.removeprefix("\ufeff"), tuple(options), label
        self._built: dict[tuple[int, str], dict[str, Any]] = {}
        self._extraction: Extraction | None = None
        self._wanted: frozenset[str] = frozenset()
        #: The Arrays over each module's variables, by its device and PTX.
        self.variables: dict[tuple[int, str], dict[str, Any]] = {}
        self.templates: list[str] = _library.ask("kernel_templates", source)
        #: Where it is compiled first.
        self.home = _devices.for_kernels(None, "Kernel")

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.source, self.options, self.label)

    def with_macros(self, macros: Mapping[str, str]) -> "Program":
        return Program(*_macros.redefined(self.source, self.options, macros), self.label)

    def _ask(self, service: str, device: int, *more: Any) -> Any:
        """Compile the source as it is or, if that fails, its device code alone, which serves from then on."""
        toolkit = _include_folders(_devices.open_gpu(device)["path"])
        options, includes = _library.joined(self.options), _library.joined(toolkit)

        def attempt(extraction: Extraction | None) -> Any:
            text = extraction.text if extraction else self.source
            return _compiling.ask(service, device, self.label, text, options, includes, *more)

        tried, failure = self._extraction, None
        if tried or not is_program(self.source):
            try:
                return attempt(tried)
            except CompileError as error:
                failure = error
        wanted = self._wanted.union(re.findall(r"\w+", " ".join(map(str, more))))
        extraction = extract(self.source, f"{self.label}.cu", self.options, toolkit, wanted)
        if failure is None or extraction != tried:
            try:
                answer = attempt(extraction)
            except CompileError as error:
                failure = error
            else:
                self._extraction, self._wanted = extraction, wanted
                self.templates = _library.ask("kernel_templates", extraction.text if extraction else self.source)
                return answer
        raise CompileError("\n".join([str(failure), *causes(str(failure), extraction)]))

    def skipped(self) -> list[Skipped]:
        """Return what is left out of the source."""
        if not self._built:
            self.kernels()
        return list(self._extraction.skipped) if self._extraction else []

    def variable(self, kernel: int, name: str, symbol: str, device: int) -> dict[str, Any]:
        """Return the address, type and shape of a variable in a kernel's module, and whether it is const."""
        found: dict[str, Any] = self._ask("kernel_variable", device, kernel, name, symbol)
        return found

    def kernels(self) -> list[str]:
        """Return the names of the kernels that are not templates."""
        names: list[str] = self._ask("kernel_names", self.home)
        return names

    def compile(self, names: Sequence[str], device: int) -> dict[str, Any]:
        """Return the PTX, the log, and each kernel's signature, number and registers."""
        key = (device, _library.joined(names))
        if key not in self._built:
            self._built[key] = self._ask("kernel_compile", *key)
        return self._built[key]
