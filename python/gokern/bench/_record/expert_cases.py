"""The benchmark's mixtures of experts, whose tokens choose their experts uniformly."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .cases import Case, Given, Random, ResultOf, Setup, both_passes_of
from .mixtures import OAI

_QUANTIZED: dict[str, dict[str, Any]] = {"int4": {}, "fp8": {"bits": "fp8", "group_size": None}}
_ALLOWED = {"bfloat16": 6e-2, "float32": 1e-4}  # of results near 1, after several roundings on either side


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    oai: bool = False  #: it is transposed, interleaved, biased and clamped

    def choices(self, tokens: int) -> Any:
        return np.random.default_rng(0).random((tokens, self.experts)).argsort(1)[:, : self.top_k].copy()

    def weight(self, n: int, k: int, dtype: str, kind: str) -> Any:
        if self.oai:
            return Random((self.experts, k, n), dtype, scale=k**-0.5, swapped=(1, 2))
        dense = Random((self.experts, n, k), dtype, scale=k**-0.5)
        return ResultOf("quantize", dense, _QUANTIZED[kind]) if kind in _QUANTIZED else dense


_QWEN = Model("Qwen3-30B-A3B", 128, 8, 2048, 768)
_MIXTRAL = Model("Mixtral", 8, 2, 4096, 14336)
_GPT_OSS = Model("gpt-oss-20b", 32, 4, 2880, 2880, oai=True)
_SMALL = Model("a small model", 8, 2, 256, 128)


def _moe(model: Model, tokens: int, dtype: str, kind: str = "") -> Case:
    _, experts, top_k, hidden, inner, oai = model
    choices, size = model.choices(tokens), 4 if dtype == "float32" else 2
    layers = model.weight(2 * inner, hidden, dtype, kind), model.weight(hidden, inner, dtype, kind)
    weights = Random((tokens, top_k), dtype, fractions=True)
    biases = [Random((experts, n), dtype) for n in (2 * inner, hidden) if oai]
    each = 3 * hidden * inner
    read = len(np.unique(choices)) * each * {"int4": 0.5 + 2.5 / 128, "fp8": 1}.get(kind, size)
    return Case(
        f"moe {kind or dtype} {tokens} tokens, {top_k} of {experts} experts of {hidden}x{inner}, as {model.name}",
        "moe",
        (Random((tokens, hidden), dtype), *layers, Given(choices), weights, *biases),
        out=False,
        keywords={"activation": OAI, "interleaved": True, "limit": 7.0} if oai else {},
        rtol=_ALLOWED[dtype],
        atol=_ALLOWED[dtype] * (1 + 3 * oai),
        work=(int(read) + 2 * tokens * hidden * size, 2 * each * choices.size),
    )


def moe_cases(setup: Setup) -> Iterable[Case]:
    dtype = setup.usual_type
    if not (setup.with_torch and setup.full_size):
        yield _moe(_SMALL, 32, "float32")
        return
    for model, counts in (_QWEN, (1, 32, 512, 8192)), (_MIXTRAL, (1, 32, 4096)), (_GPT_OSS, (1, 4096)):
        yield from (_moe(model, tokens, dtype) for tokens in counts)
    yield from (_moe(_QWEN, tokens, dtype, kind) for kind in _QUANTIZED for tokens in (1, 32, 8192))


def backward_cases(setup: Setup) -> Iterable[Case]:
    case = _moe(_QWEN, 8192, "bfloat16") if setup.with_torch and setup.full_size else _moe(_SMALL, 32, "float32")
    assert case.work
    yield both_passes_of(case, 3 * case.work[0], 3 * case.work[1])


def grouped_cases(setup: Setup) -> Iterable[Case]:
    full = setup.with_torch and setup.full_size
    dtype = setup.usual_type if full else "float32"
    for model, tokens in [(_QWEN, 8192), (_MIXTRAL, 4096)] if full else [(_SMALL, 32)]:
        rows, n, k = tokens * model.top_k, model.hidden, model.inner
        offsets = np.searchsorted(np.sort(model.choices(tokens), None), np.arange(model.experts + 1)).astype("int32")
        args = Random((rows, k), dtype), model.weight(n, k, dtype, ""), Given(offsets)
        title = f"grouped_linear {dtype} {rows}x{n}x{k} in {model.experts} groups"
        yield Case(title, "grouped_linear", args, out=False, rtol=_ALLOWED[dtype], atol=_ALLOWED[dtype])
