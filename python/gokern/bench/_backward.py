"""Contenders that are the backward pass of others. All go through autograd, on a graph made ahead of the timing."""

import contextlib
import dataclasses
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from ._arrays import as_torch, is_array
from ._contender import Arguments, Contender
from ._record.rounding import parts


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Set torch up for `Backward`, around its compiling and all its calls."""
    torch, config = importlib.import_module("torch"), importlib.import_module("torch._functorch.config")
    # A compiled backward pass that may overwrite what its forward pass saved can run only once. One that is compiled
    # together with its forward pass can be compiled without being run.
    wanted = {"donated_buffer": False, "force_non_lazy_backward_lowering": True}
    settings = config.patch({name: value for name, value in wanted.items() if hasattr(config, name)})
    # A model wakes autograd's thread once for all its layers, so that is no part of one layer's time.
    with settings, torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


def as_leaves(args: Sequence[Any]) -> list[Any]:
    """Return the arguments with tensors over the arrays' memory. Each of floats needs a gradient."""
    tensors = [as_torch(arg).detach() if is_array(arg) else arg for arg in args]
    return [x.requires_grad_(x.is_floating_point()) if is_array(x) else x for x in tensors]


def _tracked(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if getattr(value, "requires_grad", False)]


def _gradients(results: Any, inputs: Any, grads: Any) -> Any:
    return importlib.import_module("torch").autograd.grad(results, inputs, grads, retain_graph=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward(Contender):
    """Its two shared arguments are the forward call's, and a gradient for each of its results that is of floats."""

    forward: Contender

    @classmethod
    def of(cls, forward: Contender) -> "Backward":
        return cls(forward.name, _gradients, forward=forward)

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arrays, grads = shared.args
        inputs = as_leaves(arrays)
        args, keywords = self.forward.bind(Arguments(tuple(inputs), shared.keywords, None))
        return (
            _tracked(parts(self.forward.fn(*args, **keywords))),
            _tracked(inputs),
            [as_torch(grad) for grad in grads],
        ), {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BothPasses(Backward):
    """Takes the same arguments, and makes the graph at each call."""

    @classmethod
    def of(cls, forward: Contender) -> "BothPasses":
        def run(args: Any, keywords: Any, inputs: Any, grads: Any) -> Any:
            results = _tracked(parts(forward.fn(*args, **keywords)))
            return importlib.import_module("torch").autograd.grad(results, inputs, grads)

        return cls(forward.name, run, forward=forward)

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arrays, grads = shared.args
        inputs = as_leaves(arrays)
        call = self.forward.bind(Arguments(tuple(inputs), shared.keywords, None))
        return (*call, _tracked(inputs), [as_torch(grad) for grad in grads]), {}
