"""Runs a UNet wholly as stock, if the CPU limits it and most of its blocks hold other code.

Such blocks have no plans, and even the cheapest check in each of a thousand layers adds a fifth to
the time. So our forwards are taken out of the layers for the length of the call. Any code that
finds a layer in that state, on another thread say, finds a stock one.
"""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._forwards import thresholds
from .._forwards.attention_choice import choice_of
from .._forwards.dispatch import is_training
from .._forwards.interception import unsupported_context_reason
from .._forwards.layers.fused.observers import holds_other_code, runs_other_code
from .._forwards.replacement import Forward, with_own_code
from .._forwards.usage import USAGE, count_call
from .binding import REPLAYER, is_bound_by_us

UNET_FALLBACK = "the UNet is small, and most of its blocks hold a hook or other code"


class _Parts(NamedTuple):
    """Found once for each `patch`. A module that is added later keeps whatever forward it has."""

    blocks: list[weakref.ref[nn.Module]]
    patched: list[weakref.ref[nn.Module]]


@functools.cache
def with_unet_fallback(ours: Forward) -> Forward:
    """For the forward of a UNet, or of a model that is built like one."""

    def forward(unet: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sample = args[0] if args else kwargs.get("sample")
        if is_dynamo_compiling() or not _should_fall_back(unet, sample):
            return ours(unet, *args, **kwargs)
        count_call(unet, UNET_FALLBACK)
        states = [x.__dict__ for each in _parts_of(unet).patched if (x := each()) is not None]
        taken = [(x, x.pop("forward", None)) for x in states if is_bound_by_us(x.get("forward"))]
        try:
            return type(unet).forward(unet, *args, **kwargs)
        finally:
            for state, bound in taken:
                if bound is not None and USAGE in state:  # Or it has been unpatched meanwhile.
                    state.setdefault("forward", bound)

    return with_own_code(forward, ours)


def _should_fall_back(unet: nn.Module, sample: object) -> bool:
    if (
        type(sample) is not Tensor
        or USAGE not in unet.__dict__
        # The second pass of a checkpoint would find the layers patched again.
        or torch.is_grad_enabled()
        or is_training()
        or unsupported_context_reason()
        # A graph's replay costs the CPU nothing, and 8 bits or sparsity have been asked for.
        or REPLAYER in unet.__dict__
        or choice_of(unet) is not None
    ):
        return False
    blocks = [x for each in _parts_of(unet).blocks if (x := each()) is not None]
    if sample.numel() >= thresholds.MIN_UNPLANNED_LATENTS_PER_BLOCK * len(blocks):
        return False
    lead = 0  # Of the blocks with other code over the rest.
    for seen, block in enumerate(blocks, 1):
        is_compiled = block._compiled_call_impl is not None
        lead += 1 if not is_compiled and (runs_other_code(block) or holds_other_code(block)) else -1
        if abs(lead) > len(blocks) - seen:
            break
    return lead > 0


def _parts_of(unet: nn.Module) -> _Parts:
    decisions = unet.__dict__[USAGE].decisions
    if _Parts not in decisions:
        inside = list(unet.modules())[1:]
        decisions[_Parts] = _Parts(
            [weakref.ref(x) for x in inside if type(x).__name__ == "BasicTransformerBlock"],
            [weakref.ref(x) for x in inside if USAGE in x.__dict__],
        )
    parts: _Parts = decisions[_Parts]
    return parts
