"""The tools for users' own kernels: launching, tuning, fused expressions, copies, streams, and the timer itself."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import gokern as gk

from .. import _peers
from .._arrays import as_torch
from .._backward import as_leaves
from .._compare import Options
from .._contender import Arguments, Contender
from .._record.cases import Random
from . import tuning
from .harness import Bench, Job, Section

_SAXPY = """
extern "C" __global__ void saxpy(float a, const float *x, const float *y, float *out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a * x[i] + y[i];
}
"""
_NO_ARGUMENTS = Arguments((), {}, None)


def jobs(bench: Bench) -> list[Job]:
    if not bench.on_gpu:
        return []
    power = 22 if bench.quick else 26
    cases: dict[str, Callable[[Bench, str, int], Section]] = {
        "elementwise of three inputs, beside an add of as many bytes": _expression,
        f"copy in, add and copy out 2^{power} floats on two streams": _two_streams,
        "add beside itself": _itself,
        "tuning 200 settings of a tiled matmul": tuning.many_settings,
        "a tuned call beside a plain one": tuning.tuned_call,
    }
    if "torch" in bench.frameworks:
        cases["elementwise's backward pass, beside an add of as many bytes"] = _expression_backward
        cases[f"pinned copy of 2^{power} floats to the GPU"] = functools.partial(_pinned, upward=True)
        cases[f"pinned copy of 2^{power} floats from the GPU"] = functools.partial(_pinned, upward=False)
    if "cupy" in bench.frameworks:
        kinds: dict[str, Any] = {"CuPy arrays": _peers.as_cupy, "gokern Arrays": gk.asarray}
        kinds |= {"torch tensors": as_torch} if "torch" in bench.frameworks else {}
        for kind, convert in kinds.items():
            cases[f"launch of a small Kernel on {kind}"] = functools.partial(_launch, convert=convert)
    return [Job(title, functools.partial(case, bench, title, 1 << power)) for title, case in cases.items()]


def _launch(bench: Bench, title: str, _: int, convert: Callable[[Any], Any]) -> Section:
    count = 256 * 256
    args = (np.float32(2), *bench.make((Random((count,)),) * 3), np.int32(count))
    peer = Contender("cupy.RawKernel", importlib.import_module("cupy").RawKernel(_SAXPY, "saxpy"), {}, _peers.as_cupy)
    ours = Contender("gokern", gk.Kernel(_SAXPY), {}, convert)
    shared = Arguments(((256,), (256,), args), {}, None)
    return bench.contest(title, [peer], [ours], shared, Options(cache="warm"), per_call=True)


def _expression(bench: Bench, title: str, count: int) -> Section:
    x, y, z, out = bench.make((Random((3 * count // 2,)),) * 4)
    a, b, c = bench.make((Random((2 * count,)),) * 3)
    formula = gk.elementwise("x * y + tanhf(z)")
    peer = Contender("gokern add", functools.partial(gk.add, a, b, out=c))
    ours = Contender("gokern", functools.partial(formula, x=x, y=y, z=z, out=out))
    return bench.contest(title, [peer], [ours], _NO_ARGUMENTS, Options(24 * count, check=False))


def _expression_backward(bench: Bench, title: str, count: int) -> Section:
    """It reads the gradient and three operands, and writes three gradients. Both allocate their results."""
    torch, count = importlib.import_module("torch"), count // 4
    grad, *operands = bench.make((Random((3 * count,)),) * 4)
    a, b = bench.make((Random((7 * count,)),) * 2)
    x, y, z = inputs = as_leaves(operands)
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        result = gk.elementwise("x * y + tanhf(z)")(x=x, y=y, z=z)
        backward = functools.partial(torch.autograd.grad, result, inputs, grad, retain_graph=True)
        wanted = torch.autograd.grad(x * y + z.tanh(), inputs, grad)
        correct = all(torch.allclose(got, want, 1e-5, 1e-5) for got, want in zip(backward(), wanted, strict=True))
        peer, ours = Contender("gokern add", functools.partial(gk.add, a, b)), Contender("gokern", backward)
        section = bench.contest(title, [peer], [ours], _NO_ARGUMENTS, Options(84 * count, check=False))
    return section._replace(correct=correct)


def _pinned(bench: Bench, title: str, count: int, upward: bool) -> Section:
    pair = (gk.empty(count), gk.empty(count, memory="pinned"))
    to, source = pair if upward else pair[::-1]
    torch = importlib.import_module("torch")
    tensors = (torch.empty(count, device="cuda"), torch.empty(count, pin_memory=True))
    their_to, their_source = tensors if upward else tensors[::-1]

    def copy(function: Callable[..., Any], *args: Any) -> None:
        function(*args)  # returning a host array would put the copy on the wall clock

    peer = Contender("torch", functools.partial(copy, their_to.copy_, their_source, True))
    ours = Contender("gokern", functools.partial(copy, gk.copy, to, source))
    return bench.contest(title, [peer], [ours], _NO_ARGUMENTS, Options(4 * count, check=False))


def _two_streams(bench: Bench, title: str, count: int) -> Section:
    chunks = 8
    source, result = (gk.empty((chunks, count // chunks), memory="pinned") for _ in range(2))
    np.asarray(source)[...] = np.random.default_rng(0).standard_normal(source.shape, np.float32)
    on_gpu = gk.empty(source.shape)

    def pipeline(streams: list[gk.Stream]) -> Any:
        for i in range(chunks):
            with streams[i % len(streams)]:
                chunk = gk.copy(on_gpu[i], source[i])
                gk.copy(result[i], gk.add(chunk, 1.0, out=chunk))
        return np.asarray(result)  # waits for the copies

    one = Contender("one stream", functools.partial(pipeline, [gk.Stream()]))
    two = Contender("gokern", functools.partial(pipeline, [gk.Stream(), gk.Stream()]))
    section = bench.contest(title, [one], [two], _NO_ARGUMENTS, Options(check=False))
    return section._replace(correct=bool(np.array_equal(np.asarray(result), np.asarray(source) + 1)))


def _itself(bench: Bench, title: str, count: int) -> Section:
    a, b, out = bench.make((Random((count // 16,)),) * 3)
    return bench.contest(
        title, [Contender("itself", gk.add)], [_peers.ours("add")], Arguments((a, b), {}, out), Options()
    )
