"""Runs a UNet as stock, if the CPU limits it and most of its blocks hold other code.

Such blocks have no plans, and the few parts that would have one gain less than finding out costs.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._forwards import thresholds
from .._forwards.interception import unsupported_context_reason
from .._forwards.layers.fused.observers import holds_other_code, runs_other_code
from .._forwards.replacement import Forward, with_own_code
from .._forwards.usage import USAGE
from .binding import REPLAYER
from .block_fallback import fall_back

UNET_FALLBACK = "the UNet is small, and most of its blocks hold a hook or other code"


@functools.cache
def with_unet_fallback(ours: Forward) -> Forward:
    """For the forward of a UNet, or of a model that is built like one."""

    def forward(unet: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sample = args[0] if args else kwargs.get("sample")
        if is_dynamo_compiling() or not _should_fall_back(unet, sample):
            return ours(unet, *args, **kwargs)
        return fall_back(unet, UNET_FALLBACK, args, kwargs)

    return with_own_code(forward, ours)


def _should_fall_back(unet: nn.Module, sample: object) -> bool:
    replayer = unet.__dict__.get(REPLAYER)
    if (
        type(sample) is not Tensor
        or USAGE not in unet.__dict__
        or unsupported_context_reason()
        or (torch.is_grad_enabled() and _has_checkpoints(unet))
        # A graph's replay costs the CPU nothing.
        or (replayer is not None and not replayer.has_refused)
    ):
        return False
    blocks = [x for each in _blocks_of(unet) if (x := each()) is not None]
    if sample.numel() >= thresholds.MIN_UNPLANNED_LATENTS_PER_BLOCK * len(blocks):
        return False
    lead = 0  # Of the blocks with other code over the rest.
    for seen, block in enumerate(blocks, 1):
        is_compiled = block._compiled_call_impl is not None
        lead += 1 if not is_compiled and (runs_other_code(block) or holds_other_code(block)) else -1
        if abs(lead) > len(blocks) - seen:
            break
    return lead > 0


def _has_checkpoints(unet: Any) -> bool:
    """Within those each block decides for itself, since the second pass runs without the UNet."""
    return any(getattr(x, "gradient_checkpointing", False) for x in unet.down_blocks)


def _blocks_of(unet: nn.Module) -> list[weakref.ref[nn.Module]]:
    """Found once for each `patch`."""
    decisions = unet.__dict__[USAGE].decisions
    if _blocks_of not in decisions:
        found = (x for x in unet.modules() if type(x).__name__ == "BasicTransformerBlock")
        decisions[_blocks_of] = list(map(weakref.ref, found))
    blocks: list[weakref.ref[nn.Module]] = decisions[_blocks_of]
    return blocks
