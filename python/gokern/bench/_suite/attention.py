"""`attention`. A title gives the batch, query/KV heads, queries x keys and head size. Contenders allocate results."""

from typing import Any

from .._attention_equivalents import TOLERANCES
from .harness import Bench, Case, Job, Random

# Batch and keys. The last two batches leave part of the GPU idle unless their keys are split.
_CACHES = (1, 32768), (4, 8192), (8, 8192), (16, 4096), (32, 4096), (64, 2048), (1, 1024), (20, 1024), (50, 2048)


def case(
    batch: int,
    heads: tuple[int, int],
    lengths: tuple[int, int],
    dim: int,
    *,
    dtype: str = "bfloat16",
    length_major: bool = False,
    **keywords: Any,
) -> Case:
    title = f"attention {dtype} b{batch} h{heads[0]}/{heads[1]} {lengths[0]}x{lengths[1]} d{dim}"
    title += "".join(f" {name}" for name, value in {**keywords, "length-major": length_major}.items() if value)
    q, kv = (
        Random((batch, length, count, dim), dtype, swapped=(1, 2))
        if length_major
        else Random((batch, count, length, dim), dtype)
        for count, length in zip(heads, lengths, strict=True)
    )
    # A mean of many values is small, and so must its error be. The first causal rows are means of few.
    rtol = TOLERANCES[dtype]
    atol = rtol if keywords.get("causal") else rtol * min(6 * lengths[1] ** -0.5, 1)
    return Case(title, "attention", (q, kv, kv), out=False, keywords=keywords, rtol=rtol, atol=atol)


def prefill(batch: int, heads: tuple[int, int], length: int, dim: int, **options: Any) -> Case:
    return case(batch, heads, (length, length), dim, **options)


def jobs(bench: Bench) -> list[Job]:
    with_torch = "torch" in bench.frameworks
    if with_torch and bench.full_size:
        return [bench.job(each) for each in _full_size()]
    dtype = "bfloat16" if with_torch else "float32"
    square = prefill(1, (4, 2), 256, 64, dtype=dtype, causal=True)
    cases = [square._replace(ladder=bench.on_gpu), case(1, (8, 2), (1, 2048), 64, dtype=dtype)]
    return [bench.job(each) for each in cases]


def _full_size() -> list[Case]:
    plain, grouped = (16, 16), (32, 8)
    return [
        prefill(4, plain, 4096, 128),
        prefill(4, grouped, 4096, 128, causal=True),
        prefill(8, plain, 2048, 128),
        prefill(8, plain, 2048, 128, causal=True),
        prefill(2, plain, 8192, 128),
        prefill(2, plain, 8192, 128, causal=True),
        prefill(2, grouped, 4096, 128, causal=True, length_major=True),
        prefill(16, plain, 1024, 64),
        prefill(4, (32, 32), 4096, 64, causal=True),
        prefill(16, plain, 512, 128, causal=True),
        prefill(8, plain, 1000, 64),
        prefill(2, grouped, 3001, 128, causal=True),
        prefill(4, (32, 32), 2048, 80, causal=True),
        prefill(4, (32, 32), 2048, 96),
        prefill(4, (8, 8), 4096, 256, causal=True),
        *(case(batch, grouped, (1, keys), 128) for batch, keys in _CACHES),
        prefill(4, plain, 2048, 128, mask=Random((2048, 2048), "bool")),
        prefill(1, plain, 8192, 128, causal=True, window=1024),
        prefill(4, plain, 1024, 64, dtype="float32"),
        prefill(4, plain, 2048, 128, dtype="float32", causal=True),
    ]
