"""Times the candidates of the planners' cost models on a GPU, for tools/fit_costs.py.

    PYTHONPATH=python python tools/sweep_costs.py timings.jsonl --seconds 90

It needs the built library, NVRTC and about 4 GB of an idle GPU, and neither Go nor torch. All cores but one compile,
which is what takes the time. Each call is written as soon as it has been timed, and the models take turns, so any
budget gives a usable file. Commit it as tools/timings/sm_ARCH.jsonl.

The file's first line describes the GPU. Each other is a call, the names of its knobs, and for each candidate their
values and then its nanoseconds. From Hopper on, the last line says how many SMs the clusters of each size can occupy.
"""

import argparse
import ctypes
import itertools
import json
import math
import multiprocessing
import os
import pathlib
import random
import statistics
import struct
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

import numpy as np

import gokern as gk
from gokern._call._entry import caller
from gokern._runtime import _devices, _library

FAVOURITES, OTHERS, SHORTLIST = 4, 3, 60  # a call's timed candidates: the model's best, and a draw from its next best
PASSES = 3  # in shuffled order, because the clock wanders at the power cap
BATCH_SECONDS, MOST_IN_BATCH = 1.5e-3, 12
POOL_BYTES, MOST_CALL_BYTES, MOST_FLOPS = 768 << 20, 512 << 20, 4e11
ITEM_BYTES = {"bfloat16": 2, "float32": 4, "uint8": 1}

Call = dict[str, Any]  # as gokern/internal/tuning reads one


def array(dtype: str, *shape: int, transposed: bool = False) -> list[Any]:
    return [dtype, list(shape), transposed]


def nbytes(arg: Any) -> int:
    return ITEM_BYTES[arg[0]] * int(math.prod(arg[1])) if isinstance(arg, list) else 0


def length(rng: random.Random, least: int, most: int, grains: tuple[int, ...] = (8, 64, 64, 256, 1024)) -> int:
    """Return a length that is uniform in its logarithm, and a multiple of one of the grains that is not above it."""
    value = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    grain = rng.choice([grain for grain in grains if grain <= value] or [1])
    return value // grain * grain


# Each of these returns a call and its FLOPs. Few types and epilogues are drawn, so that calls share kernels.


def product(rng: random.Random) -> tuple[Call, float]:
    m, n, k = length(rng, 40, 16384, (1, 64, 256, 1024)), length(rng, 128, 32768), length(rng, 128, 16384)
    kind = rng.choice(["plain"] * 7 + ["odd", "gelu", "batch", "batch", "mn_major", "tf32"])
    dtype, precision = ("float32", "tf32") if kind == "tf32" else ("bfloat16", "exact")
    batch = [rng.choice([4, 12, 32, 96])] if kind == "batch" else []
    x, n = array(dtype, *batch, m, k), n + (kind == "odd")
    if kind == "gelu":
        args = [x, array(dtype, n, k), array(dtype, n), "gelu", None, precision]
    else:
        args = [x, array(dtype, *batch, k, n, transposed=kind != "mn_major"), precision]
    return {"op": "linear" if kind == "gelu" else "matmul", "args": args}, 2.0 * math.prod(batch) * m * n * k


def float32_product(rng: random.Random) -> tuple[Call, float]:
    m, n, k = length(rng, 256, 8192), length(rng, 256, 8192), length(rng, 128, 512)
    args = [array("float32", m, k), array("float32", k, n, transposed=True), "exact"]
    return {"op": "matmul", "args": args}, 30.0 * m * n * k  # at the CUDA cores' rate


