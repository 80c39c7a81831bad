"""What `quantize=` and `fp8_activations=` mean to `Decoder.load` and to `patch`."""

from typing import Any, NamedTuple

from .._ops.quantized.format import Format

_OPTIONS: dict[str, dict[str, Any]] = {
    "int8": {"bits": 8},
    "int4": {"bits": 4},
    "fp8": {"bits": "fp8", "group_size": None},
}
_GROUP = 128  # of columns, which is the only one that the FP8 products take

#: With more rows than these, a product is bound by the tensor cores and not by reading its weight.
FEW_ROWS = 128


class Fp8Input(NamedTuple):
    """When and how a layer's input is quantised. Layers for which these are equal can be one product."""

    least_rows: int
    columns: int | None  # that share a scale. None is the whole row.
    weight_columns: int | None


def check(function: str, quantize: Any) -> None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in _OPTIONS):
        raise ValueError(f'{function}: quantize is {quantize!r}, but must be None, "int8", "int4" or "fp8"')


def check_fp8_activations(function: str, when: Any) -> None:
    if not (isinstance(when, str) and when in ("auto", "always", "never")):
        raise ValueError(f'{function}: fp8_activations is {when!r}, but must be "auto", "always" or "never"')


def options(quantize: str, is_head: bool = False) -> dict[str, Any]:
    """Return the keywords of `gokern.quantize`. A language model's output layer loses too much in int4 or FP8."""
    return _OPTIONS["int8" if is_head else quantize]


def activations(format: Format) -> tuple[Any, ...] | None:
    """Return what `quantize=` declares for the input of a linear layer to which it has given a format."""
    return ("fp8", (1, None), None) if format.name == "fp8" else None


def fp8_input(declared: Any, format: Format, when: str, is_faster: bool) -> Fp8Input | None:
    """Return what becomes of a linear layer's input in inference, or None if it always keeps its type.

    `declared` is None or has the fields of an `Activations`, and `when` is `fp8_activations`. `is_faster` says that
    the input has 16 bits and is on Hopper. Scales are found for each row, even if a static or a shared one is declared,
    so that no row's result depends on another's.
    """
    if declared is None or declared[0] != "fp8" or format.name != "fp8":
        return None
    columns, weight_columns = declared[1][1], format.group if format.groups > 1 else None
    if columns not in (None, _GROUP) or weight_columns not in (None, _GROUP):
        return None
    if when == "always" or (when == "auto" and is_faster):
        return Fp8Input(1 if when == "always" else FEW_ROWS + 1, columns, weight_columns)
    return None
