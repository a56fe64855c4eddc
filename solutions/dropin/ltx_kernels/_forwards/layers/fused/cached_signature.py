"""Saves diffusers' attention modules the `inspect.signature` that they run on every call.

That takes as long as two launches. Saving it pays for our checks in a model that waits for the CPU,
and whose processors we must call as they are.
"""

import functools
import inspect
import weakref
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...replacement import Forward

#: By a processor's `__call__`.
_signatures: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, inspect.Signature]]
_signatures = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=256)
def with_cached_signature(forward: Forward) -> Forward:
    """The same code with other globals, if it needs none but `inspect` and a logger."""
    if type(forward) is not FunctionType or not str(forward.__module__).startswith("diffusers."):
        return forward
    code, names = forward.__code__, forward.__globals__
    used = names.keys() & code.co_names
    if used - {"logger", "__name__"} != {"inspect"} or "signature" not in code.co_names:
        return forward
    copy = FunctionType(
        code, names | {"inspect": _INSPECT}, None, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _signature(method: Any) -> inspect.Signature:
    if is_dynamo_compiling():
        return inspect.signature(method)
    function = method.__func__ if type(method) is MethodType else None
    # A decorator leaves attributes, from which `inspect` may read another signature.
    if type(function) is not FunctionType or function.__dict__:
        return inspect.signature(method)
    found = _signatures.get(function)
    if found is None or found[0] is not function.__code__:  # IPython's autoreload replaces that.
        found = _signatures[function] = function.__code__, inspect.signature(method)
    return found[1]


_INSPECT = SimpleNamespace(**vars(inspect) | {"signature": _signature})
