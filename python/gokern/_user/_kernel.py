"""Users' own kernels."""

import base64
import hashlib
import numbers
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays._execute import hold, leader
from .._call import _torch_hook
from .._runtime import _dtypes, _library, _streams
from .._runtime._dynamo import hidden, opaque
from .._runtime._errors import CompileError, NoDeviceError
from .._runtime._operand import CPU, device_name, is_simulated
from . import _compiling, _launch, _macros, _sass, _simulation, _staging, _tracing
from ._counts import Counts, lines_of
from ._faults import faults_of
from ._findings import Findings
from ._globals import Globals
from ._launch import Launch
from ._programs import Program
from ._whole.extraction import Skipped, read_source

_alive: "set[weakref.ref[Kernel]]" = set()  # a WeakSet would run Python as a Kernel is collected, and lose Ctrl-C
_recipes: dict[str, tuple[Program, str, list[str]]] = {}  # by key, which is how a graph names a kernel
_named: "dict[str, Kernel]" = {}

_C_TYPES = {
    "uint8": "unsigned char", "int32": "int", "int64": "long long", "float16": "__half", "bfloat16": "__nv_bfloat16",
    "float32": "float", "float64": "double", "bool": "bool", "int8": "signed char", "int16": "short",
    "uint16": "unsigned short", "uint32": "unsigned int", "uint64": "unsigned long long", "complex64": "float2",
    "complex128": "double2", "float8_e4m3fn": "__nv_fp8_e4m3", "float8_e5m2": "__nv_fp8_e5m2",
}  # fmt: skip