def quantized(rng: random.Random) -> tuple[Call, float]:
    m = rng.choice([1, 1, 16, 32, length(rng, 33, 4096, (1, 64)), length(rng, 33, 4096, (1, 64))])
    n, k, bits = length(rng, 1024, 32768, (64, 1024)), length(rng, 1024, 16384, (256, 1024)), rng.choice([4, 4, 4, 8])
    packed = array("uint8", n // 64, 8 * k * bits + k // 128 * (128 + 8 * bits))
    args = [array("bfloat16", m, k), packed, None, f"v1 {n} {k} uint{bits} 128 packed bfloat16 bfloat16"]
    return {"op": "quantized_linear", "args": [*args, *[None] * 4]}, 2.0 * m * n * k


def attention(rng: random.Random, dtype: str, queries: int, keys: int, batch: int) -> tuple[Call, float]:
    heads, dim = rng.choice([8, 12, 16, 32]), rng.choice([64, 128])
    kv = array(dtype, batch, heads // rng.choice([1, 4]), keys, dim)
    args = [
        array(dtype, batch, heads, queries, dim),
        kv,
        kv,
        None,
        None,
        rng.choice([None, "bottom_right"]),
        *[None] * 8,
    ]
    return {"op": "attention", "args": args}, (
        60.0 if dtype == "float32" else 4.0
    ) * batch * heads * queries * keys * dim


def decode(rng: random.Random) -> tuple[Call, float]:
    return attention(rng, "bfloat16", 1, length(rng, 512, 65536), length(rng, 1, 32, (1,)))


def prefill(rng: random.Random, dtype: str = "bfloat16") -> tuple[Call, float]:
    tokens = length(rng, 128, 8192)
    return attention(rng, dtype, tokens, tokens, length(rng, 1, 16, (1,)))


def float32_prefill(rng: random.Random) -> tuple[Call, float]:
    return prefill(rng, "float32")


_ROUND = [product, quantized, product, decode, product, prefill, product, quantized, product]
KINDS = [*_ROUND, float32_product, *_ROUND, float32_prefill]  # more of those whose models have more coefficients


class Case(NamedTuple):
    call: Call
    model: str
    knobs: list[dict[str, int]]

    def variants(self) -> list[str]:
        return [str(gk.variant("default", **knobs)) for knobs in self.knobs]


def draw(seed: int, count: int, only: str) -> Iterator[Case]:
    """Yield the cases among so many calls in which a model, whose name starts with `only`, has a choice to make."""
    rng = random.Random(seed)
    for kind in itertools.islice(itertools.cycle(KINDS), count):
        call, flops = kind(rng)
        while flops > MOST_FLOPS or sum(map(nbytes, call["args"])) > MOST_CALL_BYTES:
            call, flops = kind(rng)
        ranking = _library.ask("candidates", 0, json.dumps(call), SHORTLIST)
        if ranking and len(ranking["candidates"]) > 1 and ranking["model"].startswith(only):
            knobs = [candidate["knobs"] for candidate in ranking["candidates"]]
            rest = knobs[FAVOURITES:]
            yield Case(call, ranking["model"], knobs[:FAVOURITES] + rng.sample(rest, min(OTHERS, len(rest))))


def precompile(job: tuple[str, str]) -> str:
    """In a worker, which makes no context and so leaves the GPU alone. Return what went wrong, if anything did."""
    _devices.open_gpu(0)
    try:
        _library.ask("precompile", 0, *job)
    except (ValueError, gk.CompileError) as error:
        return f"{job}: {error}"
    return ""


class Operands:
    """Gives views of random numbers, each after the last, so that L2 holds none of a call's inputs."""

    def __init__(self) -> None:
        normal = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
        halves = gk.astype(normal, "bfloat16", device="cpu")
        self._pools, self._next = {}, 0
        for dtype, values in ("float32", normal), ("bfloat16", halves), ("uint8", halves.view(np.uint8)):
            block, pool = gk.asarray(values), gk.empty((POOL_BYTES // values.nbytes, values.size), dtype)
            for row in pool:
                gk.copy(row, block)
            self._pools[dtype] = pool.reshape(-1)

    def take(self, arg: Any) -> Any:
        if not (size := nbytes(arg)):
            return arg
        dtype, shape, transposed = arg
        start = self._next if self._next + size <= POOL_BYTES else 0
        self._next = start + (size + 1023) // 1024 * 1024
        flat = self._pools[dtype][start // ITEM_BYTES[dtype] : (start + size) // ITEM_BYTES[dtype]]
        if not transposed:
            return flat.reshape(shape)
        return flat.reshape(*shape[:-2], shape[-1], shape[-2]).transpose(*range(len(shape) - 2), -1, -2)


class Timer:
    """Times calls that are queued behind a delay on the GPU, so that the host's time plays no part."""

    def __init__(self, stream: gk.Stream) -> None:
        self._stream, self._operands, self._start, self._end = stream, Operands(), gk.Event(), gk.Event()
        self._queueing = 1e-4  # seconds a call
        _library.ask("delay", 0, stream.handle, 0)  # compiles it

    def _batch(self, run: Callable[[], object], count: int) -> float:
        """Return the seconds of a call, or NaN if the host keeps falling behind."""
        for _ in range(4):
            delay, began = 1.3 * self._queueing * count + 2e-4, time.perf_counter()
            _library.ask("delay", 0, self._stream.handle, int(delay * 1e9))
            self._start.record()
            for _ in range(count):
                run()
            self._end.record()
            took = time.perf_counter() - began
            self._queueing = took / count
            self._end.synchronize()
            if took < delay:
                return self._start.elapsed_time(self._end) / 1e3 / count
        return math.nan

    def nanoseconds(self, call: Call, variants: list[str], rng: random.Random) -> dict[str, int]:
        op, args = call["op"], call["args"]
        count = min(math.ceil(2 * gk.devices()[0].l2_bytes / sum(map(nbytes, args))) + 1, 64)
        inputs = itertools.cycle([[self._operands.take(arg) for arg in args] for _ in range(count)])
        outs = itertools.cycle([caller()(op, None, None, None, *next(inputs)) for _ in range(2)])

        def runner(variant: str) -> Callable[[], object]:
            return lambda: caller()(op, next(outs), None, variant, *next(inputs))

        for variant in variants:
            runner(variant)()  # loads its kernel
        self._stream.synchronize()
        once = self._batch(runner(variants[0]), 2)
        batch = min(max(round(BATCH_SECONDS / once), 3), MOST_IN_BATCH) if once > 0 else MOST_IN_BATCH
        seconds: dict[str, list[float]] = {variant: [] for variant in variants}
        for _ in range(PASSES):
            for variant in rng.sample(variants, len(variants)):
                if (each := self._batch(runner(variant), batch)) > 0:
                    seconds[variant].append(each)
        return {variant: round(statistics.median(each) * 1e9) for variant, each in seconds.items() if each}


def cluster_occupancy(shared_bytes: int) -> list[int]:
    """Return how many SMs the driver fills with clusters of 1 to 8 blocks, if a block needs a whole one."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"asking for the clusters' occupancy gave CUDA error {status}")

    context, module, probe = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    check(cuda.cuCtxPushCurrent_v2(context))
    ptx = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n"
    check(cuda.cuModuleLoadData(ctypes.byref(module), ptx))
    check(cuda.cuModuleGetFunction(ctypes.byref(probe), module, b"probe"))
    check(cuda.cuFuncSetAttribute(probe, 8, shared_bytes))  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    occupied, clusters = [], ctypes.c_int()
    for size in range(1, 9):
        # A CUlaunchAttribute of CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, and a CUlaunchConfig.
        attribute = ctypes.create_string_buffer(struct.pack("i4x3I52x", 4, size, 1, 1))
        config = struct.pack("7IPPI4x", 1024 * size, 1, 1, 128, 1, 1, shared_bytes, 0, ctypes.addressof(attribute), 1)
        check(cuda.cuOccupancyMaxActiveClusters(ctypes.byref(clusters), probe, config))
        occupied.append(clusters.value * size)
    check(cuda.cuCtxPopCurrent_v2(ctypes.byref(context)))
    return occupied


def write(file: TextIO, line: dict[str, Any]) -> None:
    print(json.dumps(line, separators=(",", ":")), file=file, flush=True)


def sweep(file: TextIO, cases: list[Case], deadline: float, workers: int) -> int:
    """Write the timings of the cases that can be had before the deadline, and return how many those are."""
    jobs = [(json.dumps(case.call), variant) for case in cases for variant in case.variants()]
    written, rng = 0, random.Random(0)
    with multiprocessing.get_context("spawn").Pool(workers, os.nice, (10,)) as pool, gk.Stream() as stream:
        compiled, timer = pool.imap(precompile, jobs), Timer(stream)
        for case in cases:
            try:
                problems = [compiled.next(max(deadline - time.monotonic(), 0)) for _ in case.knobs]
            except multiprocessing.TimeoutError:
                break
            if time.monotonic() > deadline:
                break
            if any(problems):
                print(*filter(None, problems), sep="\n", file=sys.stderr)
                continue
            times, names = timer.nanoseconds(case.call, case.variants(), rng), sorted(case.knobs[0])
            rows = [
                [*(knobs[name] for name in names), times[variant]]
                for knobs, variant in zip(case.knobs, case.variants(), strict=True)
                if variant in times
            ]
            write(file, case.call | {"knobs": names, "times": rows})
            written += 1
    return written


def main(argv: list[str] | None = None) -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=pathlib.Path, help="the file to write, which must not exist")
    parser.add_argument("--seconds", type=float, default=600, help="when to stop; 600 by default")
    parser.add_argument("--calls", type=int, default=600, help="how many to draw; 600 by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", default="", help="the start of their names, such as matmul; all by default")
    parser.add_argument("--workers", type=int, default=max(len(os.sched_getaffinity(0)) - 1, 1), help="that compile")
    args = parser.parse_args(argv)
    if args.timings.exists():
        parser.error(f"{args.timings} exists already")
    nvrtc, system = _devices.open_gpu(0)["version"], _library.ask("system")
    gpu, cases = system["gpus"][0], list(draw(args.seed, args.calls, args.models))
    with args.timings.open("x") as file:
        write(file, {"gpu": gpu, "driver": system["driver"], "nvrtc": nvrtc, "seed": args.seed})
        print(f"timed {sweep(file, cases, began + args.seconds, args.workers)} of {len(cases)} calls on {gpu['name']}")
        if gpu["arch"] >= 90:
            write(file, {"cluster_sms": cluster_occupancy(gpu["shared_memory_per_block"])})


if __name__ == "__main__":
    main()
