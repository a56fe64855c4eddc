"""Notices any change to a model that a graph would miss.

LoRA scales, processors, FreeU and hooks are all attributes of modules, or entries of containers and
helper objects that modules hold. So all of those are compared, and no feature needs to be named.
So are the functions that their code may call: their classes', their files', and torch's.
"""

import enum
import functools
import logging
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, compress
from operator import is_not
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._forwards.usage import USAGE
from ..binding import REPLAYER
from ..plans.containers import config_attributes

#: Counts and caches that change as the model runs. A diffusers hook also shows as a new forward.
_BOOKKEEPING = frozenset((USAGE, REPLAYER, "_diffusers_hook"))
_OPAQUE = (Tensor, type, FunctionType, MethodType, ModuleType, enum.Enum, logging.Logger)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, functools.partial)
_SCALARS = frozenset((type(None), bool, int, float, str))
#: How many other objects may lie between a module and an attribute that is watched.
_MAX_DEPTH = 2


class _Placement(NamedTuple):
    """All that a graph knows of a tensor. It holds no memory, so old weights can be freed."""

    kind: type
    address: int
    shape: object
    strides: object
    dtype: object


def _placement(tensor: Tensor) -> tuple[object, ...]:
    try:
        return type(tensor), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    except RuntimeError:  # It is sparse, or a wrapper with no memory of its own.
        return type(tensor), id(tensor), None, None, tensor.dtype


class Snapshot:
    def __init__(self, model: nn.Module, on_death: Callable[[], None]) -> None:
        """It holds the model's attributes, so it must be dropped `on_death` of the model."""
        self._model = weakref.ref(model, lambda _: on_death())
        self._objects: list[object] = []
        self._dicts: list[dict[Any, Any]] = []
        self._collections: list[Any] = []
        self._empty: list[Any] = []  # Most are: a module has a dozen dicts for hooks.
        self._explore(model)
        self._classes = list(set(map(type, self._objects)))
        self._functions = _functions_near(self._classes)
        del self._objects[0]  # The model itself.
        self._lengths = self._read_lengths()
        self._values = [
            _Placement._make(_placement(x)) if isinstance(x, Tensor) else x
            for x in self._read_values()
        ]

    def is_current(self) -> bool:
        """The loops run in C, except over the tensors."""
        if any(self._empty) or self._read_lengths() != self._lengths:
            return False
        values = list(self._read_values())
        pairs = zip(self._values, values, strict=True)
        return all(_is_same(*pair) for pair in compress(pairs, map(is_not, self._values, values)))

    def _read_lengths(self) -> list[int]:
        return list(map(len, chain(self._dicts, self._collections)))

    def _read_values(self) -> Iterator[Any]:
        return chain(
            chain.from_iterable(self._dicts),
            chain.from_iterable(map(dict.values, self._dicts)),
            chain.from_iterable(self._collections),
            map(type, (self._model(), *self._objects)),
            chain.from_iterable(map(space.get, names) for space, names in self._functions),
            (
                getattr(kind, name, None)
                for kind in self._classes
                for name in ("forward", "__call__")
            ),
        )

    def _explore(self, model: nn.Module) -> None:
        seen: set[int] = set()
        waiting: deque[tuple[Any, int]] = deque([(model, 0)])
        while waiting:
            value, depth = waiting.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            children: Any = ()
            if isinstance(value, dict):
                (self._dicts if value else self._empty).append(value)
                children = [item for name, item in dict(value).items() if name not in _BOOKKEEPING]
                if attributes := config_attributes(value):
                    children.append(attributes)
            elif isinstance(value, list | set | tuple | deque):
                (self._collections if value else self._empty).append(value)
                children = value
            elif hasattr(value, "__dict__") and not isinstance(value, _OPAQUE):
                depth = 0 if isinstance(value, nn.Module) else depth + 1
                if depth <= _MAX_DEPTH:
                    self._objects.append(value)
                    children = [vars(value)]
            waiting.extend((child, depth) for child in children if type(child) not in _SCALARS)


def _functions_near(classes: list[type]) -> list[tuple[Mapping[str, Any], list[str]]]:
    """Namespaces, each with the names of its functions. Its other entries change as torch runs."""
    bases = {base for kind in classes for base in kind.__mro__} - {nn.Module, object}
    files = {sys.modules.get(base.__module__) for base in bases} - {None}
    spaces = map(vars, (*bases, *files, torch, nn.functional))
    return [
        (space, [name for name, x in space.items() if isinstance(x, _FUNCTIONS)])
        for space in spaces
    ]


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is _Placement:
        return isinstance(new, Tensor) and _placement(new) == old
    if type(old) is not type(new):
        return False
    if type(old) is float:  # diffusers multiplies a LoRA's scale for a call, then divides it again.
        return math.isclose(old, new, rel_tol=1e-12)
    # A class with no __call__ of its own gives a new wrapper of its metaclass's on each look-up.
    is_value = type(old) in _SCALARS or type(old).__name__ in ("method-wrapper", "method")
    return is_value and bool(old == new)
