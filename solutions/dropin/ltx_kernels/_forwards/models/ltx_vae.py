"""Our forwards for the VAE of LTX-Video."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import dispatch_call
from ..layers.fused.borders import border_between
from ..layers.fused.convolutions import Unbiased, convolve_unbiased, fits_residual, with_bias
from ..layers.fused.frames import NormAndSilu, repeat_ends
from ..layers.fused.images import (
    add_per_channel,
    add_skip,
    channels_last,
    channels_to_pixels,
    contiguous,
    unsupported_video_reason,
)
from ..layers.fused.kernel_convolution import KernelConvolution, read_convolution
from ..layers.fused.memory_format import channels_last_inside, has_channels_last_weight
from ..layers.fused.norms import read_norm
from ..layers.fused.plain import is_ours, only_runs_own_forward
from ..layers.resnet import unsupported_blocks_reason
from ..replacement import Replacement

_MODULE = "diffusers.models.autoencoders.autoencoder_kl_ltx"


def _unsupported_call_reason(
    _module: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any
) -> str:
    return unsupported_video_reason(hidden_states)


@channels_last_inside(
    _unsupported_call_reason, lambda layer, _: has_channels_last_weight(layer.conv)
)
def _causal_convolution(layer: Any, hidden_states: Tensor) -> Tensor:
    if (kernel := read_causal_layer(layer, hidden_states, layer.is_causal)) is not None:
        return kernel.run(hidden_states)
    padded = repeat_ends(hidden_states, *_padding(layer, layer.is_causal))
    return with_bias(*convolve_unbiased(layer.conv, padded))


def _padding(layer: Any, is_causal: bool) -> tuple[int, int]:
    frames = layer.kernel_size[0] - 1
    return (frames, 0) if is_causal else (frames // 2, frames // 2)


def read_causal_layer(layer: Any, video: Tensor, is_causal: bool) -> KernelConvolution | None:
    """The convolution that `layer` wraps, if our kernel runs it. That repeats the end frames."""
    if type(layer.conv) is not nn.Conv3d:
        return None
    padding = (_padding(layer, is_causal), *layer.conv.padding[1:])
    return read_convolution(layer.conv, video, padding, repeats_frames=True)


def _read_child(layer: Any, video: Tensor) -> KernelConvolution | None:
    """Likewise, in place of calling `layer`."""
    is_known = type(layer).__name__ == "LTXVideoCausalConv3d" and is_ours(layer)
    return read_causal_layer(layer, video, layer.is_causal) if is_known else None


def _normalise(
    norm: Any,
    activation: Any,
    dropout: Any,
    layer: Any,
    video: Unbiased,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> tuple[Tensor, bool]:
    """The norm and all else that comes before `layer`. Also tells whether the result is padded."""
    hidden, bias = video
    known = read_norm(norm, hidden.movedim(1, -1))
    if known is not None and known.kind == "rms":
        fused = NormAndSilu(known.weight, known.eps, bias, scale, shift)
        if fused.can_replace(activation, dropout, hidden):
            is_known = type(layer).__name__ == "LTXVideoCausalConv3d" and is_ours(layer)
            if is_known and _read_child(layer, hidden) is None:
                padding = _padding(layer, layer.is_causal)
                return repeat_ends(hidden, *padding, fused), dispatch_call(layer, "")
            return fused.run(hidden), False
    hidden = norm(add_per_channel(hidden, bias).movedim(1, -1)).movedim(-1, 1)
    if scale is not None:
        hidden = add_per_channel(hidden * (1 + scale[..., None, None, None]), shift)
    hidden = activation(hidden)
    return (hidden if dropout is None else dropout(hidden)), False


def _convolve(layer: Any, video: Tensor, is_padded: bool) -> Unbiased:
    """Apart from `_normalise`, so that the norm's input can be freed first."""
    return convolve_unbiased(layer.conv, video) if is_padded else (layer(video), None)


def unsupported_resnet_call_reason(
    block: Any, inputs: Tensor, temb: Tensor | None = None, generator: Any = None
) -> str:
    if block.scale_shift_table is not None and (temb is None or temb.shape[2:] != (1, 1, 1)):
        return "the time embedding is not [N, 4 * C, 1, 1, 1]"
    return unsupported_video_reason(inputs)


@channels_last_inside(
    unsupported_resnet_call_reason, lambda block, _: has_channels_last_weight(block.conv2.conv)
)
def _resnet(
    block: Any, inputs: Tensor, temb: Tensor | None = None, generator: Any = None
) -> Tensor:
    shift1, scale1, shift2, scale2 = modulation = modulation_of(block, temb)
    skip, activation = channels_last(inputs), block.nonlinearity
    layers = _read_child(block.conv1, skip), _read_child(block.conv2, skip)
    if layers[0] is not None and layers[1] is not None:
        rows, width = skip.movedim(1, -1), layers[0].weight.shape[0]
        norms = read_norm(block.norm1, rows), read_norm(block.norm2, rows, width)
        known = [(x.weight, x.eps) for x in norms if x is not None and x.kind == "rms"]
        if (
            result := fused_resnet(block, skip, known, layers[0], layers[1], modulation)
        ) is not None:
            return result

    hidden, is_padded = _normalise(
        block.norm1, activation, None, block.conv1, (skip, None), scale1, shift1
    )
    hidden, bias = _convolve(block.conv1, hidden, is_padded)
    hidden = _add_noise(hidden, block.per_channel_scale1, generator)
    hidden, is_padded = _normalise(
        block.norm2, activation, block.dropout, block.conv2, (hidden, bias), scale2, shift2
    )
    hidden, bias = _convolve(block.conv2, hidden, is_padded)
    hidden = _add_noise(hidden, block.per_channel_scale2, generator)
    return add_skip(block, _shortcut(block, skip), hidden, bias)


