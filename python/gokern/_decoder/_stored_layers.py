"""The tensors that make up a quantised layer in each kind of checkpoint."""

import math

import numpy as np

from .._ops.quantized import checkpoints, floating, parts
from .._ops.quantized.parts import Host, Parts, Reader
from ._quantization import Activations, Scheme
from ._safetensors import FLOATS, Stored

# By a scheme's layout, the ending and the types of the tensor of codes. gpt-oss names its MXFP4 otherwise.
_CODES = {
    **dict.fromkeys(("gptq", "gptq_v2", "awq"), (".qweight", ("I32",))),
    "packed": (".weight_packed", ("I32",)),
    "int": (".weight", ("I8",)),
    "fp8": (".weight", ("F8_E4M3",)),
    "mxfp4": (".weight_packed", ("U8",)),
}
_BLOCKS = "_blocks"
_INPUT_SCALES = ".input_scale", ".activation_scale"


def layer_of(tensor: Stored) -> str | None:
    """Return the name of the layer whose codes a tensor holds, if it holds any."""
    layer, _, ending = tensor.name.rpartition(".")
    if ending in ("qweight", "weight_packed") or (ending == "weight" and tensor.type.startswith(("I8", "F8"))):
        return layer
    return tensor.name.removesuffix(_BLOCKS) if tensor.name.endswith(_BLOCKS) and tensor.type == "U8" else None


