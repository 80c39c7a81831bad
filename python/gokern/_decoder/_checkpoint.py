"""A folder of weights, shown by the names and shapes that they would have if none were quantised."""

import pathlib
import re
from collections.abc import Sequence

import numpy as np

from .._ops.quantized import QuantizedWeight, regrouping
from .._ops.quantized.parts import Host, Parts
from . import _quantization
from ._quantization import Activations
from ._safetensors import FLOATS, tensors_of
from ._settings import read_json
from ._stored_layers import StoredLayer, layer_of

# The scales that a quantised cache of keys and values would have. The cache is not quantised.
_OF_THE_CACHE = re.compile(r".*\.(q|k|v|kv|prob)_(scale|zero_point)")


class Checkpoint:
    """Opening it checks each quantised layer's tensors against config.json, and reads no weights."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder, self._dense = folder, tensors_of(folder)
        self._layers: dict[str, StoredLayer] = {}
        self.quantization = _quantization.read(read_json(folder / "config.json"), str(folder / "config.json"))
        if self.quantization is not None:
            self._find_layers(self.quantization.scheme)
        self.files = {name: tensor.path for name, tensor in self._dense.items()}
        self.files |= {name: layer.codes.path for name, layer in self._layers.items()}
        self.shapes = {name: tensor.shape for name, tensor in self._dense.items()}
        self.shapes |= {name: layer.shape for name, layer in self._layers.items()}

    def _find_layers(self, scheme_of: _quantization.Schemes) -> None:
        for tensor in list(self._dense.values()):
            if _OF_THE_CACHE.fullmatch(tensor.name):
                del self._dense[tensor.name]
            elif (name := layer_of(tensor)) is not None:
                if (scheme := scheme_of(name)) is None:
                    raise ValueError(f"Decoder.load: {tensor} is quantised, but quantization_config leaves {name} out")
                layer = StoredLayer(name, tensor, scheme, self._dense)
                if layer.name in self._dense:
                    raise ValueError(f"Decoder.load: {self._folder} has both {tensor.name} and {layer.name}")
                self._layers[layer.name] = layer

    def is_quantized(self, name: str) -> bool:
        return name in self._layers

    def is_spare(self, name: str) -> bool:
        """Return whether a tensor is a bias of zeros, such as GPTQ's writers give the layers that have none."""
        layer, _, ending = name.rpartition(".")
        return ending == "bias" and f"{layer}.weight" in self._layers and not self.read(name).any()

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.files:
            raise ValueError(f"Decoder.load: the tensor {name} is missing from {self._folder}")
        if name not in self._layers:
            self._dense[name].require(*FLOATS)
        if self.shapes[name] != shape:
            found = f"{name} in {self.files[name]} has shape {self.shapes[name]}"
            raise ValueError(f"Decoder.load: {found}, but config.json calls for {shape}")

    def dtype(self, name: str) -> str:
        """Return a tensor's type, which must be one that the decoder computes in."""
        self._refuse_if_quantized(name)
        return FLOATS[self._dense[name].require("F32", "BF16", "F16").type]

    def read(self, name: str) -> Host:
        """Return a tensor that is not quantised."""
        self._refuse_if_quantized(name)
        return self._dense[name].read()

    def _refuse_if_quantized(self, name: str) -> None:
        if name in self._layers:
            found = f"{name} in {self.files[name]} is quantised"
            raise ValueError(f"Decoder.load: {found}, but only linear layers and experts may be")

    def weight(
        self, *names: str, dtype: str, rows: slice | Host | None = None, transposed: bool = False
    ) -> Host | QuantizedWeight:
        """Return some `rows` of the named weights, one after another, as `(..., N, K)` on the host.

        `transposed` says that an unquantised one is stored `(..., K, N)`. It keeps its type, whatever `dtype` is.
        """
        chosen = (..., slice(None) if rows is None else rows, slice(None))
        if not self._all_quantized(names):
            arrays = [self.read(name).swapaxes(-1, -2) if transposed else self.read(name) for name in names]
            return np.ascontiguousarray((arrays[0] if len(arrays) == 1 else np.concatenate(arrays, -2))[chosen])
        for name in names:
            if self._layers[name].transposed != transposed:
                raise ValueError(f"Decoder.load: {name} in {self.files[name]} has its axes in an order that is unknown")
        return _packed(regrouping.indexed(regrouping.concatenated(self._parts(names, dtype)), chosen))

    def experts(self, names: Sequence[Sequence[str]], dtype: str) -> Host | QuantizedWeight:
        """Return `(experts, N, K)`, given for each expert the names that `weight` takes."""
        flat, each = [name for expert in names for name in expert], len(names[0])
        if not self._all_quantized(flat):
            return np.stack([np.concatenate([self.read(name) for name in expert]) for expert in names])
        found = self._parts(flat, dtype)
        found = [regrouping.concatenated(found[first : first + each]) for first in range(0, len(found), each)]
        return _packed(regrouping.stacked(found))

    def activations(self, *names: str) -> Activations | None:
        """Return what is declared for the input that some layers share. Of static scales the largest counts."""
        declared = [self._layers[name].activations() if name in self._layers else None for name in names]
        if len({each and each[:2] for each in declared}) > 1:
            return None
        return max(declared, key=lambda each: (each and each.scale) or 0)

    def _all_quantized(self, names: Sequence[str]) -> bool:
        for name in names:
            if (name in self._layers) != (names[0] in self._layers):
                raise ValueError(f"Decoder.load: {names[0]} and {name} are computed as one, but only one is quantised")
        return names[0] in self._layers

    def _parts(self, names: Sequence[str], dtype: str) -> list[Parts]:
        found = [self._layers[name].read(dtype) for name in names]
        for name, each in zip(names, found, strict=True):
            if what := regrouping.difference(found[0], each):
                raise ValueError(f"Decoder.load: {names[0]} and {name} are computed as one, but differ in {what}")
        return found


def _packed(parts: Parts) -> QuantizedWeight:
    return QuantizedWeight._of(regrouping.coarsened(parts), None)
