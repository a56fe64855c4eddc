"""Our forwards for the VAE of Wan, and for Qwen-Image's copy of it.

It works on a few frames at a time. `feat_cache` keeps the frames that each convolution saw last,
and `feat_idx[0]` counts the convolutions that have run.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._operators.convolution import make_geometry
from ..._operators.group_norm import channel_rmsnorm
from ..dispatch import dispatch_call, inference_only
from ..layers.fused.convolutions import (
    Unbiased,
    apply_weight,
    convolve,
    convolve_far_padded,
    fits_residual,
    with_bias,
)
from ..layers.fused.frames import NormAndSilu, copy_frames, prepend_frames
from ..layers.fused.images import (
    add_per_channel,
    add_skip,
    channels_last,
    channels_to_pixels,
    double_size,
    empty_channels_last,
    unsupported_video_reason,
)
from ..layers.fused.kernel_convolution import (
    KernelConvolution,
    is_torchs_convolution,
    read_convolution,
)
from ..layers.fused.memory_format import (
    channels_last_inside,
    counts_as_channels_last,
    has_channels_last_weight,
    like_convolution,
)
from ..layers.fused.plain import is_ours, is_plain, unsupported_operands_reason, weight_and_bias
from ..replacement import Replacement
from ..usage import count_call

_WAN = "diffusers.models.autoencoders.autoencoder_kl_wan"
_QWEN = "diffusers.models.autoencoders.autoencoder_kl_qwenimage"
_CACHED_FRAMES = 2
_BLOCK_GEOMETRY = make_geometry(1, ((_CACHED_FRAMES, 0), 1, 1), 3)
_NORMALIZE_EPS = 1e-12  # F.normalize's default.
_FIRST_CHUNK_SEEN = "Rep"  # What an upsampler caches for the first frame, which it does not double.


def _is_ours(module: Any, ending: str) -> bool:
    return type(module).__name__ in ("Wan" + ending, "QwenImage" + ending) and is_ours(module)


def _unsupported_norm_reason(norm: Any) -> str:
    if not norm.channel_first or isinstance(norm.bias, Tensor) or norm.bias != 0:
        return "it has a bias, or its channels come last"
    return ""


def _unsupported_norm_call_reason(norm: Any, x: Tensor) -> str:
    if x.dim() != norm.gamma.dim() + 1 or x.shape[1] != norm.gamma.shape[0]:
        return "the input's shape does not match gamma's"
    if norm.scale != norm.gamma.shape[0] ** 0.5:
        return "its scale is not the root of its width"
    return unsupported_operands_reason(x, norm.gamma)


@inference_only(_unsupported_norm_call_reason)
def _norm(norm: Any, x: Tensor) -> Tensor:
    # The stock result lies as its input does, which may be frame by frame.
    return channel_rmsnorm(x, norm.gamma, _NORMALIZE_EPS, clamp=True, out=torch.empty_like(x))


def _unsupported_convolution_reason(conv: Any) -> str:
    left, right, top, bottom, before, after = conv._padding
    if any(conv.padding) or conv.padding_mode != "zeros" or (left, top) != (right, bottom):
        return "its padding in space has been changed"
    if not is_torchs_convolution(conv):
        return "other code does part of its work"
    is_usual = before in (0, conv.kernel_size[0] - 1) and not after and conv.dilation[0] == 1
    return "" if is_usual else "its padding in time does not match its kernel"


def _unsupported_convolution_call_reason(
    conv: Any, x: Tensor, cache_x: Tensor | None = None
) -> str:
    return unsupported_video_reason(x) or unsupported_operands_reason(x, conv.weight, conv.bias)


@channels_last_inside(_unsupported_convolution_call_reason, like_convolution)
def _causal_convolution(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    if (layer := _read_layer(conv, x, cache_x)) is not None:
        return layer.run(x, cache=cache_x if conv._padding[4] else None)
    return with_bias(*_convolve_padded(conv, _pad(conv, x, cache_x, None)))


def _read_layer(conv: Any, video: Tensor, earlier: Tensor | None) -> KernelConvolution | None:
    """The layer, if our kernel runs it. That reads `earlier` in place, and skips zero frames."""
    width, _, height, _, frames, _ = conv._padding
    if (frames, height, width, *conv.stride) == (_CACHED_FRAMES, 1, 1, 1, 1, 1):  # Nearly all are.
        layer = KernelConvolution(conv, *weight_and_bias(conv), _BLOCK_GEOMETRY)
    else:
        layer = KernelConvolution.of(conv, ((frames, 0), height, width), padding_mode="zeros")
    cache = earlier if frames else None
    if cache is not None and (unsupported_operands_reason(video, cache) or cache.shape[2] > frames):
        return None
    return None if layer.unsupported_reason(video) else layer


def _pad(conv: Any, video: Tensor, earlier: Tensor | None, norm: NormAndSilu | None) -> Tensor:
    """Pads only in time, and not at all a first frame on its own, such as a picture."""
    count = conv._padding[4]
    if count == 0 or (earlier is None and video.shape[2] == 1):
        return prepend_frames(video, None, 0, norm)
    return prepend_frames(video, earlier, count, norm)


def _convolve_padded(conv: Any, video: Tensor) -> Unbiased:
    width, _, height, _, frames, _ = conv._padding
    if video.shape[2] > 1 or frames + 1 != conv.kernel_size[0]:
        return apply_weight(conv, video, conv.weight, (0, height, width))
    # The rest of the weight would meet only zeros.
    image, bias = apply_weight(conv, video[:, :, 0], conv.weight[:, :, -1], (height, width))
    return image.unsqueeze(2), bias


def _unsupported_cache_reason(
    _module: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None
) -> str:
    if feat_cache is not None and feat_idx is None:
        return "there is a feat_cache without a feat_idx"
    return unsupported_video_reason(x)


def _frames_to_cache(video: Tensor, earlier: Tensor | None) -> Tensor:
    if video.shape[2] < _CACHED_FRAMES and earlier is not None:
        return prepend_frames(video, earlier[:, :, -1:], 1)
    return copy_frames(video[:, :, -_CACHED_FRAMES:])


def _last_frames(padded: Tensor) -> Tensor:
    """`_frames_to_cache` for a tensor that no other code has seen, and that includes `earlier`."""
    return padded if padded.shape[2] == 1 else copy_frames(padded[:, :, -_CACHED_FRAMES:])


def _normalise(
    block: Any, norm: Any, dropout: Any, conv: Any, video: Unbiased, earlier: Tensor | None
) -> tuple[Tensor, bool]:
    """The norm and all else that comes before `conv`. Also tells whether the result is padded."""
    hidden, bias = video
    if _is_ours(norm, "RMS_norm") and not _unsupported_norm_call_reason(norm, hidden):
        fused = NormAndSilu(norm.gamma.flatten(), _NORMALIZE_EPS, bias, clamp=True)
        if fused.can_replace(block.nonlinearity, dropout, hidden):
            if (
                _is_ours(conv, "CausalConv3d")
                and conv._padding[4] == _CACHED_FRAMES
                and not _unsupported_convolution_call_reason(conv, hidden)
                and (earlier is None or not unsupported_operands_reason(hidden, earlier))
            ):
                return _pad(conv, hidden, earlier, fused), dispatch_call(conv, "")
            return fused.run(hidden), False
    hidden = block.nonlinearity(norm(add_per_channel(hidden, bias)))
    return (hidden if dropout is None else dropout(hidden)), False


def _read_half(
    block: Any, norm: Any, dropout: Any, conv: Any, video: Tensor, earlier: Tensor | None
) -> tuple[NormAndSilu, KernelConvolution] | None:
    """A norm of `block` and the convolution after it, if our kernels run both."""
    if not (_is_ours(norm, "RMS_norm") and _is_ours(conv, "CausalConv3d")):
        return None
    gamma = norm.gamma
    fused = NormAndSilu(gamma.flatten(), _NORMALIZE_EPS, None, clamp=True)
    layer = _read_layer(conv, video, earlier)
    if (
        layer is not None
        and layer.geometry == _BLOCK_GEOMETRY
        and (gamma.dim(), norm.scale) == (4, conv.in_channels**0.5)
        and fused.can_replace(block.nonlinearity, dropout, video, conv.in_channels)
    ):
        return fused, layer
    return None


def _fused_block(block: Any, x: Tensor, skip: Tensor, cache: Any, index: Any) -> Tensor | None:
    """The block in three kernels, or None if they cannot run it.

    It takes two frames at a time. Each convolution's input is then its next cache, with no copy.
    """
    caches = [None, None] if cache is None else cache[index[0] : index[0] + 2]
    step = x.shape[2] if cache is None or torch.compiler.is_compiling() else _CACHED_FRAMES
    parts = _split_frames(x, step)
    first = _read_half(block, block.norm1, None, block.conv1, parts[0], caches[0])
    second = _read_half(block, block.norm2, block.dropout, block.conv2, parts[0], caches[1])
    if first is None or second is None or not fits_residual(second[1], x, skip):
        return None
    (norm1, conv1), (norm2, conv2) = first, second
    count_call(conv1.module)
    count_call(conv2.module)
    result = empty_channels_last(skip, *skip.shape)
    skips, outs = _split_frames(skip, step), _split_frames(result, step)
    for part, residual, out in zip(parts, skips, outs, strict=True):
        normed = norm1.run(part)
        hidden = conv1.run(normed, cache=caches[0], norm=norm2)
        if cache is not None:
            cache[index[0]] = caches[0] = _as_cache(normed, caches[0])
        conv2.run(hidden, cache=caches[1], residual=residual, out=out)
        if cache is not None:
            cache[index[0] + 1] = caches[1] = _as_cache(hidden, caches[1])
    if cache is not None:
        index[0] += 2
    return result


def _split_frames(video: Tensor, step: int) -> list[Tensor]:
    """In a video's first chunk the GPU waits for Python, so this makes no needless view."""
    frames = video.shape[2]
    return (
        [video] if frames <= step else [video[:, :, x : x + step] for x in range(0, frames, step)]
    )


