"""The norms of convolutional networks. Their arguments are checked in C++, at no cost in time."""

import math

import torch
from torch import Tensor

from .autograd import mark_written, missing_gradient_error, needs_gradient
from .devices import check_devices
from .layout import empty_images_like
from .library import operators

Addend = Tensor | tuple[Tensor | None, Tensor | None] | None

_group_norm = operators.group_norm.default
_group_norm_out = operators.group_norm_out.default
_channel_rmsnorm = operators.channel_rmsnorm.default
_channel_rmsnorm_out = operators.channel_rmsnorm_out.default


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    add: Addend = None,
    silu: bool = False,
    statistics: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `F.group_norm(input + add, num_groups, weight, bias, eps)`, with SiLU if asked.

    Computes in fp32 and rounds once. The result is channels-last if `input` is, and otherwise
    contiguous. There is no gradient.

    Args:
        input: `[N, C, ...]` in bf16, fp16 or fp32 on a GPU, with any strides.
        num_groups: Divides C. Each group of each sample has its own mean and variance.
        weight: `[C]`, in the dtype of `input` or in fp32, like `bias` and `add`.
        bias: `[C]`.
        eps: Added to the variance, under the root.
        add: `[C]`, `[N, C]` or `[N, C, 1, ...]`, or a pair of these whose sum is added.
        silu: Whether to apply SiLU to the result.
        statistics: What `conv2d` or `conv3d` returned with `input`. It saves a pass over `input`.
            A group must then have a multiple of 4 channels, and there can be no `add`.
        out: Receives the result. It may be `input` itself, and may overlap nothing else.
    """
    table, embedding = _split(add)
    if needs_gradient(input, weight, bias, table, embedding, out):
        raise missing_gradient_error("group_norm")
    arguments = (input, num_groups, weight, bias, eps, table, embedding, silu, statistics)
    if out is None:
        result: Tensor = _group_norm(*arguments)
        return result
    _group_norm_out(*arguments, out)
    mark_written(out)
    return out


def group_norm_silu(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    add: Addend = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `group_norm(..., silu=True)`."""
    return group_norm(input, num_groups, weight, bias, eps, add=add, silu=True, out=out)


def channel_rmsnorm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-8,
    *,
    add: Addend = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    silu: bool = False,
    clamp: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `rms(input + add) * weight * (1 + scale) + shift` over axis 1, with SiLU if asked.

    Computes in fp32 and rounds once. The result is channels-last if `input` is, and otherwise
    contiguous. There is no gradient.

    Args:
        input: `[N, C, ...]` in bf16, fp16 or fp32 on a GPU, with any strides.
        weight: `[C]` or `[C, 1, ...]`, in the dtype of `input` or in fp32, like the other operands.
        eps: `rms(x)` is `x / sqrt(mean(x**2) + eps)`.
        add: `[C]`, `[N, C]` or `[N, C, 1, ...]`, or a pair of these whose sum is added.
        scale: `[C]`, `[N, C]` or `[N, C, 1, ...]`.
        shift: The same.
        silu: Whether to apply SiLU to the result.
        clamp: Makes `rms(x)` Wan's form, `x / max(sqrt(sum(x**2)), eps) * sqrt(C)`.
        out: Receives the result. It may be `input` itself, or some frames of a longer tensor.
    """
    table, embedding = _split(add)
    if needs_gradient(input, weight, table, embedding, scale, shift, out):
        raise missing_gradient_error("channel_rmsnorm")
    arguments = (input, weight, eps, table, embedding, scale, shift, silu, clamp)
    if out is None:
        result: Tensor = _channel_rmsnorm(*arguments)
        return result
    _channel_rmsnorm_out(*arguments, out)
    mark_written(out)
    return out


def _split(add: Addend) -> tuple[Tensor | None, Tensor | None]:
    if not isinstance(add, tuple):
        return add, None
    if len(add) != 2:
        raise ValueError(
            f"ltx_kernels: add must be a tensor or a pair, but it has {len(add)} parts"
        )
    return add


def _fake_norm(input: Tensor, *others: object) -> Tensor:
    check_devices(input, *others)
    if input.dim() < 2:
        raise ValueError("ltx_kernels: input must be [N, C, ...]")
    # This mirrors is_channels_last in csrc/ops/group_norm.cpp.
    last = input.size(1) > 1 and math.prod(input.shape[2:]) > 1 and input.stride(1) == 1
    return empty_images_like(input, last)


torch.library.register_fake(_group_norm, _fake_norm)
torch.library.register_fake(_group_norm_out, check_devices)
torch.library.register_fake(_channel_rmsnorm, _fake_norm)
torch.library.register_fake(_channel_rmsnorm_out, check_devices)
