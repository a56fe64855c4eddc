"""A plan for calls that autograd or autocast must see, as in training.

Those two act above the operators, so a tape lists the functions that the forward called, views and
autograd Functions among them. Its replay skips all decisions, and builds the same graph. It is a
Python function with a line for each call, since a loop over the calls is slower than stock code.
"""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards
from torch.utils._pytree import tree_any, tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..._forwards.interception import RecordingMode
from ..._operators.autograd import one_step_recorder
from ..stack_chunks import CHUNK_SLOTS, with_own_chunk
from . import NoPlanError
from .checkpoints import Checkpoint
from .tape_source import FunctionSource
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
        self._names: Any = WeakIdKeyDictionary(dict(zip(inputs, self._parameters, strict=True)))
        self._count = len(inputs)
        self._constants: dict[str, Any] = {}
        self._function = FunctionSource()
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
        lines = self._function.lines("replay", self._parameters, self._source(list(results)))
        if fault := self._fault or self._values.fault:
            raise NoPlanError(fault)
        made: dict[str, Any] = {}
        exec("\n".join(lines), self._constants, made)
        replay = made["replay"]
        # A UNet's has over a thousand variables, which would nearly fill the caller's chunk.
        is_long = replay.__code__.co_nlocals > CHUNK_SLOTS // 4
        return Tape(self._guards, with_own_chunk(replay) if is_long else replay)

    @contextlib.contextmanager
    def unobserved(self, is_inside_step: bool = True) -> Iterator[None]:
        before, self._is_inside_step = self._is_inside_step, is_inside_step
        try:
            yield
        finally:
            self._is_inside_step = before

    def first_pass(self, checkpoint: Checkpoint, module: nn.Module, args: tuple[Any, ...]) -> Any:
        """The module's calls become an inner function, which serves both passes."""
        given = list(dict.fromkeys(self._source(x) for x in args if isinstance(x, Tensor)))
        outer, inner = self._function, FunctionSource()
        # A step such as `contiguous` may return an outer tensor, whose new name holds only within.
        names = self._names
        self._function, self._names = inner, ChainMap(WeakIdKeyDictionary(), names)
        try:
            with self.unobserved(False):
                result = module(*args)
            tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
            results = list(map(self._source, tensors))
        finally:
            self._function, self._names = outer, names
        names.update(zip(tensors, results, strict=True))
        # Defaults keep the weights for the second pass, after the outer function has let them go.
        kept = [f"{x}={outer.use(x)}" for x in inner.free_names() if x not in given]
        returned = f"[{', '.join(results)}]"
        call = f"{self._source(checkpoint)}({', '.join(['passes', *given])})"
        lines = [*inner.lines("passes", given + kept, returned), f"{returned} = {call}; del passes"]
        outer.add(lines, [x for x in results if x not in inner.free_names()])
        return result

    def _run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_inside_step:
            return function(*args, **kwargs)
        with self.unobserved(), self._values:
            result = function(*args, **kwargs)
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
        names = list(map(self._new_name, results))
        targets = f"[{', '.join(names)}]" if is_several else names[0]
        call = f"{self._source(function)}({', '.join(given)})"
        self._function.add([f"{targets} = {call}"], names)
        return result

    def _new_name(self, result: object) -> str:
        name = f"t{self._count}"
        self._count += 1
        if isinstance(result, Tensor):
            self._names[result] = name
        return name

    def _source(self, value: Any) -> str:
        """An expression for an argument of the next line."""
        if type(value) in (tuple, list):
            items = "".join(f"{self._source(x)}," for x in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if isinstance(value, Tensor) and value in self._names:
            name = self._function.use(self._names[value])
        elif not tree_any(torch.is_tensor, value):
            name = f"c{len(self._constants)}"
            self._constants[name] = value
        else:
            name, self._fault = "", "it reads a tensor that is neither an argument nor a weight"
        return name
