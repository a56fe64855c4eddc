"""Notices a change to any of many dicts, lists and sets, in loops that run in C."""

from collections import OrderedDict
from operator import getitem, is_
from typing import Any

_NUMBERS = (int, float)


def config_attributes(container: object) -> dict[str, Any]:
    """diffusers' configuration is a dict whose code reads attributes, which can be set apart."""
    is_special = isinstance(container, dict) and type(container) not in (dict, OrderedDict)
    return getattr(container, "__dict__", {}) if is_special else {}


class Containers:
    def __init__(self) -> None:
        self._empty: list[Any] = []
        self._live: list[Any] = []
        self._copies: list[Any] = []
        # A scale that is to be learnt is a tensor, and may still equal the number that it replaces.
        self._numbers, self._lists = _Entries(), _Entries()

    def watch(self, container: Any) -> None:
        if not container:
            self._empty.append(container)
            return
        self._live.append(container)
        # Loops go over copies, since a call on another thread may add or remove an entry.
        copy = dict(container) if isinstance(container, dict) else container.copy()
        self._copies.append(copy)
        for key, value in _entries_of(copy):
            if type(value) in _NUMBERS:
                self._numbers.add(container, key, type(value))
            elif any(type(x) in _NUMBERS for _, x in _entries_of(value)):
                self._lists.add(container, key, value)
        if attributes := config_attributes(container):
            self.watch(attributes)

    def are_unchanged(self) -> bool:
        try:
            return (
                not any(self._empty)
                and self._live == self._copies
                and list(map(type, self._numbers.read())) == self._numbers.expected
                and all(map(is_, self._lists.read(), self._lists.expected))
            )
        except (RuntimeError, ValueError):  # An entry is now an array, with no truth value.
            return False


class _Entries:
    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._keys: list[Any] = []
        self.expected: list[Any] = []

    def add(self, container: Any, key: Any, expected: Any) -> None:
        self._containers.append(container)
        self._keys.append(key)
        self.expected.append(expected)

    def read(self) -> Any:
        return map(getitem, self._containers, self._keys)


def _entries_of(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value).items()
    return enumerate(value) if isinstance(value, list) else ()
