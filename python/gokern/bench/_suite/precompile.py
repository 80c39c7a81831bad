"""Fills torch.compile's on-disk cache from several processes, since each case takes seconds to compile."""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import _backward, _peers
from .._contender import Arguments
from .._record.cases import Case, Random

_MOST_PROCESSES = 16  # each opens the GPU and holds a case's inputs
_PATIENCE_SECONDS = 90
_WORKER = f"import pickle, sys, {__name__} as work; work.compile_each(*pickle.load(sys.stdin.buffer))"


def fill_cache(cases: Sequence[Case], device: str) -> None:
    """Compile the cases' peers, and return when no worker is left. What fails here is compiled when its case runs."""
    count = min(len(cases), len(os.sched_getaffinity(0)), _MOST_PROCESSES) if cases else 0
    if count < 2:
        return
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), contextlib.ExitStack() as stack:
        workers = [_start(cases[index::count], device, stack) for index in range(count - 1)]
        # This process has to load the compiler too, so it takes the smallest share while it waits.
        compile_each(cases[count - 1 :: count], device)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for worker in workers:
            worker.wait(deadline - time.monotonic())


def _start(cases: Sequence[Case], device: str, stack: contextlib.ExitStack) -> subprocess.Popen[bytes]:
    command, nowhere = [sys.executable, "-P", "-c", _WORKER], subprocess.DEVNULL
    worker = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere))
    stack.callback(worker.kill)
    assert worker.stdin is not None
    with worker.stdin:
        pickle.dump((cases, device), worker.stdin)
    return worker


def compile_each(cases: Sequence[Case], device: str) -> None:
    for case in cases:
        with contextlib.suppress(Exception), _backward.repeatable() if case.backward else contextlib.nullcontext():
            args = [arg.view(arg.empty_tensor(device)) if isinstance(arg, Random) else arg for arg in case.args]
            args = _backward.as_leaves(args) if case.backward else args
            peer = _peers.compiled_peer(case.operation, _compile_only)
            bound, keywords = peer.bind(Arguments(tuple(args), dict(case.keywords), None))
            peer.fn(*bound, **keywords)


def _compile_only(graph: Any, inputs: Any, options: dict[str, Any]) -> NoReturn:
    """Compile as torch's own back end does, and stop short of the first run.

    That run times launch configurations and caches the winner. On a GPU that the workers share, a slow one could win.
    """
    importlib.import_module("torch._inductor").compile(graph, inputs, options)
    raise RuntimeError("compiled, and not to be run")
