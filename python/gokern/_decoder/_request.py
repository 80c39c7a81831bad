"""One prompt and how to continue it."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    """A prompt and its settings, which apply in the order and with the meaning that transformers has.

    The token that stops a sequence is its last. No stop token is drawn before `min_new_tokens` others have been. A
    temperature of 0 is greedy, and a `top_k` of 0 filters nothing. The repetition penalty counts the prompt, the new
    tokens and `seen`.
    """

    prompt: Sequence[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    stop: Sequence[int] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seen: Sequence[int] = ()

    def checked(self, name: str, vocabulary: int, limits: dict[str, int]) -> dict[str, Any]:
        """Return the request as Go reads it. `limits` has the most tokens of a sequence, by what sets them."""
        prompt, new = tokens(self.prompt, name, vocabulary), count(self.max_new_tokens, "max_new_tokens")
        if not prompt:
            raise ValueError(f"{name} is empty, but needs a token")
        for what, limit in limits.items():
            if len(prompt) + max(new - 1, 0) > limit:  # the last new token is never read
                raise ValueError(f"{name} has {len(prompt)} tokens and may get {new} more, but {what} {limit}")
        penalty = _number(self.repetition_penalty, "repetition_penalty", math.inf)
        if penalty == 0:
            raise ValueError("repetition_penalty is 0, but must be positive")
        return {
            "prompt": prompt,
            "max_new_tokens": new,
            "min_new_tokens": min(count(self.min_new_tokens, "min_new_tokens"), new),
            "stop": tokens(self.stop, "stop", vocabulary),
            "temperature": _number(self.temperature, "temperature", math.inf),
            "top_k": min(count(self.top_k, "top_k"), vocabulary),
            "top_p": _number(self.top_p, "top_p", 1),
            "min_p": _number(self.min_p, "min_p", 1),
            "repetition_penalty": penalty,
            "seen": tokens(self.seen, "seen", vocabulary),
        }


def tokens(given: Iterable[int], name: str, vocabulary: int) -> list[int]:
    try:
        found = list(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of token numbers") from None
    for token in (min(found), max(found)) if found else ():
        if not 0 <= token < vocabulary:
            raise ValueError(f"{name} has the token {token}, but the vocabulary runs from 0 to {vocabulary - 1}")
    return found


def count(value: Any, name: str, least: int = 0) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    if int(value) < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}")
    return int(value)


def _number(value: Any, name: str, most: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    if not (math.isfinite(value) and 0 <= float(value) <= most):
        raise ValueError(f"{name} is {value}, but must be {'from 0 to 1' if most == 1 else 'finite and at least 0'}")
    return float(value)
