"""What `quantize=` means to `Decoder.load` and to `patch`."""

from typing import Any

_OPTIONS: dict[str, dict[str, Any]] = {
    "int8": {"bits": 8},
    "int4": {"bits": 4},
    "fp8": {"bits": "fp8", "group_size": None},
}


def check(function: str, quantize: Any) -> None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in _OPTIONS):
        raise ValueError(f'{function}: quantize is {quantize!r}, but must be None, "int8", "int4" or "fp8"')


def options(quantize: str, is_head: bool = False) -> dict[str, Any]:
    """Return the keywords of `gokern.quantize`. A language model's output layer loses too much in int4 or FP8."""
    return _OPTIONS["int8" if is_head else quantize]
