"""Shows a second pass the hooks and other code that the first pass found, and no others.

People capture features with a hook that they remove before the backward pass. Stock code then saves
the same tensors in both passes, but ours would fuse in the second what it could not in the first.
So what has gone gets a stand-in that does nothing, and a hook or a processor that is new is hidden.
"""

import contextlib
import copy
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module
from torch.overrides import BaseTorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ..._forwards.interception import unsupported_context_reason
from ..._forwards.layers.fused.backends import has_other_backend
from ..._forwards.layers.fused.observers import has_other_processor
from ..._forwards.layers.fused.sdpa import is_default_in_torch
from ..._forwards.usage import USAGE
from ..binding import Owner
from ..plans.block_state import HOOKS

#: An object, and its attribute that keeps our forwards from fusing.
Place = tuple[Any, str]

_GLOBAL_HOOKS = tuple(f"_global{name}" for name in HOOKS)
_SDPA: Place = F, "scaled_dot_product_attention"
_FUNCTIONS: Place = None, "any function of torch"


class Observers:
    """Those of one call of a module. Without one, only those that act on all modules."""

    def __init__(self, module: nn.Module | None) -> None:
        #: The modules within it that ran our forward in the first pass.
        self.entered: set[nn.Module] = set()
        self._module, self._next_hook = module, RemovableHandle.next_id
        self._places, self._processors = _find(module)

    def end_first_pass(self) -> None:
        """A hook that the call itself has added may be part of what it computes."""
        if RemovableHandle.next_id != self._next_hook:
            self._places |= _find(self._module)[0]

    def as_in_first_pass(self) -> contextlib.AbstractContextManager[None]:
        places, _ = _find(self._module)
        if places == self._places:
            return contextlib.nullcontext()
        gone, new = self._places - places, places - self._places
        values = {place: _stand_in(*place, self.entered) for place in gone - {_FUNCTIONS}}
        for holder, name in new:
            if name in (*HOOKS, *_GLOBAL_HOOKS):
                values[holder, name] = OrderedDict()
            elif name == "processor" and holder in self._processors:
                values[holder, name] = self._processors[holder]
        return _swapped(values, has_mode=_FUNCTIONS in gone)


def _find(module: nn.Module | None) -> tuple[set[Place], dict[nn.Module, object]]:
    """Also returns the processors. It runs twice a step for each module, so it calls little."""
    places: set[Place] = {(torch_module, x) for x in _GLOBAL_HOOKS if getattr(torch_module, x)}
    if unsupported_context_reason():
        places.add(_FUNCTIONS)
    if not is_default_in_torch() or has_other_backend(None):
        places.add(_SDPA)
    modules = [module]
    processors = {}
    for each in modules:
        if each is None:
            continue
        state = each.__dict__
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            places.update((each, name) for name in HOOKS if state[name])
        forward = state.get("forward")
        if forward is not None and not (
            type(forward) is MethodType and type(forward.__self__) is Owner
        ):
            places.add((each, "forward"))
        if children := state["_modules"]:
            modules += children.values()
            if USAGE in state and state[USAGE].guards.unsupported_reason(each):
                places.add((each, USAGE))
            if "processor" in state:
                processors[each] = state["processor"]
                if has_other_processor(each):
                    places.add((each, "processor"))
    return places, processors


def _stand_in(holder: Any, name: str, entered: set[nn.Module]) -> object:
    """Like the attribute as it is now, but our forwards take it for other code."""
    if name == "forward" and holder not in entered:  # What had replaced ours did not call it.
        return functools.partial(type(holder).forward, holder)
    value = getattr(holder, name)
    if name == "processor":
        value = copy.copy(value)
        value.__class__ = _subclass_of(value.__class__)
        return value
    if name == USAGE:
        reason = "other code had replaced a part of it in its checkpoint's first pass"
        guards = dataclasses.replace(value.guards, unsupported_settings_reason=lambda _: reason)
        return dataclasses.replace(value, guards=guards)
    return functools.partial(value) if callable(value) else OrderedDict({-1: lambda *_: None})


@functools.cache
def _subclass_of(kind: type) -> type:
    return type(kind.__name__, (kind,), {})


@contextlib.contextmanager
def _swapped(values: dict[Place, object], *, has_mode: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (holder, name), value in values.items():
            state = holder.__dict__
            if name in state:
                stack.callback(state.__setitem__, name, state[name])
            else:
                stack.callback(state.pop, name)
            state[name] = value
        if has_mode:
            stack.enter_context(BaseTorchFunctionMode())
        yield
