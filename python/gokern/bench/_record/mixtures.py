"""Parts of the formulas of grouped layers and mixtures of experts, for NumPy and torch alike."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

OAI = "swiglu_oai"


class Gate(NamedTuple):
    """The settings of `moe` that make its gate."""

    activation: str = "silu"
    interleaved: bool = False
    alpha: float = 1.702
    limit: float | None = None

    def halves(self, both: Any) -> tuple[Any, Any]:
        width = both.shape[-1] // 2
        return (both[..., ::2], both[..., 1::2]) if self.interleaved else (both[..., :width], both[..., width:])

    def factors(self, both: Any, activate: Callable[[str, Any], Any]) -> tuple[Any, Any]:
        """Return the two whose product is its value, for NumPy's arrays or torch's."""
        gate, up = self.halves(both)
        if self.limit is not None:
            gate, up = gate.clip(None, self.limit), up.clip(-self.limit, self.limit)
        if self.activation == OAI:
            return gate * activate("sigmoid", self.alpha * gate), up + 1
        return activate(self.activation, gate), up


def groups(offsets: Any, rows: int) -> Iterator[tuple[int, slice]]:
    """Yield the experts whose offsets are valid, with their rows."""
    numbers = offsets.tolist()
    inside = [(i, offset) for i, offset in enumerate(numbers) if 0 <= offset <= rows]
    valid = {i for i, own in inside if all((other - own) * (j - i) >= 0 for j, other in inside)}
    yield from ((e, slice(numbers[e], numbers[e + 1])) for e in range(len(numbers) - 1) if {e, e + 1} <= valid)


def affine(x: Any, weight: Any, bias: Any, expert: int) -> Any:
    product = x @ weight[expert].T
    return product if bias is None else product + bias[expert]
