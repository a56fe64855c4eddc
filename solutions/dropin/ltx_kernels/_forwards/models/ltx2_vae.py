"""Our forwards for the video VAE of LTX-2: LTX-Video's, with causality as an argument."""

from typing import Any

import torch
from torch import Tensor

from ..._operators.group_norm import channel_rmsnorm
from ..dispatch import dispatch_call, inference_only, stock_forward
from ..layers.fused.images import channels_last, unsupported_video_reason
from ..layers.fused.kernel_convolution import KernelConvolution
from ..layers.fused.memory_format import channels_last_inside
from ..layers.fused.norms import unsupported_eps_reason
from ..layers.fused.plain import is_ours
from ..layers.fused.video_coders import coder_forward
from ..replacement import Replacement
from . import ltx_vae

_MODULE = "diffusers.models.autoencoders.autoencoder_kl_ltx2"


def _unsupported_norm_reason(norm: Any) -> str:
    return (
        unsupported_eps_reason(norm.eps) if norm.channel_dim == 1 else "its channels are not axis 1"
    )


def _unsupported_norm_call_reason(_norm: Any, x: Tensor, channel_dim: int | None = None) -> str:
    return (
        "it was given another axis" if channel_dim not in (None, 1) else unsupported_video_reason(x)
    )


@inference_only(_unsupported_norm_call_reason)
def _norm(norm: Any, x: Tensor, channel_dim: int | None = None) -> Tensor:
    return channel_rmsnorm(x, None, norm.eps, out=torch.empty_like(x))


def _unsupported_call_reason(_layer: Any, hidden_states: Tensor, causal: bool = True) -> str:
    return unsupported_video_reason(hidden_states)


@channels_last_inside(_unsupported_call_reason, None)
def _causal_convolution(layer: Any, hidden_states: Tensor, causal: bool = True) -> Any:
    kernel = ltx_vae.read_causal_layer(layer, hidden_states, causal)
    if kernel is None:
        return stock_forward(layer)(layer, hidden_states, causal)
    return kernel.run(hidden_states)


def _read_child(layer: Any, video: Tensor, causal: bool) -> KernelConvolution | None:
    is_known = type(layer).__name__ == "LTX2VideoCausalConv3d" and is_ours(layer)
    return ltx_vae.read_causal_layer(layer, video, causal) if is_known else None


def _unsupported_resnet_call_reason(
    block: Any, inputs: Tensor, temb: Any = None, generator: Any = None, causal: bool = True
) -> str:
    return ltx_vae.unsupported_resnet_call_reason(block, inputs, temb)


@channels_last_inside(_unsupported_resnet_call_reason, None)
def _resnet(
    block: Any, inputs: Tensor, temb: Any = None, generator: Any = None, causal: bool = True
) -> Any:
    video = channels_last(inputs)
    first, second = (_read_child(layer, video, causal) for layer in (block.conv1, block.conv2))
    if first is not None and second is not None:
        norms = [
            (None, norm.eps)
            for norm in (block.norm1, block.norm2)
            if type(norm).__name__ == "PerChannelRMSNorm" and is_ours(norm)
        ]
        modulation = ltx_vae.modulation_of(block, temb)
        result = ltx_vae.fused_resnet(block, video, norms, first, second, modulation)
        if result is not None:
            return result
    return stock_forward(block)(block, video, temb, generator, causal)


@channels_last_inside(_unsupported_call_reason, None)
def _upsampler(layer: Any, hidden_states: Tensor, causal: bool = True) -> Any:
    video = channels_last(hidden_states)
    kernel = _read_child(layer.conv, video, causal)
    if kernel is None or not dispatch_call(layer.conv, ""):
        return stock_forward(layer)(layer, video, causal)
    hidden = ltx_vae.convolve_to_pixels(kernel, video, layer.stride)
    return ltx_vae.add_upsampled_skip(layer, video, hidden)


REPLACEMENTS = (
    Replacement(_MODULE, "PerChannelRMSNorm", _norm, _unsupported_norm_reason),
    Replacement(_MODULE, "LTX2VideoCausalConv3d", _causal_convolution),
    Replacement(_MODULE, "LTX2VideoResnetBlock3d", _resnet),
    Replacement(_MODULE, "LTX2VideoUpsampler3d", _upsampler),
    Replacement(_MODULE, "LTX2VideoEncoder3d", coder_forward(lambda *_: False)),
    Replacement(_MODULE, "LTX2VideoDecoder3d", coder_forward(lambda *_: False)),
)
