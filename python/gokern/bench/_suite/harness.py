"""What all families share: the arrays and peers that this machine offers, and the running of a case."""

import contextlib
import dataclasses
import importlib
import secrets
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

import gokern as gk

from ..._runtime import _devices, _dtypes
from ..._runtime._operand import CPU, device_name, is_simulated
from .. import _machine, _peers, _tables
from .._clock import NO_TIMINGS
from .._compare import Options, race
from .._contender import Arguments, Contender
from .._differences import Tolerance
from .._ops.matmul import allows_tf32
from .._optional import if_it_runs
from .._record.cases import Case, Given, Random, ResultOf, Setup
from .._records import RECORDS
from .._report import Report


class Ratio(NamedTuple):
    """Our time beside the best peer's."""

    case: str
    gokern_us: float
    peer: str
    peer_us: float

    @property
    def value(self) -> float:
        return self.peer_us / self.gokern_us

    def cells(self) -> list[str]:
        times = _tables.figure(self.gokern_us), _tables.figure(self.peer_us)
        return [self.case, times[0], self.peer, times[1], f"{self.value:.3f}x"]


class Section(NamedTuple):
    text: str
    data: dict[str, Any]  # for the JSON file
    correct: bool
    ratios: list[Ratio]


class Job(NamedTuple):
    title: str
    run: Callable[[], Section]
    compiled: Case | None = None  # its case, if torch.compile is among the peers
    warming: Callable[[], None] | None = None  # or else what compiles its peer, in another process
    explaining: Callable[[], Callable[[], Any]] | None = None  # makes its arguments, and returns what compiles ours


class Bench:
    """One run of the suite."""

    def __init__(self, quick: bool, seed: int | None = None) -> None:
        self.quick, self.device = quick, _devices.resolve(None)
        self.seed = secrets.randbelow(10**6) if seed is None else seed  # of the calls that are drawn afresh
        if is_simulated(self.device):
            raise gk.NoDeviceError(f"bench: the default device is {device_name(self.device)}, but {NO_TIMINGS}")
        self.on_gpu, self._current = self.device != CPU, contextlib.ExitStack()
        self.frameworks = [name for name in ("torch", "cupy") if self.on_gpu and self._select(name)]
        memory_bytes = gk.devices()[self.device].memory_bytes if self.on_gpu else 0
        self.setup = Setup(self.on_gpu, self.frameworks, quick, memory_bytes)
        self.measured: list[Report] = []  # reports that have ceilings, all of one device

    def close(self) -> None:
        """Give the frameworks back their current GPUs."""
        self._current.close()

    def _select(self, framework: str) -> bool:
        """Make our GPU a framework's current one, and return whether it can use it."""
        try:
            module = importlib.import_module(framework)
            if framework == "torch":
                self._current.enter_context(module.cuda.device(self.device))
                module.zeros(1, device="cuda")
            else:
                self._current.enter_context(module.cuda.Device(self.device))
                module.ones(1)
        except Exception:  # absent, built for the CPU only, or built for another CUDA
            return False
        return True

    def describe(self) -> str:
        peers = [f"{name} {importlib.import_module(name).__version__}" for name in self.frameworks or ["numpy"]]
        where = " on the CPU" if self.on_gpu and not self.frameworks else ""
        return f"gokern {gk.__version__} on {_machine.machine(self.device).name}, beside {' and '.join(peers)}{where}"

    def cases(self, family: str) -> list[Case]:
        """Return the cases that the records list under a family, and that have a peer here."""
        served = [each for each in RECORDS.values() if self.setup.with_torch or each.numpy or family == "backward"]
        return [case for record in served if family in record.cases for case in record.cases[family](self.setup)]

    def jobs(self, family: str) -> list[Job]:
        return [self.job(case) for case in self.cases(family)]

    def serving(self, args: Sequence[Any]) -> list[str]:
        """Return the GPU frameworks for a case, the one that makes its arrays first."""
        types = [arg.dtype if isinstance(arg, Random) else arg for arg in args]
        return [name for name in self.frameworks if name == "torch" or "bfloat16" not in types]

    def make(self, args: Sequence[Any], first_seed: int = 0, *, on_host: bool = False) -> tuple[Any, ...]:
        """Return arguments with arrays for what stands for them. Those `on_host` are NumPy's."""
        framework = "numpy" if on_host or not self.on_gpu else next(iter(self.serving(args)), "gokern")
        return tuple(_made(arg, framework, seed) for seed, arg in enumerate(args, first_seed))

    def arguments(self, case: Case, *, on_host: bool = False) -> Arguments:
        made, count = self.make((*case.args, *case.keywords.values()), on_host=on_host), len(case.args)
        return Arguments(made[:count], dict(zip(case.keywords, made[count:], strict=True)), None)

    def compiles(self, case: Case) -> bool:
        """Return whether torch.compile is among a case's peers."""
        return "torch" in self.frameworks and not self.quick and RECORDS[case.operation].fuses

    def peers(self, case: Case, shared: Arguments) -> list[Contender]:
        frameworks, record, peers = self.serving(case.args), RECORDS[case.operation], []
        if "torch" in frameworks:
            peers += _peers.torch_peers(case.operation, shared, compiled=self.compiles(case))
        if "cupy" in frameworks and record.cupy and case.cupy and not (record.blas and peers):
            peers += if_it_runs(lambda: _peers.peer(case.operation, "cupy"), "CuPy", shared)
        peers = peers or [_peers.peer(case.operation, "numpy")]
        if record.blas and (case.ladder or "torch" not in frameworks):
            peers += _peers.cublas_peers(case.operation, shared)
        return peers

    def job(self, case: Case) -> Job:
        def run() -> Section:
            args, keywords, _ = self.arguments(case)
            shared = Arguments(args, keywords, getattr(gk, case.operation)(*args, **keywords) if case.out else None)
            plan = gk.explain(case.operation, *args, **keywords)
            ours = _peers.ladder(case.operation, shared) if case.ladder else [_peers.ours(case.operation)]
            ours = _peers.credited(ours, plan)
            cache, tf32 = "warm" if case.per_call else "cold", allows_tf32(shared)
            options = Options(*case.work or (plan.bytes, plan.flops), cache, rtol=case.rtol, atol=case.atol, tf32=tf32)
            return self.contest(case.title, self.peers(case, shared), ours, shared, options, per_call=case.per_call)

        return Job(case.title, run, case if self.compiles(case) else None)

    def contest(
        self,
        title: str,
        peers: list[Contender],
        ours: list[Contender],
        shared: Arguments,
        options: Options,
        *,
        per_call: bool = False,
        tolerance: Tolerance | None = None,
    ) -> Section:
        """Race the peers and ours, the last of which is the one that counts."""
        report = race([*peers, *ours], shared, options, title, tolerance=tolerance, quiet=True)
        times = [row.call_us if per_call else row.device_us for row in report.rows]
        best = min(range(len(peers)), key=times.__getitem__)
        ratio = Ratio(title, times[-1], peers[best].name, times[best])
        text = f"{_tables.as_text(report, footer=False)}\n  gokern has {ratio.value:.3f}x the speed of {ratio.peer}"
        if report.ceiling_gb_per_s and report.device == (self.measured or [report])[0].device:
            self.measured.append(report)
        correct = all(row.correct is not False for row in report.rows)
        return Section(text + ", per call" * per_call, {"report": dataclasses.asdict(report)}, correct, [ratio])


