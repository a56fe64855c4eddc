"""The state of a block whose stock code runs.

Of our own forwards we know what they read and write. Stock code may do either to anything that the
block holds, so all of that must be of a kind that we can compare.
"""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn

from ..._forwards.attention_choice import AttentionChoice
from ..._forwards.layers.fused.lora import PEFT_LORA
from ..._forwards.layers.fused.plain import only_runs_own_forward
from ..._forwards.usage import Usage
from ..arguments import CONSTANT_TYPES
from ..binding import is_bound_by_us
from . import NoPlanError
from .block_state import HOOKS, MEMBERS, UNWATCHED, WRAPPERS, BlockState
from .containers import config_attributes

#: These act around a block's forward, which does not read them.
_AROUND = {*HOOKS, *WRAPPERS, "_diffusers_hook", "_hf_hook", "_compiled_call_impl"}
#: Only the code that loads and saves adapters reads `peft_config`.
_IGNORED = UNWATCHED - {"training"} | {"processor", "peft_config"}
_MAX_DEPTH = 6  # A container may hold itself.
_HOMES = ("diffusers.", "torch.nn.modules.", PEFT_LORA)


class StockState(BlockState):
    def __init__(self, block: nn.Module, on_death: Callable[[], None]) -> None:
        super().__init__(block, on_death)
        places = {id(module): place for place, module in enumerate(block.modules())}
        #: Equal for two blocks that differ only in their weights, and so may share a plan.
        self.structure_key = tuple(
            self._describe_module(module, places, _AROUND if module is block else set())
            for module in block.modules()
        )

    def _is_known(self, module: nn.Module) -> bool:
        """What the stock code of such a module does shows in the trace."""
        is_from_library = type(module).__module__.startswith(_HOMES)
        return super()._is_known(module) or (is_from_library and only_runs_own_forward(module))

    def _describe_module(
        self, module: nn.Module, places: dict[int, int], ignored: set[str]
    ) -> object:
        attributes = vars(module)
        members = [
            (name, type(member), places.get(id(member)))
            for kind in MEMBERS
            for name, member in attributes[kind].items()
        ]
        if type(module).__module__ == PEFT_LORA:
            ignored = ignored | {"kwargs"}  # The layer's path, which no forward reads.
        processor = attributes.get("processor")
        of_processor = processor and self._describe_object(processor, set())
        return self._describe_object(module, _IGNORED | ignored), of_processor, *members

    def _describe_object(self, holder: object, ignored: set[str] | frozenset[str]) -> object:
        pairs = vars(holder).copy().items()
        return type(holder), *[(x, self._describe(y)) for x, y in pairs if x not in ignored]

    def _describe(self, value: Any, depth: int = 0) -> object:
        """Also watches the containers within an attribute. BlockState has the outermost."""
        if isinstance(value, CONSTANT_TYPES):
            return type(value), repr(value)
        is_dict = isinstance(value, dict)
        if (is_dict or isinstance(value, list | set | tuple)) and depth < _MAX_DEPTH:
            if depth and not isinstance(value, tuple):
                self._containers.watch(value)
            items = [*value.items(), *config_attributes(value).items()] if is_dict else value
            return type(value), *[self._describe(x, depth + 1) for x in items]
        if isinstance(value, Usage):
            return value.forward
        if is_bound_by_us(value):
            return type(value), value.__func__
        if isinstance(value, FunctionType | BuiltinFunctionType | type | AttentionChoice):
            return type(value), value
        raise NoPlanError(f"a module holds a {type(value).__name__}, which could change unseen")
