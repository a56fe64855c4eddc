"""The steps that move images and videos, `[N, C, ...]`: changes of format, joins and upsampling.

cuDNN convolves channels-last tensors without transposing them, and the row kernels see each of
their pixels as a row. So our blocks work in that format. `memory_format.py` keeps it from others.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...._operators.adaln import biased_residual, scale_shift
from ...._operators.transpose import to_channels_first, to_channels_last
from ...dispatch import dispatch_step
from .plain import unsupported_operands_reason


def unsupported_video_reason(video: Tensor) -> str:
    return "" if video.dim() == 5 else "the input is not [N, C, T, H, W]"


def is_channels_last(images: Tensor) -> bool:
    return images.stride(1) == 1 and not images.is_contiguous()


def channels_last(images: Tensor) -> Tensor:
    """`images` with the channels of each pixel adjacent: itself, or a copy."""
    if images.stride(1) == 1 or images.shape[1] == 1:
        return images
    if images.dim() not in (4, 5) or unsupported_operands_reason(images):
        return images.movedim(1, -1).contiguous().movedim(-1, 1)
    return to_channels_last(images)


def contiguous(images: Tensor) -> Tensor:
    """Returns `images.contiguous()`, with strides that torch cannot take for channels-last."""
    if (
        images.dim() in (4, 5)
        and is_channels_last(images)
        and not unsupported_operands_reason(images)
    ):
        return to_channels_first(images)
    # A single pixel is contiguous in both formats. Its strides still choose the next layer's.
    if images.dim() > 2 and images.stride(-1) != 1:
        return images.contiguous().view(-1).view(images.shape)
    return images.contiguous()


def empty_channels_last(model: Tensor, *shape: int) -> Tensor:
    """A new tensor of `shape`, with the dtype and the device of `model`."""
    return model.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def can_assemble(*parts: Tensor) -> bool:
    """Whether to build a tensor from `parts` with `copy_pixels`.

    torch.compile would copy the whole tensor for each part, so it is given the plain formula.
    """
    return not torch.compiler.is_compiling() and not unsupported_operands_reason(*parts)


def copy_pixels(source: Tensor, destination: Tensor) -> None:
    """Copies between channels-last views. torch does that an element at a time if one has gaps."""
    scale_shift(source.movedim(1, -1), None, None, out=destination.movedim(1, -1))


def add_per_channel(images: Tensor, addend: Tensor | None) -> Tensor:
    """Returns `images + addend` in torch, for a `[C]` or `[N, C]` addend."""
    if addend is None:
        return images
    return images + addend.view(*addend.shape, *[1] * (images.dim() - 2))


def add_skip(owner: nn.Module, skip: Tensor, branch: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `skip + branch + bias`, channels-last. `bias` is `[C]`."""
    reason = unsupported_operands_reason(branch, skip, bias)
    if not reason and skip.shape != branch.shape:
        reason = "a branch and its skip connection differ in shape"
    if not dispatch_step(owner, reason):
        return skip + add_per_channel(branch, bias)
    branch, skip = channels_last(branch).movedim(1, -1), channels_last(skip).movedim(1, -1)
    return biased_residual(branch, skip, bias).movedim(-1, 1)


def join_channels(first: Tensor, second: Tensor) -> Tensor:
    """Returns `torch.cat([first, second], 1)`."""
    if not (
        can_assemble(first, second)
        and is_channels_last(first)
        and is_channels_last(second)
        and (first.shape[0], *first.shape[2:]) == (second.shape[0], *second.shape[2:])
    ):
        return torch.cat([first, second], dim=1)
    batch, split, *size = first.shape
    joined = empty_channels_last(first, batch, split + second.shape[1], *size)
    copy_pixels(first, joined[:, :split])
    copy_pixels(second, joined[:, split:])
    return joined


def double_size(images: Tensor) -> Tensor:
    """Makes each pixel of `[N, C, H, W]` images a square of four. The result is channels-last."""
    images = channels_last(images)
    if not can_assemble(images):
        doubled: Tensor = nn.functional.interpolate(images, scale_factor=2.0, mode="nearest")
        return doubled
    batch, channels, height, width = images.shape
    # A kernel steps through samples and their rows, so each line of pixels counts as a sample.
    lines = images.movedim(1, -1).flatten(0, 1)
    squares = images.new_empty(batch * height, 2, width, 2, channels)
    for y in range(2):
        for x in range(2):
            scale_shift(lines, None, None, out=squares[:, y, :, x])
    return squares.view(batch, 2 * height, 2 * width, channels).movedim(-1, 1)


def channels_to_pixels(video: Tensor, factors: Sequence[int]) -> Tensor:
    """Makes each pixel a block of frames, rows and columns, from adjacent channels.

    The result is channels-last.
    """
    blocks: Tensor = video.movedim(1, -1).unflatten(-1, (-1, *factors))
    pixels = blocks.permute(0, 1, 5, 2, 6, 3, 7, 4).contiguous()
    return pixels.flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def to_tokens(images: Tensor) -> Tensor:
    """The pixels of `images` as `[N, H * W, C]`: a view, if they are channels-last."""
    return channels_last(images).movedim(1, -1).flatten(1, -2)


def to_images(tokens: Tensor, model: Tensor) -> Tensor:
    """Undoes `to_tokens(model)`, as a channels-last view."""
    return torch.unflatten(tokens, 1, model.shape[2:]).movedim(-1, 1)