class Kernel:
    """A CUDA kernel, compiled from source by NVRTC and launched as `kernel(grid, block, args, shared_mem=0)`.

    `name` may be left out if the source has one kernel. It needs no `extern "C"`. An instance of a template is named
    as in C++, "scale<float>", or taken from the template's Kernel as `scale["float"]`; a template that is called as
    it is gets the first array's element type. `options` are NVRTC's. The source may be a whole program or
    torch extension: its host code is left out, and `skipped` lists it.

    A launch is queued on its arrays' stream, or on `stream=` in order with theirs. `grid` and `block` are one to three
    sizes, and `cluster=` has a cluster's in blocks. Each argument is checked against the kernel's signature. A number
    is converted to its parameter's type. An array must be contiguous, aligned, of the pointer's type, and writable
    unless that is const. None is a null pointer. A struct is given as bytes, or as a NumPy scalar of its size, and a
    CUtensorMap by `tensor_map`.

    Host arrays are copied to the GPU, and back if their parameter is not const. `device=` says which GPU, if no array
    does. "sim" is the simulator, which raises KernelFault for a fault, and is where a kernel runs if there is no GPU.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__")  # a C function in a slot spares each launch a Python frame

    @opaque
    def __init__(self, source: str, name: str | None = None, options: Sequence[str] = ()) -> None:
        self._choose(Program(source, options, "kernel"), name)

    @classmethod
    @opaque
    def from_file(cls, path: str | os.PathLike[str], name: str | None = None, options: Sequence[str] = ()) -> "Kernel":
        """Return a kernel of a `.cu` file. Includes are looked for beside it first, and messages give its name."""
        folder, file = os.path.split(os.path.abspath(path))
        beside = (f"-I{folder}", *options) if isinstance(options, list | tuple) else options
        kernel = object.__new__(cls)
        kernel._choose(Program(read_source(path), beside, file.removesuffix(".cu")), name)
        return kernel

    def _choose(self, program: Program, name: str | None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"Kernel: name is {name!r}, but must be a string")
        if name is None:
            found = program.kernels() + program.templates
            if len(found) != 1:
                raise ValueError(f"Kernel: the source has the kernels {found}, but must have one unless name is given")
            (name,) = found
        try:
            self._define(program, name, [name])
        except CompileError:
            found = program.kernels() + program.templates  # raises if the source itself is wrong
            if name in program.templates:  # of an included file
                self._define(program, name, [name])
                return
            if name.partition("<")[0].strip() in found:
                raise
            raise ValueError(f"Kernel: name is {name!r}, but the source has the kernels {found}") from None

    def _define(self, program: Program, name: str, module: list[str]) -> None:
        """`module` names the kernels that are compiled together, and so share their global variables."""
        self.name = name
        self._program, self._module = program, module
        self._instances: dict[str, Kernel] | None = {} if name in program.templates else None
        self._numbers: dict[int, int] = {}  # on each real GPU
        self._on_device: dict[int, dict[str, Any]] = {}
        _alive.add(weakref.ref(self, _alive.discard))
        self._core = _library.core()
        self._core.bind_launch(_launch.KINDS, _launch.CODES, _streams.entered.get, _launch.CUPY_STREAM)
        launch = self._core.launcher(name, self._numbers, self._launch_generally)
        _CALL.__set__(self, launch)  # assignment would miss the slot if a subclass overrides it
        _tracing.show_to_dynamo(Kernel, self._core)
        if self._instances is None:
            self._built = self._build(program.home)
        self._defined: dict[tuple[Any, ...], Kernel] = {}
        code = self._built["ptx"] if self._instances is None else ""  # which covers the included files
        self._key = hashlib.sha256(repr((program.source, program.options, name, module, code)).encode()).hexdigest()
        _recipes[self._key] = program, name, module
        _chosen(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the source, and any attributes that are the user's."""
        recipe = self._program, self.name, self._module
        ours = vars(define(*recipe))
        return _unpickle, (type(self), *recipe), {name: value for name, value in vars(self).items() if name not in ours}

    @_tracing.traced_as(_tracing.define)
    @hidden
    def define(self, /, **macros: Any) -> "Kernel":
        """Return the kernel with these macros, which replace the source's own. It is compiled once for each setting."""
        setting = (*macros, *macros.values(), *map(type, macros.values()))  # 1 and 1.0 are not the same C
        try:
            kernel = self._defined[setting]
        except (KeyError, TypeError):
            words = {name: _macros.spelled(name, value, _C_TYPES) for name, value in macros.items()}
            program = self._program.with_macros(words) if words else self._program
            kernel = self._defined[setting] = define(program, self.name, self._module)
        return _chosen(kernel) if _compiling.current() else kernel

    def _build(self, device: int) -> dict[str, Any]:
        built = self._program.compile(self._module, device)
        facts: dict[str, Any] = built["kernels"][self.name]
        if not is_simulated(device):
            self._numbers[device] = facts["number"]
        return facts | {"ptx": built["ptx"], "log": built["log"]}

    def _facts(self) -> dict[str, Any]:
        if self._instances is not None:
            raise TypeError(f'{self.name} is a template: take an instance first, as {self.name}["float"]')
        return self._built

    def _loaded(self, device: int | None = None) -> dict[str, Any]:
        self._facts()
        if self._core is not _library.loaded():
            raise NoDeviceError(f"{self.name}: the Kernel was made before this process was forked; use spawn")
        device = self._program.home if device is None else device
        if device not in self._on_device:
            self._on_device[device] = self._build(device)
        return self._on_device[device]

    @_tracing.traced_as(_tracing.instance)
    @hidden
    def __getitem__(self, arguments: Any) -> "Kernel":
        """Return the instance of a template for arguments such as "float", or `"float", 256`."""
        if self._instances is None:
            raise TypeError(f"{self.name} is not a template; launch it as {self.name}(grid, block, args)")
        words = arguments if isinstance(arguments, tuple) else (arguments,)
        name = f"{self.name}<{', '.join(_template_argument(word) for word in words)}>"
        if name not in self._instances:
            self._instances[name] = define(self._program, name, [name])
        return _chosen(self._instances[name])

    @property
    def ptx(self) -> str:
        """The whole source as PTX: for the GPU at hand, or for sm_90a if there is none."""
        return str(self._facts()["ptx"])

    @property
    def cubin(self) -> bytes:
        """The whole source as machine code, for the same GPU as `ptx`."""
        return base64.b64decode(self._core.ask("kernel_cubin", self._loaded()["number"]))

    @property
    def sass(self) -> str:
        """The kernel's machine instructions, under the lines of source that they come from. It needs nvdisasm."""
        program = self._program
        lined = define(Program(program.source, (*program.options, "-lineinfo"), program.label), self.name, self._module)
        return _sass.listing(lined.cubin, lined._built["symbol"], f"{program.label}.cu", program.source)

    @property
    def globals(self) -> Globals:
        """The `__device__` and `__constant__` variables, as Arrays by name. `gokern.copy` sets one."""
        return Globals(self._program, self._loaded, self._program.home)

    @property
    def skipped(self) -> list[Skipped]:
        """The host code and the includes that were left out, each with its `kind`, `name`, `file` and `line`."""
        return self._program.skipped()

    @property
    def registers(self) -> int:
        """The registers that each thread takes."""
        return int(self._loaded()["registers"])

    def occupancy(self, block: Any, shared_mem: int = 0) -> float:
        """Return the share of a multiprocessor's warps, from 0 to 1, that blocks of this size can fill."""
        sizes, shared = _launch.three(block, f"{self.name}: block"), _launch.shared_bytes(shared_mem, self.name)
        return float(self._core.ask("kernel_occupancy", self._loaded()["number"], *sizes, shared))

    def __repr__(self) -> str:
        signature = self._built["signature"] if self._instances is None else f"template {self.name}"
        return f"<gokern.Kernel {signature}>"

    if TYPE_CHECKING:

        def __call__(
            self,
            grid: Any,
            block: Any,
            args: Sequence[Any],
            shared_mem: int = 0,
            *,
            stream: Any = None,
            cluster: Any = None,
            device: Any = None,
        ) -> None: ...

    def _instance_for(self, launch: Launch) -> "Kernel":
        first = next((array for i, array in launch.arrays.items() if i not in launch.maps), None)
        return self if first is None else self._instance_of(_dtypes.NAMES[first.dtype])

    def _instance_of(self, dtype: str) -> "Kernel":
        return self if self._instances is None else self[_C_TYPES[dtype]]

    def _outputs(self, launch: Launch, facts: dict[str, Any]) -> list[int]:
        """Return the places of the arrays that the kernel may write. Go refuses a wrong number of arguments."""
        writes = facts["writes"] if len(facts["writes"]) == len(launch.values) else ()
        outputs = [i for i in launch.arrays if writes and writes[i]]
        for i in outputs:
            if why := launch.arrays[i].unwritable:
                raise ValueError(
                    f"{self.name}: args[{i}] {why}, but its parameter is not const, so it must be writable"
                )
        return outputs + [i for i in launch.maps if not launch.arrays[i].unwritable]  # TMA may store through any

    @opaque
    def _launch_generally(
        self,
        grid: Any,
        block: Any,
        args: Sequence[Any],
        shared_mem: int = 0,
        *,
        stream: Any = None,
        cluster: Any = None,
        device: Any = None,
    ) -> None:
        if _tracing.is_traced(args) and _torch_hook.user_kernels().record(
            self._key, grid, block, args, shared_mem, {"stream": stream, "device": device, "cluster": cluster}
        ):
            return
        launch = _launch.read(self.name, grid, block, args, shared_mem, cluster)
        if (kernel := self._instance_for(launch)) is not self:
            kernel(grid, block, args, shared_mem, stream=stream, cluster=cluster, device=device)
            return
        gpu = _launch.common_gpu(launch.arrays, device, self.name)
        if stream is not None:
            gpu, stream = _launch.on_stream(stream, launch.arrays, gpu, device, self.name)
        facts = self._loaded(gpu)
        outputs = self._outputs(launch, facts)
        request = [_simulation.request(self.name)] if is_simulated(gpu) else []
        on_host = {i: array for i, array in launch.arrays.items() if array.device == CPU}
        copies = _staging.bring(on_host, gpu, self.name) if on_host else {}
        there = launch.arrays | copies
        operands = list(there.values())
        if stream is None:
            stream = leader(operands).stream if operands else _streams.current(gpu)
        for i, array in there.items():
            array.framework.claim(array, i in outputs)

        def finish() -> None:
            hold(operands, gpu, stream)
            for i in outputs:
                launch.arrays[i].framework.written(args[i].array if i in launch.maps else args[i])

        try:
            answer = _launch.submit(self.name, launch, facts["number"], stream, copies, *request)
            finish()
        except KeyboardInterrupt:  # the kernel may be queued
            finish()
            raise
        if request:
            _simulation.conclude(answer, self.name)
        for i in copies.keys() & outputs:
            _staging.send_back(launch.arrays[i], copies[i])

    @opaque
    def check(
        self,
        grid: Any,
        block: Any,
        args: Sequence[Any],
        shared_mem: int = 0,
        *,
        cluster: Any = None,
        blocks: Any = None,
        device: Any = None,
    ) -> Findings:
        """Simulate a launch, and return its faults and what it counted at each line. No array is changed.

        The arrays may be anywhere. `blocks` limits it to a sample of the grid: a number of blocks, spread from the
        first to the last, or a list of their indices. `device` is a simulated one, such as "sim:sm_80".
        """
        launch = _launch.read(self.name, grid, block, args, shared_mem, cluster)
        kernel, gpu = self._instance_for(launch), _launch.simulator(launch.arrays, device, self.name)
        facts = kernel._loaded(gpu)
        kernel._outputs(launch, facts)
        if self._program.variables:
            kernel.globals._mirror(gpu)
        request = _simulation.request(
            kernel.name, counts=True, blocks=_simulation.sample(blocks, launch.grid, self.name)
        )
        copies = _staging.bring({i: a for i, a in launch.arrays.items() if not is_simulated(a.device)}, gpu, self.name)
        found, source = _launch.submit(kernel.name, launch, facts["number"], 0, copies, request), self._program.source
        counts = (faults_of(found), Counts(**found["totals"]), lines_of(found, source), found["output"])
        return Findings(kernel.name, source, device_name(gpu), launch.grid, launch.block, found["blocks"], *counts)


