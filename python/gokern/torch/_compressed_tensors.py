"""Writes quantised layers in compressed-tensors' format."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._ops.quantized import floating, regrouping
from .._ops.quantized.parts import Host, Parts, groups_of, join_nibbles

_BLOCK = 128
_EXPERTS = r"re:.*experts\.\d+\..*"  # transformers finds the experts' scheme by a pattern that has this word


def _words(codes: Host, bits: int) -> Host:
    """Pack the last axis into int32, from the low bits up."""
    octets = join_nibbles(codes) if bits == 4 else codes
    return np.ascontiguousarray(np.pad(octets, ((0, 0), (0, -octets.shape[-1] % 4)))).view("<i4")


def whole_group(weights: Iterable[Parts]) -> int:
    """Return the largest size of group that the weights can share. The format has no short last group."""
    return math.gcd(*(size for parts in weights for size in (parts.format.group, parts.format.k)))


def _scales(parts: Parts, group: int) -> tuple[Parts, dict[str, Any]]:
    """Return the weight with the scales that are to be stored, and their strategy."""
    format, first_rows = parts.format, np.arange(parts.format.n) // _BLOCK * _BLOCK
    if format.name == "fp8" and format.group_size == _BLOCK and np.array_equal(parts.scales, parts.scales[first_rows]):
        return parts._replace(scales=parts.scales[::_BLOCK]), {"strategy": "block", "block_structure": [_BLOCK] * 2}
    if format.group_size is None:
        return parts, {"strategy": "channel"}
    return regrouping.refined(parts, group), {"strategy": "group", "group_size": group}


def _inputs(kind: str, block: tuple[int | None, int | None], scale: float | None) -> dict[str, Any]:
    arguments = {
        "num_bits": 8,
        "type": "float" if kind == "fp8" else "int",
        "symmetric": True,
        "dynamic": scale is None,
    }
    if block[1] is not None:
        return arguments | {"strategy": "group", "group_size": block[1]}
    return arguments | {"strategy": "token" if block[0] else "tensor"}


class Writer:
    """Collects layers' tensors, and the quantization_config that describes them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Host] = {}
        self._layers = defaultdict[str, list[str]](list)  # their names, by their scheme as JSON
        self.schemes_of_experts: set[str] = set()

    def add(self, name: str, alias: str | None, parts: Parts, group: int, activations: Any) -> None:
        """`alias` is the layer's name in the model, and None for an expert. `group` divides `whole_group`'s."""
        parts, strategy = _scales(parts, group)
        format, tensors = parts.format, {"weight_scale": parts.scales}
        weights = {"num_bits": format.bits, "type": "float" if format.floating else "int", "symmetric": True} | strategy
        if format.name == "fp8":
            packing, tensors["weight"] = "float-quantized", floating.published_codes(parts)
        elif format.name == "mxfp4":
            packing, tensors["weight_packed"] = "mxfp4-pack-quantized", join_nibbles(parts.codes)
            weights["scale_dtype"] = "torch.uint8"
        else:  # codes and zero points are both stored unsigned, so their difference stays as it is
            packing, tensors["weight_packed"] = "pack-quantized", _words(parts.codes, format.bits)
            tensors["weight_shape"] = np.array([format.n, format.k], np.int64)
            if parts.zeros is not None or not format.signed:
                zeros = np.zeros(parts.scales.shape, np.uint8) if parts.zeros is None else parts.zeros.astype(np.uint8)
                weights["symmetric"], tensors["weight_zero_point"] = False, _words(zeros.T, format.bits).T
            if parts.order is not None:
                weights["actorder"], tensors["weight_g_idx"] = "group", groups_of(parts.order, format)
        scheme = {"format": packing, "weights": weights, "input_activations": activations and _inputs(*activations)}
        if activations and activations[2] is not None:
            tensors["input_scale"] = np.array([activations[2]], np.float32)
        self.tensors |= {f"{name}.{ending}": tensor for ending, tensor in tensors.items()}
        if alias is None:
            self.schemes_of_experts.add(json.dumps(scheme))
        else:
            self._layers[json.dumps(scheme)] += dict.fromkeys((name, alias))

    def config(self, dense: Iterable[str]) -> dict[str, Any]:
        """The commonest scheme is that of every `Linear` that is not named, since libraries differ in their names."""
        layers = sorted(self._layers.items(), key=lambda item: -len(item[1]))
        targets = [(scheme, [_EXPERTS]) for scheme in self.schemes_of_experts]
        targets += [(scheme, names if place else ["Linear"]) for place, (scheme, names) in enumerate(layers)]
        groups = [json.loads(scheme) | {"targets": names} for scheme, names in targets]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{place}": group for place, group in enumerate(groups)},
            "ignore": sorted(set(dense)),
        }
