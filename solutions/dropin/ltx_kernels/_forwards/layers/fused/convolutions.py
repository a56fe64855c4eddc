"""Convolutions on channels-last tensors: on our kernel where that is faster, and else on torch's.

torch adds a bias in a slow pass of its own, so these steps can leave it to the next kernel.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _get_tracing_state
from torch.compiler import is_dynamo_compiling

from ...._operators.adaln import scale_shift
from ...._operators.convolution import VECTOR, im2col, make_geometry
from ...usage import CONVOLUTION, count
from .image_norms import fits_channels
from .images import add_per_channel, add_skip, channels_last
from .kernel_convolution import KernelConvolution, is_torchs_convolution, read_convolution
from .plain import is_plain, is_static, unsupported_operands_reason

#: A tensor, and a `[C]` bias that is still to be added to it. If there is one, no other code has
#: seen the tensor.
Unbiased = tuple[Tensor, Tensor | None]


class Features(NamedTuple):
    """Images on their way to a GroupNorm, as the arguments of `group_norm_and_activation`."""

    images: Tensor
    #: These two are still to be added.
    bias: Tensor | None = None
    embedding: Tensor | None = None
    #: Our kernel has added everything, and may have measured the sum.
    statistics: Tensor | None = None

    @staticmethod
    def of(images: Tensor, statistics: Tensor | None) -> "Features":
        return Features(images, statistics=statistics)


def is_plain_convolution(conv: Any, input: Tensor) -> bool:
    """Whether `conv(input)` is just a zero-padded convolution and a sum with its bias."""
    return (
        input.dim() in (4, 5)
        and is_plain(conv, nn.Conv2d if input.dim() == 4 else nn.Conv3d)
        and is_torchs_convolution(conv)
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
        and not unsupported_operands_reason(input, conv.weight, conv.bias)
    )


def convolve(conv: Any, input: Tensor) -> Tensor:
    """Returns `conv(input)`."""
    return with_bias(*convolve_unbiased(conv, input))


def convolve_unbiased(conv: Any, input: Tensor) -> Unbiased:
    """Returns `conv(input)`, perhaps without its bias."""
    if is_plain_convolution(conv, input):
        return apply_weight(conv, input, conv.weight, conv.padding)
    return conv(channels_last(input)), None


def convolve_far_padded(conv: Any, images: Tensor) -> Tensor:
    """Returns `conv` of `images` with a row of zeros below them, and a column on their right."""
    layer = read_convolution(conv, images, ((0, 1), (0, 1)), padding_mode="zeros")
    if layer is not None and not any(conv.padding):
        return layer.run(images)
    return convolve(conv, nn.functional.pad(images, (0, 1, 0, 1)))


def convolve_for_norm(conv: Any, input: Tensor, embedding: Tensor | None, norm: Any) -> Features:
    """Returns `conv(input) + embedding`, for the GroupNorm `norm`."""
    layer = read_convolution(conv, input)
    if layer is None or not fits_channels(input, embedding, channels=conv.out_channels):
        return Features(*convolve_unbiased(conv, input), embedding)
    return Features.of(*layer.run_before_group_norm(input, groups_of(norm), add=embedding))


def convolve_onto(owner: nn.Module, conv: Any, input: Tensor, skip: Tensor, norm: Any) -> Features:
    """Returns `skip + conv(input)`, with nothing left to add, for a GroupNorm like `norm`."""
    layer = read_convolution(conv, input)
    if layer is None or not fits_residual(layer, input, skip):
        return Features(add_skip(owner, skip, *convolve_unbiased(conv, input)))
    return Features.of(*layer.run_before_group_norm(input, groups_of(norm), residual=skip))


def groups_of(norm: Any) -> int:
    """Those of a GroupNorm. For anything else, a number that no statistics fit."""
    return norm.num_groups if type(norm) is nn.GroupNorm else 2**30


def fits_residual(layer: KernelConvolution, input: Tensor, skip: Tensor) -> bool:
    """Whether the kernel can add `skip` to the result that `layer` makes of `input`."""
    size = layer.geometry.output_size(input.shape, layer.weight.shape)[5 - input.dim() :]
    shape = (input.shape[0], layer.weight.shape[0], *size)
    return skip.shape == shape and not unsupported_operands_reason(input, skip)


def apply_weight(conv: Any, input: Tensor, weight: Tensor, padding: Sequence[int]) -> Unbiased:
    """What `conv` computes with this weight and padding. A 4-D `input` takes its last two axes."""
    input, axes = channels_last(input), input.dim() - 2
    stride, dilation = conv.stride[-axes:], conv.dilation[-axes:]
    layer = KernelConvolution(conv, weight, conv.bias, make_geometry(stride, padding, axes))
    reason = layer.unsupported_reason(input)
    if not reason:
        return layer.run(input), None
    rows = _as_rows(conv, input, weight, padding)
    if rows is None:
        function = nn.functional.conv2d if axes == 2 else nn.functional.conv3d
        # The parameter stays as it is, for state_dict. A kept copy would cost memory and go stale.
        weight = channels_last(weight)
        output = function(input, weight, None, stride, padding, dilation, conv.groups)
    else:
        output = nn.functional.linear(rows, weight.flatten(1), conv.bias).movedim(-1, 1)
    count_convolution(conv, output, weight.shape[2:], reason)
    return channels_last(output), conv.bias if rows is None else None


def _as_rows(conv: Any, input: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor | None:
    """A row for each output pixel, if a matrix product with the weight as it lies is fastest."""
    stride = conv.stride[2 - input.dim() :]
    is_16_bit = input.dtype != torch.float32
    if conv.groups != 1:
        return None
    if all(size == 1 for size in (*weight.shape[2:], *stride)) and not any(padding):
        # In fp32, cuDNN uses the tensor cores by default and cuBLAS does not.
        return input.movedim(1, -1) if is_16_bit or not input.is_cuda else None
    # One of the two must be rearranged, and with few pixels the unfolded input is the smaller.
    if (
        is_16_bit
        and weight.shape[2:] == (3, 3)
        and weight.is_contiguous()
        and input.shape[1] % VECTOR == 0
        and (*stride, *padding, *conv.dilation[-2:]) in ((1,) * 6, (2, 2, 1, 1, 1, 1))
        and all(map(is_static, input.shape))
        and 0 < input.numel() <= weight.shape[0] * weight.shape[1] * stride[0] ** 2
    ):
        return im2col(input, stride[0], 1)
    return None


def count_convolution(conv: Any, output: object, kernel_size: Sequence[int], reason: str) -> None:
    """Counts the FLOPs of a convolution that did not run our kernel."""
    if not is_dynamo_compiling() and type(output) is Tensor and _get_tracing_state() is None:
        macs = output.numel() * (conv.in_channels // conv.groups) * math.prod(kernel_size)
        count(conv, CONVOLUTION, reason, 2 * macs)


def with_bias(images: Tensor, bias: Tensor | None) -> Tensor:
    """Finishes an `Unbiased`, in place."""
    if bias is None or torch.compiler.is_compiling():
        return add_per_channel(images, bias)
    rows = images.movedim(1, -1)
    scale_shift(rows, None, bias, out=rows)
    return images
