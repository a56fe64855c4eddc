"""Notices that a name of a class or of a file has been given another value."""

import gc
import operator
import re
from collections.abc import Iterable
from itertools import compress

from torch._C._dynamo.guards import dict_version

#: Libraries replace other methods of nn.Module, such as `to`, which no forward calls.
CALLING = (
    "__call__",
    "_wrapped_call_impl",
    "_call_impl",
    "__getattr__",
    "__getattribute__",
    "__getitem__",
    "__iter__",
)
#: The names that torch.compile leaves behind. It calls some objects by their id and a number.
_BOOKKEEPING = re.compile(r"__.*|\w*_\d+_c\d+")


class Namespaces:
    """Each is compared with its copy only after it has been written to."""

    def __init__(self, owners: Iterable[object] = ()) -> None:
        self._live: list[dict[str, object]] = []
        self._copies: list[dict[str, object]] = []
        self._versions: list[int] = []
        for owner in owners:
            self.add(owner)

    def add(self, owner: object) -> None:
        """Watches a class or a Python module from now on."""
        names = vars(owner)
        if type(names) is not dict:  # A class shows its dict through a proxy, which has no version.
            names = gc.get_referents(names)[0]
        self._live.append(names)
        self._copies.append(dict(names))
        self._versions.append(dict_version(names))

    def are_unchanged(self) -> bool:
        """Whether at most such names have changed as torch.compile leaves in every file and class
        that it passes, for any model. Those are taken into the copies."""
        versions = list(map(dict_version, self._live))
        if versions == self._versions:
            return True
        is_written = map(operator.ne, versions, self._versions)
        pairs = compress(zip(self._live, self._copies, strict=True), is_written)
        changed = {
            name
            for new, old in pairs
            for name in {*new, *old}
            if new.get(name) is not old.get(name)
        }
        if not all(_BOOKKEEPING.fullmatch(name) and name not in CALLING for name in changed):
            return False
        self._versions, self._copies = versions, list(map(dict, self._live))
        return True
