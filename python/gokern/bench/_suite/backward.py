"""Backward passes, each giving the gradient of every argument that is an array of floats."""

import functools
import importlib
from typing import Any

import numpy as np

import gokern as gk

from .. import _peers
from .._arrays import type_of
from .._backward import Backward, BothPasses, repeatable
from .._compare import Options
from .._contender import Arguments, Contender
from .._optional import if_it_runs
from .._record.cases import Case, Given, Random
from .._record.rounding import parts
from .harness import Bench, Job, Section


def jobs(bench: Bench) -> list[Job]:
    try:
        importlib.import_module("torch")
    except ImportError:
        skipped = Section("backward: skipped, since it needs torch", {"skipped": "needs torch"}, True, [])
        return [Job("backward", lambda: skipped)]
    return [
        Job(case.title, functools.partial(race, bench, case), case if bench.compiles(case) else None)
        for case in bench.cases("backward")
    ]


def _gradient_of(result: Any, case: Case) -> Given | Random:
    """A loss gets 1, as from `backward()`. Images get their own memory format, as from a next layer."""
    if not result.shape:
        return Given(np.ones((), type_of(result)))
    return Random(tuple(result.shape), type_of(result), channels_last=getattr(case.args[0], "channels_last", False))


def race(bench: Bench, case: Case) -> Section:
    on_host = not bench.setup.with_torch
    forward = bench.arguments(case, on_host=on_host)
    results = parts(getattr(gk, case.operation)(*forward.args, **forward.keywords, device="cpu" if on_host else None))
    wanted = [_gradient_of(result, case) for result in results if "float" in type_of(result)]
    del results
    shared = Arguments((forward.args, bench.make(wanted, len(case.args), on_host=on_host)), forward.keywords, None)
    options = Options(case.backward, case.work and case.work[1], rtol=case.rtol, atol=case.atol)
    passes = BothPasses if case.forward_too else Backward
    with repeatable():
        eager = _peers.torch_peers(case.operation, forward, compiled=False)
        peers: list[Contender] = [passes.of(peer) for peer in eager]
        if bench.compiles(case):
            peers += if_it_runs(lambda: passes.of(_peers.compiled_peer(case.operation)), "torch.compile", shared)
        ours = passes.of(_peers.ours(case.operation))
        return bench.contest(case.title, peers, [ours], shared, options)
