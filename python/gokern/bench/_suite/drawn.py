"""The search for cliffs: calls that are drawn afresh in each run, beside eager torch on the same device."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import gokern as gk

from .. import _peers
from .._arrays import as_torch, is_array
from .._compare import Options
from .._contender import Arguments
from .._record.cases import Case
from .._records import RECORDS
from .draws import Draws
from .harness import Bench, Job, Section

_COUNT, _QUICK_COUNT = 300, 12


def jobs(bench: Bench) -> list[Job]:
    if not importlib.util.find_spec("torch"):
        return []
    importlib.import_module("torch")
    draws = Draws(bench.seed, on_gpu=bench.setup.with_torch, quick=bench.quick)
    cases = [draws.case() for _ in range(_QUICK_COUNT if bench.quick else _COUNT)]
    return [_job(bench, case) for case in cases]


def _job(bench: Bench, case: Case) -> Job:
    def explaining() -> Callable[[], Any]:
        shared = _arguments(bench, case)
        return functools.partial(gk.explain, case.operation, *shared.args, **shared.keywords)

    run = functools.partial(_race, bench, case)
    return Job(case.title, run, explaining=explaining if bench.setup.with_torch else None)


def _arguments(bench: Bench, case: Case) -> Arguments:
    args, keywords, _ = bench.arguments(case, on_host=not bench.setup.with_torch)
    return Arguments(tuple(map(_in_tensors, args)), keywords, None)


def _in_tensors(arg: Any) -> Any:
    if isinstance(arg, gk.QuantizedWeight):
        return gk.QuantizedWeight(_packed=as_torch(arg._packed), _format=arg._format)
    return as_torch(arg) if is_array(arg) else arg


def _race(bench: Bench, case: Case) -> Section:
    shared = _arguments(bench, case)
    place = {"device": "cpu"} if bench.on_gpu and not bench.setup.with_torch else {}
    plan, record = gk.explain(case.operation, *shared.args, **shared.keywords, **place), RECORDS[case.operation]
    peers, ours = _peers.torch_peers(case.operation, shared, compiled=False), _peers.ours(case.operation, **place)
    tolerance = record.tolerance(peers[0], shared) if record.tolerance else None
    options = Options(plan.bytes, plan.flops, brief=True)
    section = bench.contest(case.title, peers, _peers.credited([ours], plan), shared, options, tolerance=tolerance)
    return section._replace(data=section.data | {"seed": bench.seed})
