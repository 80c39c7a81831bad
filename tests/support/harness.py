"""Runs any operation on any back end, and checks every element, the guard bands and the inputs."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._record.record import Record
from gokern.bench._record.rounding import Expected, joined, parts
from gokern.bench._record.samples import New, Sample
from gokern.bench._record.values import INTEGERS, is_float, random
from support.backends import NUMPY, Backend
from support.layouts import GUARD, buffer_of, empty, holding, mapped, view_on


def assert_matches(got, expected):
    """Compare element by element. NaN must be exactly where it is expected, with any sign and payload."""
    __tracebackhide__ = True
    if not isinstance(expected, Expected):
        expected = joined(*(Expected(np.asarray(each)) for each in parts(expected)))
    want, wide, bound, more = expected
    if more:
        got, *others = got
        for pair in zip(others, more, strict=True):
            assert_matches(*pair)
    assert (got.dtype.name, got.shape) == (want.dtype.name, want.shape)
    got, want = (x.astype(x.dtype.name) for x in (got, want))  # in native byte order
    right = got.view(f"u{got.itemsize}") == want.view(f"u{got.itemsize}") if got.itemsize <= 8 else got == want
    if not right.all() and (got.dtype.name not in INTEGERS or bound is not None):
        with np.errstate(all="ignore"):
            right = right | (np.isnan(got) & np.isnan(want))
            if bound is not None:
                right = right | (np.isfinite(wide) & (np.abs(got.astype(wide.dtype) - wide) <= bound))
    if not right.all():
        wrong = [tuple(index.tolist()) for index in np.argwhere(~right)[:5]]
        examples = "; ".join(f"{index} is {got[index]}, not {want[index]}" for index in wrong)
        raise AssertionError(f"{np.count_nonzero(~right)} of {got.size} {got.dtype} in {got.shape} differ: {examples}")


def poisoned(expected, layout="dense", **options):
    """Return an `out` for the expected results."""
    return mapped(lambda x: empty(x.shape, x.dtype, layout if x.ndim else "dense", **options), expected.results)


class Scene:
    """A call's arrays on a back end. Views that share a buffer on the host share one there."""

    def __init__(self, backend):
        self.backend, self._copies = backend, {}

    def put(self, value):
        if isinstance(value, tuple):
            return mapped(self.put, value)
        if not isinstance(value, np.ndarray):
            return self.backend.put(value)
        buffer = buffer_of(value)
        if buffer.ctypes.data not in self._copies:
            self._copies[buffer.ctypes.data] = buffer, self.backend.upload(buffer)
        return self.backend.view(self._copies[buffer.ctypes.data][1], value)

    def put_all(self, args, kwargs):
        return [self.put(arg) for arg in args], {name: self.put(value) for name, value in kwargs.items()}

    def collect(self, out=None):
        """Return what `out` now holds, and check that no other byte has changed."""
        written = {}
        for address, (before, memory) in self._copies.items():
            after = self.backend.download(memory)
            for view in parts(out):
                if buffer_of(view).ctypes.data == address:
                    written[id(view)] = view_on(after, view).copy()
                    view_on(after, view)[...] = view
            changed = np.flatnonzero(before != after)[:8].tolist()
            assert not changed, f"an input or a guard band was written, in a buffer of {before.size} bytes"
        return mapped(lambda view: written.get(id(view)), out)


def or_a_sample(method):
    """Let a method take a call's arguments as one `Sample`."""

    @functools.wraps(method)
    def spread(self, *args, **kwargs):
        if args and isinstance(args[-1], Sample):
            args, kwargs = (*args[:-1], *args[-1].args), args[-1].keywords | kwargs
        return method(self, *args, **kwargs)

    return spread


def _one_or_all(outputs):
    return outputs if len(outputs) > 1 else outputs[0]


