"""Our forwards for the convolutional blocks of AutoencoderDC, which is the VAE of Sana."""

from typing import Any

from torch import Tensor

from ..._operators.rms_norm import rmsnorm_operator
from ..layers.fused.convolutions import convolve, fits_residual
from ..layers.fused.images import add_skip, channels_last, channels_to_pixels, double_size
from ..layers.fused.kernel_convolution import read_convolution
from ..layers.fused.memory_format import channels_last_inside, like_convolution
from ..layers.fused.plain import is_ours, unsupported_operands_reason
from ..layers.resnet import unsupported_images_reason
from ..replacement import Replacement

_MODULE = "diffusers.models.autoencoders.autoencoder_dc"


def _unsupported_call_reason(_block: Any, hidden_states: Tensor) -> str:
    return unsupported_images_reason(hidden_states)


def _unsupported_block_reason(block: Any) -> str:
    return "" if block.norm_type == "rms_norm" else "its norm is not an RMSNorm"


@channels_last_inside(_unsupported_call_reason, lambda block, x: like_convolution(block.conv2, x))
def _block(block: Any, hidden_states: Tensor) -> Tensor:
    skip, norm = channels_last(hidden_states), block.norm
    rows = convolve(block.conv2, block.nonlinearity(convolve(block.conv1, skip))).movedim(1, -1)
    if (
        type(norm).__name__ == "RMSNorm"
        and is_ours(norm)
        and getattr(norm, "bias", None) is not None
        and not unsupported_operands_reason(rows, norm.weight, norm.bias)
    ):
        rows = rmsnorm_operator(rows, norm.weight, norm.eps)
        return add_skip(block, skip, rows.movedim(-1, 1), norm.bias)
    return add_skip(block, skip, norm(rows).movedim(-1, 1))


def _unsupported_upsampler_reason(layer: Any) -> str:
    is_doubling = layer.interpolate and (layer.interpolation_mode, layer.factor) == ("nearest", 2)
    return "" if is_doubling else "it does not just double the pixels"


@channels_last_inside(_unsupported_call_reason, lambda layer, x: like_convolution(layer.conv, x))
def _upsampler(layer: Any, hidden_states: Tensor) -> Tensor:
    images, skip = channels_last(hidden_states), None
    if layer.shortcut:
        repeated = images.movedim(1, -1).repeat_interleave(layer.repeats, dim=-1).movedim(-1, 1)
        skip = channels_to_pixels(repeated[:, :, None], (1, 2, 2))[:, :, 0]
        del repeated
    kernel = read_convolution(layer.conv, images, upsample=True)
    if kernel is not None and (skip is None or fits_residual(kernel, images, skip)):
        return kernel.run(images, residual=skip)
    hidden = convolve(layer.conv, double_size(images))
    return hidden if skip is None else add_skip(layer, skip, hidden)


REPLACEMENTS = (
    Replacement(_MODULE, "ResBlock", _block, _unsupported_block_reason),
    Replacement(_MODULE, "DCUpBlock2d", _upsampler, _unsupported_upsampler_reason),
)
