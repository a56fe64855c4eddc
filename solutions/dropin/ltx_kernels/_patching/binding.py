"""Binds our forwards to a module so that it is freed, copied and inspected as a stock one is.

A method that is stored on its own module makes a cycle, which keeps the weights until the garbage
collector runs, and a copy of the module's `__dict__` would go on calling the original. So ours are
bound to an Owner, and the module gets methods that bind a copy's anew.
"""

import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._forwards.attention_choice import CHOICE
from .._forwards.layers.fused.cached_signature import with_cached_signature
from .._forwards.replacement import Forward, with_own_code
from .._forwards.usage import USAGE
from . import choosing_attention

#: The attribute in which a replayed model keeps its Replayer.
REPLAYER = "_ltx_kernels_graphs"


class Owner:
    """Stands for a module as a method's `__self__`, and does not keep it alive.

    torch.compile shares a graph among modules only if their forwards are real bound methods.
    """

    def __init__(self, module: nn.Module) -> None:
        self._owned_class, self._owned_state = type(module), vars(module)
        self._owned = weakref.ref(module, functools.partial(_unbind, vars(module)))

    def __getattr__(self, name: str) -> Any:
        return getattr(module_of(self), name)

    def __eq__(self, other: object) -> bool:
        return module_of(self) is module_of(other)

    def __hash__(self) -> int:
        return hash(self._owned)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Owner":
        return Owner(copy.deepcopy(module_of(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as the module, so that its forward loads as the stock one."""
        return operator.getitem, ((module_of(self),), 0)


def module_of(owner: Any) -> Any:
    """The module that an Owner stands for. Anything else stands for itself."""
    if type(owner) is not Owner:
        return owner
    module = owner._owned()
    if module is None:  # Someone has kept `model.forward` and dropped the model.
        module = object.__new__(owner._owned_class)
        module.__dict__ = owner._owned_state
    return module


@functools.cache
def wrapped_as_stock(ours: Forward, stock: Forward) -> Forward:
    """`ours`, with the name, signature and source of `stock`, for a module or its Owner."""
    find_module = module_of

    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return ours(find_module(owner), *args, **kwargs)

    # TorchScript compiles the stock source, which `__wrapped__` leads to, with these globals.
    names = getattr(inspect.unwrap(stock), "__globals__", {})
    forward = with_own_code(FunctionType(call.__code__, names, closure=call.__closure__), stock)
    for name in ("deferring", "holds_other_code"):  # See fused/deferred.py and block_fallback.py.
        vars(forward)[name] = getattr(ours, name, None)
    forward.__name__ = "forward"  # pickle stores a bound method by its name.
    return forward


def bind(forward: Forward, module: nn.Module) -> MethodType:
    """A `wrapped_as_stock` forward as a method, to be stored on `module` or in its hooks."""
    return MethodType(forward, add_copiers(module))


def add_copiers(module: nn.Module) -> Owner:
    """For a module that holds something of ours. Returns the Owner that they are bound to."""
    owner = Owner(module)
    vars(module).update({name: MethodType(method, owner) for name, method in _COPIERS.items()})
    return owner


def release(module: nn.Module) -> None:
    """Undoes `add_copiers`, unless something of ours is still installed."""
    if vars(module).keys().isdisjoint((USAGE, REPLAYER, CHOICE)):
        for name in _COPIERS:
            if is_bound_by_us(vars(module).get(name)):
                del vars(module)[name]


def is_bound_by_us(value: object) -> bool:
    return isinstance(value, MethodType) and type(value.__self__) is Owner


def _unbind(state: dict[str, Any], _reference: object = None) -> None:
    """When a module dies, this leaves its `__dict__` with no way back to itself."""
    for name in [name for name, value in state.items() if is_bound_by_us(value)]:
        del state[name]


def _with_our_forward(state: Any, owner: Owner) -> Any:
    """A module's attributes, less the stock forward that `call_with_stock_layers` has put in."""
    if not isinstance(state, dict) or USAGE not in state:
        return state
    module = module_of(owner)
    stand_ins = None, MethodType(with_cached_signature(type(module).forward), module)
    if state.get("forward") in stand_ins:
        return state | {"forward": MethodType(state[USAGE].forward, owner)}
    return state


def _stock_state(owner: Owner) -> Any:
    """What pickle and `copy.copy` get is a stock module."""
    module = module_of(owner)
    state = _with_our_forward(module.__class__.__getstate__(module), owner)
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name not in (USAGE, REPLAYER)}
        _unbind(state)
        state |= {x: state[x].copy() for x in choosing_attention.HOOK_DICTS if x in state}
        choosing_attention.remove(state)
    return state


def _deep_copy(owner: Owner, memo: dict[int, Any]) -> Any:
    """A deep copy is patched, so it must go round `_stock_state`."""
    module = module_of(owner)
    kind = module.__class__
    if hasattr(kind, "__deepcopy__"):
        return kind.__deepcopy__(module, memo)
    copied = memo[id(module)] = kind.__new__(kind)
    copied.__setstate__(copy.deepcopy(_with_our_forward(kind.__getstate__(module), owner), memo))
    return copied


def _replicate(owner: Owner) -> Any:
    """A replica of nn.DataParallel lasts for one call, so it gets our forward but no graphs."""
    module = module_of(owner)
    replica = type(module)._replicate_for_data_parallel(module)
    state, new_owner = vars(replica), Owner(replica)
    state.update(_with_our_forward(state, owner))
    state.pop(REPLAYER, None)
    state.update(
        {x: MethodType(y.__func__, new_owner) for x, y in state.items() if is_bound_by_us(y)}
    )
    return replica


# copy, pickle and DataParallel look these up on the instance.
_COPIERS: dict[str, Callable[..., Any]] = {
    "__getstate__": _stock_state,
    "__deepcopy__": _deep_copy,
    "_replicate_for_data_parallel": _replicate,
}
