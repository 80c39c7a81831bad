"""All that the generic tests and the benchmark know of an operation, after torch's OpInfo."""

import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

import gokern as gk

from ..._call._declarations import Declaration, look_up
from .._contender import Arguments, Contender
from .._differences import Tolerance
from .cases import Case, Cases
from .dice import Draw, usual
from .formula import Form, Formula, Reference, like_torch
from .rounding import Expected
from .samples import Example, Maker, New, Sample
from .values import COMPLEX, DTYPES

#: The groups of generic tests that a record can leave.
Topic = Literal["out", "tracing", "simulator"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record:
    """An operation. Only its name, `torch` and `sample` are needed, and by default it gets every generic test.

    Its types, its variants and the parameters that it writes come from Go's declaration.
    """

    name: str
    _: dataclasses.KW_ONLY

    # What it computes.

    #: The formula, for every call, as a torch user would best write it. It is the benchmark's peer, the reference in
    #: float64 and what gradients are checked against. It takes `out`, but fills it only if that costs no copy.
    torch: Form | None
    #: The peer where there is no framework. In long double it is also `Formula.wide` for float64 results.
    numpy: Form | None = None
    cupy: Form | None = None  #: a peer, which need serve only the benchmark's cases
    reference: Reference = dataclasses.field(default=like_torch())  #: what a call must give, and within which bound
    unpacked_by: str | None = None  #: the operation that makes an array of its result, if that is not one

    # Its sample calls.

    sample: Maker
    forms: Mapping[str, Maker] = dataclasses.field(default_factory=dict)  #: more, such as one with an optional result
    examples: Sequence[Example] = ()
    draw: Draw = dataclasses.field(default=usual())

    # Which further rules hold.

    #: Its result has the sample's shape, and one launch with no scratch computes it by element or by row.
    works_by: Literal["element", "row"] | None = None
    same_bits: bool = False  #: on every device and variant
    flops: int | None = None  #: for each element of the sample's shape, as `explain` counts them
    serves: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  #: a variant's types, if not all
    like: str | None = None  #: an operation with the same kernel design, whose tests of handling memory serve both
    skips: Mapping[Topic, str] = dataclasses.field(default_factory=dict)  #: each with its reason

    # Its gradients.

    derivatives: int | Callable[[Sample], int] = 2  #: how often a call can be differentiated: 0, 1, or 2 for more
    traced: Maker | None = None  #: the call that is differentiated and compiled, if not `sample`. It gets three sizes.
    edge_cases: Sequence[Sample] = ()  #: other calls, which its derivative or its shape rule tells apart
    mixes_types: bool = False  #: it takes float32 operands beside a first one of 16 bits
    saves: Callable[..., Sequence[Any]] | None = None  #: of a call's tensors, those that it may keep beyond torch's

    # Its benchmark.

    cases: Mapping[str, Cases] = dataclasses.field(default_factory=dict)  #: by the suite's family, which may be new
    sampled: Callable[[random.Random], Case] | None = None  #: draws a shape that nobody tuned for
    fuses: bool = False  #: eager torch takes several kernels or passes, so torch.compile can be the stronger peer
    blas: bool = False  #: torch and CuPy both call cuBLAS, as the variant of that name does
    adapt: Callable[[Contender], Contender] | None = None  #: changes a framework's peer, such as to prepare arguments
    torch_peers: Callable[[Contender, Arguments], list[Contender]] | None = None  #: for a call, given the eager one
    tolerance: Callable[[Contender, Arguments], Tolerance] | None = None  #: in `against_torch`, if not the default

    # Filled in.

    family: str = ""
    form: str = ""

    def __repr__(self) -> str:
        return f"{self.name}.{self.form}" if self.form else self.name

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(getattr(gk, self.name)).parameters

    @functools.cached_property
    def declared(self) -> Declaration:
        """Go's declaration. The benchmark never asks for it, since that loads Go."""
        return look_up(self.name)

    @functools.cached_property
    def dtypes(self) -> tuple[str, ...]:
        """The types to try: those of the first array that is computed with, for which there is a result."""
        params, allowed = self.declared.params, [result.types for result in self.declared.results[:1] if result.types]
        computed = [param.types for param in params if param.types and not param.own_type]
        types, *others = computed[:1] + allowed or [params[0].types]
        return tuple(dtype for dtype in DTYPES + COMPLEX if all(dtype in each for each in (types, *others)))

    @functools.cached_property
    def ladder(self) -> Mapping[str, tuple[str, ...]]:
        """Each variant that is gokern's own work, with the types that it serves."""
        ours = [name for name in self.declared.variants if name not in ("cublas", self.declared.library)]
        return {name: self.serves.get(name, self.dtypes) for name in ours}

    @functools.cached_property
    def mutates(self) -> tuple[str, ...]:
        return tuple(param.name for param in self.declared.params if param.mutated)

    @property
    def takes_out(self) -> bool:
        return bool(self.declared.results)

    def takes(self, name: str) -> set[str]:
        """Return the types of array that a parameter takes."""
        (param,) = [param for param in self.declared.params if name in (param.name, param.shown)]
        return {*param.types, *(self.takes(param.like) if param.like else ())}

    @functools.cached_property
    def arrays(self) -> tuple[str, ...]:
        """The names of its sample's arrays."""
        return tuple(self.make(New("float32"), (2,)).arrays)

    def named(self, sample: Sample) -> Sample:
        return dataclasses.replace(sample, names=tuple(self.parameters))

    def make(self, new: New, shape: Sequence[int]) -> Sample:
        return self.named(self.sample(new, tuple(shape)))

    def expected(
        self, *args: Any, peer: str = "cpu", on_gpu: bool = False, exact: bool = False, **keywords: Any
    ) -> Expected:
        """Return what a call on NumPy arrays must give. The three keywords are `Formula`'s."""
        with np.errstate(all="ignore"):
            return self.reference(Formula(self, peer, on_gpu, exact), *args, **keywords)
