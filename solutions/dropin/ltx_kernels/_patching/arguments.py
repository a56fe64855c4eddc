"""The arguments of one call: its tensors, and all else that a plan or a graph would bake in."""

import enum
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._forwards.dispatch import PLAIN_TYPES

CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)
_SEQUENCES = (tuple, list, torch.Size)


class UnknownArgumentError(Exception):
    """An argument is neither a tensor, nor a constant, nor a container of those."""


class Arguments:
    """Those of two calls have equal keys if they differ only in the values of their tensors."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []  # Each once, however often it is passed.
        self._places: dict[int, int] = {}
        self.has_list = False
        self.key: Hashable = self._describe(args), self._describe(kwargs)

    def with_tensors(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with these in place of `self.tensors`."""

        def rebuild(value: Any) -> Any:
            if isinstance(value, Tensor):
                return tensors[self._places[id(value)]]
            if type(value) is dict:
                return {name: rebuild(item) for name, item in value.items()}
            return type(value)(map(rebuild, value)) if type(value) in _SEQUENCES else value

        return rebuild(self.args), rebuild(self.kwargs)

    def _describe(self, value: Any) -> Hashable:
        if value is None:
            return None
        kind = type(value)
        if kind in PLAIN_TYPES and value.layout is torch.strided and not value.is_nested:
            place = self._places.setdefault(id(value), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(value)
            layout = value.shape, value.stride(), value.dtype, value.device
            return Tensor, place, *layout, value.is_conj(), value.is_neg()
        if kind in _SEQUENCES:
            self.has_list |= kind is list
            return kind, *map(self._describe, value)
        if kind is dict:
            return kind, *value, *map(self._describe, value.values())
        if isinstance(value, CONSTANT_TYPES):
            # Unlike ==, comparing the text tells 0.0 from -0.0, and matches NaN.
            return kind.__name__, repr(value)
        raise UnknownArgumentError(f"an argument of type {kind.__name__} could change unseen")
