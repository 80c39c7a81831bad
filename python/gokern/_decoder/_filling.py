"""Fills the kernel cache for a model, on a machine that may have no GPU."""

from .._runtime import _devices, _library
from ._decoder import Decoder

GPUS = {"T4": 75, "A100": 80, "A10": 86, "L4": 89, "H100": 90, "H200": 90, "RTX5090": 120}


def fill_cache(folder: str, gpu: str | None, quantize: str | None, dtype: str | None) -> int:
    """Compile the kernels that generating needs on one of `GPUS`, or on this machine's, and return their number."""
    if gpu is None and not _devices.is_available():
        raise ValueError(f"this machine has no usable GPU, so --gpu must name one of {', '.join(GPUS)}")
    device = _devices.parse(f"sim:sm_{GPUS[gpu]}") if gpu else 0
    decoder = Decoder.load(folder, quantize=quantize, dtype=dtype, device="cpu")
    settings = _devices.compiler_settings(_devices.nvrtc_candidates())
    return int(_library.ask("fill_cache", device, decoder._model.encoded().text, *settings))
