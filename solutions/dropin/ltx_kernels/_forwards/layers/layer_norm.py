"""Our forward for torch.nn.LayerNorm and diffusers' FP32LayerNorm."""

from typing import Any

from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ..._operators.adaln import adaln_layernorm
from ..dispatch import AUTOCAST, guarded_by, unless_compiled, unless_small
from ..replacement import Replacement
from .fused.norms import unsupported_eps_reason
from .fused.plain import unsupported_operands_reason


def _unsupported_settings_reason(norm: nn.LayerNorm) -> str:
    if len(norm.normalized_shape) != 1:
        return "it normalises over several dimensions"
    return unsupported_eps_reason(norm.eps)


def _unsupported_call_reason(norm: nn.LayerNorm, input: Tensor, fp32: bool = False) -> str:
    if norm.normalized_shape != (input.shape[-1],):
        return "the input's last dimension is not normalized_shape"
    if not fp32 and _is_any_autocast_enabled():  # The result's dtype is up to torch's cast lists.
        return AUTOCAST
    return unsupported_operands_reason(
        input, norm.weight, norm.bias, fp32=fp32, differentiable=True
    )


def _unsupported_fp32_call_reason(norm: nn.LayerNorm, inputs: Tensor) -> str:
    return _unsupported_call_reason(norm, inputs, fp32=True)


@unless_small
@guarded_by(_unsupported_call_reason)
def _layer_norm(norm: Any, input: Tensor) -> Tensor:
    return adaln_layernorm(input, norm.weight, None, None, norm.bias, norm.eps)


@unless_compiled
@guarded_by(_unsupported_fp32_call_reason)
def _fp32_layer_norm(norm: Any, inputs: Tensor) -> Tensor:
    return adaln_layernorm(inputs, norm.weight, None, None, norm.bias, norm.eps)


REPLACEMENTS = (
    Replacement(
        "torch.nn.modules.normalization", "LayerNorm", _layer_norm, _unsupported_settings_reason
    ),
    Replacement(
        "diffusers.models.normalization",
        "FP32LayerNorm",
        _fp32_layer_norm,
        _unsupported_settings_reason,
    ),
)
