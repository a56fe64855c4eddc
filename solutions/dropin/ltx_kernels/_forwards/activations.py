"""Our forwards for torch's activations, and for those of diffusers, which own a Linear."""

from typing import Any

from torch import Tensor, nn

from .._activation import geglu, gelu, silu, swiglu
from .._admission import guarded, guarded_by
from .._fused.linears import call_linear, linear_gelu, suits_kernel
from .._fused.plain import is_ours, objection_to_operands, weight_and_bias
from .._linear import linear
from .._replacement import Replacement
from .._usage import admit_step

_TORCH, _DIFFUSERS = "torch.nn.modules.activation", "diffusers.models.activations"


def _objection_to_form(module: Any) -> str:
    return "" if module.approximate in ("none", "tanh") else "its form is neither erf nor tanh"


def _objection_to_in_place(module: nn.SiLU) -> str:
    return "it works in place" if module.inplace else ""


def _objection_to_geglu_call(_: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> str:
    return "GEGLU was given extra arguments" if args or kwargs else ""


@guarded_by(lambda module, input: _objection_to_in_place(module))
def _silu(_module: Any, input: Tensor) -> Tensor:
    return silu(input)


@guarded_by(lambda module, input: _objection_to_form(module))
def _gelu(module: Any, input: Tensor) -> Tensor:
    return gelu(input, approximate=module.approximate == "tanh")


@guarded
def _linear_gelu(module: Any, hidden_states: Tensor) -> Tensor:
    return linear_gelu(module, module.proj, hidden_states, module.approximate)


@guarded_by(_objection_to_geglu_call)
def _linear_geglu(module: Any, hidden_states: Tensor) -> Any:
    if suits_kernel(module.proj, hidden_states):
        return linear(hidden_states, *weight_and_bias(module.proj), activation="geglu")
    packed = call_linear(module.proj, hidden_states)
    if admit_step(module, objection_to_operands(packed, differentiable=True)):
        return geglu(packed, approximate=False, gate_half="second")
    value, gate = packed.chunk(2, dim=-1)
    return value * module.gelu(gate)


@guarded
def _linear_swiglu(module: Any, hidden_states: Tensor) -> Any:
    is_silu = type(module.activation) is nn.SiLU and is_ours(module.activation)
    if is_silu and suits_kernel(module.proj, hidden_states):
        return linear(hidden_states, *weight_and_bias(module.proj), activation="swiglu")
    packed = call_linear(module.proj, hidden_states)
    if is_silu and admit_step(module, objection_to_operands(packed, differentiable=True)):
        return swiglu(packed, gate_half="second")
    value, gate = packed.chunk(2, dim=-1)
    return value * module.activation(gate)


REPLACEMENTS = (
    Replacement(_TORCH, "SiLU", _silu, _objection_to_in_place),
    Replacement(_TORCH, "GELU", _gelu, _objection_to_form),
    Replacement(_DIFFUSERS, "GELU", _linear_gelu, _objection_to_form, also_mirrors=("GELU.gelu",)),
    Replacement(_DIFFUSERS, "GEGLU", _linear_geglu, also_mirrors=("GEGLU.gelu",)),
    Replacement(_DIFFUSERS, "SwiGLU", _linear_swiglu),
)
