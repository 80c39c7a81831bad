"""What a module or a function computes, as plain data. Weights and parts are given by their attributes' names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Product:
    """`x @ weight.T + bias`, or `x @ weight + bias` if it is `transposed`."""

    weight: str
    bias: str | None
    transposed: bool


@dataclass(frozen=True)
class Norm:
    """A norm of the last axes, times `offset + weight`, plus `bias`."""

    kind: str  # "rms_norm" or "layer_norm"
    eps: float | None  # None is float32's epsilon, or float64's for that type
    offset: float
    weight: str | None
    bias: str | None
    shape: tuple[int, ...] | None  # of those axes. None is one axis of any length.


@dataclass(frozen=True)
class Activation:
    kind: str  # as for `gokern.linear`


@dataclass(frozen=True)
class Convolution:
    weight: str
    bias: str | None
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Experts:
    """`moe` with these four settings, of weights that have transformers' names."""

    activation: str
    interleaved: bool
    alpha: float
    limit: float | None
    transposed: bool  # whether the weights have inputs before outputs
    biased: bool
    part: str | None  # the activation of its `act_fn`, if that is a module
    implementations: tuple[str | None, ...]  # those that its configuration may name


@dataclass(frozen=True)
class Rotary:
    """A function of one or two tensors, and then the cosines and sines, which returns the tensors rotated."""

    tensors: int
    sin_first: bool
    axis: int | None  # where the angles get an axis for the heads
    interleaved: bool  # whether a pair is two neighbours, and not an element of each half
    angles: str  # one for each "element", one for each "pair", or one for each pair in their "first half"
    partial: bool  # whether it takes too few angles for a row, and leaves the rest
    keeps_type: bool  # whether a result has its tensor's type, even beside wider angles


@dataclass(frozen=True)
class MLP:
    """`down(activation(gate(x)) * up(x))`, or with no gate `down(activation(up(x)))`, once dropout is off.

    If `gate` and `up` are one layer, `gate_first` says which half of its outputs is the gate.
    """

    gate: str | None
    up: str
    down: str
    activation: str
    gate_first: bool = True


Layer = Product | Norm | Activation | Convolution | Experts
