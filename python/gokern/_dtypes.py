"""The element types, by the numbers that Go and C use."""

import functools
from typing import Any

import numpy as np

NAMES = ("", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
SIZES = (0, 1, 4, 8, 2, 2, 4, 8)
CODES = {name: code for code, name in enumerate(NAMES) if name}
UINT8, FLOAT32 = CODES["uint8"], CODES["float32"]


def is_float(code: int) -> bool:
    return code >= CODES["float16"]


def name_of(dtype: Any) -> str:
    """Return the name of a type given as a string, or as NumPy, torch, CuPy or JAX spell it."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if dtype is None or (isinstance(dtype, str) and dtype in CODES):
        return str(dtype)
    try:
        return _numpy_name(np.dtype(dtype))
    except (TypeError, ValueError, SyntaxError):
        return repr(dtype)


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy spends microseconds on this


def code_of(dtype: Any) -> int:
    """Return an array's type as a number. The error's text follows the array's name."""
    name = name_of(dtype)
    if name not in CODES:
        raise TypeError(f"has type {name}, but must have one of {', '.join(CODES)}")
    return CODES[name]


@functools.cache
def as_numpy(code: int) -> np.dtype[Any]:
    if NAMES[code] == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(NAMES[code])
