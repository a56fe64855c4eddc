"""The norms of images and videos, with the add before them and the activation after them."""

from typing import Any

from torch import Tensor, nn

from ...._operators.convolution import STATISTICS_CHANNELS
from ...._operators.group_norm import group_norm
from .images import add_per_channel, channels_last
from .plain import is_ours, unsupported_operands_reason


def is_our_silu(activation: Any) -> bool:
    """Whether a kernel may do the work of `activation` by applying SiLU."""
    return type(activation) is nn.SiLU and is_ours(activation)


def is_our_group_norm(norm: Any, input: Tensor) -> bool:
    """Whether our kernel may stand in for `norm(input)`."""
    return (
        type(norm) is nn.GroupNorm
        and is_ours(norm)
        and not unsupported_group_norm_reason(norm, input)
    )


def unsupported_group_norm_reason(norm: Any, input: Tensor) -> str:
    """Why the kernel cannot compute `norm(input)`, or ""."""
    if input.dim() < 2 or input.shape[1] != norm.num_channels:
        return "the input's second dimension is not num_channels"
    return unsupported_operands_reason(input, norm.weight, norm.bias)


def fits_channels(images: Tensor, *operands: Tensor | None, channels: int = 0) -> bool:
    """Whether each of `operands` is None, or `[C]` or `[N, C]` and fit for a kernel.

    C is `channels`, if the operands are for what a convolution will make of `images`.
    """
    batch, channels = images.shape[0], channels or images.shape[1]
    return not unsupported_operands_reason(images, *operands) and all(
        operand is None or operand.shape in ((channels,), (1, channels), (batch, channels))
        for operand in operands
    )


def takes_statistics(channels: int, groups: int) -> bool:
    """Whether a GroupNorm can use the statistics that our convolution leaves."""
    return channels % (groups * STATISTICS_CHANNELS) == 0


def group_norm_and_activation(
    norm: Any,
    activation: Any,
    images: Tensor,
    bias: Tensor | None = None,
    embedding: Tensor | None = None,
    statistics: Tensor | None = None,
) -> Tensor:
    """Returns `activation(norm(images + bias + embedding))`. `activation` may be None.

    `statistics` are those of `images`, which then have no addends.
    """
    if is_our_group_norm(norm, images) and fits_channels(images, bias, embedding):
        has_silu = is_our_silu(activation)
        settings = (norm.num_groups, norm.weight, norm.bias, norm.eps)
        usable = statistics if takes_statistics(norm.num_channels, norm.num_groups) else None
        result = group_norm(
            channels_last(images),
            *settings,
            add=(bias, embedding),
            silu=has_silu,
            statistics=usable,
        )
        if has_silu:
            return result
    else:
        result = norm(add_per_channel(add_per_channel(images, bias), embedding))
    return result if activation is None else activation(result)