def _as_cache(video: Tensor, earlier: Tensor | None) -> Tensor:
    """`_frames_to_cache` for a tensor that no other code has seen."""
    is_whole = video.shape[2] == _CACHED_FRAMES or (video.shape[2] == 1 and earlier is None)
    return video if is_whole else _frames_to_cache(video, earlier)


@channels_last_inside(_unsupported_cache_reason, lambda block, x: like_convolution(block.conv2, x))
def _residual_block(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    hidden, bias = channels_last(x), None
    skip = block.conv_shortcut(hidden)
    if (result := _fused_block(block, hidden, skip, feat_cache, feat_idx)) is not None:
        return result
    for norm, dropout, conv in (
        (block.norm1, None, block.conv1),
        (block.norm2, block.dropout, block.conv2),
    ):
        earlier = None if feat_cache is None else feat_cache[feat_idx[0]]
        hidden, is_padded = _normalise(block, norm, dropout, conv, (hidden, bias), earlier)
        if feat_cache is not None:
            feat_cache[feat_idx[0]] = (
                _last_frames(hidden) if is_padded else _frames_to_cache(hidden, earlier)
            )
            feat_idx[0] += 1
        if is_padded:
            del earlier
            hidden, bias = _convolve_padded(conv, hidden)
        else:
            hidden, bias = conv(hidden) if feat_cache is None else conv(hidden, earlier), None
    return add_skip(block, skip, hidden, bias)


@channels_last_inside(_unsupported_cache_reason, None)
def _resample(layer: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    video = channels_last(x)
    if layer.mode == "upsample3d" and feat_cache is not None:
        video = _double_frames(layer.time_conv, video, feat_cache, feat_idx[0])
        feat_idx[0] += 1
    images = _resample_images(layer.resample, video.transpose(1, 2).flatten(0, 1))
    video = images.unflatten(0, (x.shape[0], -1)).transpose(1, 2)
    if layer.mode == "downsample3d" and feat_cache is not None:
        video = _halve_frames(layer.time_conv, video, feat_cache, feat_idx[0])
        feat_idx[0] += 1
    return video


def _double_frames(conv: Any, video: Tensor, cache: list[Any], index: int) -> Tensor:
    earlier = cache[index]
    if earlier is None:
        cache[index] = _FIRST_CHUNK_SEEN
        return video
    if isinstance(earlier, str):
        cache[index] = _frames_to_cache(video, torch.zeros_like(video[:, :, :1]))
        pairs: Tensor = conv(video)
    else:
        cache[index] = _frames_to_cache(video, earlier)
        pairs = conv(video, earlier)
    # Each half of the channels becomes a frame.
    frames: Tensor = pairs.movedim(1, -1).unflatten(-1, (2, -1)).movedim(-2, 2).flatten(1, 2)
    return frames.movedim(-1, 1)


def _halve_frames(conv: Any, video: Tensor, cache: list[Any], index: int) -> Tensor:
    earlier = cache[index]
    cache[index] = copy_frames(video if earlier is None else video[:, :, -1:])
    return video if earlier is None else conv(prepend_frames(video, earlier[:, :, -1:], 1))


def _resample_images(layers: Any, images: Tensor) -> Tensor:
    if not is_plain(layers, nn.Sequential) or len(layers) != 2:
        result: Tensor = layers(images)
        return result
    first, conv = layers
    if _is_ours(first, "Upsample"):
        if (folded := read_convolution(conv, images, upsample=True)) is not None:
            return folded.run(images)
    elif is_plain(first, nn.ZeroPad2d) and (*first.padding, first.value) == (0, 1, 0, 1, 0):
        return convolve_far_padded(conv, images)
    return convolve(conv, first(images))


def _unsupported_upsampling_reason(layer: Any) -> str:
    is_doubling = (layer.scale_factor, layer.mode) == ((2.0, 2.0), "nearest-exact")
    return "" if is_doubling else "it does not just double the pixels"


@channels_last_inside(
    lambda layer, x: "" if x.dim() == 4 else "the input is not [N, C, H, W]",
    lambda _, x: counts_as_channels_last(x),
)
def _upsample(_layer: Any, x: Tensor) -> Tensor:
    return double_size(x)


@channels_last_inside(lambda layer, x, first_chunk=False: unsupported_video_reason(x), None)
def _duplicate(layer: Any, x: Tensor, first_chunk: bool = False) -> Tensor:
    repeated = x.movedim(1, -1).repeat_interleave(layer.repeats, dim=-1).movedim(-1, 1)
    video = channels_to_pixels(repeated, (layer.factor_t, layer.factor_s, layer.factor_s))
    del repeated
    return video[:, :, layer.factor_t - 1 :] if first_chunk else video


@channels_last_inside(
    lambda coder, x, *args, **kwargs: unsupported_video_reason(x),
    lambda coder, _: has_channels_last_weight(coder.conv_out),
)
def _encoder_or_decoder(coder: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Every layer keeps the format that it is given."""
    return type(coder).forward(coder, channels_last(x), *args, **kwargs)


REPLACEMENTS = (
    *(
        replacement
        for module, prefix in ((_WAN, "Wan"), (_QWEN, "QwenImage"))
        for replacement in (
            Replacement(module, prefix + "RMS_norm", _norm, _unsupported_norm_reason),
            Replacement(
                module,
                prefix + "CausalConv3d",
                _causal_convolution,
                _unsupported_convolution_reason,
            ),
            Replacement(module, prefix + "ResidualBlock", _residual_block),
            Replacement(module, prefix + "Resample", _resample),
            Replacement(module, prefix + "Upsample", _upsample, _unsupported_upsampling_reason),
            Replacement(module, prefix + "Encoder3d", _encoder_or_decoder),
            Replacement(module, prefix + "Decoder3d", _encoder_or_decoder),
        )
    ),
    Replacement(_WAN, "DupUp3D", _duplicate),
)
