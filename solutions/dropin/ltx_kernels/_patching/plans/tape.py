"""A plan for calls that autograd or autocast must see, as in training.

Those two act above the operators, so a tape lists the functions that the forward called, views and
autograd Functions among them. Its replay skips all decisions, and builds the same graph. It is a
Python function with a line for each call, since a loop over the calls is slower than stock code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.utils._pytree import tree_any
from torch.utils.weak import WeakIdKeyDictionary

from ..._forwards.interception import RecordingMode
from ..._operators.autograd import one_step_recorder
from . import NoPlanError
from .value_dependence import ValueDependence

#: Their answers follow from the layouts of the inputs, which every replay checks.
_QUERIES = frozenset(
    (
        *("__get__", "__len__", "dim", "size", "stride", "numel", "is_contiguous", "is_complex"),
        *("is_floating_point", "is_inference", "storage_offset", "untyped_storage"),
        *("promote_types", "result_type", "_fused_sdp_choice"),
    )
)


class Tape:
    def __init__(self, guards: TensorGuards, function: Callable[..., list[Tensor]]) -> None:
        self._guards, self._function = guards, function

    def replay(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Raises NoPlanError before its first call, unless the inputs are like the recording's."""
        if not self._guards.check(*inputs):
            raise NoPlanError("a tensor is not as it was recorded")
        return self._function(*inputs)


class TapeRecording(RecordingMode):
    """Tensors are named `t0`, `t1` and so on. All else is a global of the function, `c0` and on."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._values = ValueDependence()
        self._guards = TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._parameters = [f"t{place}" for place in range(len(inputs))]
        self._names = WeakIdKeyDictionary(dict(zip(inputs, self._parameters, strict=True)))
        self._count = len(inputs)
        self._constants: dict[str, Any] = {}
        self._lines: list[str] = []
        self._last_use: dict[str, int] = {}
        self._is_inside_step = False
        self._fault = "one tensor is two of its inputs" if len(self._names) < len(inputs) else ""

    def __enter__(self) -> "TapeRecording":
        one_step_recorder.record = self._run
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        one_step_recorder.record = None
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})

    def plan(self, results: Sequence[Tensor]) -> Tape:
        """Raises NoPlanError if the calls are not all that the forward did."""
        ending = f"return {self._source(list(results))}"
        if fault := self._fault or self._values.fault:
            raise NoPlanError(fault)
        for name, at in self._last_use.items():
            if at < len(self._lines):
                self._lines[at] += f"; del {name}"
        head = f"def replay({', '.join(self._parameters)}):"
        made: dict[str, Any] = {}
        exec("\n ".join((head, *self._lines, ending)), self._constants, made)
        return Tape(self._guards, made["replay"])

    def _run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_inside_step:
            return function(*args, **kwargs)
        self._is_inside_step = True
        try:
            with self._values:
                result = function(*args, **kwargs)
        finally:
            self._is_inside_step = False
        name, is_several = getattr(function, "__name__", ""), isinstance(result, tuple | list)
        if name in _QUERIES and not isinstance(result, Tensor):
            return result
        results = result if is_several else (result,)
        if name == "as_strided":
            self._fault = "it relies on two tensors that share memory"
        elif not all(x is None or isinstance(x, Tensor) for x in results):
            self._fault = f"{name} gives the host a value"
        given = list(map(self._source, args))
        # As a dict, since a name may be one that Python reserves, such as `from`.
        if keywords := ", ".join(f"{x!r}: {self._source(y)}" for x, y in kwargs.items()):
            given.append(f"**{{{keywords}}}")
        targets = ", ".join(map(self._new_name, results))
        call = f"{self._source(function)}({', '.join(given)})"
        self._lines.append(f"[{targets}] = {call}" if is_several else f"{targets} = {call}")
        return result

    def _new_name(self, result: object) -> str:
        name = f"t{self._count}"
        self._count += 1
        self._last_use[name] = len(self._lines)
        if isinstance(result, Tensor):
            self._names[result] = name
        return name

    def _source(self, value: Any) -> str:
        """An expression for an argument of the next line."""
        if type(value) in (tuple, list):
            items = "".join(f"{self._source(x)}," for x in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if isinstance(value, Tensor) and value in self._names:
            name: str = self._names[value]
            self._last_use[name] = len(self._lines)
        elif not tree_any(torch.is_tensor, value):
            name = f"c{len(self._constants)}"
            self._constants[name] = value
        else:
            name, self._fault = "", "it reads a tensor that is neither an argument nor a weight"
        return name
