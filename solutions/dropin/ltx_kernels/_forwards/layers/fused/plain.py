"""Tells whether a step may do a module's work without calling it, and use a tensor in a kernel.

Offloading, layerwise casting, LoRA and users' hooks all act when a module is called, and may come
and go at any time. So these questions are asked anew on every call that no plan serves.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn.modules import module as torch_module

from ...._operators.autograd import NEEDS_GRADIENT
from ...dispatch import PLAIN_TYPES, is_training, unsupported_input_reason
from ...usage import USAGE


def only_runs(module: nn.Module, forward: object) -> bool:
    """Whether calling `module` would run `forward` and no hook."""
    bound = module.forward
    return (
        isinstance(bound, MethodType)
        and bound.__func__ is forward
        and not module._forward_hooks
        and not module._forward_pre_hooks
        and not torch_module._global_forward_hooks
        and not torch_module._global_forward_pre_hooks
        and not module._backward_hooks
        and not module._backward_pre_hooks
        and not torch_module._global_backward_hooks
        and not torch_module._global_backward_pre_hooks
    )


def only_runs_own_forward(module: Any) -> bool:
    """Whether calling `module` would run no hook, and its class's forward or ours for that."""
    is_patched = USAGE in module.__dict__ and "forward" in module.__dict__  # See stock_layers.py.
    return only_runs(module, getattr(module, USAGE).forward if is_patched else type(module).forward)


def is_plain(module: Any, torch_class: type[nn.Module]) -> bool:
    """Whether calling `module` would do only what torch's own forward of `torch_class` does."""
    return (
        type(module) is torch_class
        and only_runs_own_forward(module)
        and is_from_torch(torch_class.forward, torch_class)
    )


def is_idle_dropout(module: Any) -> bool:
    """Whether `module` is a Dropout that would return its input."""
    return is_plain(module, nn.Dropout) and not (module.training and module.p)


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """Reads both without Module.__getattr__, which would cost a microsecond for each."""
    parameters = layer._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, getattr(layer, "bias", None)


def has_torchs_method(module: Any, name: str) -> bool:
    """Whether the method `name` of a plain module is still the one that torch gave it."""
    return name not in module.__dict__ and is_from_torch(getattr(type(module), name), type(module))


def is_from_torch(method: Any, torch_class: type[nn.Module]) -> bool:
    """functools.wraps gives a wrapper the `__module__` of what it wraps."""
    return method.__module__ == torch_class.__module__ and not hasattr(method, "__wrapped__")


def is_ours(module: Any) -> bool:
    """Whether calling `module` would only run our forward. If so, `patch` has checked it."""
    usage = getattr(module, USAGE, None)
    return (
        usage is not None
        and usage.is_pure
        and only_runs(module, usage.forward)
        and not usage.guards.unsupported_reason(module)
    )


def is_static(size: int) -> bool:
    """Whether comparing `size` is free. If torch.compile has made it dynamic, that adds a guard."""
    return not is_dynamo_compiling() or has_static_value(size)


def unsupported_operands_reason(
    input: Tensor, *operands: Tensor | None, fp32: bool = False, differentiable: bool = False
) -> str:
    """Why a kernel cannot take `input` with these operands, or "".

    `fp32` lets them be fp32. Only a `differentiable` step may take part in training: one that
    has a gradient for all of them, and writes to no tensor that autograd has seen.
    """
    if reason := unsupported_input_reason(input):
        return reason
    device, dtype = input.device, input.dtype
    for operand in operands:
        if operand is None:
            continue
        if type(operand) not in PLAIN_TYPES:
            return "an operand is a tensor subclass"
        if operand.device != device:
            return "an operand is on another device than the input"
        if operand.dtype != dtype and not (fp32 and operand.dtype == torch.float32):
            return "an operand has another dtype than the input"
    if differentiable:
        return ""
    return NEEDS_GRADIENT if is_training(input, *operands) else ""
