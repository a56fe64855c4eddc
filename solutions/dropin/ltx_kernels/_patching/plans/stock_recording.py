"""Gets a plan for a call that runs stock code: traces one such call, and records the next."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from ..._forwards.replacement import Forward
from ..arguments import Arguments, UnknownArgumentError
from . import checkpoints
from .block_state import BlockState
from .nesting import run_nested
from .replay import Refusal, Replay, record
from .signature import Signature
from .stock_state import StockState
from .stock_trace import StockTrace

#: A trace and a recording cost ten calls, so they serve all blocks that are alike, for as long as
#: one keeps them. By the blocks' structure, their weights' kinds and the key of the call.
SHARED: weakref.WeakValueDictionary[Hashable, StockTrace | Replay | Refusal]
SHARED = weakref.WeakValueDictionary()


def trace_or_record(
    forward: Forward,
    block: nn.Module,
    arguments: Arguments,
    state: StockState,
    signature: Signature,
) -> tuple[Any, StockTrace | Replay | Refusal]:
    """Returns the block's result, and how far this call has come."""
    weights = list(state.weights(block) or ())
    kinds = [(x.shape, x.dtype, x.device, x.requires_grad) for x in weights]
    key = state.structure_key, *kinds, signature.key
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
            result = forward(block, *arguments.args, **arguments.kwargs)
            return result, Refusal("it changes between calls")
        result, found = _traced(forward, block, arguments, state, weights)
    SHARED[key] = found
    return result, found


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
    with checkpoints.shown_to(trace, block):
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
        now = Arguments(arguments.args, arguments.kwargs)
    except UnknownArgumentError:
        return False
    return now.key == arguments.key and _is_same(now.tensors, arguments.tensors)
