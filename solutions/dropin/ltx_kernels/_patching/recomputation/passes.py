"""Links a module's call in a checkpoint's second pass to its call in the first."""

import functools
from collections import defaultdict
from contextlib import nullcontext
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

from ..._forwards.dispatch import stock_forward
from ..._forwards.replacement import Forward, with_own_code
from ..block_fallback import is_small_call, lasting_fallback
from .lean_hooks import IS_KNOWN_TORCH, LeanHooks
from .observers import Observers

#: The attributes that we add to the pack hook of a pass, and to torch's record of a checkpoint.
_PASS, _CALLS = "_ltx_kernels_pass", "_ltx_kernels_calls"


@functools.cache
def with_linked_passes(ours: Forward) -> Forward:
    """The outermost such forward within a checkpoint acts for all that it calls."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not torch.is_grad_enabled() or not (current := _current_pass()):
            return ours(module, *args, **kwargs)
        return current.run(ours, module, args, kwargs)

    return with_own_code(forward, ours)


def call_with_linked_passes(function: Forward, *args: Any) -> Any:
    """Likewise for a function that calls no module, as a part of a tape."""
    current = _current_pass()
    return current.run(lambda _, *x: function(*x), None, args, {}) if current else function(*args)


class _Call(NamedTuple):
    """What the first pass leaves for the second."""

    forward: Forward
    observers: Observers
    hooks: LeanHooks | None


class _Pass:
    def __init__(self, checkpoint: object, *, is_first: bool) -> None:
        self._calls: dict[nn.Module | None, list[_Call]]
        self._calls = vars(checkpoint).setdefault(_CALLS, defaultdict(list))
        self._repeated: dict[nn.Module | None, int] = defaultdict(int)
        self._is_first = is_first
        #: During a linked call: the modules within it whose forwards of ours have run.
        self._entered: set[nn.Module] | None = None

    def run(self, ours: Forward, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._entered is not None:
            self._entered.add(module)
            return ours(module, *args, **kwargs)
        try:
            if self._is_first:
                return self._record(ours, module, args, kwargs)
            return self._repeat(module, args, kwargs)
        finally:
            self._entered = None

    def _record(self, ours: Forward, module: Any, args: Any, kwargs: Any) -> Any:
        is_small = is_small_call(*args, *kwargs.values())
        fallback = lasting_fallback(ours, module) if is_small else None
        observers = Observers(None if fallback else module)
        call = _Call(
            fallback or ours, observers, LeanHooks() if is_small and IS_KNOWN_TORCH else None
        )
        self._calls[module].append(call)
        self._entered = observers.entered
        with call.hooks.first_pass() if call.hooks else nullcontext():
            result = call.forward(module, *args, **kwargs)
        observers.end_first_pass()
        return result

    def _repeat(self, module: Any, args: Any, kwargs: Any) -> Any:
        calls, place = self._calls[module], self._repeated[module]
        if place == len(calls):  # Other code stood in our forward's place, or it was not patched.
            return stock_forward(module)(module, *args, **kwargs)
        self._repeated[module] += 1
        self._entered = set()
        forward, observers, hooks = calls[place]
        with observers.as_in_first_pass(), hooks.second_pass() if hooks else nullcontext():
            return forward(module, *args, **kwargs)


def _current_pass() -> _Pass | None:
    """None outside of torch's checkpoints, and within torch.compile."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or type(pack := hooks[0]) is not FunctionType or get_eval_frame_callback():
        return None
    attributes = pack.__dict__
    if _PASS not in attributes and pack.__module__ == "torch.utils.checkpoint":
        attributes[_PASS] = _pass_of(attributes.get("__wrapped__", pack))
    return attributes.get(_PASS)


def _pass_of(pack: Any) -> _Pass | None:
    """Only the closures of torch's hooks tell which checkpoint a pass belongs to."""
    names, cells = pack.__code__.co_freevars, pack.__closure__
    if "frame" in names:
        return _Pass(cells[names.index("frame")].cell_contents, is_first=True)
    if "target_frame_ref" in names:
        return _Pass(cells[names.index("target_frame_ref")].cell_contents(), is_first=False)
    return None
