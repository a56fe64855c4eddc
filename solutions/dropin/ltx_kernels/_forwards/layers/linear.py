"""Our forwards for torch's Linear and peft's LoRA Linear, where stock code calls them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _get_tracing_state, _len_torch_function_stack
from torch.compiler import is_dynamo_compiling
from torch.overrides import _pop_mode_temporarily

from ..._operators.linear import bare_linear
from .. import thresholds
from ..dispatch import is_autocast_away, is_training, unsupported_input_reason
from ..interception import outside_own_mode, own_mode, unsupported_context_reason
from ..replacement import Recognised
from ..thresholds import TOO_SMALL
from ..usage import CALLS, LINEAR, USAGE, Usage, count, count_call, count_training
from .fused.linear_layers import (
    LinearLayer,
    ScaledLinear,
    fills_the_card,
    read_lora_linear,
    read_torchao,
    unsupported_inference_reason,
    unsupported_layer_reason,
)
from .fused.linears import defer_layer, resolve
from .fused.lora import is_known_lora, read_any_adapters
from .fused.plain import is_from_torch, is_static, only_runs_own_forward, weight_and_bias

_TORCH_FORWARD = nn.Linear.forward if is_from_torch(nn.Linear.forward, nn.Linear) else None
_SMALL = LINEAR, TOO_SMALL
_TILE_ROWS = 256  # workbook::gemm::kClusterM
_OTHER_FORWARD = "its class has another forward than torch's, as a quantiser's has"


def _linear(module: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A small model calls this hundreds of times, so it remembers each decision."""
    if args or kwargs or type(module).forward is not _TORCH_FORWARD:
        return _other_linear(module, input, *args, **kwargs)
    if is_dynamo_compiling() or type(input) is not Tensor or _get_tracing_state() is not None:
        return _decide_and_run(module, input, None)
    attributes = module.__dict__
    usage, parameters = attributes.get(USAGE), attributes["_parameters"]
    if usage is None or "weight" not in parameters or "bias" not in parameters:
        return _decide_and_run(module, input, None)
    if flops := usage.decisions.get(input.numel()):
        usage.counts[_SMALL] += flops
        return F.linear(input, parameters["weight"], parameters["bias"])
    if _len_torch_function_stack() and own_mode():
        with _pop_mode_temporarily():
            return _large_linear(module, input, usage, parameters["weight"], parameters["bias"])
    return _large_linear(module, input, usage, parameters["weight"], parameters["bias"])


def _large_linear(module: Any, input: Tensor, usage: Usage, weight: Any, bias: Any) -> Any:
    if not (
        type(weight) is nn.Parameter
        and (bias is None or type(bias) is nn.Parameter)
        and input.layout is weight.layout is torch.strided
        and not input.is_nested
    ):
        return _decide_and_run(module, input, None)
    is_trained = is_training(input, weight, bias)
    signature = input.shape, input.dtype, input.device, weight.shape, weight.stride(), is_trained
    reason, flops = usage.decisions.get(signature, (None, 0))
    if reason:
        usage.counts[LINEAR, reason] += flops
        return F.linear(input, weight, bias)
    if reason is None or unsupported_context_reason() or is_autocast_away(input):
        return _decide_and_run(module, input, signature)
    try:
        output = bare_linear(input, weight, bias)
    except ValueError:  # The operator checks the rest, such as the weight's dtype and device.
        return _decide_and_run(module, input, None)
    usage.counts[LINEAR, ""] += flops
    usage.counts[CALLS, ""] += 1
    return output


