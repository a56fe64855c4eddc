"""Our forwards for the VAE of HunyuanVideo, whose convolutions replicate the edges of a video."""

from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import dispatch_call, stock_forward
from ..layers.fused.borders import Bordered, border_between
from ..layers.fused.convolutions import convolve, fits_residual, groups_of
from ..layers.fused.image_norms import group_norm_and_activation, is_our_group_norm, is_our_silu
from ..layers.fused.images import add_skip, channels_last, unsupported_video_reason
from ..layers.fused.kernel_convolution import KernelConvolution, read_convolution
from ..layers.fused.memory_format import channels_last_inside
from ..layers.fused.plain import is_idle_dropout, is_ours
from ..layers.fused.video_coders import coder_forward, like_last_weight
from ..replacement import Replacement

_MODULE = "diffusers.models.autoencoders.autoencoder_kl_hunyuan_video"


def _unsupported_call_reason(_layer: Any, hidden_states: Tensor) -> str:
    return unsupported_video_reason(hidden_states)


def _read_layer(layer: Any, video: Tensor, upsample: bool = False) -> KernelConvolution | None:
    """The convolution that `layer` wraps, if our kernel runs it."""
    if (
        layer.pad_mode != "replicate"
        or type(layer.conv) is not nn.Conv3d
        or any(layer.conv.padding)
    ):
        return None
    left, right, top, bottom, before, after = layer.time_causal_padding
    padding = (before, after), (top, bottom), (left, right)
    return read_convolution(
        layer.conv, video, padding, padding_mode="replicate", repeats_frames=True, upsample=upsample
    )


def _read_child(layer: Any, video: Tensor, upsample: bool = False) -> KernelConvolution | None:
    """Likewise, in place of calling `layer`."""
    if type(layer).__name__ != "HunyuanVideoCausalConv3d" or not is_ours(layer):
        return None
    kernel = _read_layer(layer, video, upsample)
    return kernel if kernel is not None and dispatch_call(layer, "") else None


@channels_last_inside(_unsupported_call_reason, None)
def _causal_convolution(layer: Any, hidden_states: Tensor) -> Any:
    if not any(layer.time_causal_padding):
        return convolve(layer.conv, hidden_states)
    kernel = _read_layer(layer, hidden_states)
    return (
        stock_forward(layer)(layer, hidden_states) if kernel is None else kernel.run(hidden_states)
    )


@channels_last_inside(_unsupported_call_reason, None)
def _resnet(block: Any, hidden_states: Tensor) -> Tensor:
    skip, activation, statistics = channels_last(hidden_states), block.nonlinearity, None
    hidden = group_norm_and_activation(block.norm1, activation, skip)
    first, second = _read_child(block.conv1, hidden), _read_child(block.conv2, hidden)
    if first is None:
        hidden = block.conv1(hidden)
    elif (bordered := _border_for(block, first, hidden, second)) is None:
        hidden, statistics = first.run_before_group_norm(hidden, groups_of(block.norm2))
    else:
        statistics = first.run_before_group_norm(
            hidden, groups_of(block.norm2), out=bordered.inside
        )[1]
        hidden, second = bordered.fill(), bordered.unpadded_reader()
        del bordered
    hidden = group_norm_and_activation(block.norm2, activation, hidden, statistics=statistics)
    hidden = block.dropout(hidden)
    if block.conv_shortcut is not None:
        skip = block.conv_shortcut(skip)
    if second is not None and fits_residual(second, hidden, skip):
        return second.run(hidden, residual=skip)
    return add_skip(block, skip, block.conv2(hidden) if second is None else second.run(hidden))


def _border_for(
    block: Any, first: KernelConvolution, video: Tensor, second: KernelConvolution | None
) -> Bordered | None:
    """The norm must take its statistics from `first`, or it would count the border too."""
    if not (
        first.leaves_statistics(video, groups_of(block.norm2))
        and is_our_silu(block.nonlinearity)
        and is_idle_dropout(block.dropout)
    ):
        return None
    bordered = border_between(first, video, second)
    return bordered if bordered and is_our_group_norm(block.norm2, bordered.whole) else None


@channels_last_inside(_unsupported_call_reason, None)
def _upsampler(layer: Any, hidden_states: Tensor) -> Any:
    frames, *in_space = layer.upsample_factor
    if frames in (1, 2) and in_space == [2, 2]:
        video = channels_last(hidden_states)
        if frames == 2:  # Every frame but the first is doubled.
            pixels = video.movedim(1, -1)
            video = torch.stack([pixels, pixels], 2).flatten(1, 2)[:, 1:].movedim(-1, 1)
        if (kernel := _read_child(layer.conv, video, upsample=True)) is not None:
            return kernel.run(video)
    return stock_forward(layer)(layer, hidden_states)


REPLACEMENTS = (
    Replacement(_MODULE, "HunyuanVideoCausalConv3d", _causal_convolution),
    Replacement(_MODULE, "HunyuanVideoResnetBlockCausal3D", _resnet),
    Replacement(_MODULE, "HunyuanVideoUpsampleCausal3D", _upsampler),
    Replacement(_MODULE, "HunyuanVideoEncoder3D", coder_forward(like_last_weight)),
    Replacement(_MODULE, "HunyuanVideoDecoder3D", coder_forward(like_last_weight)),
)
