"""The frequencies of a rotary embedding, under each scaling that a configuration can name, and their tables."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ._settings import Settings

Floats = np.ndarray[Any, Any]


@dataclasses.dataclass(frozen=True)
class Rope:
    """Pair `i` of the token at `position` turns by `position * frequencies[i]`, and is multiplied by `scale`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    limit: int | None = None  # the length beyond which the scaling changes the frequencies

    def tables(self, positions: int) -> tuple[Floats, Floats]:
        """Return the cosines and sines, `(positions, pairs)`. The angles are rounded to float32, as in training."""
        angles = np.arange(positions, dtype=np.float32)[:, None] * np.array(self.frequencies, np.float32)
        return np.cos(angles) * np.float32(self.scale), np.sin(angles) * np.float32(self.scale)


def read(settings: Settings, head_dim: int, positions: int, aliases: dict[str, str]) -> Rope:
    """Read `rope_parameters`, or `rope_scaling`. `aliases` has a family's other names for the scalings."""
    names = [*_SCALINGS, *aliases]
    kind = settings.choice("rope_type", names, settings.choice("type", names, "default"))
    rotated = int(head_dim * settings.number("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise settings.wrong("partial_rotary_factor", f"leave an even number of a head's {head_dim} elements to rotate")
    plain = settings.number("rope_theta") ** -(np.arange(0, rotated, 2) / rotated)
    frequencies, scale, limit = _SCALINGS[aliases.get(kind, kind)](settings, plain, positions)
    settings.finish(["original_max_position_embeddings"])
    return Rope(tuple(frequencies.astype(np.float32).tolist()), scale, limit)


_Scaled = tuple[Floats, float, int | None]


def _default(settings: Settings, plain: Floats, positions: int) -> _Scaled:
    return plain, 1.0, None


def _linear(settings: Settings, plain: Floats, positions: int) -> _Scaled:
    return plain / settings.number("factor"), 1.0, None


def _dynamic(settings: Settings, plain: Floats, positions: int) -> _Scaled:
    """Dynamic NTK scaling begins only beyond the model's positions."""
    settings.number("factor")
    return plain, 1.0, positions


def _blend(plain: Floats, factor: float, kept: Floats) -> Floats:
    """Divide the frequencies by `factor` where `kept` is 0 or less, and keep those where it is 1 or more."""
    share = np.clip(kept, 0, 1)
    blended: Floats = plain * (share + (1 - share) / factor)
    return blended


def _llama3(settings: Settings, plain: Floats, positions: int) -> _Scaled:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise settings.wrong("high_freq_factor", "be more than low_freq_factor")
    turns = plain * settings.count("original_max_position_embeddings", positions) / (2 * math.pi)
    return _blend(plain, settings.number("factor"), (turns - low) / (high - low)), 1.0, None


def _yarn(settings: Settings, plain: Floats, positions: int) -> _Scaled:
    original, pairs = settings.count("original_max_position_embeddings", positions), len(plain)
    factor = settings.number("factor", positions / original)
    first, last = (  # the pairs that make so many turns over the original positions
        pairs * math.log(original / (2 * math.pi * turns), settings.number("rope_theta"))
        for turns in (settings.number("beta_fast", 32), settings.number("beta_slow", 1))
    )
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / (last - first or 0.001)
    growth, weights = 0.1 * math.log(max(factor, 1)), ("mscale", "mscale_all_dim")
    above, below = map(settings.number, weights) if all([settings.get(name) for name in weights]) else (1, 0)
    scale = settings.number("attention_factor", (1 + above * growth) / (1 + below * growth))
    return _blend(plain, factor, kept), scale, None


def _longrope(settings: Settings, plain: Floats, positions: int) -> _Scaled:
    """A sequence that outgrows the original positions changes to the long factors, which outdates its cache."""
    original = settings.count("original_max_position_embeddings", positions, 2)
    short, _ = (settings.numbers(name, len(plain)) for name in ("short_factor", "long_factor"))
    growth = math.log(max(settings.number("factor", positions / original), 1), original)
    return plain / np.array(short), settings.number("attention_factor", math.sqrt(1 + growth)), original


_SCALINGS: dict[str, Callable[[Settings, Floats, int], _Scaled]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
