"""A folder of safetensors files."""

import contextlib
import importlib
import pathlib
from typing import Any

import numpy as np

from ._settings import read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Checkpoint:
    """The tensors of a folder, by name. Opening it reads only the files' headers."""

    def __init__(self, folder: pathlib.Path) -> None:
        importlib.import_module("ml_dtypes")  # teaches NumPy the name bfloat16
        self._folder = folder
        self.files: dict[str, pathlib.Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._types: dict[str, str] = {}
        for path in self._shards():
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name in self.files:
                        raise ValueError(f"Decoder.load: {name} is in both {self.files[name]} and {path}")
                    header = file.get_slice(name)
                    self.files[name], self.shapes[name] = path, tuple(header.get_shape())
                    self._types[name] = header.get_dtype()

    def _shards(self) -> list[pathlib.Path]:
        if (self._folder / _SINGLE).exists():
            return [self._folder / _SINGLE]
        if not (index := self._folder / _INDEX).exists():
            raise FileNotFoundError(f"Decoder.load: {self._folder} has neither {_SINGLE} nor {_INDEX}")
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ValueError(f"Decoder.load: {index} must have a weight_map, from tensors' names to those of files")
        return [self._folder / name for name in sorted(set(files.values()))]

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.files:
            raise ValueError(f"Decoder.load: the tensor {name} is missing from {self._folder}")
        self.dtype(name)
        if self.shapes[name] != shape:
            found = f"{name} in {self.files[name]} has shape {self.shapes[name]}"
            raise ValueError(f"Decoder.load: {found}, but config.json calls for {shape}")

    def dtype(self, name: str) -> str:
        if self._types[name] not in _TYPES:
            found = f"{name} in {self.files[name]} has type {self._types[name]}"
            raise ValueError(f"Decoder.load: {found}, but must have one of {', '.join(_TYPES)}")
        return _TYPES[self._types[name]]

    def read(self, name: str) -> np.ndarray[Any, Any]:
        """Return a tensor. Its file is opened anew, so that the pages of earlier ones do not stay mapped."""
        with _opened(self.files[name]) as file:
            tensor: np.ndarray[Any, Any] = file.get_tensor(name)
        return tensor


def _opened(path: pathlib.Path) -> contextlib.AbstractContextManager[Any]:
    safetensors = importlib.import_module("safetensors")
    if not path.is_file():
        raise FileNotFoundError(f"Decoder.load: the shard {path} is missing")
    try:
        file: contextlib.AbstractContextManager[Any] = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"Decoder.load: {path} is truncated or damaged: {error}") from None
    return file