_CALL = vars(Kernel)["__call__"]
Kernel._launch_generally.__qualname__ = "Kernel.__call__"  # which Python names when the arguments do not fit


def define(program: Program, name: str, module: list[str]) -> Kernel:
    """Return one of a program's kernels."""
    kernel = object.__new__(Kernel)
    kernel._define(program, name, module)
    return kernel


def _unpickle(kind: type[Kernel], program: Program, name: str, module: list[str]) -> Kernel:
    kernel = object.__new__(kind)
    kernel._define(program, name, module)
    return kernel


def by_key(key: str) -> Kernel:
    """Return the kernel that a graph names."""
    if key not in _named:
        if key not in _recipes:
            raise ValueError(
                "launch: the graph's kernel is unknown here; first make a gokern.Kernel of the same source"
            )
        _named[key] = define(*_recipes[key])
    return _named[key]


def _chosen(kernel: Kernel) -> Kernel:
    """Tell a tuner which code a setting runs."""
    if batch := _compiling.current():
        batch.used.add(kernel._key)
    return kernel


def _forget() -> None:
    """Keep a forked child's launches out of its parent's copy of the library, which would hang."""
    _recipes.clear()
    _named.clear()
    for reference in _alive.copy():
        if (kernel := reference()) is not None:
            kernel._numbers.clear()


os.register_at_fork(after_in_child=_forget)


def _template_argument(word: Any) -> str:
    if isinstance(word, bool | np.bool_):
        return "true" if word else "false"
    if isinstance(word, str | numbers.Integral):
        return _C_TYPES.get(str(word), str(word))
    if (name := _dtypes.name_of(word)) in _C_TYPES:
        return _C_TYPES[name]
    raise TypeError(f"a template's argument is {word!r}, but must be C++ in a string, an integer or an element type")
