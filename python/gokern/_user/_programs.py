"""Users' CUDA source: finding its headers and its kernels, and compiling it for each GPU."""

import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .._runtime import _devices, _library
from .._runtime._errors import CompileError
from . import _compiling, _macros

_HEADERS_HINT = (
    'The CUDA headers come with pip install "cuda-toolkit[cccl,crt,cudart]==13.*", or '
    '"cuda-toolkit[cccl,cudart,nvcc]==12.*" for CUDA 12; give other folders as options=["-I..."].'
)


def _include_folders(nvrtc: str) -> list[str]:
    """Return the toolkit's headers: those installed with this NVRTC, then a system toolkit's for what they lack."""
    root = glob.escape(os.path.dirname(os.path.dirname(nvrtc)))
    # CUDA 12 has a wheel for each part, side by side; CUDA 13's wheels share one folder.
    parts = ("cuda_runtime", "cuda_cccl", "cuda_nvcc") if root.endswith("cuda_nvrtc") else ()
    system = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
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
        self.source, self.options, self.label = source, tuple(options), label
        self._built: dict[tuple[int, str], dict[str, Any]] = {}
        self.templates: list[str] = _library.ask("kernel_templates", source)
        #: Where it is compiled first.
        self.home = _devices.for_kernels(None, "Kernel")

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.source, self.options, self.label)

    def with_macros(self, macros: Mapping[str, str]) -> "Program":
        return Program(*_macros.redefined(self.source, self.options, macros), self.label)

    def _ask(self, service: str, device: int, *more: str) -> Any:
        includes = _library.joined(_include_folders(_devices.open_gpu(device)["path"]))
        unit = (self.label, self.source, _library.joined(self.options), includes)
        try:
            return _compiling.ask(service, device, *unit, *more)
        except CompileError as error:
            hint = f"\n{_HEADERS_HINT}" if "open source file" in str(error) else ""
            raise CompileError(f"{error}{hint}") from None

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
