"""Linear layers as the operations with several weights take them: a weight, its order and format, and a bias."""

from typing import Any

from .quantized import QuantizedWeight

_MOST_WEIGHTS = 3


def layer_arguments(weight: Any, bias: Any) -> tuple[Any, ...]:
    if isinstance(weight, QuantizedWeight):
        return weight._packed, weight._order, weight._text, bias
    return weight, None, None, bias


def several_layers(operation: str, weights: Any, biases: Any) -> tuple[Any, ...]:
    """Return the arguments of three layers, of which those beyond the weights are None."""
    for name, value in ("weights", weights), ("biases", () if biases is None else biases):
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"{operation}: {name} is of type {type(value).__name__}, but must be a list or a tuple")
    count = len(weights)
    if not 0 < count <= _MOST_WEIGHTS:
        raise ValueError(f"{operation}: there are {count} weights, but must be 1 to {_MOST_WEIGHTS}")
    if biases is not None and len(biases) != count:
        raise ValueError(f"{operation}: there are {count} weights and {len(biases)} biases, but must be as many")
    layers: tuple[Any, ...] = ()
    for i in range(count):
        if weights[i] is None:
            raise TypeError(f"{operation}: weights[{i}] is None, but must be an array or a QuantizedWeight")
        layers += layer_arguments(weights[i], None if biases is None else biases[i])
    return layers + (None,) * (4 * (_MOST_WEIGHTS - count))
