"""H100 kernels for diffusers models: `patch(pipe)`, `quantize(pipe)`, or single functions."""

# First, so that an unsuitable torch gets our message before another import can trip over it.
from ._operators import library as _library  # noqa: F401

# isort: split
from ._forwards.layers.attention_backend import register_attention_backend
from ._operators import flops as _flops  # noqa: F401
from ._operators.activation import geglu, gelu, silu, swiglu
from ._operators.adaln import (
    adaln_layernorm,
    adaln_rmsnorm,
    adaln_zero,
    gated_residual,
    gated_residual_adaln,
    scale_shift,
    tanh_gated_residual,
)
from ._operators.attention import attention, choose_blocks, merge_attention
from ._operators.convolution import PixelNorm, conv2d, conv3d
from ._operators.cross_entropy import cross_entropy
from ._operators.group_norm import channel_rmsnorm, group_norm, group_norm_silu
from ._operators.joint_qk_norm_rope import QKStream, joint_qk_norm_rope
from ._operators.linear import linear
from ._operators.qk_norm_rope import qk_norm_rope
from ._operators.rms_norm import rmsnorm, rmsnorm_residual
from ._operators.rope import apply_rope, rope_1d, rope_3d, rope_3d_extended
from ._operators.softmax import softmax
from ._operators.transpose import to_channels_first, to_channels_last
from ._patching.patch import patch, unpatch
from ._patching.report import PatchReport
from ._quantising.checkpoint import load_quantized
from ._quantising.quantize import quantize

__all__ = [
    "PatchReport",
    "PixelNorm",
    "QKStream",
    "__version__",
    "adaln_layernorm",
    "adaln_rmsnorm",
    "adaln_zero",
    "apply_rope",
    "attention",
    "channel_rmsnorm",
    "choose_blocks",
    "conv2d",
    "conv3d",
    "cross_entropy",
    "gated_residual",
    "gated_residual_adaln",
    "geglu",
    "gelu",
    "group_norm",
    "group_norm_silu",
    "joint_qk_norm_rope",
    "linear",
    "load_quantized",
    "merge_attention",
    "patch",
    "qk_norm_rope",
    "quantize",
    "register_attention_backend",
    "rmsnorm",
    "rmsnorm_residual",
    "rope_1d",
    "rope_3d",
    "rope_3d_extended",
    "scale_shift",
    "silu",
    "softmax",
    "swiglu",
    "tanh_gated_residual",
    "to_channels_first",
    "to_channels_last",
    "unpatch",
]

__version__ = "0.1.0"
