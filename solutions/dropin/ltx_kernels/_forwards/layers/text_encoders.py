"""Our forwards for the norms and activations of transformers, which are many small kernels each.

That library has a copy of RMSNorm for each of its models, and changes too often for fingerprints.
So a class is recognised by what it computes: it is run on a few numbers, on the CPU.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._operators.activation import gelu
from ..._operators.rms_norm import rmsnorm_operator
from .. import thresholds
from ..dispatch import dispatch_call, guarded_by
from ..interception import outside_own_mode, unsupported_context_reason
from ..mirroring import own_function
from ..replacement import Recognised
from ..usage import CALLS, USAGE
from .fused.norms import unsupported_eps_reason
from .rms_norm import unsupported_rms_norm_reason

_QUICK_GELU_SLOPE = 1.702
#: Beyond this, the sigmoid is 1 in fp32.
_SATURATED = 20.0
_softplus_backward = torch.ops.aten.softplus_backward.default
_PROBE_EPS = 0.5
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def _has_only(module: nn.Module, attributes: set[str], parameters: set[str]) -> bool:
    """Whether `module` is from transformers, and has nothing else that could change its result."""
    own = {name for name in vars(module).keys() - _OF_ANY_MODULE if not name.startswith("_")}
    return (
        own_function(type(module).forward, "transformers") is not None
        and type(module).__module__.startswith("transformers.")
        and own - {"forward"} == attributes
        and module._parameters.keys() == parameters
        and not (module._modules or module._buffers)
    )


def _computes(probe: Any, formula: Callable[[Tensor], Tensor]) -> bool:
    input = torch.linspace(-4, 6, 48, device="cpu", dtype=torch.float32).view(2, 3, 8)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            output = type(probe).forward(probe, input)
            return output.shape == input.shape and torch.allclose(output, formula(input), atol=1e-6)
    except (TypeError, AttributeError, RuntimeError):  # It takes or returns something else.
        return False


def _is_rms_norm(module: Any) -> bool:
    if not _has_only(module, {"variance_epsilon"}, {"weight"}) or _arity(module) != 1:
        return False
    weight = torch.linspace(-1, 2, 8, device="cpu", dtype=torch.float32)
    probe = copy.copy(module)
    probe._parameters, probe.variance_epsilon = {"weight": weight}, _PROBE_EPS
    return _computes(probe, lambda x: torch.rms_norm(x, weight.shape, weight, _PROBE_EPS))


def _is_activation(formula: Callable[[Tensor], Tensor], module: Any) -> bool:
    is_named = "GELU" in type(module).__name__ and _has_only(module, set(), set())
    return is_named and _arity(module) == 1 and _computes(module, formula)


def _arity(module: Any) -> int:
    """A gated norm, say, is a plain one unless it is given a second tensor."""
    function = own_function(type(module).forward, "transformers")
    return 0 if function is None else function.__code__.co_argcount - 1


def _unsupported_norm_call_reason(norm: Any, hidden_states: Tensor) -> str:
    weight = norm._parameters.get("weight")
    if weight is None or weight.dtype != hidden_states.dtype:  # The models then round differently.
        return "the weight has another dtype than the input"
    reason = unsupported_eps_reason(norm.variance_epsilon)
    return reason or unsupported_rms_norm_reason(hidden_states, weight)


@guarded_by(_unsupported_norm_call_reason)
def _rms_norm(norm: Any, hidden_states: Tensor) -> Any:
    return rmsnorm_operator(hidden_states, norm._parameters["weight"], norm.variance_epsilon)


def _unsupported_gelu_call_reason(_module: Any, input: Tensor) -> str:
    """Autocast would compute the stock formula's power, and so its result, in fp32."""
    return "autocast is on" if torch._C._is_any_autocast_enabled() else ""


@guarded_by(_unsupported_gelu_call_reason)
def _tanh_gelu(_module: Any, input: Tensor) -> Tensor:
    return gelu(input, approximate=True)


def _quick_gelu(module: Any, input: Tensor) -> Any:
    """The gradient of softplus is a sigmoid, so this is `x * sigmoid(slope * x)` in one kernel.

    The kernel is torch's, and so takes any device and dtype. The two launches that it saves are all
    that CLIP gains, and `dispatch_call` would cost about as much. So the usual call goes round it.
    """
    reason = unsupported_context_reason()
    is_plain = type(input) is Tensor and input.layout is torch.strided and not input.is_nested
    if not (reason or (is_plain and input.is_floating_point())):
        reason = "the input is not dense"
    usage = None if reason or is_dynamo_compiling() else module.__dict__.get(USAGE)
    if usage is not None and type(module).forward is usage.guards.stock_forward:
        usage.counts[CALLS, ""] += 1
    elif not dispatch_call(module, reason):
        return type(module).forward(module, input)
    return _softplus_backward(input, input, _QUICK_GELU_SLOPE, _SATURATED)


RECOGNISED = (
    Recognised("transformers RMSNorm", _is_rms_norm, outside_own_mode(_rms_norm)),
    Recognised(
        "transformers GELU",
        functools.partial(
            _is_activation, functools.partial(nn.functional.gelu, approximate="tanh")
        ),
        _tanh_gelu,
    ),
    Recognised(
        "transformers QuickGELU",
        functools.partial(_is_activation, lambda x: x * torch.sigmoid(_QUICK_GELU_SLOPE * x)),
        _quick_gelu,
    ),
)


def too_short_reason(module: nn.Module) -> str:
    """Why no other layers of a model such as CLIP can gain, so that even counting them would be a
    loss; or ""."""
    if not type(module).__module__.startswith("transformers."):
        return ""
    tokens = getattr(vars(module).get("config"), "max_position_embeddings", None)
    if type(tokens) is not int or not 0 < tokens < thresholds.MIN_QUERIES:
        return ""
    return f"its {tokens} tokens are too few for our Linears and attention, which are not counted"


def saves_launches(module: nn.Module) -> bool:
    """Whether our forward for `module` gains at any size."""
    is_from_transformers = type(module).__module__.startswith("transformers.")
    return is_from_transformers and any(each.recognises(module) for each in RECOGNISED)