def modulation_of(block: Any, temb: Tensor | None) -> Sequence[Tensor | None]:
    """The shift and the scale of a resnet's first norm, and those of its second."""
    if block.scale_shift_table is None or temb is None:
        return (None,) * 4
    parts: Sequence[Tensor]
    parts = (temb.flatten(1).unflatten(1, (4, -1)) + block.scale_shift_table).unbind(1)
    return parts


def fused_resnet(
    block: Any,
    video: Tensor,
    norms: Sequence[tuple[Tensor | None, float]],
    first: KernelConvolution,
    second: KernelConvolution,
    modulation: Sequence[Tensor | None],
) -> Tensor | None:
    """A resnet in three kernels, given the weight and eps of both norms; or None if it is not."""
    if (
        len(norms) != 2
        or block.per_channel_scale1 is not None
        or block.per_channel_scale2 is not None
    ):
        return None
    shift1, scale1, shift2, scale2 = modulation
    norm1 = NormAndSilu(*norms[0], None, scale1, shift1)
    norm2 = NormAndSilu(*norms[1], None, scale2, shift2)
    if not (
        norm1.can_replace(block.nonlinearity, None, video)
        and norm2.can_replace(block.nonlinearity, block.dropout, video, first.weight.shape[0])
    ):
        return None
    dispatch_call(block.conv1, "")
    dispatch_call(block.conv2, "")
    if (bordered := border_between(first, video, second)) is None:
        hidden = first.run(norm1.run(video), norm=norm2)
    else:
        first.run(norm1.run(video), norm=norm2 if first.fuses_norm() else None, out=bordered.inside)
        hidden, second = bordered.fill(), bordered.unpadded_reader()
        if not first.fuses_norm():
            norm2.run(hidden, out=hidden)
    skip = _shortcut(block, video)
    if fits_residual(second, hidden, skip):
        return second.run(hidden, residual=skip)
    return add_skip(block, skip, second.run(hidden))


def _shortcut(block: Any, skip: Tensor) -> Tensor:
    if block.norm3 is not None:
        skip = block.norm3(skip.movedim(1, -1)).movedim(-1, 1)
    return skip if block.conv_shortcut is None else block.conv_shortcut(skip)


def _add_noise(video: Tensor, strength: Tensor | None, generator: Any) -> Tensor:
    if strength is None:
        return video
    size = video.shape[-2:]
    noise = torch.randn(size, generator=generator, device=video.device, dtype=video.dtype)
    return video + (noise[..., None] * strength.flatten()).movedim(-1, 0)[None, :, None]


@channels_last_inside(_unsupported_call_reason, None)
def _upsampler(layer: Any, hidden_states: Tensor) -> Tensor:
    video = channels_last(hidden_states)
    kernel = _read_child(layer.conv, video)
    if kernel is not None and dispatch_call(layer.conv, ""):
        return add_upsampled_skip(layer, video, convolve_to_pixels(kernel, video, layer.stride))
    hidden = channels_to_pixels(layer.conv(video), layer.stride)
    return add_upsampled_skip(layer, video, hidden[:, :, layer.stride[0] - 1 :])


def add_upsampled_skip(layer: Any, video: Tensor, hidden: Tensor) -> Tensor:
    """Ends an upsampler that has made `hidden` of `video`."""
    if not layer.residual:
        return hidden
    repeats = math.prod(layer.stride) // layer.upscale_factor
    skip = channels_to_pixels(video, layer.stride)[:, :, layer.stride[0] - 1 :].movedim(1, -1)
    hidden = hidden.movedim(1, -1).unflatten(-1, (repeats, -1)) + skip[..., None, :]
    return hidden.flatten(-2).movedim(-1, 1)


