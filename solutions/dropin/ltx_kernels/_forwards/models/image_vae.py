"""Our forwards for the encoder and the decoder of AutoencoderKL."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..layers.fused.convolutions import Features, convolve, convolve_for_norm, with_bias
from ..layers.fused.image_norms import group_norm_and_activation
from ..layers.fused.memory_format import (
    channels_last_inside,
    counts_as_channels_last,
    group_norm_keeps_channels_last,
    has_channels_last_weight,
)
from ..layers.fused.plain import only_runs_own_forward
from ..layers.resnet import run_vae_layer, unsupported_blocks_reason, unsupported_images_reason
from ..replacement import Replacement

_MODULE = "diffusers.models.autoencoders.vae"
_BLOCKS = "diffusers.models.unets.unet_2d_blocks"


def _stock_format(coder: Any, sample: Tensor) -> bool:
    """Attention makes the images channels-last. Only the last GroupNorm may undo that.

    A single image or pixel leaves attention with strides that torch does not count as such.
    """
    is_single = sample.shape[0] == 1 or sample.shape[2] * sample.shape[3] == 1
    attends = not is_single and any(each is not None for each in coder.mid_block.attentions)
    return has_channels_last_weight(coder.conv_out) or (
        group_norm_keeps_channels_last(sample.device)
        and (attends or counts_as_channels_last(sample))
    )


def _layers_of(blocks: Iterable[Any], resamplers: str) -> list[Any]:
    """What calling each block would call, or the block itself if it has a hook."""
    layers = []
    for block in blocks:
        is_plain = only_runs_own_forward(block)
        layers += [*block.resnets, *(getattr(block, resamplers) or ())] if is_plain else [block]
    return layers


def _unsupported_encoder_reason(encoder: Any) -> str:
    return unsupported_blocks_reason(encoder.down_blocks, ("DownEncoderBlock2D",))


@channels_last_inside(lambda encoder, sample: unsupported_images_reason(sample), _stock_format)
def _encoder(encoder: Any, sample: Tensor) -> Tensor:
    norm = encoder.conv_norm_out
    features = convolve_for_norm(encoder.conv_in, sample, None, norm)
    features = features._replace(images=with_bias(features.images, features.bias), bias=None)
    for layer in _layers_of(encoder.down_blocks, "downsamplers"):
        features = run_vae_layer(layer, features, norm)
    hidden = group_norm_and_activation(norm, encoder.conv_act, encoder.mid_block(features.images))
    return convolve(encoder.conv_out, hidden)


def _unsupported_decoder_reason(decoder: Any) -> str:
    if not isinstance(decoder.conv_norm_out, nn.GroupNorm):
        return "its norms are not GroupNorms"
    return unsupported_blocks_reason(decoder.up_blocks, ("UpDecoderBlock2D",))


def _unsupported_decoder_call_reason(
    _: Any, sample: Tensor, latent_embeds: Tensor | None = None
) -> str:
    return (
        unsupported_images_reason(sample) if latent_embeds is None else "it was given latent_embeds"
    )


@channels_last_inside(_unsupported_decoder_call_reason, _stock_format)
def _decoder(decoder: Any, sample: Tensor, latent_embeds: None = None) -> Tensor:
    norm = decoder.conv_norm_out
    features = Features(decoder.mid_block(convolve(decoder.conv_in, sample), latent_embeds))
    for layer in _layers_of(decoder.up_blocks, "upsamplers"):
        features = run_vae_layer(layer, features, norm)
    hidden = group_norm_and_activation(norm, decoder.conv_act, *features)
    del features
    return convolve(decoder.conv_out, hidden)


REPLACEMENTS = (
    Replacement(
        _MODULE,
        "Encoder",
        _encoder,
        _unsupported_encoder_reason,
        also_mirrors=(f"{_BLOCKS}:DownEncoderBlock2D.forward",),
    ),
    Replacement(
        _MODULE,
        "Decoder",
        _decoder,
        _unsupported_decoder_reason,
        also_mirrors=(f"{_BLOCKS}:UpDecoderBlock2D.forward",),
    ),
)
