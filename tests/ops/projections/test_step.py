"""The decoder's fused linear layer, against float64 with a rounding wherever separate operations would have one."""

from typing import NamedTuple

import numpy as np
import pytest

import gokern as gk
from gokern._ops._layers import layer_arguments
from gokern.bench._record.rounding import ulp, within
from support.harness import assert_matches
from support.hopper import SIMULATED, call, on_hopper, put, rms_norm

EPS = 1e-2


class Step(NamedTuple):
    tokens: int
    k: int
    outputs: tuple[int, ...]
    has: str = ""  # any of: norm, delta, bias, gate, residual
    quantized: dict | None = None
    dtype: str = "bfloat16"
    knobs: dict = {}  # noqa: RUF012


FEW_STAGES = {"stages": 2}
SMALL = {
    "dense": Step(3, 2112, (70, 18, 300), "norm delta bias", knobs=FEW_STAGES | {"tile_rows": 1}),
    "dense residual": Step(4, 192, (1500,), "residual", dtype="float16"),
    "int4 gate": Step(1, 2240, (82, 82), "norm bias gate", {"bits": 4}, knobs=FEW_STAGES),
    "int8": Step(2, 320, (66, 16), "norm", {"bits": 8, "group_size": 32, "symmetric": True}, "float16"),
    "fp8 by rows": Step(2, 2240, (66,), "residual", {"bits": "fp8", "group_size": None}, knobs=FEW_STAGES),
}
LARGE = {
    "qkv": Step(1, 4096, (4096, 1024, 1024), "norm bias"),
    "gate": Step(4, 2560, (10240, 10240), "norm delta gate"),
    "down": Step(2, 14336, (4096,), "residual"),
    "head": Step(4, 576, (49154,), "norm", dtype="float16"),
    "int4 qkv": Step(4, 2048, (2048, 512, 512), "norm delta", {"bits": 4, "group_size": 64}),
    "int4 down": Step(1, 14336, (4096,), "residual", {"bits": 4}),
    "fp8 gate": Step(1, 4096, (14336, 14336), "norm gate", {"bits": "fp8", "group_size": None}),
    "fp8 qkv": Step(3, 2880, (4096, 512, 512), "norm bias", {"bits": "fp8"}, "float16"),
    "mxfp4": Step(2, 2880, (90, 90), "norm bias gate", {"bits": "mxfp4"}),
    "int4 by 16": Step(1, 2880, (2880,), "residual", {"bits": 4, "group_size": 16}),
    "int8 head": Step(1, 1152, (32002,), "norm", {"bits": 8}),
}


def quantized(weight, **format):
    """MXFP4 has no `quantize`, and takes the weight's bytes for codes."""
    if format["bits"] != "mxfp4":
        return gk.quantize(weight, device="cpu", **format)
    blocks = weight.view("uint8")[:, ::4]
    return gk.QuantizedWeight.from_mxfp4(blocks, 118 + blocks[:, ::16] % 2, dtype=weight.dtype)


@on_hopper(SMALL, LARGE)
def test_it_is_the_separate_operations(device, case):
    rng, has = np.random.default_rng(0), case.has.split()

    def new(*shape, scale=1.0, name=None):
        return (scale * rng.standard_normal(shape, "float32")).astype(case.dtype) if name in (None, *has) else None

    x, delta = new(case.tokens, case.k), new(case.tokens, case.k, scale=5, name="delta")
    norm, delta_norm = new(case.k, name="norm"), new(case.k, name="delta")
    residual = new(case.tokens, sum(case.outputs), name="residual")
    weights, biases = (
        [new(n, case.k, scale=case.k**-0.5) for n in case.outputs],
        [new(n, name="bias") for n in case.outputs],
    )
    given = put(device, *weights)
    if case.quantized:
        packed = [quantized(weight, **case.quantized) for weight in weights]
        weights, given = [gk.dequantize(each, device="cpu") for each in packed], [each.to(device) for each in packed]
    layers = [arg for pair in zip(given, put(device, *biases), strict=True) for arg in layer_arguments(*pair)]
    layers += [None] * (12 - len(layers))
    activation = "silu" if "gate" in has else None
    args = put(device, x, *layers, activation, residual, norm, EPS, 0.0, delta, delta_norm, EPS, 1.0)
    got = call("step_linear", args, out=args[14], **case.knobs)

    if delta is not None:
        added = rms_norm(delta, delta_norm, EPS, 1.0).astype("float64")
        got, total = got[0], gk.asnumpy(got[1])
        assert_matches(total, within(case.dtype, x.astype("float64") + added, ulp(added, case.dtype)))
        x = total
    x = (x if norm is None else rms_norm(x, norm, EPS, 0.0)).astype("float64")
    products = [
        x @ weight.astype("float64").T + (0 if bias is None else bias.astype("float64"))
        for weight, bias in zip(weights, biases, strict=True)
    ]
    # Float32's sums, and one normalised element that rounds the other way.
    error = 1e-5 * case.k**0.5 + (norm is not None) * ulp(np.abs(x).mean(), case.dtype) * 4 * case.k**-0.5
    if activation:
        gate, up = products
        want, error = gate / (1 + np.exp(-gate)) * up, error * (1.1 * np.abs(up) + np.abs(gate))
    else:
        want = np.concatenate(products, 1) + (0 if residual is None else residual.astype("float64"))
    assert_matches(gk.asnumpy(got), within(case.dtype, want, error))


def test_it_refuses_more_tokens_than_it_has_room_for():
    x, weight = put(SIMULATED, np.zeros((5, 64), "float16"), np.zeros((16, 64), "float16"))
    with pytest.raises(ValueError, match="at most 4 rows"):
        call("step_linear", [x, weight, *[None] * 20])