def _decide_and_run(module: Any, input: Tensor, signature: object) -> Any:
    reason = unsupported_context_reason() or unsupported_input_reason(input)
    # Reading any other weight twice might compute it twice.
    if "weight" not in module._parameters or USAGE not in module.__dict__:
        reason = "its weight is not a parameter"
    if not reason:
        layer = LinearLayer(module, *weight_and_bias(module), ())
        reason = unsupported_layer_reason(layer, input)
        if reason and (scaled := read_torchao(layer, input, None)) is not None:
            count_call(module)
            return resolve(defer_layer(scaled, input))
    if not reason:
        reason = _unsupported_lone_reason(layer, input) or unsupported_inference_reason(
            layer, input
        )
        if signature is not None and reason == TOO_SMALL:  # Nothing but the size then matters.
            getattr(module, USAGE).remember(input.numel(), layer.flops(input))
        elif signature is not None:
            getattr(module, USAGE).remember(signature, (reason, layer.flops(input)))
        if not reason:
            count_call(module)
            layer.count_flops(input, "")
            return bare_linear(input, layer.weight, layer.bias)
    _count_stock(module, input, reason)
    return type(module).forward(module, input)


def _unsupported_lone_reason(layer: LinearLayer, input: Tensor) -> str:
    """Without a plan, our checks take what our launch would save the host."""
    m = math.prod(input.shape[:-1])
    if not is_static(m):
        return ""
    if m <= thresholds.SMALL_M:
        return TOO_SMALL if layer.weight.numel() < thresholds.MIN_LONE_WEIGHTS else ""
    if not fills_the_card(m, *layer.weight.shape):
        return TOO_SMALL
    is_full = m >= thresholds.MIN_LONE_ROW_FILL * math.ceil(m / _TILE_ROWS) * _TILE_ROWS
    return "" if is_full else "its rows would leave too much of our tiles empty"


def _other_linear(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(module, ScaledLinear):  # That counts for itself.
        _count_stock(module, args[0] if args else None, _OTHER_FORWARD)
    return type(module).forward(module, *args, **kwargs)


def _count_stock(module: Any, input: object, reason: str) -> None:
    if not is_dynamo_compiling() and type(input) is Tensor and _get_tracing_state() is None:
        count(module, LINEAR, reason, 2 * input.numel() * module.out_features)


@outside_own_mode
def _lora_linear(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Where peft's own forward runs, its base layer may still run our kernel."""
    layer = None
    if not (
        args
        or kwargs
        or torch.compiler.is_compiling()
        or USAGE not in module.__dict__
        or not is_known_lora(module)
        or unsupported_context_reason()
        or unsupported_input_reason(x)
    ):
        layer = read_lora_linear(module, x)
    if layer is None or not layer.adapters:
        return type(module).forward(module, x, *args, **kwargs)
    count_call(module)
    result = resolve(defer_layer(layer, x))
    count_training(module, result)
    return result


def _small_lora_linear(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a block that has fallen back: peft's products, with less Python and fewer launches."""
    base, adapters = module._modules["base_layer"], None
    if not (args or kwargs) and is_known_lora(module) and only_runs_own_forward(base):
        adapters = read_any_adapters(module)
    if adapters is None:
        return type(module).forward(module, x, *args, **kwargs)
    result = base(x)
    dtype = result.dtype
    for (down,), up, scaling in adapters:
        if x.dtype != down.dtype and not _would_be_cast_back(x, down):
            x = module._cast_input_dtype(x, down.dtype)
        result = torch.add(result, F.linear(F.linear(x, down), up), alpha=scaling)
    return result if result.dtype == dtype else result.to(dtype)


def _would_be_cast_back(input: Tensor, weight: Tensor) -> bool:
    is_autocast = torch.is_autocast_enabled(input.device.type)
    return is_autocast and weight.dtype == torch.float32 and not is_autocast_away(input)


def _has_torchs_forward(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is _TORCH_FORWARD


RECOGNISED = (
    Recognised("torch Linear", _has_torchs_forward, _linear),
    Recognised("8-bit Linear", lambda module: isinstance(module, ScaledLinear), _linear),
    Recognised(None, lambda module: isinstance(module, nn.Linear), _other_linear, is_pure=False),
    Recognised("peft LoRA Linear", is_known_lora, _lora_linear, in_fallback=_small_lora_linear),
)
