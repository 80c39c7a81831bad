"""How long tuning takes, and what it adds to a call."""

import contextlib
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

import gokern as gk

from .._compare import Options
from .._contender import Arguments, Contender
from .._record.cases import Random
from .._tune import settings_of, tune
from .harness import Bench, Section

MATMUL = """
#define BM 64
#define BN 64
#define BK 8
#define TM 4
#define TN 4
// A block computes BM x BN results and a thread TM x TN. The tiles divide n.
__global__ void __launch_bounds__(BM * BN / (TM * TN)) matmul(int n, const float *a, const float *b, float *c) {
  constexpr int threads = BM * BN / (TM * TN), across = BN / TN, down = BM / TM;
  __shared__ float left[BK][BM + 1], right[BK][BN];
  int x = threadIdx.x % across, y = threadIdx.x / across, row = blockIdx.y * BM, column = blockIdx.x * BN;
  float sums[TM][TN] = {};
  for (int k0 = 0; k0 < n; k0 += BK) {
    for (int i = threadIdx.x; i < BM * BK; i += threads) left[i % BK][i / BK] = a[(row + i / BK) * n + k0 + i % BK];
    for (int i = threadIdx.x; i < BK * BN; i += threads) right[i / BN][i % BN] = b[(k0 + i / BN) * n + column + i % BN];
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < BK; ++k)
#pragma unroll
      for (int i = 0; i < TM; ++i)
#pragma unroll
        for (int j = 0; j < TN; ++j) sums[i][j] += left[k][y + i * down] * right[k][x + j * across];
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < TM; ++i)
#pragma unroll
    for (int j = 0; j < TN; ++j) c[(row + y + i * down) * n + column + x + j * across] = sums[i][j];
}
"""
_SPACE = {"BM": [32, 64, 128], "BN": [32, 64, 128], "BK": [8, 16, 32], "TM": [2, 4, 8], "TN": [2, 4, 8]}
_SETTINGS = 200
_ADD = """
__global__ void add(const float *x, const float *y, float *out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}
"""


def many_settings(bench: Bench, title: str, _: int, *, n: int = 1024, count: int = _SETTINGS) -> Section:
    """Every setting is compiled, checked and timed afresh, and then the same call is made again."""
    settings = settings_of(_SPACE, lambda BM, BN, BK, TM, TN: 32 <= BM * BN // (TM * TN) <= 1024)[-count:]
    a, b, c = bench.make((Random((n, n)),) * 3)
    kernel = gk.Kernel(f"// {uuid.uuid4()}, which no cache has seen\n{MATMUL}")

    def product(a: Any, b: Any, out: Any, **s: int) -> None:
        threads = s["BM"] * s["BN"] // (s["TM"] * s["TN"])
        kernel.define(**s)((n // s["BN"], n // s["BM"]), threads, (n, a, b, out))

    reports, seconds = [], []
    with _storing_apart():
        for _ in range(2):
            began = time.perf_counter()
            reports.append(tune(product, a, b, out=c, space=settings, reference=gk.matmul, rtol=1e-4, atol=1e-3))
            seconds.append(time.perf_counter() - began)
    report, cores = reports[0], len(os.sched_getaffinity(0))
    text = (
        f"{title}\n{report!r}\n  {seconds[0]:.1f} s on {cores} cores; {seconds[1]:.1f} s again, with the timings stored"
    )
    data = {"tuning_seconds": seconds[0], "again_seconds": seconds[1], "cores": cores, "best": report.best}
    return Section(text, data, not report.failed and all(row.correct for row in report.rows), [])


def tuned_call(bench: Bench, title: str, _: int) -> Section:
    """The plain call is the same function's, with the chosen setting as its default."""
    count, kernel = 256 * 256, gk.Kernel(_ADD)
    x, y, out = bench.make((Random((count,)),) * 3)

    def add(x: Any, y: Any, out: Any, block: int = 256) -> None:
        kernel(count // block, block, (x, y, out, count))

    with _storing_apart():
        tuned = gk.autotune(space={"block": [128, 256]})(add)
        tuned(x, y, out)
    add.__defaults__ = (tuned.report.best["block"],)
    shared, options = Arguments((x, y, out), {}, None), Options(cache="warm")
    section = bench.contest(
        title, [Contender("plain", add)], [Contender("gokern", tuned)], shared, options, per_call=True
    )
    extra = section.ratios[0].gokern_us - section.ratios[0].peer_us
    correct = section.correct and np.array_equal(gk.asnumpy(out), gk.asnumpy(x) + gk.asnumpy(y))
    return Section(
        f"{section.text}\n  tuning adds {extra:.2f} us a call", section.data | {"extra_us": extra}, correct, []
    )


@contextlib.contextmanager
def _storing_apart() -> Iterator[None]:
    """Keep timings in a new folder. Compiled kernels still go where they did when the GPU was opened."""
    before = os.environ.get("GOKERN_CACHE_DIR")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GOKERN_CACHE_DIR"] = folder
        try:
            yield
        finally:
            if before is None:
                del os.environ["GOKERN_CACHE_DIR"]
            else:
                os.environ["GOKERN_CACHE_DIR"] = before
