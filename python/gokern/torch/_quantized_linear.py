"""A linear layer whose weight is quantised."""

import itertools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._call._entry import caller
from .._ops.fp8 import scaled_linear
from .._ops.quantized import QuantizedWeight, not_quantized, quantize, saved
from .._ops.quantized.format import Format, parse, quantized
from .._ops.quantized.parts import Reader
from . import _fp8_inputs
from ._calls import OPERATORS
from ._modules import _has_only_a_shape
from ._pretrained import guard_against
from ._saved_fields import linked_fields
from ._tensors import type_name

_NAME = "QuantizedLinear"
_STATE_DICT_MODULE = "torch.distributed.checkpoint.state_dict"
_ABSENT = "_gokern_absent"  # marks a tensor that stands for a field, and has none of its values


def _keys(weight: QuantizedWeight, prefix: str) -> list[str]:
    known = weight._format, (), weight._order is not None
    return [prefix + name for name in (*saved.header(*known), *saved.layouts(*known))]


class QuantizedModule(nn.Module):
    """A module that holds a `QuantizedWeight`, and moves, casts, saves and loads it."""

    _packed: Tensor
    _order: Tensor | None
    _text: str
    # How `patch` or a checkpoint would have the input quantised: the fields of an `Activations`, as plain data.
    activations: tuple[Any, ...] | None = None
    fp8_activations = "auto"  # when that is done, as for `patch`

    def _hold(self, packed: Tensor, order: Tensor | None, format: Format) -> None:
        self.register_buffer("_packed", packed, persistent=False)
        self.register_buffer("_order", order, persistent=False)
        self._text = format.text()
        guard_against(QuantizedModule)

    @property
    def weight(self) -> QuantizedWeight:
        """The weight, over the layer's own memory."""
        return QuantizedWeight(_packed=self._packed, _order=self._order, _format=parse(self._text))

    def __setattr__(self, name: str, value: Any) -> None:
        """A tensor that is assigned to `weight`, as tying does, is quantised with the layer's bits and groups."""
        if name != "weight":
            return super().__setattr__(name, value)
        read, held = Reader(_NAME), self.weight
        if not isinstance(value, Tensor | QuantizedWeight):
            raise read.wrong(
                "weight", f"is of type {type(value).__name__}", "be a tensor or a QuantizedWeight", TypeError
            )
        if tuple(value.shape) != held.shape:
            raise read.wrong("weight", f"has shape {tuple(value.shape)}", f"have the layer's {held.shape}")
        if isinstance(value, Tensor):
            value = quantize(value, bits=held.bits, group_size=held.group_size, symmetric=held.signed)
        self._hold(value._packed, value._order, value._format)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Let `half` and its like change the weight's type, and keep `type` from casting the packed bytes."""
        weight = self.weight
        as_float, as_bytes = (fn(self._packed.new_empty(0, dtype=dtype)) for dtype in (weight.dtype, torch.uint8))
        text = weight.to(dtype=as_float.dtype)._text

        def apply(tensor: Tensor) -> Tensor:
            spared = as_bytes.dtype != torch.uint8 and not tensor.is_floating_point()
            return tensor.to(as_bytes.device) if spared else fn(tensor)

        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        self._text = text
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(linked_fields(self, prefix + "weight."))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own, weight = prefix + "weight.", None
        assign = local_metadata.get("assign_to_params_buffers", False)
        state_dict = {key: value for key, value in state_dict.items() if not hasattr(value, _ABSENT)}
        if any(key.startswith(own) for key in state_dict):
            try:
                weight = self._read(state_dict, own, assign)
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
                return
        keys = _keys(self.weight if weight is None else weight, own)
        missing_keys += keys if weight is None else []
        rest, errors = {key: value for key, value in state_dict.items() if key not in keys}, len(error_msgs)
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *lists)
        if weight is not None and len(error_msgs) == errors:
            self._take(weight, assign)

    def _read(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> QuantizedWeight:
        """Return a checkpoint's weight, on its way to this layer's device and type unless it is to be assigned."""
        found, codes = saved.from_fields(_NAME, state_dict, prefix)
        if found.codes.shape != self.weight.shape:
            raise Reader(_NAME).wrong(
                prefix + "shape", f"is {found.codes.shape}", f"be the layer's {self.weight.shape}"
            )
        host = QuantizedWeight._of(found, None)
        order = None if host._order is None else torch.from_numpy(host._order)
        weight = QuantizedWeight(_packed=torch.from_numpy(host._packed), _order=order, _format=found.format)
        return weight.to(getattr(codes, "device", "cpu")) if assign else weight.to(dtype=self.weight.dtype)

    def _take(self, weight: QuantizedWeight, assign: bool) -> None:
        """Write into the memory that is held, if the weight fits it, as a captured graph needs."""
        if not assign and weight._text == self._text and (weight._order is None) == (self._order is None):
            self._packed.copy_(weight._packed)
            if self._order is not None:
                self._order.copy_(weight._order)
            return
        weight = weight if assign else weight.to(self._packed.device)
        self._hold(weight._packed, weight._order, weight._format)

    # get_model_state_dict and set_model_state_dict take each key for the path of an attribute, and ask these two.

    _paths = SimpleNamespace(weight=SimpleNamespace(**dict.fromkeys(saved.FIELDS)))

    def _fqn_modifiers(self) -> dict[str, str]:
        return {"weight": "_paths"}

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """As torch's, but `set_model_state_dict` also gets a stand-in for each saved field.

        It broadcasts a key, or renames it for DDP and `torch.compile`, only if it is a parameter's or a buffer's. Other
        callers would try to move or offload the stand-ins.
        """
        buffers = super().named_buffers(prefix, recurse, remove_duplicate)
        if torch.compiler.is_compiling() or sys._getframe(1).f_globals.get("__name__") != _STATE_DICT_MODULE:
            return buffers
        fields = {key: self._packed.new_empty(0) for key in _keys(self.weight, "weight.")}
        for field in fields.values():
            setattr(field, _ABSENT, True)
        return itertools.chain(buffers, fields.items())

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        private = "_packed", "_order"
        state["_buffers"] = {name: value for name, value in self._buffers.items() if name not in private}
        state["_non_persistent_buffers_set"] = self._non_persistent_buffers_set.difference(private)
        del state["_text"]
        return state | {"weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "weight"})  # type: ignore[no-untyped-call]
        weight = state["weight"]
        self._hold(weight._packed, weight._order, weight._format)


class QuantizedLinear(QuantizedModule, nn.Linear, nn.Module):  # type: ignore[misc]
    """A linear layer computed by `gokern.quantized_linear`. Its weight is fixed, and its bias is a parameter.

    `from_linear` and `from_weight` make one. The constructor makes one of zeros, for `load_state_dict`, which takes the
    bits and groups from the checkpoint. It is an `nn.Linear` so that adapters, such as peft's, can be put around it.
    """

    __module__ = "gokern.torch"

    bias: nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bits: int | str = 4,
        group_size: int | None = 128,
        symmetric: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        read = Reader(_NAME)
        for name, size in ("in_features", in_features), ("out_features", out_features):
            if read.integer(name, size) < 0:
                raise read.wrong(name, f"is {size}", "not be negative")
        self.in_features, self.out_features = int(in_features), int(out_features)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        options = read.dtype(dtype), read.bits_or_fp8(bits), read.group_size(group_size)
        format = quantized(self.out_features, self.in_features, *options, read.flag("symmetric", symmetric))
        zeros = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)
        self._hold(torch.zeros(format.packed_shape, device=device, dtype=torch.uint8), None, format)

    @classmethod
    def from_weight(cls, weight: QuantizedWeight, bias: Tensor | None = None) -> Self:
        """Return a layer that shares a weight's memory. A `Parameter` for the bias is shared too."""
        read = Reader("from_weight")
        if not isinstance(weight, QuantizedWeight):
            raise not_quantized("from_weight", "weight", weight)
        if not isinstance(weight._packed, Tensor):
            raise read.wrong("weight", f"lives in a {type(weight._packed).__name__}", "be made from tensors", TypeError)
        if len(weight.shape) != 2:
            raise read.wrong("weight", f"has shape {weight.shape}", "be (outputs, inputs)")
        layer = cls(weight.shape[1], weight.shape[0], False, "meta")
        layer._hold(weight._packed, weight._order, weight._format)
        if bias is not None:
            if not isinstance(bias, Tensor) or bias.dtype != weight.dtype:
                found = type_name(bias.dtype) if isinstance(bias, Tensor) else f"of type {type(bias).__name__}"
                raise read.wrong(
                    "bias", f"is {found}", f"be a {weight._format.dtype} tensor, as the weight is", TypeError
                )
            if (bias.shape, bias.device) != (weight.shape[:1], weight.device):
                found = f"has shape {tuple(bias.shape)} on {bias.device}"
                raise read.wrong("bias", found, f"have shape {weight.shape[:1]} on {weight.device}")
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)
        return layer

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, bits: int | str = 4, group_size: int | None = 128, symmetric: bool = False
    ) -> Self:
        """Return a layer with another's weight, by `gokern.quantize`, and its very bias. A quantised layer is kept."""
        if isinstance(linear, cls):
            return linear
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"from_linear: linear is of type {type(linear).__name__}, but must be a torch.nn.Linear")
        options: dict[str, Any] = {"bits": bits, "group_size": group_size, "symmetric": symmetric}
        if linear.weight.is_meta:
            weight = cls(linear.in_features, linear.out_features, False, "meta", linear.weight.dtype, **options).weight
        else:
            weight = quantize(linear.weight, **options)
        return cls.from_weight(weight, linear.bias).train(linear.training)

    def forward(self, input: Tensor) -> Any:
        args = input, self._packed, self._order, self._text, self.bias, None, None, None
        if _has_only_a_shape(_NAME, input):
            return OPERATORS["quantized_linear"].operation.on_shapes(args)[0]
        if self.activations is not None and (how := _fp8_inputs.of_call(self, input)) is not None:
            codes, scales = _fp8_inputs.quantized(input, how)
            return scaled_linear(codes, scales, self.weight, None, self.bias, dtype=input.dtype)
        return caller()("quantized_linear", None, None, None, *args)

    def extra_repr(self) -> str:
        format = parse(self._text)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"bits={format.shown_bits!r}, group_size={format.group_size}"
        )
