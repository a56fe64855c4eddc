"""Runs a small block wholly as stock, where our Python would cost more than our kernels save.

That is so in training, where our kernels are autograd Functions written in Python, and around other
people's code, which rules a plan out. The patched layers within the block then check nothing.
"""

import functools
import math
import threading
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._forwards import thresholds
from .._forwards.attention_choice import choice_of
from .._forwards.dispatch import unsupported_training_reason
from .._forwards.interception import RecordingMode, unsupported_context_reason
from .._forwards.layers.fused.memory_format import Scope
from .._forwards.layers.fused.observers import runs_other_code
from .._forwards.layers.fused.sdpa_mode import autograd_state
from .._forwards.replacement import Forward, with_own_code
from .._forwards.usage import ATTENTION, ATTENTION_CALLS, CALLS, CONVOLUTION, LINEAR, USAGE
from .._operators.autograd import NEEDS_GRADIENT

TRAINED = "the block is too small to gain in training"
OBSERVED = "the block is too small to gain around a hook or other code"
_KINDS: dict[object, str] = {
    torch._C._nn.linear: LINEAR,
    torch._C._nn.scaled_dot_product_attention: ATTENTION,
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), CONVOLUTION),
}


class _Aside(threading.local):
    #: While a block has stepped aside: autograd's state at its start. A call in another state is
    #: within a further checkpoint, whose second pass will run without that block.
    state: object = None


aside = _Aside()


@functools.cache
def stepping_aside(ours: Forward) -> Forward:
    """It decides by the call alone, so that both passes of a checkpoint decide alike."""

    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            tensors = [
                x for x in (*args, *kwargs.values()) if type(x) is Tensor and not x.is_nested
            ]
            if reason := _reason(block, tensors):
                return _run_stock(block, reason, tensors, args, kwargs)
        return ours(block, *args, **kwargs)

    return with_own_code(forward, ours)


def _reason(block: nn.Module, tensors: list[Tensor]) -> str:
    if (
        USAGE not in block.__dict__
        or unsupported_context_reason()
        or max(map(Tensor.numel, tensors), default=math.inf) >= thresholds.MIN_UNPLANNED_ELEMENTS
        or any(map(choice_of, block._modules.values()))  # Its user has asked for other results.
    ):
        return ""
    if unsupported_training_reason(block, *tensors) == NEEDS_GRADIENT:
        return TRAINED
    return OBSERVED if _holds_other_code(block) else ""


def _holds_other_code(module: nn.Module) -> bool:
    for child in module._modules.values():
        if child is not None and (runs_other_code(child) or _holds_other_code(child)):
            return True
    return False


def _run_stock(
    block: nn.Module, reason: str, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]
) -> Any:
    usage, shapes = block.__dict__[USAGE], tuple(x.shape for x in tensors)
    before, aside.state = aside.state, autograd_state()
    try:
        with Scope(is_open=False):
            if (work := usage.decisions.get(shapes)) is not None:
                result = type(block).forward(block, *args, **kwargs)
            else:
                with _Tally() as tally:
                    result = type(block).forward(block, *args, **kwargs)
                usage.remember(shapes, work := tally.work)
    finally:
        aside.state = before
    for what, amount in work.items():
        usage.counts[what, reason] += amount
    return result


class _Tally(RecordingMode):
    """Counts for the report what the block's layers now do not."""

    def __init__(self) -> None:
        super().__init__()
        self.work, self._state = Counter({CALLS: 1}), autograd_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (kind := _KINDS.get(func)) and autograd_state() == self._state:
            self.work[kind] += _flops(kind, result, *args, **(kwargs or {}))
            self.work[ATTENTION_CALLS] += kind == ATTENTION
        return result


def _flops(kind: str, result: Tensor, /, *args: Any, **kwargs: Any) -> int:
    """The second operand is the keys or the weight."""
    second: Tensor = args[1] if len(args) > 1 else kwargs["key" if kind == ATTENTION else "weight"]
    depth = 2 * second.shape[-2] if kind == ATTENTION else math.prod(second.shape[1:])
    return 2 * result.numel() * depth
