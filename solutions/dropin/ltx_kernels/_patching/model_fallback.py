"""Runs a whole model as stock, if the CPU limits it and plans cannot help.

Blocks that hold other code have none. Each would fall back by itself, but deciding once costs less.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._forwards import thresholds
from .._forwards.interception import unsupported_context_reason
from .._forwards.layers.any_attention import is_attention_block
from .._forwards.layers.fused.observers import holds_costly_other_code, is_observed
from .._forwards.replacement import Forward, with_own_code
from .._forwards.usage import USAGE
from .binding import REPLAYER
from .block_fallback import fall_back, is_refused
from .components import is_unet
from .stack_chunks import with_own_chunk

MODEL_FALLBACK = "the model is small, and most of its blocks hold a hook or other code"
UNPLANNED_TRAINING = "the UNet is too small to gain in training without a plan"
#: With such a share of blocks free of other code, their plans pay for the checks in the rest. A
#: UNet needs more, since it also has many small layers between its blocks.
_PLAIN_IN_TRANSFORMER, _PLAIN_IN_UNET = 1 / 16, 1 / 2


@functools.cache
def with_model_fallback(ours: Forward) -> Forward:
    """For the forward of a model of which `is_unet` or `is_transformer` is true."""

    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sample = args[0] if args else kwargs.get("sample", kwargs.get("hidden_states"))
        if is_dynamo_compiling() or not (reason := _reason_for(model, sample)):
            return ours(model, *args, **kwargs)
        return fall_back(model, reason, args, kwargs)

    return with_own_chunk(with_own_code(forward, ours))  # Our wrappers deepen the stack within.


def _reason_for(model: nn.Module, sample: object) -> str:
    replayer = model.__dict__.get(REPLAYER)
    if (
        type(sample) is not Tensor
        or USAGE not in model.__dict__
        or unsupported_context_reason()
        # A graph's replay costs the CPU nothing.
        or (replayer is not None and not replayer.has_refused)
    ):
        return ""
    if not is_unet(model):
        is_small = _block_input_elements(model, sample) < thresholds.MIN_UNPLANNED_ELEMENTS
        is_due = is_small and _holds_for_most(_would_fall_back, model, _PLAIN_IN_TRANSFORMER)
        return MODEL_FALLBACK if is_due else ""
    if sample.numel() >= thresholds.MIN_UNPLANNED_LATENTS_PER_BLOCK * len(_blocks_of(model)):
        return ""
    if _holds_for_most(is_observed, model, _PLAIN_IN_UNET):
        return MODEL_FALLBACK
    # In training, the plans of its parts would take longer to check than they save.
    return UNPLANNED_TRAINING if torch.is_grad_enabled() and is_refused(model) else ""


def _would_fall_back(block: nn.Module) -> bool:
    usage = block.__dict__.get(USAGE)
    test = (usage and usage.forward.holds_other_code) or holds_costly_other_code
    return bool(test(block))


def _holds_for_most(test: Callable[[nn.Module], bool], model: nn.Module, share: float) -> bool:
    """Whether less than `share` of the blocks fail the test, or are compiled."""
    blocks = _blocks_of(model)
    spare = math.ceil(share * len(blocks))
    for seen, each in enumerate(blocks, 1):
        block = each()
        spare -= block is None or block._compiled_call_impl is not None or not test(block)
        if not 0 < spare <= len(blocks) - seen:  # The rest cannot change the answer.
            break
    return spare > 0


def _block_input_elements(transformer: Any, sample: Tensor) -> float:
    """Its last Linear tells the width of a token, and how many pixels one stands for."""
    config, last = transformer.config, transformer._modules.get("proj_out")
    channels = config.get("in_channels"), config.get("out_channels") or config.get("in_channels")
    width, patch = getattr(last, "in_features", 0), getattr(last, "out_features", 0)
    if not all(type(x) is int and x > 0 for x in (*channels, width, patch)):
        return math.inf
    pixels = 1 if sample.dim() == 3 else patch / channels[1]
    return float(sample.numel() / channels[0] / pixels * width)


def _blocks_of(model: nn.Module) -> list[weakref.ref[nn.Module]]:
    """Found once for each `patch`."""
    decisions = model.__dict__[USAGE].decisions
    if _blocks_of not in decisions:
        decisions[_blocks_of] = [weakref.ref(x) for x in model.modules() if is_attention_block(x)]
    blocks: list[weakref.ref[nn.Module]] = decisions[_blocks_of]
    return blocks
