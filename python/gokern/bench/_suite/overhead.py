"""The host's time for a call: the records' cases, and calls that autograd records."""

import functools
import importlib
import importlib.util
from typing import Any

import gokern as gk

from .._backward import as_leaves
from .._compare import Options
from .._contender import Contender
from .._record.cases import Case, Random
from .harness import Bench, Job, Section


def jobs(bench: Bench) -> list[Job]:
    listed = bench.jobs("overhead")
    if bench.setup.with_torch or (not bench.on_gpu and importlib.util.find_spec("torch")):
        case = Case("add float32 (256, 256) that needs a gradient", "add", (Random((256, 256)),) * 2)
        listed.append(Job(case.title, functools.partial(_recorded, bench, case)))
    return listed


def _leaf(array: Any) -> Any:
    return as_leaves([array])[0]


def _recorded(bench: Bench, case: Case) -> Section:
    torch, shared = importlib.import_module("torch"), bench.arguments(case)
    peer, ours = Contender("torch", torch.add, convert=_leaf), Contender("gokern", gk.add, convert=_leaf)
    options = Options(gk.explain("add", *shared.args).bytes, cache="warm")
    with torch.enable_grad():
        return bench.contest(case.title, [peer], [ours], shared, options, per_call=True)
