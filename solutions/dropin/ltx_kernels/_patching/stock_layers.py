"""Takes our forwards out of the layers within a module, for the length of one call.

Even the cheapest check in each layer adds a fifth to the time of a model that waits for the CPU.
Any code that finds a layer in this state, on another thread say, finds a stock one.
"""

import weakref
from collections import deque
from itertools import repeat
from operator import contains
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._forwards.dispatch import is_training
from .._forwards.layers.any_attention import is_attention
from .._forwards.layers.fused.cached_signature import with_cached_signature
from .._forwards.usage import ATTENTION_CALLS, USAGE
from .binding import is_bound_by_us

_FORWARD = repeat("forward")
#: A checkpoint within the call will find its layers patched again in its second pass. So in
#: training only these are taken, which then run their stock code anyway.
_STOCK_IN_TRAINING = (nn.Linear, nn.Conv2d, nn.Conv3d)


def call_with_stock_layers(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the stock forward of a patched module.

    Attention may be large even where its input is small. So it stays patched until a call with
    these shapes has shown that our kernel does not take it.
    """
    usage = module.__dict__[USAGE]
    if torch.is_grad_enabled() or is_training():
        return _layers_of(module, "in training").run(module, args, kwargs)
    shapes = _Layers, *[x.shape for x in (*args, *kwargs.values()) if type(x) is Tensor]
    if usage.decisions.get(shapes):
        return _layers_of(module, "all").run(module, args, kwargs)
    layers = _layers_of(module, "all but attention")
    before = layers.attention_calls()
    result = layers.run(module, args, kwargs)
    # One that has counted nothing is compiled, and would be again if its forward changed.
    pairs = zip(layers.attention_calls(), before, strict=True)
    usage.remember(shapes, all(new[0] == old[0] and new[1] > old[1] for new, old in pairs))
    return result


class _Layers:
    """Those that run our forward directly. A module that is added later keeps whatever it has."""

    def __init__(self, module: nn.Module, which: str) -> None:
        found = {x: vars(x).get("forward") for x in module.modules() if USAGE in vars(x)}
        del found[module]
        attentions = list(filter(is_attention, found))
        taken = {
            "all": found,
            "all but attention": found.keys() - attentions,
            "in training": [x for x in found if isinstance(x, _STOCK_IN_TRAINING)],
        }[which]
        layers = [x for x in taken if is_bound_by_us(found[x])]
        self._states, self._forwards = list(map(vars, layers)), [found[x] for x in layers]
        self._counts = [vars(x)[USAGE].counts for x in attentions]
        self._attentions = [weakref.ref(x) for x in attentions if x in layers]
        if None not in found.values():  # Or another call has taken some.
            cache, key = vars(module)[USAGE].decisions, (_Layers, which)
            # A layer's attributes hold its weights, so they must go when it does.
            self._deaths = [weakref.ref(x, lambda _: cache.pop(key, None)) for x in layers]
            cache[key] = self

    def are_current(self) -> bool:
        return list(map(dict.get, self._states, _FORWARD)) == self._forwards

    def attention_calls(self) -> list[tuple[int, int]]:
        """For each attention module: its calls that ran our kernel, and all of them."""
        return [
            (x.get((ATTENTION_CALLS, ""), 0), sum(x[key] for key in x if key[0] == ATTENTION_CALLS))
            for x in map(dict, self._counts)  # Another thread may add a key.
        ]

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The loops over all layers run in C."""
        quicker = [
            (x.__dict__, MethodType(with_cached_signature(type(x).forward), x))
            for each in self._attentions
            if (x := each()) is not None
        ]
        try:
            deque(map(dict.pop, self._states, _FORWARD, repeat(None)), 0)
            for state, forward in quicker:
                state["forward"] = forward
            return type(module).forward(module, *args, **kwargs)
        finally:
            for state, forward in quicker:
                if state.get("forward") is forward:
                    del state["forward"]
            self._put_back()

    def _put_back(self) -> None:
        """What a hook has done meanwhile lasts, be it another forward or `unpatch`."""
        if all(map(contains, self._states, repeat(USAGE))):
            deque(map(dict.setdefault, self._states, _FORWARD, self._forwards), 0)
            return
        for state, forward in zip(self._states, self._forwards, strict=True):
            if USAGE in state:
                state.setdefault("forward", forward)


def _layers_of(module: nn.Module, which: str) -> _Layers:
    layers: _Layers | None = module.__dict__[USAGE].decisions.get((_Layers, which))
    return layers if layers is not None and layers.are_current() else _Layers(module, which)
