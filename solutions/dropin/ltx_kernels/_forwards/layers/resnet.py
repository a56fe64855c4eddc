"""Our forwards for the convolutional layers that diffusers' UNets and image VAEs share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..dispatch import dispatch_call
from ..replacement import Replacement
from .fused.convolutions import (
    Features,
    convolve,
    convolve_far_padded,
    convolve_for_norm,
    convolve_onto,
    groups_of,
)
from .fused.image_norms import group_norm_and_activation
from .fused.images import channels_last, double_size, is_channels_last
from .fused.kernel_convolution import read_convolution
from .fused.memory_format import channels_last_inside, counts_as_channels_last, like_convolution
from .fused.plain import is_ours


def unsupported_images_reason(images: Tensor, *extra: Any, **more: Any) -> str:
    """The stock forwards warn of some extra arguments."""
    if extra or more:
        return "it was given extra arguments"
    return "" if images.dim() == 4 else "the input is not [N, C, H, W]"


def unsupported_blocks_reason(blocks: Sequence[Any], known: Sequence[str]) -> str:
    """Why a model should not hand channels-last tensors to its `blocks`, or ""."""
    for block in blocks:
        name, home = type(block).__name__, type(block).__module__
        if block is not None and (name not in known or not home.startswith("diffusers.")):
            return f"it has a {name}, which may not take channels-last tensors"
    return ""


def _unsupported_resnet_reason(block: Any) -> str:
    # A VAE's decoder says "group", and has no time embedding.
    is_timeless = block.time_embedding_norm == "group" and block.time_emb_proj is None
    if block.time_embedding_norm != "default" and not is_timeless:
        return f"its time_embedding_norm is {block.time_embedding_norm}"
    is_resampling = block.upsample is not None or block.downsample is not None
    return "it changes the size of the image" if is_resampling else ""


def _unsupported_resnet_call_reason(
    block: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any
) -> str:
    if temb is not None and (block.time_emb_proj is None or temb.dim() != 2):
        return "the time embedding is not a matrix that the block projects"
    return unsupported_images_reason(input_tensor, *args, **kwargs)


def _passes_on_batch_stride(block: Any, images: Tensor) -> bool:
    """Attention leaves a single image channels-last, with a batch stride that hides it from torch.
    The stock sum with the skip connection lies as that image does."""
    return (
        block.conv_shortcut is None
        and images.shape[0] == 1
        and is_channels_last(images)
        and not counts_as_channels_last(images)
    )


@channels_last_inside(
    _unsupported_resnet_call_reason,
    lambda block, x: like_convolution(block.conv_shortcut, x) or _passes_on_batch_stride(block, x),
)
def _resnet(block: Any, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
    images = _run_resnet(block, Features(input_tensor), temb, None).images
    if _passes_on_batch_stride(block, input_tensor):
        return images.as_strided(images.shape, (input_tensor.stride(0), *images.stride()[1:]))
    return images


def _run_resnet(block: Any, given: Features, temb: Tensor | None, next_norm: Any) -> Features:
    skip, activation = channels_last(given.images), block.nonlinearity
    hidden = group_norm_and_activation(block.norm1, activation, skip, statistics=given.statistics)
    if block.time_emb_proj is not None:
        temb = block.time_emb_proj(temb if block.skip_time_act else activation(temb))
    features = convolve_for_norm(block.conv1, hidden, temb, block.norm2)
    del hidden
    hidden = block.dropout(group_norm_and_activation(block.norm2, activation, *features))
    del features
    if block.conv_shortcut is not None:
        skip = convolve(block.conv_shortcut, skip)
    features = convolve_onto(block, block.conv2, hidden, skip, next_norm)
    del skip, hidden
    factor = block.output_scale_factor
    return features if factor == 1 else Features(features.images / factor)


def _unsupported_upsampler_reason(layer: Any) -> str:
    if layer.norm is not None or layer.use_conv_transpose or not layer.interpolate:
        return "it has a norm or a transposed convolution, or does not interpolate"
    return ""


def _unsupported_resampling_reason(layer: Any, images: Tensor, *args: Any, **kwargs: Any) -> str:
    if reason := unsupported_images_reason(images, *args, **kwargs):
        return reason
    return "" if images.shape[1] == layer.channels else "the input has other channels than it takes"


def _convolution_of(upsampler: Any) -> Any:
    return upsampler.conv if upsampler.name == "conv" else upsampler.Conv2d_0


def _unsupported_upsampler_call_reason(
    layer: Any, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
) -> str:
    return _unsupported_resampling_reason(layer, hidden_states, *args, **kwargs)


@channels_last_inside(
    _unsupported_upsampler_call_reason, lambda layer, x: like_convolution(_convolution_of(layer), x)
)
def _upsampler(layer: Any, hidden_states: Tensor, output_size: Any = None) -> Tensor:
    height, width = hidden_states.shape[2:]
    if output_size is None or tuple(output_size) == (2 * height, 2 * width):
        return _run_upsampler(layer, Features(hidden_states), None).images
    # torch's channels-last kernel takes fewer than 2^31 elements.
    hidden = nn.functional.interpolate(hidden_states.contiguous(), size=output_size)
    return convolve(_convolution_of(layer), hidden) if layer.use_conv else hidden


def _run_upsampler(layer: Any, given: Features, next_norm: Any) -> Features:
    if not layer.use_conv:
        return Features(double_size(given.images))
    conv = _convolution_of(layer)
    if (folded := read_convolution(conv, given.images, upsample=True)) is None:
        return Features(convolve(conv, double_size(given.images)))
    return Features.of(*folded.run_before_group_norm(given.images, groups_of(next_norm)))


def _unsupported_downsampler_reason(layer: Any) -> str:
    return "" if layer.norm is None and layer.use_conv else "it has a norm, or no convolution"


def _unsupported_downsampler_call_reason(
    layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> str:
    return _unsupported_resampling_reason(layer, hidden_states, *args, **kwargs)


@channels_last_inside(
    _unsupported_downsampler_call_reason, lambda layer, x: like_convolution(layer.conv, x)
)
def _downsampler(layer: Any, hidden_states: Tensor) -> Tensor:
    hidden = channels_last(hidden_states)
    return (
        convolve_far_padded(layer.conv, hidden)
        if layer.padding == 0
        else convolve(layer.conv, hidden)
    )


def run_vae_layer(layer: Any, given: Features, next_norm: Any) -> Features:
    """Calls a resnet or a resampler of a VAE, within a scope. Ours hand their statistics on."""
    name = type(layer).__name__
    if name == "ResnetBlock2D":
        if is_ours(layer) and dispatch_call(layer, ""):
            return _run_resnet(layer, given, None, next_norm)
        return Features(layer(given.images, temb=None))
    if (
        name == "Upsample2D"
        and is_ours(layer)
        and not _unsupported_resampling_reason(layer, given.images)
        and dispatch_call(layer, "")
    ):
        return _run_upsampler(layer, given, next_norm)
    return Features(layer(given.images))


REPLACEMENTS = (
    Replacement(
        "diffusers.models.resnet",
        "ResnetBlock2D",
        _resnet,
        _unsupported_resnet_reason,
        falls_back_if_small=True,
    ),
    Replacement(
        "diffusers.models.upsampling",
        "Upsample2D",
        _upsampler,
        _unsupported_upsampler_reason,
        falls_back_if_small=True,
    ),
    Replacement(
        "diffusers.models.downsampling",
        "Downsample2D",
        _downsampler,
        _unsupported_downsampler_reason,
        falls_back_if_small=True,
    ),
)