class StoredLayer:
    """Making one takes its tensors out of `rest`, and checks their types and shapes.

    `name` and `shape` are those of the weight in an unquantised checkpoint.
    """

    def __init__(self, layer: str, codes: Stored, scheme: Scheme, rest: dict[str, Stored]) -> None:
        self._layer, self._scheme, self._rest, self.codes = layer, scheme, rest, codes
        self.transposed = scheme.layout == "mxfp4" and codes.name == layer + _BLOCKS
        ending, types = _CODES[scheme.layout]
        self._take(_BLOCKS if self.transposed else ending, types=types)
        self.name = layer if self.transposed else f"{layer}.weight"
        self._zeros: Stored | None = None
        self._g_idx: Stored | None = None
        if len(codes.shape) != (4 if self.transposed else 2):
            raise ValueError(f"Decoder.load: {codes} has shape {codes.shape}, which no layer's codes have")
        n, k = self._by_inputs() if ending == ".qweight" else self._by_outputs()
        self._size = n, k
        self.shape = (codes.shape[0], k, n) if self.transposed else (n, k)
        self._input_scale = self._take(*_INPUT_SCALES) if scheme.static else None
        for unused in *_INPUT_SCALES, ".input_zero_point", ".output_scale", ".output_zero_point":
            rest.pop(layer + unused, None)

    def _take(self, *endings: str, types: tuple[str, ...] = tuple(FLOATS)) -> Stored:
        for name in (self._layer + ending for ending in endings):
            if name in self._rest:
                return self._rest.pop(name).require(*types)
        raise ValueError(f"Decoder.load: the tensor {self._layer}{endings[0]} is missing from {self.codes.path.parent}")

    def _optional(self, ending: str, needed: bool, *types: str) -> Stored | None:
        return self._take(ending, types=types) if needed or self._layer + ending in self._rest else None

    def _grid(self, n: int, k: int) -> tuple[int, int]:
        """Return how many scales there are along each axis."""
        rows, columns = self._scheme.block
        return -(-n // (rows or max(n, 1))), -(-k // (columns or max(k, 1)))

    def _expect(self, tensor: Stored | None, shape: tuple[int, ...]) -> None:
        """Writers differ in the axes of length 1 that they keep."""
        if tensor is not None and [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            found = f"{tensor} has shape {tensor.shape}"
            raise ValueError(f"Decoder.load: {found}, but quantization_config and the codes call for {shape}")

    def _by_inputs(self) -> tuple[int, int]:
        """Take GPTQ's or AWQ's tensors, and return the numbers of outputs and inputs."""
        scheme, (rows, columns) = self._scheme, self.codes.shape
        n, k = (8 * columns, rows) if scheme.layout == "awq" else (columns, 32 * rows // scheme.bits)
        groups = self._grid(n, k)[1]
        self._scales, self._zeros = self._take(".scales"), self._take(".qzeros", types=("I32",))
        if scheme.layout != "awq":
            self._g_idx = self._optional(".g_idx", scheme.reordered and groups > 1, "I32", "I64")
        self._expect(self._scales, (groups, n))
        self._expect(self._zeros, (groups, -(-n * scheme.bits // 32)))
        self._expect(self._g_idx, (k,))
        return n, k

    def _by_outputs(self) -> tuple[int, int]:
        """Take the tensors of any other layout, and return the same."""
        scheme, shape = self._scheme, self.codes.shape
        if scheme.layout == "mxfp4":
            outputs = shape[:2] if self.transposed else shape[:1]
            k = 2 * math.prod(shape[len(outputs) :])
            self._scales = self._take("_scales" if self.transposed else ".weight_scale", types=("U8", "F8_E8M0"))
            self._expect(self._scales, (*outputs, k // 32))
            return outputs[-1], k
        n, k = shape
        if scheme.layout == "packed":
            self._expect(sizes := self._take(".weight_shape", types=("I32", "I64")), (2,))
            n, k = sizes.read().ravel().tolist()
            self._expect(self.codes, (n, -(-k * scheme.bits // 32)))
        rows, groups = self._grid(n, k)
        self._scales = self._take(*self._scale_names(), types=(*FLOATS, "F8_E8M0"))
        self._expect(self._scales, (rows, groups))
        if scheme.layout != "fp8":
            self._g_idx = self._optional(".weight_g_idx", scheme.reordered and groups > 1, "I32", "I64")
            self._zeros = self._optional(".weight_zero_point", not scheme.symmetric, "I8", "I32")
            in_words = self._zeros is not None and self._zeros.type == "I32"
            self._expect(self._zeros, (-(-rows * scheme.bits // 32) if in_words else rows, groups))
            self._expect(self._g_idx, (k,))
        return n, k

    def _scale_names(self) -> tuple[str, ...]:
        """Both multiply the codes."""
        names = ".weight_scale", ".weight_scale_inv"
        return names[::-1] if self._scheme.layout == "fp8" and (self._scheme.block[0] or 1) > 1 else names

    def activations(self) -> Activations | None:
        declared = self._scheme.activations
        if declared is None or self._input_scale is None:
            return declared
        self._expect(self._input_scale, ())
        return declared._replace(scale=float(self._input_scale.read().item()))

    def read(self, dtype: str) -> Parts:
        scheme, read = self._scheme, Reader(f"Decoder.load: {self._layer} in {self.codes.path}")
        codes, scales, group = self.codes.read(), self._scales.read(), scheme.block[1]
        zeros, g_idx = (None if tensor is None else tensor.read() for tensor in (self._zeros, self._g_idx))
        if scheme.layout == "mxfp4":
            return floating.mxfp4(read, codes, scales.view(np.uint8), dtype)
        if self.codes.name.endswith(".qweight"):
            if scheme.layout == "gptq":  # GPTQModel and AutoRound take the ones from a whole word, so a 0 has borrowed
                zeros = np.asarray(zeros).view(np.uint32) + np.uint32(0xFFFFFFFF // (2**scheme.bits - 1))
            if scheme.layout == "awq":
                found = checkpoints.awq(read, codes, zeros, scales, group or -1, dtype)
            else:
                found = checkpoints.gptq(read, codes, zeros, scales, g_idx, "gptq_v2", scheme.bits, group or -1, dtype)
            return _without_middle_zeros(found) if scheme.symmetric else found
        scales = self._by_rows(scales if self._scales.type in FLOATS else scales.astype(np.float32))
        if scheme.layout == "fp8":
            return floating.fp8(read, codes.view(np.uint8), scales, (1, group), dtype)
        if zeros is not None:
            zeros = self._by_rows(zeros) if zeros.itemsize == 1 else zeros.reshape(-1, scales.shape[1])
        if g_idx is not None and np.all(g_idx == -1) and not scheme.reordered:  # it was never filled
            g_idx = None
        if scheme.layout == "int":
            found = parts.from_arrays(read, codes, scales, zeros, g_idx, scheme.bits, group, True, dtype)
        else:
            options = list(self._size), scheme.bits, group or -1, dtype
            found = checkpoints.compressed_tensors(read, codes, scales, zeros, g_idx, *options)
        if scheme.symmetric:
            return _without_middle_zeros(found)
        return found._replace(format=found.format._replace(signed=False))  # as stored, both are plus the same offset

    def _by_rows(self, blocks: Host) -> Host:
        n, k = self._size
        return blocks.reshape(self._grid(n, k))[np.arange(n) // (self._scheme.block[0] or n)]


def _without_middle_zeros(found: Parts) -> Parts:
    """Unsigned codes whose zero points are all in the middle of their range are stored as signed ones are."""
    if found.zeros is None or np.any(found.zeros != 1 << found.format.bits - 1):
        return found
    return found._replace(format=found.format._replace(signed=True, zeros="none"), zeros=None)
