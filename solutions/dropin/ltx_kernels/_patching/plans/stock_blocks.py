"""Plans for the transformer blocks of diffusers that have no fused forward.

Their stock code calls our layers one by one, and each of those pays for its checks. A replay saves
the checks and the stock Python too, so a model that waits for the CPU gains as well.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from ..._forwards.dispatch import stock_forward
from ..._forwards.layers.any_attention import is_attention
from ..._forwards.replacement import Forward, with_own_code
from ..arguments import Arguments, UnknownArgumentError
from . import context
from .block_state import BlockState
from .planner import Planner, Signature, planned, run_nested
from .replay import Refusal, Replay, record
from .stock_state import StockState
from .stock_trace import StockTrace

#: A trace and a recording cost ten calls, so they serve all blocks that are alike, for as long as
#: one keeps them. By the blocks' likeness, their weights' shapes and the key of the call.
SHARED: weakref.WeakValueDictionary[Hashable, StockTrace | Replay | Refusal]
SHARED = weakref.WeakValueDictionary()


def is_stock_block(module: nn.Module) -> bool:
    is_from_diffusers = type(module).__module__.startswith("diffusers.")
    return is_from_diffusers and any(map(is_attention, module.children()))


@functools.cache
def planned_stock_forward(stock: Forward) -> Forward:
    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return stock_forward(block)(block, *args, **kwargs)

    return planned(with_own_code(forward, stock), StockPlanner)


class StockPlanner(Planner):
    _state_class = StockState
    _allows_lists = True  # The traced call shows whether it changes one.

    def __call__(
        self, forward: Forward, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if context.needs_tape():  # A tape would not notice a shape that depends on values.
            return forward(block, *args, **kwargs)
        return super().__call__(forward, block, args, kwargs)

    def _record(
        self,
        forward: Forward,
        block: nn.Module,
        arguments: Arguments,
        state: BlockState,
        signature: Signature,
    ) -> Any:
        assert isinstance(state, StockState)
        weights = list(state.weights(block) or ())
        key = state.likeness, *[(x.shape, x.dtype, x.device) for x in weights], signature.key
        found = SHARED.get(key)
        if isinstance(found, StockTrace) and found.code.are_unchanged():
            result, found = record(forward, block, arguments, weights, found.code)
        elif isinstance(found, Refusal) and found is not signature.outcome:  # Or it is a retry.
            result = forward(block, *arguments.args, **arguments.kwargs)
        elif not (
            isinstance(found, Replay)
            and (result := found.run(block, [*arguments.tensors, *weights])) is not None
        ):
            if signature.trace is not None:
                self._keep(Refusal("it changes between calls"), block, state, signature)
                return forward(block, *arguments.args, **arguments.kwargs)
            result, found = _traced(forward, block, arguments, state, weights)
        SHARED[key] = found
        if isinstance(found, StockTrace):
            # The next call is still due, but another shape must now come once more.
            signature.trace, signature.retry_at, self._debt = found, 0, self._debt + 1
        else:
            self._keep(found, block, state, signature)
        return result


def _traced(
    forward: Forward,
    block: nn.Module,
    arguments: Arguments,
    state: BlockState,
    weights: list[Tensor],
) -> tuple[Any, StockTrace | Refusal]:
    """Runs the forward. A plan within it would hide code from the trace."""
    trace, attributes = StockTrace(state.code_owners), _attributes_of(arguments.tensors)
    traced = functools.partial(trace.run, forward)
    result = run_nested(traced, block, arguments, covers=True, settles=True)
    if trace.fault:
        return result, Refusal(trace.fault)
    if not trace.code.are_unchanged() or not _is_same(state.weights(block), weights):
        return result, Refusal("it changes an attribute or a global")
    if not (_are_unchanged(arguments) and _is_same(_attributes_of(arguments.tensors), attributes)):
        return result, Refusal("it changes an argument")
    return result, trace


def _attributes_of(tensors: list[Tensor]) -> list[Any]:
    return [value for tensor in tensors for value in vars(tensor).values()]


def _is_same(new: Any, old: list[Any]) -> bool:
    return new is not None and list(map(id, new)) == list(map(id, old))


def _are_unchanged(arguments: Arguments) -> bool:
    try:
        now = Arguments(arguments.args, arguments.kwargs, allow_lists=True)
    except UnknownArgumentError:
        return False
    return now.key == arguments.key and _is_same(now.tensors, arguments.tensors)
