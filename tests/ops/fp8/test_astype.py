"""Casts to and from FP8 give torch's bits."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gokern as gk

DEVICES = ["cpu", "sim:sm_75", "sim:sm_90", pytest.param("cuda", marks=pytest.mark.gpu)]
TYPES = ["float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_tie_and_its_neighbours_round_as_in_torch(device, dtype):
    ties = np.arange(1 << 13, dtype=np.uint32) << 19
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    want = torch.from_numpy(x).to(getattr(torch, dtype)).view(torch.uint8).numpy()
    np.testing.assert_array_equal(gk.astype(x, dtype, device=device).view(np.uint8), want)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_code_widens_exactly(device, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    got, want = gk.astype(codes, "float32", device=device), codes.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


@pytest.mark.parametrize("device", ["cpu", DEVICES[-1]])
@pytest.mark.parametrize("dtype", TYPES)
def test_other_types_and_strides(device, dtype):
    x = np.arange(0, 240, dtype=np.float32).reshape(12, 20)
    for other in "uint8", "int32", "int64", "float16", ml_dtypes.bfloat16, "float64", *TYPES:
        codes = gk.astype(x.astype(other).T, dtype, device=device)
        np.testing.assert_array_equal(codes, x.astype(other).T.astype(np.float32).astype(dtype))
        np.testing.assert_array_equal(
            gk.astype(codes[::2], other, device=device), codes[::2].astype(np.float32).clip(0, 255).astype(other)
        )
    above_a_tie = np.array([{"float8_e4m3fn": 17, "float8_e5m2": 18}[dtype] + 1e-9])
    assert gk.astype(above_a_tie, dtype, device=device).astype(np.float32) > 17
