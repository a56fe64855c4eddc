"""Our forwards for the VAE of CogVideoX, whose layers each return the frames that they cache."""

from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import stock_forward
from ..layers.fused.frames import copy_frames
from ..layers.fused.images import channels_last, unsupported_video_reason
from ..layers.fused.kernel_convolution import (
    KernelConvolution,
    is_torchs_convolution,
    read_convolution,
)
from ..layers.fused.memory_format import channels_last_inside
from ..layers.fused.plain import only_runs_own_forward, unsupported_operands_reason
from ..layers.fused.video_coders import coder_forward, like_last_weight
from ..replacement import Replacement

_MODULE = "diffusers.models.autoencoders.autoencoder_kl_cogvideox"
_CACHED_FRAMES = 2


def _read_layer(layer: Any, video: Tensor, cache: Tensor | None) -> KernelConvolution | None:
    """The convolution that `layer` wraps, if our kernel runs it. That needs no chunks of frames."""
    conv = layer.conv
    if (
        layer.pad_mode == "replicate"
        or type(conv).__name__ != "CogVideoXSafeConv3d"
        or not (only_runs_own_forward(conv) and is_torchs_convolution(conv))
        or (layer.time_kernel_size, conv.stride[0], conv.padding[0]) != (_CACHED_FRAMES + 1, 1, 0)
        or unsupported_operands_reason(video, cache)
        or (cache is not None and cache.shape[2] != _CACHED_FRAMES)
    ):
        return None
    kernel = KernelConvolution.of(
        conv, ((_CACHED_FRAMES, 0), *conv.padding[1:]), repeats_frames=True
    )
    return None if kernel.unsupported_reason(video) else kernel


@channels_last_inside(lambda layer, inputs, conv_cache=None: unsupported_video_reason(inputs), None)
def _causal_convolution(layer: Any, inputs: Tensor, conv_cache: Tensor | None = None) -> Any:
    video = channels_last(inputs)
    kernel = _read_layer(layer, video, conv_cache)
    if kernel is None:
        return stock_forward(layer)(layer, video, conv_cache)
    if video.shape[2] >= _CACHED_FRAMES:
        last = copy_frames(video[:, :, -_CACHED_FRAMES:])
    else:
        last = torch.cat([video if conv_cache is None else conv_cache[:, :, -1:], video], dim=2)
    return kernel.run(video, cache=conv_cache), last


def _unsupported_norm_call_reason(norm: Any, f: Tensor, zq: Tensor, conv_cache: Any = None) -> str:
    if reason := unsupported_video_reason(f) or unsupported_video_reason(zq):
        return reason
    if torch.compiler.is_compiling():
        return "torch.compile fuses its steps"
    if type(norm.norm_layer) is not nn.GroupNorm:  # Its result is overwritten.
        return "its norm is not a GroupNorm"
    # An odd number of frames begins with one that stands alone.
    alone = f.shape[2] % 2 if f.shape[2] > 1 else 0
    sizes = [
        (f.shape[2] - alone, zq.shape[2] - alone),
        *zip(f.shape[3:], zq.shape[3:], strict=True),
    ]
    is_whole = all(small > 0 and large % small == 0 for large, small in sizes)
    is_pointwise = all(getattr(x, "time_kernel_size", 0) == 1 for x in (norm.conv_y, norm.conv_b))
    return "" if is_whole and is_pointwise else "the latents do not divide its input evenly"


@channels_last_inside(_unsupported_norm_call_reason, None)
def _spatial_norm(norm: Any, f: Tensor, zq: Tensor, conv_cache: Any = None) -> Any:
    """The stock forward enlarges the latents and then convolves each pixel. The other order has the
    same result, and the enlarging is then a broadcast."""
    caches = {}
    scale, caches["conv_y"] = norm.conv_y(zq)
    shift, caches["conv_b"] = norm.conv_b(zq)
    hidden = norm.norm_layer(channels_last(f))
    alone = f.shape[2] % 2 if f.shape[2] > 1 else 0
    for part in (slice(0, alone), slice(alone, None))[1 - alone :]:
        blocks = hidden[:, :, part]
        for axis in (4, 3, 2):
            blocks = blocks.unflatten(axis, (scale[:, :, part].shape[axis], -1))
        addend, factor = (
            channels_last(x)[:, :, part, None, :, None, :, None] for x in (shift, scale)
        )
        torch.addcmul(addend, factor, blocks, out=blocks)
    return hidden, caches


@channels_last_inside(lambda layer, inputs: unsupported_video_reason(inputs), None)
def _upsampler(layer: Any, inputs: Tensor) -> Any:
    batch, _, length, *_ = inputs.shape
    images = channels_last(inputs).transpose(1, 2).flatten(0, 1)
    kernel = read_convolution(layer.conv, images, upsample=True)
    if kernel is None:
        return stock_forward(layer)(layer, inputs)
    # The convolution sees one frame at a time, so frames are doubled after it.
    frames = kernel.run(images).movedim(1, -1).unflatten(0, (batch, length))
    if layer.compress_time and length > 1:
        frames = torch.stack([frames, frames], 2).flatten(1, 2)[:, length % 2 :]
    return frames.movedim(-1, 1)


REPLACEMENTS = (
    Replacement(
        _MODULE,
        "CogVideoXCausalConv3d",
        _causal_convolution,
        also_mirrors=(
            "CogVideoXCausalConv3d.fake_context_parallel_forward",
            "CogVideoXSafeConv3d.forward",
        ),
    ),
    Replacement(_MODULE, "CogVideoXSpatialNorm3D", _spatial_norm),
    Replacement("diffusers.models.upsampling", "CogVideoXUpsample3D", _upsampler),
    Replacement(_MODULE, "CogVideoXEncoder3D", coder_forward(like_last_weight)),
    Replacement(_MODULE, "CogVideoXDecoder3D", coder_forward(like_last_weight)),
)
