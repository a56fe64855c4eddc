"""H100 kernels for diffusers models: `patch(pipe)`, or the functions on their own."""

# First, so that an unsuitable torch gets our message before another import can trip over it.
from . import _library  # noqa: F401

# isort: split
from . import _flops  # noqa: F401
from ._activation import geglu, gelu, silu, swiglu
from ._adaln import (
    adaln_layernorm,
    adaln_rmsnorm,
    adaln_zero,
    gated_residual,
    gated_residual_adaln,
    scale_shift,
    tanh_gated_residual,
)
from ._attention import attention
from ._cross_entropy import cross_entropy
from ._group_norm import channel_rmsnorm, group_norm, group_norm_silu
from ._joint_qk_norm_rope import QKStream, joint_qk_norm_rope
from ._linear import linear
from ._patch import patch, unpatch
from ._qk_norm_rope import qk_norm_rope
from ._report import PatchReport
from ._rms_norm import rmsnorm, rmsnorm_residual
from ._rope import apply_rope, rope_1d, rope_3d, rope_3d_extended
from ._softmax import softmax
from ._transpose import to_channels_first, to_channels_last

__all__ = [
    "PatchReport",
    "QKStream",
    "__version__",
    "adaln_layernorm",
    "adaln_rmsnorm",
    "adaln_zero",
    "apply_rope",
    "attention",
    "channel_rmsnorm",
    "cross_entropy",
    "gated_residual",
    "gated_residual_adaln",
    "geglu",
    "gelu",
    "group_norm",
    "group_norm_silu",
    "joint_qk_norm_rope",
    "linear",
    "patch",
    "qk_norm_rope",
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
