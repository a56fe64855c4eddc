"""Records the operators that a forward calls, as steps on numbered tensors."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import _AutoDispatchBelowAutograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..._forwards.dispatch import PLAIN_TYPES
from ..._operators.program import Layout, Operand, View, layout_of
from ..operator_calls import draws_random_numbers, named_arguments, written_names
from . import NoPlanError
from .value_dependence import VIEWS_BY_VALUE

_aten = torch.ops.aten
_ALLOCATIONS = {
    *(_aten.empty, _aten.empty_like, _aten.empty_permuted, _aten.empty_strided),
    *(_aten.new_empty, _aten.new_empty_strided),
}
# The stable ABI cannot pass their options, and needs none to allocate and copy.
_COPIES = {_aten.clone, _aten.contiguous, _aten.to, _aten._to_copy, _aten.type_as}
# Their answers follow from dtypes, which every replay checks.
_DTYPE_QUESTIONS = {_aten.promote_types, _aten.result_type}


class Step(NamedTuple):
    #: None to allocate the one result.
    operator: Any
    #: One for each parameter, with an Operand in place of each tensor.
    arguments: Sequence[Any]
    results: Sequence[int]


class Alias(NamedTuple):
    """Two inputs in one storage. Steps reach the second as a view of the first."""

    first: int
    second: int
    distance: int


class Recording(TorchDispatchMode):
    """A view needs no step: any tensor is found again by its storage, dtype, offset and strides."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.aliases: list[Alias] = []
        #: Of each register. The first hold the inputs.
        self.layouts: list[Layout] = []
        self.input_count = len(inputs)
        #: The registers that hold the same tensor in every replay.
        self.constants: dict[int, Tensor] = {}
        self._fault = ""
        # By storage and dtype: a register, and its tensor's offset. Weak, so that memory is freed.
        self._homes: weakref.WeakKeyDictionary[UntypedStorage, dict[torch.dtype, tuple[int, int]]]
        self._homes = weakref.WeakKeyDictionary()
        for tensor in inputs:
            first, offset = self._home_of(tensor) or (None, 0)
            register = self._add(tensor)
            if first is not None:
                self.aliases.append(Alias(first, register, int(tensor.storage_offset()) - offset))
        self._given = {tensor.untyped_storage() for tensor in inputs}

    def __enter__(self) -> "Recording":
        # Beneath autograd an operator such as `linear` arrives whole, not as the three it calls.
        self._below_autograd = _AutoDispatchBelowAutograd()
        self._below_autograd.__enter__()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._below_autograd.__exit__(*error)

    def finish(self, results: Sequence[Tensor]) -> list[Operand]:
        """Where the forward's results are. Raises NoPlanError if the steps are not all of it."""
        if self._fault:
            raise NoPlanError(self._fault)
        if any(x.untyped_storage() in self._given for x in results):
            raise NoPlanError("it returns an argument or a weight")
        return [self._operand(x) for x in results]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._fault:
            try:
                self._record(func, args, kwargs or {}, result)
            except NoPlanError as error:  # The forward must go on, since its result is needed.
                self._fault = str(error)
        return result

    def _record(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if operator.overloadpacket in _DTYPE_QUESTIONS:
            return
        results = [] if result is None else [result] if isinstance(result, Tensor) else result
        if (
            not isinstance(results, list | tuple)
            or not all(type(x) in PLAIN_TYPES for x in results)
            or operator in VIEWS_BY_VALUE
        ):
            raise NoPlanError(f"{operator} gives the host a value")
        written = written_names(operator)
        if results and not written and all(map(self._home_of, results)):
            return
        given = named_arguments(operator, args, kwargs)
        if draws_random_numbers(operator, given):
            raise NoPlanError("it draws random numbers")
        # A replay that fails is followed by the forward itself, so it must have changed nothing.
        targets = tree_leaves([given[name] for name in written]) if written else ()
        if torch.Tag.inplace_view in operator.tags or any(
            x is not None and x.untyped_storage() in self._given for x in targets
        ):
            raise NoPlanError(f"{operator} changes a tensor that it did not make")

        if operator.overloadpacket in _ALLOCATIONS:
            self.steps.append(Step(None, (), [self._add(result)]))
        elif operator.overloadpacket in _COPIES and result.device == args[0].device:
            source, copy = self._operand(args[0]), self._add(result)
            self.steps.append(Step(None, (), [copy]))
            arguments = [Operand(copy), source, False]
            self.steps.append(Step(_aten.copy_.default, arguments, [self._add(result)]))
        else:
            if operator is _aten.mul.Tensor and _can_stand_for_a_tensor(*args):
                factor = torch.tensor(args[1], dtype=torch.float64, device="cpu")
                self.constants[self._add(factor)] = given["other"] = factor
            arguments = [self._argument(value) for value in given.values()]
            self.steps.append(Step(operator, arguments, [self._add(x) for x in results]))

    def _add(self, tensor: Tensor) -> int:
        register = len(self.layouts)
        self.layouts.append(layout_of(tensor))
        homes = self._homes.setdefault(tensor.untyped_storage(), {})
        homes.setdefault(tensor.dtype, (register, int(tensor.storage_offset())))
        return register

    def _home_of(self, tensor: Tensor) -> tuple[int, int] | None:
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            raise NoPlanError("a tensor is more than its memory, sizes and strides")
        return self._homes.get(tensor.untyped_storage(), {}).get(tensor.dtype)

    def _operand(self, tensor: Tensor) -> Operand:
        home = self._home_of(tensor)
        if home is None:
            raise NoPlanError("it reads a tensor that is neither an argument nor a weight")
        register, offset = home
        view = View(int(tensor.storage_offset()) - offset, tensor.shape, tensor.stride())
        return Operand(register, None if view == (0, *self.layouts[register][:2]) else view)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._operand(value)
        return [self._argument(x) for x in value] if isinstance(value, list | tuple) else value


def _can_stand_for_a_tensor(values: Any, factor: Any) -> bool:
    """A program cannot pass a number for a tensor, and each further LoRA scales every Linear.

    torch makes the number a double on the CPU too. Neither changes the dtype of such `values`.
    """
    is_floats = isinstance(values, Tensor) and values.is_floating_point() and values.dim() > 0
    return is_floats and type(factor) is float
