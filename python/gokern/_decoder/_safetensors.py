"""A folder of safetensors files."""

import importlib
import math
import pathlib
from typing import Any, NamedTuple

import numpy as np

from ._settings import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
_TYPES = FLOATS | {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_TYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class Stored(NamedTuple):
    """A tensor in a file. `type` is as safetensors names it."""

    name: str
    path: pathlib.Path
    type: str
    shape: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def read(self) -> np.ndarray[Any, Any]:
        """safetensors cannot give FP8 to NumPy, and would either parse the header again or keep the pages mapped."""
        return np.fromfile(self.path, _TYPES[self.type], math.prod(self.shape), offset=self.offset).reshape(self.shape)

    def require(self, *types: str) -> "Stored":
        if self.type not in types:
            raise ValueError(f"Decoder.load: {self} has type {self.type}, but must have one of {', '.join(types)}")
        return self


def tensors_of(folder: pathlib.Path) -> dict[str, Stored]:
    """Return a folder's tensors by name. It reads only the files' headers."""
    importlib.import_module("ml_dtypes")  # teaches NumPy the names of bfloat16 and FP8
    tensors: dict[str, Stored] = {}
    for path in shards(folder):
        for tensor in _listed(path):
            if tensor.name in tensors:
                raise ValueError(f"Decoder.load: {tensor.name} is in both {tensors[tensor.name].path} and {path}")
            tensors[tensor.name] = tensor
    return tensors


def shards(folder: pathlib.Path) -> list[pathlib.Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (index := folder / INDEX).exists():
        raise FileNotFoundError(f"Decoder.load: {folder} has neither {SINGLE} nor {INDEX}")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"Decoder.load: {index} must have a weight_map, from tensors' names to those of files")
    return [folder / name for name in sorted(set(files.values()))]


def _listed(path: pathlib.Path) -> list[Stored]:
    """Opening a file checks that its tensors follow one another with no gap, up to its end."""
    safetensors = importlib.import_module("safetensors")
    if not path.is_file():
        raise FileNotFoundError(f"Decoder.load: the shard {path} is missing")
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"Decoder.load: {path} is truncated or damaged: {error}") from None
    tensors, offset = [], path.stat().st_size
    with file:
        for name in reversed(file.offset_keys()):
            header = file.get_slice(name)
            tensor = Stored(name, path, header.get_dtype(), tuple(header.get_shape()), 0).require(*_TYPES)
            offset -= math.prod(tensor.shape) * np.dtype(_TYPES[tensor.type]).itemsize
            tensors.append(tensor._replace(offset=offset))
    return tensors[::-1]
