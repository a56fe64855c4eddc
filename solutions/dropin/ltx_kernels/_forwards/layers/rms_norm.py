"""Our forwards for diffusers' RMSNorm and torch.nn.RMSNorm."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ..._operators.rms_norm import rmsnorm_operator
from ..dispatch import (
    AUTOCAST,
    PLAIN_TYPES,
    dispatch_call,
    unless_compiled,
    unless_small,
    unsupported_input_reason,
)
from ..interception import unsupported_context_reason
from ..replacement import Replacement
from ..usage import count_training
from .fused.norms import DEFAULT_EPS, unsupported_eps_reason

_DIFFUSERS = "diffusers.models.normalization"


def is_diffusers_rms_norm(module: nn.Module) -> bool:
    """Its stock code launches seven kernels, so ours gains at any size, even without a plan."""
    return (type(module).__module__, type(module).__name__) == (_DIFFUSERS, "RMSNorm")


def _weight_of(module: nn.Module) -> Any:
    """`module.weight`, without Module.__getattr__, which costs a quarter of an operator call."""
    if "weight" in module._parameters:
        return module._parameters["weight"]
    return module.weight


def unsupported_rms_norm_reason(input: Tensor, weight: Tensor | None) -> str:
    """Why the kernel should not normalise these tensors, or ""."""
    if type(input) not in PLAIN_TYPES or (weight is not None and type(weight) not in PLAIN_TYPES):
        return "the input or the weight is a tensor subclass"
    if reason := unsupported_context_reason() or unsupported_input_reason(input):
        return reason
    # The operator could copy such an input, but the stock layout would cost a second copy.
    if input.stride(-1) != 1:
        return "the elements of a row are not adjacent in memory"
    if weight is None:
        return ""
    if weight.dtype not in (input.dtype, torch.float32):
        return "the weight is neither fp32 nor of the input's dtype"
    if weight.device != input.device or weight.shape != (input.shape[-1],):
        return "the weight's device or shape does not match the input's"
    return ""


@unless_compiled
def _diffusers_forward(module: Any, hidden_states: Tensor) -> Any:
    weight = _weight_of(module)
    if not dispatch_call(module, unsupported_rms_norm_reason(hidden_states, weight)):
        return type(module).forward(module, hidden_states)
    if weight is not None and weight.dtype != hidden_states.dtype:
        hidden_states = hidden_states.float()  # With an fp32 weight the stock result is fp32.
    output = rmsnorm_operator(hidden_states, weight, module.eps)
    if weight is not None and (bias := module.bias) is not None:
        output = output + bias
    if torch.is_grad_enabled():
        count_training(module, output)
    return output


def _unsupported_diffusers_settings_reason(module: Any) -> str:
    if module.elementwise_affine and len(module.dim) != 1:
        return "its weight has several dimensions"
    return unsupported_eps_reason(module.eps)


def _unsupported_torch_call_reason(module: nn.RMSNorm, x: Tensor, weight: Tensor | None) -> str:
    if reason := unsupported_rms_norm_reason(x, weight):
        return reason
    if _is_any_autocast_enabled():  # The stock result's dtype is then up to torch's cast lists.
        return AUTOCAST
    if module.normalized_shape != (x.shape[-1],):
        return "the input's last dimension is not normalized_shape"
    return ""


@unless_small
def _torch_forward(module: nn.RMSNorm, x: Tensor) -> Any:
    weight = _weight_of(module)
    if not dispatch_call(module, _unsupported_torch_call_reason(module, x, weight)):
        return type(module).forward(module, x)
    eps = module.eps
    # Unlike diffusers' norm, torch's returns a contiguous tensor for a transposed input.
    output = rmsnorm_operator(x, weight, DEFAULT_EPS if eps is None else eps).contiguous()
    if torch.is_grad_enabled():
        count_training(module, output)
    return output


def _unsupported_torch_settings_reason(module: nn.RMSNorm) -> str:
    if len(module.normalized_shape) != 1:
        return "it normalises over several dimensions"
    return "" if module.eps is None else unsupported_eps_reason(module.eps)


REPLACEMENTS = (
    Replacement(
        _DIFFUSERS,
        "RMSNorm",
        _diffusers_forward,
        _unsupported_diffusers_settings_reason,
    ),
    Replacement(
        "torch.nn.modules.normalization",
        "RMSNorm",
        _torch_forward,
        _unsupported_torch_settings_reason,
    ),
)
