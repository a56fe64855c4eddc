"""Runs a small block as stock, where our Python would cost more than our fusions save.

That is so in training, where our kernels are autograd Functions written in Python, and around other
people's code, which rules a plan out. Without other code, Linears, convolutions and attention stay
patched within it: a plan skips their checks, and counts their FLOPs for the report.
"""

import functools
import math
import threading
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._forwards import thresholds
from .._forwards.dispatch import next_tier, unsupported_training_reason
from .._forwards.interception import unsupported_context_reason
from .._forwards.layers.fused.memory_format import Scope
from .._forwards.layers.fused.observers import holds_costly_other_code, holds_other_code
from .._forwards.layers.fused.sdpa_mode import autograd_state
from .._forwards.replacement import Forward, with_own_code
from .._forwards.usage import USAGE, count_call
from .._operators.autograd import NEEDS_GRADIENT
from .stock_layers import call_with_stock_layers

SMALL_IN_TRAINING = "the block is too small to gain in training"
SMALL_WITH_OTHER_CODE = "the block is too small to gain around a hook or other code"


class _Fallback(threading.local):
    #: While a block has fallen back: autograd's state at its start. A call in another state is
    #: within a further checkpoint, whose second pass will run without that block.
    state: object = None
    #: Why the outermost such block, or the model, has.
    reason = ""


_fallback = _Fallback()


@functools.cache
def with_block_fallback(ours: Forward, *, gains_in_training: bool = False) -> Forward:
    """For a block. It decides by the call alone, so both passes of a checkpoint decide alike.

    One that `gains_in_training`, from a plan for its fused forward, falls back only for other code.
    """
    test = holds_costly_other_code if gains_in_training else holds_other_code

    def reason_for(block: nn.Module, *arguments: Any) -> str:
        if unsupported_context_reason() or not is_small_call(*arguments):
            return ""
        if test(block):
            return SMALL_WITH_OTHER_CODE
        tensors = [x for x in arguments if type(x) is Tensor]
        if gains_in_training or unsupported_training_reason(block, *tensors) != NEEDS_GRADIENT:
            return ""
        return SMALL_IN_TRAINING

    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (reason := reason_for(block, *args, *kwargs.values())):
            return ours(block, *args, **kwargs)
        return fall_back(block, reason, args, kwargs)

    vars(with_own_code(forward, ours))["holds_other_code"] = test  # For those that decide for it.
    return forward


def is_small_call(*arguments: Any) -> bool:
    """One without a tensor is not."""
    sizes = [x.numel() for x in arguments if type(x) is Tensor]
    return max(sizes, default=math.inf) < thresholds.MIN_UNPLANNED_ELEMENTS


def lasting_fallback(ours: Forward, block: nn.Module) -> Forward | None:
    """For a small call in a checkpoint: a forward that falls back even if the block's hooks and
    processors change. None if it has no reason to."""
    test = getattr(ours, "holds_other_code", None)
    if test is None or unsupported_context_reason():
        return None
    if _fallback.reason not in ("", SMALL_IN_TRAINING):  # The second pass will not see that.
        return _falling_back(_fallback.reason)
    if test is holds_other_code:
        return ours  # Training is reason enough.
    # The test is slow, and a block that may still have a plan would take it on every call.
    is_due = is_refused(block) and test(block)
    return _falling_back(SMALL_WITH_OTHER_CODE) if is_due else None


def is_refused(module: nn.Module) -> bool:
    """Whether its planner has ruled a plan out."""
    usage = module.__dict__.get(USAGE)
    return bool(usage and usage.planner and usage.planner.is_refused)


def _falling_back(reason: str) -> Forward:
    return lambda block, /, *args, **kwargs: fall_back(block, reason, args, kwargs)


def fall_back(module: nn.Module, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the stock forward, and counts the call under `reason`."""
    count_call(module, reason)
    keeps_layers = reason == SMALL_IN_TRAINING or _fallback.state or USAGE not in module.__dict__
    forward = type(module).forward if keeps_layers else call_with_stock_layers
    before = _fallback.state, _fallback.reason
    _fallback.state, _fallback.reason = autograd_state(), before[1] or reason
    try:
        with Scope(is_open=False):
            return forward(module, *args, **kwargs)
    finally:
        _fallback.state, _fallback.reason = before


@functools.cache
def bypassed_in_fallback(ours: Forward) -> Forward:
    """For a module that may lie within such a block. It then runs its next tier."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _fallback.state and _fallback.state == autograd_state():
            return next_tier(module)(module, *args, **kwargs)
        return ours(module, *args, **kwargs)

    return with_own_code(forward, ours)
