"""Fills torch.compile's on-disk cache from several processes, and gokern's from threads, since a case takes seconds."""

import concurrent.futures
import contextlib
import functools
import importlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .. import _backward, _peers
from .._contender import Arguments
from .._record.cases import Case, Given, Random

_MOST_PROCESSES = 16  # each opens the GPU and holds a case's inputs
_PATIENCE_SECONDS = 90
_WORKER = "import pickle, sys; pickle.load(sys.stdin.buffer)()"


def fill_cache(cases: Sequence[Case], device: str) -> None:
    """Compile the cases' peers, and return when no worker is left. What fails here is compiled when its case runs."""
    count = min(len(cases), len(os.sched_getaffinity(0)), _MOST_PROCESSES) if cases else 0
    if count < 2:
        return
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), contextlib.ExitStack() as stack:
        workers = [_start(functools.partial(compile_each, cases[i::count], device), stack) for i in range(count - 1)]
        # This process has to load the compiler too, so it takes the smallest share while it waits.
        compile_each(cases[count - 1 :: count], device)
        _wait(workers, _PATIENCE_SECONDS)


def run_apart(tasks: Sequence[Callable[[], None]]) -> None:
    """Run each task that fills the cache in a process of its own, and return when none is left."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), contextlib.ExitStack() as stack:
        _wait([_start(task, stack) for task in tasks], 3 * _PATIENCE_SECONDS)


def in_threads(makers: Sequence[Callable[[], Callable[[], Any]]]) -> None:
    """Make each task on this thread, once another is free to run it. What fails here fails again when its case runs."""
    count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    free = threading.Semaphore(count)
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        for make in makers:
            free.acquire()
            try:
                pool.submit(make()).add_done_callback(lambda _: free.release())
            except Exception:
                free.release()


def _wait(workers: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.wait(deadline - time.monotonic())


def _start(task: Callable[[], None], stack: contextlib.ExitStack) -> subprocess.Popen[bytes]:
    command, nowhere = [sys.executable, "-P", "-c", _WORKER], subprocess.DEVNULL
    worker = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere))
    stack.callback(worker.kill)
    assert worker.stdin is not None
    with worker.stdin:
        pickle.dump(task, worker.stdin)
    return worker


def _unfilled(arg: Any, device: str) -> Any:
    if isinstance(arg, Given):
        arg = Random(arg.values.shape, arg.values.dtype.name)
    return arg.view(arg.empty_tensor(device)) if isinstance(arg, Random) else arg


def compile_each(cases: Sequence[Case], device: str) -> None:
    for case in cases:
        with contextlib.suppress(Exception), _backward.repeatable() if case.backward else contextlib.nullcontext():
            args = [_unfilled(arg, device) for arg in case.args]
            args = _backward.as_leaves(args) if case.backward else args
            peer = _peers.compiled_peer(case.operation, compile_only)
            bound, keywords = peer.bind(Arguments(tuple(args), dict(case.keywords), None))
            peer.fn(*bound, **keywords)


def compile_only(graph: Any, inputs: Any, options: dict[str, Any]) -> NoReturn:
    """Compile as torch's own back end does, and stop short of the first run.

    That run times launch configurations and caches the winner. On a GPU that the workers share, a slow one could win.
    """
    importlib.import_module("torch._inductor").compile(graph, inputs, options)
    raise RuntimeError("compiled, and not to be run")
