"""The quantised weight that users hold."""

import copy
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from ..._arrays import _memory
from ..._arrays._array import Array
from ..._arrays._frameworks import describe
from ..._runtime import _devices, _dtypes
from ..._runtime._dynamo import loaded_torch, opaque
from ..._runtime._operand import CPU, Operand, device_name
from . import checkpoints, floating, parts, saved
from .format import Format
from .parts import Parts, Reader, placed


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(loaded_torch(), "Tensor", ()))


def _names_a_device(value: Any) -> bool:
    return type(value).__name__ == "device" or (isinstance(value, str) and bool(re.match("cpu|cuda|sim|meta", value)))


def _moved(array: Any, device: Any) -> Any:
    if array is None:
        return None
    if _is_tensor(array):
        return array.to(device)
    wanted, now = _devices.parse(device, "to: device"), describe(array, "to", "q").device
    if wanted == now or (wanted == _devices.ANY_GPU and now != CPU):
        return array
    return _memory.asnumpy(array) if wanted == CPU else _memory.asarray(array, device=device)


def _duplicate(array: Any, memo: dict[int, Any]) -> Any:
    if isinstance(array, Array):
        return _memory.copy(_memory.empty(array.shape, array.dtype, device=array.device), array)
    return copy.deepcopy(array, memo)


