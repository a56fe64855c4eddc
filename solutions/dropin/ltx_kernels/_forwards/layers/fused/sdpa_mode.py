"""Gives our kernel the calls of `scaled_dot_product_attention` that code of others makes."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...._operators.autograd import NEEDS_GRADIENT
from ... import thresholds
from ...attention_choice import AttentionChoice, choice_of
from ...dispatch import PLAIN_TYPES, is_training
from ...interception import OwnMode, own_mode
from .plain import is_static
from .sdpa import (
    attention_flops,
    count_attention,
    is_token_major,
    our_attention,
    unsupported_scale_reason,
    unsupported_sdpa_reason,
)

_SDPA = torch._C._nn.scaled_dot_product_attention


class SdpaMode(OwnMode):
    """Unlike a replaced `F.scaled_dot_product_attention`, it acts on one thread, for one call."""

    def __init__(
        self,
        owner: nn.Module | None,
        choice: AttentionChoice | None,
        *,
        takes_any_size: bool = True,
    ) -> None:
        super().__init__()
        #: The patched module whose report counts the calls.
        self.owner = owner
        self.choice = choice
        self._takes_any_size = takes_any_size
        self._entered_with = autograd_state()
        self._may_train = torch.is_grad_enabled() or is_training()
        #: The unsupported reason and the FLOPs of each call so far.
        self.outcomes: list[tuple[str, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _SDPA and (output := self._attend(*args, **(kwargs or {}))) is not None:
            return output
        if func is Tensor.unflatten and is_dynamo_compiling():
            func = torch.unflatten  # torch 2.10 cannot trace the method from within a mode.
        return func(*args, **(kwargs or {}))

    def count(self, reason: str, flops: int) -> None:
        if not is_dynamo_compiling():
            count_attention(self.owner, reason, flops)
        self.outcomes.append((reason, flops))

    def _min_flops(self, head_size: int) -> int:
        if self._takes_any_size:
            return 0
        # A graph pays nothing for this mode. 8 bits, sparsity and wide heads gain enough to pay.
        is_wide = head_size > thresholds.MAX_CUDNN_HEAD_SIZE
        if is_dynamo_compiling() or self.choice is not None or is_wide:
            return thresholds.MIN_LONE_ATTENTION_FLOPS
        return thresholds.MIN_INTERCEPTED_ATTENTION_FLOPS

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """Our kernel's result, or None."""
        tensors = (query, key, value)
        if any(type(x) not in PLAIN_TYPES or x.is_nested or x.dim() < 2 for x in tensors):
            self.count("an input is nested or a tensor subclass", 0)
            return None
        flops = attention_flops(*tensors, token_axis=-2)
        # Context parallelism attends within an autograd Function, even in inference.
        may_train = self._may_train or torch.is_grad_enabled()
        is_trained = may_train and is_training(*tensors, attn_mask)
        if is_static(flops) and flops < self._min_flops(query.shape[-1]):
            reason = thresholds.TOO_SMALL
        elif is_trained and autograd_state() != self._entered_with:
            reason = "its backward pass may compute it again, outside our forward"
        elif dropout_p or any(x.dim() != 4 for x in tensors):
            reason = "it has dropout, or does not have four dimensions"
        elif is_causal and attn_mask is not None:
            reason = "it is causal, and has a mask too"
        elif is_trained and (is_causal or enable_gqa):
            reason = NEEDS_GRADIENT
        elif not (reason := unsupported_scale_reason(scale)):
            query, key, value = (x.transpose(1, 2) for x in tensors)
            reason = unsupported_sdpa_reason(query, key, value, attn_mask, is_trained, enable_gqa)
            if not reason and attn_mask is not None and not _has_known_layout(query, attn_mask):
                reason = "the layout of its result depends on which backend torch chooses"
        self.count(reason, flops)
        if reason:
            return None
        output = our_attention(
            self.owner, self.choice, query, key, value, attn_mask, is_trained, scale, is_causal
        )
        return _laid_out_as_torchs(output.transpose(1, 2), *tensors)


def _has_known_layout(query: Tensor, mask: Tensor) -> bool:
    """Whether every backend that torch may choose gives a token-major result for this mask."""
    is_fusable = mask.dim() != 3 and mask.stride(-1) == 1 and not mask.requires_grad
    return is_fusable and is_token_major(query)


def _laid_out_as_torchs(output: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The caller may view the result. All are `[B, H, S, d]`."""
    if any(x.stride(3) != 1 for x in (query, key, value)):  # No fused backend takes these.
        return output.contiguous()
    if is_token_major(query.transpose(1, 2)):
        return output
    return torch.empty_like(query).copy_(output)


def autograd_state() -> object:
    """It changes within a checkpoint of either form."""
    if is_dynamo_compiling():
        return None
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


def our_sdpa(owner: nn.Module | None) -> contextlib.AbstractContextManager[object]:
    """A context in which torch's attention runs our kernel wherever it can."""
    return contextlib.nullcontext() if own_mode() else SdpaMode(owner, choice_of(owner))
