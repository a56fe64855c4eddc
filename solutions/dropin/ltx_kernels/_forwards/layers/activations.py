"""Our forwards for torch's activations, and for those of diffusers, which own a Linear."""

from typing import Any

from torch import Tensor, nn
from torch._prims_common import compute_elementwise_output_strides

from ..._operators.activation import geglu, gelu, silu, swiglu
from ..deferred_norm import Normed
from ..dispatch import dispatch_step, guarded, guarded_by, unless_small
from ..replacement import Replacement
from .fused.deferred import starts_with_linear
from .fused.linears import Deferred, defer, linear_gelu, resolve
from .fused.plain import is_ours, unsupported_operands_reason

_TORCH, _DIFFUSERS = "torch.nn.modules.activation", "diffusers.models.activations"


def _unsupported_form_reason(module: Any) -> str:
    return "" if module.approximate in ("none", "tanh") else "its form is neither erf nor tanh"


def _unsupported_in_place_reason(module: nn.SiLU) -> str:
    return "it works in place" if module.inplace else ""


def _unsupported_geglu_call_reason(_: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> str:
    return "GEGLU was given extra arguments" if args or kwargs else ""


def _with_strides_of(input: Tensor, output: Tensor) -> Tensor:
    """torch tells a channels-last tensor by all its strides, even those of axes of length 1."""
    if input.is_contiguous() or 1 not in input.shape:
        return output
    strides = compute_elementwise_output_strides(input)
    axes = zip(input.shape, strides, output.stride(), strict=True)
    differing = {size for size, theirs, ours in axes if theirs != ours}
    return output.as_strided(input.shape, strides) if differing == {1} else output


@unless_small
@guarded_by(lambda module, input: _unsupported_in_place_reason(module))
def _silu(_module: Any, input: Tensor) -> Tensor:
    return _with_strides_of(input, silu(input))


@unless_small
@guarded_by(lambda module, input: _unsupported_form_reason(module))
def _gelu(module: Any, input: Tensor) -> Tensor:
    return _with_strides_of(input, gelu(input, approximate=module.approximate == "tanh"))


@starts_with_linear
@guarded
def _linear_gelu(module: Any, hidden_states: Normed) -> Tensor:
    return linear_gelu(module, module.proj, hidden_states, module.approximate)


@starts_with_linear
@guarded_by(_unsupported_geglu_call_reason)
def _linear_geglu(module: Any, hidden_states: Normed) -> Any:
    packed = defer(module.proj, hidden_states)
    if isinstance(packed, Deferred):
        return packed.compute(activation="geglu")
    if dispatch_step(module, unsupported_operands_reason(packed, differentiable=True)):
        return geglu(packed, approximate=False, gate_half="second")
    value, gate = packed.chunk(2, dim=-1)
    return value * module.gelu(gate)


@starts_with_linear
@guarded
def _linear_swiglu(module: Any, hidden_states: Normed) -> Any:
    is_silu = type(module.activation) is nn.SiLU and is_ours(module.activation)
    branch = defer(module.proj, hidden_states)
    if is_silu and isinstance(branch, Deferred):
        return branch.compute(activation="swiglu")
    packed = resolve(branch)
    if is_silu and dispatch_step(module, unsupported_operands_reason(packed, differentiable=True)):
        return swiglu(packed, gate_half="second")
    value, gate = packed.chunk(2, dim=-1)
    return value * module.activation(gate)


REPLACEMENTS = (
    Replacement(_TORCH, "SiLU", _silu, _unsupported_in_place_reason),
    Replacement(_TORCH, "GELU", _gelu, _unsupported_form_reason),
    Replacement(
        _DIFFUSERS, "GELU", _linear_gelu, _unsupported_form_reason, also_mirrors=("GELU.gelu",)
    ),
    Replacement(_DIFFUSERS, "GEGLU", _linear_geglu, also_mirrors=("GEGLU.gelu",)),
    Replacement(_DIFFUSERS, "SwiGLU", _linear_swiglu),
)
