"""Notices operators that turn a tensor's values into sizes, which a tape would take as fixed."""

from typing import Any

import torch
from torch import Tag
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_TAGS = {Tag.data_dependent_output, Tag.dynamic_output_shape}
VIEWS_BY_VALUE = {_aten.narrow.Tensor, _aten.tensor_split.tensor_indices_or_sections}
#: Only their parts have such a tag, and in inference mode they arrive whole.
_UNTAGGED = {
    *VIEWS_BY_VALUE,
    *(_aten.nonzero_numpy.default, _aten.repeat_interleave.self_Tensor, _aten.where.default),
}


class ValueDependence(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: Names the first such operator, or is "".
        self.fault = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _depends_on_values(func, args):
            self.fault = self.fault or f"{func} gives the host a value"
        return func(*args, **(kwargs or {}))


def _depends_on_values(operator: Any, args: Any) -> bool:
    if operator is _aten.index.Tensor:  # It has the tag, but only a mask deserves it.
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return operator in _UNTAGGED or not _TAGS.isdisjoint(operator.tags)