@dataclasses.dataclass(frozen=True)
class Case:
    """An operation's variant on a back end, and the type for its generated arguments.

    A call's outputs are its results, and then the parameters that it writes.
    """

    backend: Backend
    op: Record
    dtype: str = "float32"
    variant: str = "default"

    def __str__(self):
        return f"{self.backend}-{self.op}-{self.variant}-{self.dtype}"

    @property
    def marks(self):
        return self.backend.marks

    @property
    def family(self):
        return self.op.family

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def sample(self, shape, layout="dense", *, only=None, values=random, seed=None, guard=GUARD):
        """Return the record's call, with every array in the layout, or `only` the one of that number."""
        return self.laid(self.op.make(New(self.dtype, values, seed), shape), layout, only=only, guard=guard)

    def laid(self, sample, layout="dense", *, only=None, guard=GUARD):
        """A broadcast changes the values, so neither indices nor an array that is written get one."""
        laid = {}
        for number, (name, x) in enumerate(sample.arrays.items()):
            repeats = (is_float(x) or x.dtype.name == self.dtype) and name not in self.op.mutates
            suits = x.ndim and only in (None, number) and (repeats or layout != "broadcast")
            laid[name] = holding(x, layout if suits else "dense", guard=guard)
        return sample.but(**laid)

    def arguments(self, shape, layout="dense", **options):
        """Return the positional arguments of `sample`."""
        return self.sample(shape, layout, **options).args

    @or_a_sample
    def expected(self, *args, **kwargs):
        """Return what a call must give. A bound that comes from torch comes from the same kind of device."""
        peer = "cuda" if self.backend.on_gpu and torch.cuda.is_available() else "cpu"
        return self.op.expected(*args, **{"peer": peer, "on_gpu": self.backend.on_gpu} | kwargs)

    def out_for(self, expected, layout="dense", **options):
        """Return a poisoned `out`, or None if the operation takes none."""
        outs = parts(poisoned(expected, layout, **options))
        return _one_or_all(outs[: len(outs) - len(self.op.mutates)]) if self.op.takes_out else None

    def _keywords(self, given):
        """It skips the test on a GPU that lacks the variant."""
        self.backend.require(self.variant)
        keywords = self.backend.options | ({} if self.variant == "default" else {"variant": self.variant}) | given
        return {name: value for name, value in keywords.items() if name != "out" or value is not None}

    def _written(self, args, kwargs):
        return tuple(self.op.named(Sample(args, kwargs)).named[name] for name in self.op.mutates)

    @or_a_sample
    def call(self, *args, **kwargs):
        """Call the operation on arrays that are already on the back end, and return its outputs."""
        function = getattr(gk, self.op.name)
        if self.op.unpacked_by:
            out, unpack = kwargs.pop("out", None), getattr(gk, self.op.unpacked_by)
            return unpack(function(*args, **self._keywords(kwargs)), out=out, **self.backend.options)
        results = function(*args, **self._keywords(kwargs))
        return _one_or_all(parts(results) + self._written(args, kwargs)) if self.op.mutates else results

    @or_a_sample
    def explain(self, *args, **kwargs):
        args, kwargs = Scene(self.backend).put_all(args, kwargs)
        return gk.explain(self.op.name, *args, **self._keywords(kwargs))

    @or_a_sample
    def variants(self, *args, **kwargs):
        """Return those that serve a call."""
        args, kwargs = Scene(self.backend).put_all(args, kwargs)
        return gk.variants(self.op.name, *args, **self._keywords(kwargs))

    @or_a_sample
    def check(self, *args, out=None, guard=GUARD, expected=None, **kwargs):
        """Run on views, check everything, and return the outputs. `out` is views, or the name of a layout."""
        expected = expected or self.expected(*args, **kwargs)
        if isinstance(out, str):
            out = self.out_for(expected, out, guard=guard)
        scene, written = Scene(self.backend), self._written(args, kwargs)
        args, kwargs = scene.put_all(args, {"out": out} | kwargs)
        outputs = self.call(*args, **kwargs)
        results, got = parts(outputs)[: -len(written) or None], scene.collect(parts(out) + written)
        if out is None:
            assert all(map(self.backend.made, results)), type(outputs)
            got = (*map(self.backend.to_numpy, results), *got)
        else:
            assert [*map(id, results)] == [*map(id, parts(kwargs["out"]))]
        assert isinstance(outputs, tuple) == (len(got) > 1)
        assert_matches(_one_or_all(got), expected)
        return _one_or_all(got)

    def check_both(self, *args, **kwargs):
        """Check with a new result and, where the back end allows, with a poisoned `out`."""
        kwargs["expected"] = kwargs.get("expected") or self.expected(*args, **kwargs)
        if self.backend.writable:
            self.check(*args, out="dense", **kwargs)
        return self.check(*args, **kwargs)

    @or_a_sample
    def refuses(self, error, words, *args, **kwargs):
        """Check that a call raises, names the operation and each of the words, and writes nothing."""
        scene = Scene(self.backend)
        args, kwargs = scene.put_all(args, kwargs)
        with pytest.raises(error) as raised:
            self.call(*args, **kwargs)
        for word in (f"{self.op.name}: ", *words):
            assert word in str(raised.value)
        scene.collect()


def arguments(op, shape, *args, **options):
    """Return the float32 arguments of a record's sample."""
    return Case(NUMPY, op).arguments(shape, *args, **options)


def is_fp8(array):
    return array.dtype.name.startswith("float8")


def needs_fp8(op):
    """Return whether an operation has a parameter that takes nothing else."""
    return any(p.types and all(name.startswith("float8") for name in p.types) for p in op.declared.params)


def cases(backends, ops, dtypes=("float32",), *, ladder=False):
    """Return each operation on each back end, in those of the types that both take; None means all types.

    With `ladder`, a GPU also gets every variant, in its own first type if it serves none of those. JAX's arrays
    cannot be written.
    """
    found = []
    for backend in backends:
        for op in (op for op in ops if backend.writable or not op.mutates):
            if needs_fp8(op) and not backend.has_fp8:
                continue
            for variant, served in ({"default": op.dtypes} | (op.ladder if ladder and backend.on_gpu else {})).items():
                chosen = [dtype for dtype in served if dtypes is None or dtype in dtypes] or served[:1]
                found += [Case(backend, op, dtype, variant) for dtype in chosen if dtype in backend.dtypes]
    return found


def each(names, rows):
    """Parametrize a test, marking the rows whose back end or case needs a GPU."""
    params = []
    for row in rows:
        values = row if "," in names else (row,)
        marks = [mark for value in values for mark in getattr(value, "marks", ())]
        name = re.sub(r" at 0x\w+| ", "", "-".join(map(str, values)))  # an address would differ between workers
        params.append(pytest.param(*values, marks=marks, id=name))
    return pytest.mark.parametrize(names, params)


def in_layouts(some_cases, layouts):
    """Pair each case with those of the layouts that its back end can describe."""
    return [(case, layout) for case in some_cases for layout in layouts if layout in case.backend.layouts]


def arrays_in(args):
    return [arg for arg in args if isinstance(arg, np.ndarray)]


def check_in_chunks(case, *args, least=3, **kwargs):
    """Check a call, and that it is large enough to be cut up."""
    assert case.explain(*args, **{name: value for name, value in kwargs.items() if name != "out"}).chunks >= least
    case.check(*args, **kwargs)


def check_each_operand(case, shape, layout):
    """Give the layout to each input in turn, then to the output alone, then to all."""
    for only in range(len(case.op.arrays)):
        case.check(case.sample(shape, layout, only=only), out="dense")
    if layout != "broadcast":
        case.check(case.sample(shape), out=layout)
    case.check(case.sample(shape, layout))
