"""The backward passes of softmax, the norms and the activations, each giving the gradient of every argument."""

import functools
import importlib

from .. import _peers
from .._backward import Backward, repeatable
from .._compare import Options
from .._contender import Arguments, Contender
from . import rows
from .harness import Bench, Case, Job, Section, host_array

# By operation: its results, and the fewest matrices that its backward pass can read and write.
_MATRICES = {
    "softmax": (1, 3),
    "layer_norm": (1, 3),
    "rms_norm": (1, 3),
    "add_rms_norm": (2, 4),
    "gelu": (1, 3),
    "silu_mul": (1, 5),
    "log_softmax": (1, 3),
}
_VOCABULARY = 50257
# A saved bfloat16 logarithm is up to 2^-6 off where its probability matters, and so is a term that can reach 4.
# torch.compile may compute it afresh instead.
_LOG_SOFTMAX_ATOL = 0.125


def jobs(bench: Bench) -> list[Job]:
    try:
        importlib.import_module("torch")
    except ImportError:
        skipped = Section("backward: skipped, since it needs torch", {"skipped": "needs torch"}, True, [])
        return [Job("backward", lambda: skipped)]
    if "torch" not in bench.frameworks:
        cases = [case(operation, 512, 1024, "float32") for operation in _MATRICES]
    elif bench.quick:
        cases = [case(operation, 2048, 4096, "bfloat16") for operation in _MATRICES]
    else:
        cases = [case(operation, 16384, 4096, "bfloat16") for operation in _MATRICES if operation != "log_softmax"]
        cases += [case("log_softmax", 2048, _VOCABULARY, "bfloat16"), case("layer_norm", 65536, 768, "bfloat16")]
    return [
        Job(each.title, functools.partial(race, bench, each), each if bench.compiles(each) else None) for each in cases
    ]


def case(operation: str, height: int, width: int, dtype: str) -> Case:
    forward = rows.case(operation, height, width, dtype)
    atol = _LOG_SOFTMAX_ATOL if (operation, dtype) == ("log_softmax", "bfloat16") else None
    return forward._replace(title=f"backward of {forward.title}", backward=True, rtol=None, atol=atol)


def race(bench: Bench, case: Case) -> Section:
    results, matrices = _MATRICES[case.operation]
    wanted = case.args + case.args[:1] * results
    if "torch" in bench.frameworks:
        arrays = bench.make(wanted)
    else:
        arrays = tuple(host_array(arg.shape, arg.dtype, seed) for seed, arg in enumerate(wanted))
    shared = Arguments((arrays[:-results], arrays[-results:]), {}, None)
    options = Options(matrices * arrays[0].nbytes, rtol=case.rtol, atol=case.atol)
    with repeatable():
        peers: list[Contender] = [Backward.of(_peers.peer(case.operation, "torch"))]
        if bench.compiles(case):
            peers += _peers.if_it_runs(
                lambda: Backward.of(_peers.compiled_peer(case.operation)), "torch.compile", shared
            )
        ours = Backward.of(_peers.ours(case.operation))
        return bench.contest(case.title, peers, [ours], shared, options)