def _made(wanted: Any, framework: str, seed: int) -> Any:
    if isinstance(wanted, list):
        return [_made(item, framework, seed + 100 * i) for i, item in enumerate(wanted)]
    if isinstance(wanted, ResultOf):
        keywords = {name: _made(value, framework, seed) for name, value in wanted.keywords.items()}
        return attrgetter(wanted.operation)(gk)(_made(wanted.of, framework, seed), **keywords)
    if isinstance(wanted, Given):
        place = {"device": "cuda"} if framework == "torch" else {}
        return importlib.import_module(framework).asarray(wanted.values.copy(), **place)
    if not isinstance(wanted, Random):
        return wanted
    if framework != "torch":
        return wanted.view(importlib.import_module(framework).asarray(_host_buffer(wanted, seed)))
    array = wanted.empty_tensor("cuda")
    own = importlib.import_module("torch").Generator(array.device).manual_seed(seed)
    if wanted.fractions:
        return wanted.view(array.uniform_(generator=own))
    if array.is_floating_point() or array.is_complex():
        return wanted.view(array.normal_(std=wanted.scale, generator=own))
    return wanted.view(array.random_(0, 2 if wanted.dtype == "bool" else wanted.below, generator=own))


def _host_buffer(wanted: Random, seed: int) -> Any:
    shape, dtype = wanted.buffer_shape, wanted.dtype
    random: Any = np.random.default_rng(seed)
    if "int" in dtype:
        return random.integers(0, wanted.below, shape, dtype)
    if wanted.fractions:
        return random.random(shape, dtype)
    values = random.standard_normal((*shape, 2) if dtype == "complex64" else shape, np.float32)
    values *= wanted.scale
    if dtype == "complex64":
        return values.view(dtype)[..., 0]
    return values.astype(_dtypes.as_numpy(_dtypes.CODES[dtype]), copy=False)
