"""Makes a transformers model's `generate` run on the decoder.

transformers prepares the call, and then runs the loop that it finds on the model's class. So the model gets a subclass
with another `_sample`, which decides at each call, and gives transformers' own whatever it cannot serve exactly.
"""

import functools
import logging
import types
import weakref
from collections.abc import Container
from typing import Any

from torch import nn

from .._patching import classes
from . import calls
from .families import UnservedError, family_of
from .serving import Server, check_modes

_log = logging.getLogger("gokern")
_OTHER_LOOPS = {"_beam_search": "it is a beam search", "_assisted_decoding": "it is assisted decoding"}
_OF_IMAGES = "model.vision_tower", "model.multi_modal_projector"

# Not in the models themselves, which are copied and pickled.
_servers: weakref.WeakKeyDictionary[nn.Module, Server] = weakref.WeakKeyDictionary()


def switch_on(model: nn.Module, force: bool, skipped: Container[nn.Module]) -> str:
    """Serve the language models within a patched model, and return what the outermost one's `generate` now does."""
    outcomes = []
    for module in model.modules():
        kind: Any = classes.original_class(module)
        if not hasattr(kind, "_sample"):
            continue
        try:
            if family_of(kind) is None:
                raise UnservedError(f"the decoder does not know {kind.__name__}")
            if any(part in skipped for name, part in module.named_modules() if not name.startswith(_OF_IMAGES)):
                raise UnservedError("some of its modules are skipped")
            _serve(module, kind, force)
            check_modes()
            _server(module).describe(module, force, 1)
            outcomes.append("the decoder")
        except UnservedError as error:
            outcomes.append(f"transformers' loop, since {error}")
    return outcomes[0] if outcomes else ""


def switch_off(module: nn.Module) -> None:
    """Forget a model. Its class goes back with those of the other modules."""
    _servers.pop(module, None)


def _server(model: nn.Module) -> Server:
    return _servers.get(model) or _servers.setdefault(model, Server())


def _serve(model: Any, kind: Any, force: bool) -> None:
    model.__class__ = _subclass(model.__class__, kind, force)


def _hand_over(why: Any) -> None:
    _log.info("generate runs transformers' loop, since %s", why)


@functools.cache
def _subclass(patched: Any, kind: Any, force: bool) -> type[nn.Module]:
    """Return a subclass of `kind` that has the `forward` of `patched`, which may be `kind` itself."""

    @functools.wraps(kind._sample)
    def sample(
        self: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        prepared = input_ids, logits_processor, stopping_criteria, generation_config
        try:
            if synced_gpus:
                raise UnservedError("synced_gpus is set")
            check_modes()
            return _server(self).generate(self, force, calls.read(*prepared, streamer, inputs))
        except UnservedError as error:
            _hand_over(str(error))
        return kind._sample(self, *prepared, synced_gpus=synced_gpus, streamer=streamer, **inputs)

    def other_loop(name: str) -> Any:
        @functools.wraps(getattr(kind, name))
        def loop(*args: Any, **kwargs: Any) -> Any:
            _hand_over(_OTHER_LOOPS[name])
            return getattr(kind, name)(*args, **kwargs)

        return loop

    def pickled(self: Any, protocol: Any) -> Any:
        make, *rest = classes.pickled(self, protocol)
        return (blank, (kind, force), rest[1]) if make is classes.blank else (make, *rest)

    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: other_loop(name) for name in _OTHER_LOOPS if hasattr(kind, name)}
    members |= {"_sample": sample, "__reduce_ex__": pickled, classes.ORIGINAL: kind}
    if patched is not kind:
        members["forward"] = patched.forward
    return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))


def blank(kind: Any, force: bool) -> nn.Module:
    """Return an empty model, which is served again once pickle has filled it. Pickles hold this function's name."""
    return object.__new__(_blank_class(kind, force))


@functools.cache
def _blank_class(kind: Any, force: bool) -> type[nn.Module]:
    def fill(model: Any, state: dict[str, Any]) -> None:
        model.__class__ = type(classes.blank(kind))
        model.__setstate__(state)
        _serve(model, kind, force)

    members = {"__module__": kind.__module__, "__setstate__": fill}
    return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))