class QuantizedWeight:
    """A weight `(..., N, K)` whose elements are `(code - zero) * scale`, with codes of int4, int8, FP8 or MXFP4.

    It comes from `gokern.quantize` or a `from_` method, and lives in arrays of the kind and on the device of those that
    it came from. It is packed there for the kernels; `to_parts` and `to_dict` give plain arrays.
    """

    def __init__(self, *_: Any, _packed: Any = None, _order: Any = None, _format: Format | None = None) -> None:
        if _format is None:
            raise TypeError("a QuantizedWeight comes from gokern.quantize, or from a method such as from_parts")
        self._packed, self._order, self._format, self._text = _packed, _order, _format, _format.text()

    @classmethod
    def _of(cls, found: Parts, like: Operand | None) -> "QuantizedWeight":
        order = None if found.order is None else placed(found.order, like)
        return cls(_packed=placed(parts.pack(found), like), _order=order, _format=found.format)

    @classmethod
    @opaque
    def from_parts(
        cls,
        codes: Any,
        scales: Any,
        zeros: Any = None,
        *,
        bits: int,
        group_size: int | None,
        signed: bool = False,
        dtype: Any = None,
        g_idx: Any = None,
    ) -> "QuantizedWeight":
        """Pack integer `codes` `(..., N, K)`, with `scales` and integer `zeros` `(..., N or N/r, ceil(K/group_size))`.

        No `zeros` means 0, and `group_size=None` the whole row. Values are rounded to `dtype`, by default the scales'.
        `g_idx` gives each column's group, if groups are not runs of neighbours.
        """
        read = Reader("from_parts")
        return cls._of(parts.from_arrays(read, codes, scales, zeros, g_idx, bits, group_size, signed, dtype), read.like)

    @classmethod
    @opaque
    def from_fp8(
        cls, codes: Any, scales: Any, *, block: tuple[int | None, int | None] | None = None, dtype: Any = "bfloat16"
    ) -> "QuantizedWeight":
        """Pack float8_e4m3fn `codes` `(..., N, K)`, with `scales` that multiply blocks of them.

        The scales' shape says the blocks: one for all, for each matrix or for each row, or of 1x128 or 128x128.
        `block=(rows, columns)` names others, where None is a whole axis. Values are rounded to `dtype`.
        """
        read = Reader("from_fp8")
        return cls._of(floating.fp8(read, codes, scales, block, dtype), read.like)

    @classmethod
    @opaque
    def from_mxfp4(cls, blocks: Any, scales: Any, *, dtype: Any = "bfloat16") -> "QuantizedWeight":
        """Pack uint8 `blocks` `(..., N, K/32, 16)` of e2m1 codes, low nibble first, times `2 ** (scales - 127)`.

        `scales` are uint8 `(..., N, K/32)`. Values are rounded to `dtype`.
        """
        read = Reader("from_mxfp4")
        return cls._of(floating.mxfp4(read, blocks, scales, dtype), read.like)

    @classmethod
    @opaque
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        format: str,
        bits: int | None = None,
        group_size: int | None = None,
        dtype: Any = None,
    ) -> "QuantizedWeight":
        """Read a GPTQ layer. `format` is "gptq" or "gptq_v2", whose tensors look alike but whose zero points differ.

        `bits` is needed only if the shapes do not show it. `group_size` is needed only if it is not a power of two that
        divides K. -1 is the whole row.
        """
        read = Reader("from_gptq")
        found = checkpoints.gptq(read, qweight, qzeros, scales, g_idx, format, bits, group_size, dtype)
        return cls._of(found, read.like)

    @classmethod
    @opaque
    def from_awq(
        cls, qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None, dtype: Any = None
    ) -> "QuantizedWeight":
        """Read a 4-bit AWQ layer in the "gemm" layout. `group_size` is as for `from_gptq`."""
        read = Reader("from_awq")
        return cls._of(checkpoints.awq(read, qweight, qzeros, scales, group_size, dtype), read.like)

    @classmethod
    @opaque
    def from_compressed_tensors(
        cls,
        weight_packed: Any,
        weight_scale: Any,
        weight_zero_point: Any = None,
        weight_g_idx: Any = None,
        weight_shape: Any = None,
        *,
        bits: int | None = None,
        group_size: int | None = None,
        dtype: Any = None,
    ) -> "QuantizedWeight":
        """Read a "pack-quantized" layer of compressed-tensors. `bits` and `group_size` are as for `from_gptq`."""
        read, arrays = Reader("from_compressed_tensors", one_device=False), (weight_packed, weight_scale)
        found = checkpoints.compressed_tensors(
            read, *arrays, weight_zero_point, weight_g_idx, weight_shape, bits, group_size, dtype
        )
        return cls._of(found, read.like)

    @classmethod
    @opaque
    def from_dict(cls, arrays: Mapping[str, Any], *, prefix: str = "") -> "QuantizedWeight":
        """Read what `to_dict` gave, in this release or an earlier one. Other keys are ignored."""
        found, codes = saved.from_fields("from_dict", arrays, prefix)
        return cls._of(found, describe(codes, "from_dict", "codes"))

    @opaque
    def to_parts(self) -> tuple[Any, Any, Any]:
        """Return `(codes, scales, zeros)` as `from_parts` takes them, with a row for each of the weight's.

        Codes are uint8, or int8 if signed. Zero points are None, of the codes' type if they fit their bits, or int32.
        An FP8 or MXFP4 weight gives what `from_fp8` or `from_mxfp4` takes, and None.
        """
        like = describe(self._packed, "to_parts", "q")
        format, codes, scales, zeros, _ = found = parts.unpack(self._packed, self._order, self._format)
        if format.floating:
            return placed(floating.published_codes(found), like), placed(scales, like), None
        narrow = np.int8 if format.signed else np.uint8
        if zeros is not None:
            zeros = placed((zeros - format.offset).astype(np.int32 if format.zeros == "wide" else narrow), like)
        codes -= np.uint8(format.offset)
        return placed(codes.view(narrow), like), placed(scales, like), zeros

    @opaque
    def to_dict(self, *, prefix: str = "") -> dict[str, Any]:
        """Return plain, versioned arrays on the host, for saving: tensors if it lives in tensors, else NumPy's."""
        torch: Any = loaded_torch() if _is_tensor(self._packed) else None
        like = torch and describe(torch.empty(0, device="cpu"), "to_dict", "q")
        if torch and self._packed.is_meta:
            known = self._format, self.shape[:-2], self._order is not None
            fields = {name: placed(array, like) for name, array in saved.header(*known).items()}
            for name, (shape, dtype) in saved.layouts(*known).items():
                fields[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        else:
            arrays = saved.to_fields(parts.unpack(self._packed, self._order, self._format))
            fields = {name: placed(array, like) for name, array in arrays.items()}
        return {prefix + name: array for name, array in fields.items()}

    def to(self, device: Any = None, dtype: Any = None) -> "QuantizedWeight":
        """Return the weight on a device, or with its values rounded to another type. A lone argument may be either.

        Codes and scales do not change, and their memory is shared if it stays where it is. Tensors stay tensors; other
        arrays move to NumPy's on the host and to `Array`s on a GPU.
        """
        if dtype is None and device is not None and not isinstance(device, int) and not _names_a_device(device):
            device, dtype = None, device
        format = self._format if dtype is None else self._format._replace(dtype=Reader("to").dtype(dtype))
        packed, order = (array if device is None else _moved(array, device) for array in (self._packed, self._order))
        return QuantizedWeight(_packed=packed, _order=order, _format=format)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._packed.shape[:-2], self._format.n, self._format.k)

    @property
    def dtype(self) -> Any:
        """The type of its values: torch's if it lives in tensors, and else NumPy's."""
        name = self._format.dtype
        return getattr(loaded_torch(), name) if _is_tensor(self._packed) else _dtypes.as_numpy(_dtypes.CODES[name])

    @property
    def device(self) -> Any:
        """A `torch.device` if it lives in tensors, and else a name such as "cpu" or "cuda:0"."""
        if _is_tensor(self._packed):
            return self._packed.device
        return device_name(describe(self._packed, "device", "q").device)

    @property
    def bits(self) -> int | str:
        """4 or 8 for integer codes, and else "fp8" or "mxfp4"."""
        return self._format.shown_bits

    @property
    def group_size(self) -> int | None:
        """None for the whole row."""
        return self._format.group_size

    @property
    def signed(self) -> bool:
        return self._format.signed

    @property
    def g_idx(self) -> Any:
        """Each column's group, or None if groups are runs of neighbours."""
        if self._order is None:
            return None
        return placed(parts.groups_of(_memory.asnumpy(self._order), self._format), describe(self._order, "g_idx", "q"))

    @property
    def nbytes(self) -> int:
        """All the memory that it takes."""
        return int(self._packed.nbytes + (0 if self._order is None else self._order.nbytes))

    @property
    def data(self) -> NoReturn:
        raise AttributeError(
            "a QuantizedWeight has no floats to read or change; merge adapters into an unquantised model"
        )

    def __repr__(self) -> str:
        return (
            f"gokern.QuantizedWeight(shape={self.shape}, dtype={self._format.dtype}, bits={self.bits!r}, "
            f"group_size={self.group_size}, signed={self.signed}, device={str(self.device)!r})"
        )

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a QuantizedWeight is not an array; pass it to quantized_linear or dequantize")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> Any:
        """Having this also keeps torch's transformer layers from passing the weight to their fused kernel."""
        name = getattr(function, "__name__", function)
        raise TypeError(f"{name}: a QuantizedWeight is not a tensor; pass it to quantized_linear or dequantize")

    def __copy__(self) -> "QuantizedWeight":
        return self.to()

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        packed, order = (_duplicate(array, memo) for array in (self._packed, self._order))
        return QuantizedWeight(_packed=packed, _order=order, _format=self._format)

    def __getstate__(self) -> dict[str, Any]:
        """Add to the saved arrays an empty one that says where they belong, and which `torch.load` can map."""
        if isinstance(self._packed, Array):
            return self.to_dict() | {"like": self.device}
        return self.to_dict() | {"like": placed(np.empty(0, np.uint8), describe(self._packed, "pickle", "q"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        found, _ = saved.from_fields("QuantizedWeight", state, "")
        like = state.get("like", "cpu")
        if isinstance(like, str):
            vars(self).update(vars(self._of(found, None).to(like)))
        else:
            vars(self).update(vars(self._of(found, describe(like, "QuantizedWeight", "like"))))
