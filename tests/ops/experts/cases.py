"""Mixtures of experts that between them take each route."""

from typing import NamedTuple

import numpy as np

from gokern.bench._ops import quantized
from gokern.bench._record.values import normal


def weight_of(shape, kind, dtype, values, seed):
    if kind not in ("dense", "transposed"):
        return quantized.weight(shape, dtype, kind, 64)
    dense = values(shape, dtype, seed)
    return dense if kind == "dense" else dense.mT.copy().mT


class Mixture(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    width: int
    inner: int
    kinds: tuple = ("dense", "dense")
    oai: bool = False
    variant: str = "default"
    launches: int = 4
    biased: bool = False


TRANSPOSED, INT4, MXFP4 = ("transposed",) * 2, (4, 4), ("mxfp4",) * 2
MIXTURES = {
    "step": Mixture(4, 6, 5, 576, 64, variant="default(stages=2, stage_kib=16, tile_rows=14, blocks=3)", launches=2),
    "step mxfp4": Mixture(3, 3, 4, 192, 64, MXFP4, True, "default(blocks=2)", 2),
    "halves": Mixture(100, 2, 2, 72, 136, variant="wgmma(tile_n=256, blocks=2)"),
    "interleaved": Mixture(9, 3, 3, 136, 72, TRANSPOSED, True, "default(blocks=2)"),
    "fp8 and dense": Mixture(
        20, 2, 3, 200, 128, ("fp8", "dense"), variant="default(blocks=2)", biased=True, launches=5
    ),
    "interleaved int8": Mixture(20, 2, 3, 72, 67, (8, 8), True, "default(blocks=2)"),
}
LARGE_MIXTURES = {
    "step of one": Mixture(1, 8, 16, 2048, 768, launches=2),
    "step of eight": Mixture(8, 4, 8, 2880, 960, oai=True, launches=2),
    "step int4": Mixture(2, 8, 12, 2048, 768, INT4, launches=2),
    "step fp8": Mixture(1, 2, 4, 1024, 3584, ("fp8", "fp8"), launches=2),
    "step in stages": Mixture(4, 6, 7, 576, 576, variant="default(stages=2, stage_kib=16)", launches=2),
    "ragged halves": Mixture(150, 2, 3, 264, 136, variant="wgmma(tile_n=256)"),
    "few": Mixture(32, 8, 64, 1024, 384),
    "few mxfp4": Mixture(32, 4, 32, 960, 960, MXFP4, True),
    "many": Mixture(2100, 4, 16, 1024, 768, launches=5),
    "many transposed": Mixture(2100, 2, 4, 960, 960, TRANSPOSED, True),
    "many in clusters": Mixture(2100, 2, 4, 1024, 1024),
    "many int4": Mixture(1000, 2, 8, 1024, 768, INT4),
    "many by mma": Mixture(1000, 2, 8, 1024, 768, variant="mma", launches=5),
}


def mixture(case, dtype="bfloat16"):
    """The first token's choices are alike, the second has one of none, and the third an invalid one."""
    tokens, top_k, count, width, inner = case[:5]

    def unit(shape, dtype, seed):
        return (normal(shape, "float32", seed) / shape[-1] ** 0.5).astype(dtype)

    shapes = (count, 2 * inner, width), (count, width, inner)
    layers = [weight_of(shape, kind, dtype, unit, 1) for shape, kind in zip(shapes, case.kinds, strict=True)]
    experts = np.random.default_rng(0).integers(0, count, (tokens, top_k))
    weights = normal(experts.shape, "float32", 3)
    if tokens > 2:
        experts[0], experts[1, 0], weights[1, 0], experts[2, -1] = 1, count, np.nan, count + 1
    biases = [normal(shape[:2], dtype, 4) for shape in shapes if case.oai or case.biased]
    gate = {"activation": "swiglu_oai", "interleaved": True, "limit": 1.5} if case.oai else {}
    return [normal((tokens, width), dtype), *layers, experts, weights, *biases], gate
