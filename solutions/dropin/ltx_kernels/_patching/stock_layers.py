"""Takes our forwards out of the layers within a module, for the length of one call.

Even the cheapest check in each layer adds a fifth to the time of a model that waits for the CPU.
Only diffusers' RMSNorm saves more than that.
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
from .._forwards.layers.rms_norm import is_diffusers_rms_norm
from .._forwards.usage import ATTENTION_CALLS, USAGE
from .binding import is_bound_by_us

_FORWARD = repeat("forward")
#: A checkpoint within the call will find its layers patched again in its second pass. So in
#: training only these are taken, which then run their stock code anyway.
STOCK_IN_TRAINING = (nn.Linear, nn.Conv2d, nn.Conv3d)


def call_with_stock_layers(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the stock forward of a patched module.

    Attention may be large even where its input is small. So it stays patched until a call with
    these shapes has shown that our kernel does not take it.
    """
    usage, may_train = module.__dict__[USAGE], torch.is_grad_enabled() or is_training()
    layers = usage.decisions.get((_Layers, may_train))
    if layers is None or not layers.are_current():
        layers = _Layers(module, may_train)
    if may_train:
        return layers.run(module, args, kwargs, with_attention=False)
    shapes = _Layers, *[x.shape for x in (*args, *kwargs.values()) if type(x) is Tensor]
    if usage.decisions.get(shapes):
        return layers.run(module, args, kwargs, with_attention=True)
    before = layers.attention_calls()
    result = layers.run(module, args, kwargs, with_attention=False)
    # One that has counted nothing is compiled, and would be again if its forward changed.
    pairs = zip(layers.attention_calls(), before, strict=True)
    usage.remember(shapes, all(new[0] == old[0] and new[1] > old[1] for new, old in pairs))
    return result


class _Layers:
    """Those that run our forward directly. A module that is added later keeps whatever it has."""

    def __init__(self, module: nn.Module, may_train: bool) -> None:
        found = {x: vars(x).get("forward") for x in module.modules() if USAGE in vars(x)}
        del found[module]
        layers = [
            x
            for x, forward in found.items()
            if is_bound_by_us(forward)
            and not is_diffusers_rms_norm(x)
            and (isinstance(x, STOCK_IN_TRAINING) if may_train else not is_attention(x))
        ]
        self._states, self._forwards = list(map(vars, layers)), [found[x] for x in layers]
        attentions = list(filter(is_attention, found))
        self._counts = [vars(x)[USAGE].counts for x in attentions]
        self._attentions = list(map(weakref.ref, attentions))
        if None not in found.values():  # Or another call has taken some.
            cache, key = vars(module)[USAGE].decisions, (_Layers, may_train)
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

    def run(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        with_attention: bool,
    ) -> Any:
        """The loops over all layers run in C."""
        swaps = [
            (x.__dict__, ours, MethodType(with_cached_signature(type(x).forward), x))
            for each in (self._attentions if with_attention else ())
            if (x := each()) is not None and is_bound_by_us(ours := x.__dict__.get("forward"))
        ]
        try:
            deque(map(dict.pop, self._states, _FORWARD, repeat(None)), 0)
            # In place: a CUDA graph's snapshot would take a new order of attributes for a change.
            for state, _, stock in swaps:
                state["forward"] = stock
            return type(module).forward(module, *args, **kwargs)
        finally:
            for state, ours, stock in swaps:
                if state.get("forward") is stock:
                    state["forward"] = ours
                    if USAGE not in state:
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