def convolve_to_pixels(kernel: KernelConvolution, video: Tensor, factors: Sequence[int]) -> Tensor:
    """`channels_to_pixels` of the layer's result, without the first frames that upsamplers drop.

    The channels that make one line of each block of pixels are a convolution of their own, which
    stores straight into the result.
    """
    frames, rows, columns = factors
    (before, after), *in_space = kernel.geometry.padding
    if torch.compiler.is_compiling() or frames > 2 or before == 0:
        return channels_to_pixels(kernel.run(video), factors)[:, :, frames - 1 :]
    batch, _, length, height, width = video.shape
    channels = kernel.weight.shape[0] // math.prod(factors)
    result = video.new_empty(
        batch, (length - 1) * frames + 1, height, rows, width, columns * channels
    )

    def lines(tensor: Tensor, frame: int, row: int) -> Tensor:
        return (
            torch.unflatten(tensor, 0, (channels, *factors))[:, frame, row]
            .transpose(0, 1)
            .flatten(0, 1)
        )

    for frame, row in itertools.product(range(frames), range(rows)):
        dropped = frames - 1 - frame
        out = result[:, dropped::frames, :, row].movedim(-1, 1)
        if out.numel():
            kernel._replace(
                weight=lines(kernel.weight, frame, row),
                bias=None if kernel.bias is None else lines(kernel.bias, frame, row),
                geometry=kernel.geometry._replace(padding=((before - dropped, after), *in_space)),
            ).run(video, out=out)
    return result.view(batch, -1, height * rows, width * columns, channels).movedim(-1, 1)


@channels_last_inside(_unsupported_call_reason, lambda *_: False)
def _encoder(encoder: Any, hidden_states: Tensor) -> Tensor:
    batch, channels, frames, height, width = hidden_states.shape
    side, depth = encoder.patch_size, encoder.patch_size_t
    hidden = hidden_states.reshape(
        batch, channels, frames // depth, depth, height // side, side, width // side, side
    )
    # A patch's columns come before its rows.
    hidden = hidden.permute(0, 2, 4, 6, 1, 3, 7, 5).flatten(4).movedim(-1, 1)
    hidden = encoder.conv_in(channels_last(hidden))
    for block in (*encoder.down_blocks, encoder.mid_block):
        hidden = channels_last(hidden)  # A stock downsampler's result is not.
        hidden = block(hidden)
    hidden, is_padded = _normalise(
        encoder.norm_out, encoder.conv_act, None, encoder.conv_out, (hidden, None)
    )
    hidden = contiguous(with_bias(*_convolve(encoder.conv_out, hidden, is_padded)))
    # The last channel is the log-variance of all the others.
    return torch.cat([hidden, hidden[:, -1:].repeat(1, hidden.shape[1] - 2, 1, 1, 1)], dim=1)


def _embed_time(owner: Any, video: Tensor, timestep: Tensor) -> Any:
    return owner.time_embedder(
        timestep=timestep.flatten(),
        resolution=None,
        aspect_ratio=None,
        batch_size=video.shape[0],
        hidden_dtype=video.dtype,
    )


def _layers_of(block: Any, video: Tensor, temb: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """What an up block would call, and with what else. A call of it would keep its input alive."""
    if unsupported_blocks_reason([block], ("LTXVideoUpBlock3d",)) or not only_runs_own_forward(
        block
    ):
        return [(block, (temb,))]
    layers: list[tuple[Any, tuple[Any, ...]]]
    layers = [] if block.conv_in is None else [(block.conv_in, (temb, None))]
    layers += [(upsampler, ()) for upsampler in block.upsamplers or ()]
    if block.time_embedder is not None:
        temb = _embed_time(block, video, temb).view(video.shape[0], -1, 1, 1, 1)
    return layers + [(resnet, (temb, None)) for resnet in block.resnets]


@channels_last_inside(_unsupported_call_reason, lambda *_: False)
def _decoder(decoder: Any, hidden_states: Tensor, temb: Any = None) -> Tensor:
    hidden = decoder.conv_in(channels_last(hidden_states))
    if decoder.timestep_scale_multiplier is not None:
        temb = temb * decoder.timestep_scale_multiplier
    hidden = decoder.mid_block(hidden, temb)
    for block in decoder.up_blocks:
        for layer, arguments in _layers_of(block, hidden, temb):
            hidden = layer(hidden, *arguments)

    shift = scale = None
    if decoder.time_embedder is not None:
        temb = _embed_time(decoder, hidden, temb)
        shift, scale = (temb.view(hidden.shape[0], 2, -1) + decoder.scale_shift_table).unbind(1)
    hidden, is_padded = _normalise(
        decoder.norm_out, decoder.conv_act, None, decoder.conv_out, (hidden, None), scale, shift
    )
    hidden = with_bias(*_convolve(decoder.conv_out, hidden, is_padded))
    side = decoder.patch_size
    patches: Tensor = hidden.unflatten(1, (-1, decoder.patch_size_t, side, side))
    pixels = patches.permute(0, 1, 5, 2, 6, 4, 7, 3).contiguous()
    return pixels.flatten(6, 7).flatten(4, 5).flatten(2, 3)


REPLACEMENTS = (
    Replacement(_MODULE, "LTXVideoCausalConv3d", _causal_convolution),
    Replacement(_MODULE, "LTXVideoResnetBlock3d", _resnet),
    Replacement(_MODULE, "LTXVideoUpsampler3d", _upsampler),
    Replacement(_MODULE, "LTXVideoEncoder3d", _encoder),
    Replacement(
        _MODULE, "LTXVideoDecoder3d", _decoder, also_mirrors=("LTXVideoUpBlock3d.forward",)
    ),
)
