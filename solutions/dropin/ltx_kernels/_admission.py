"""Decides, call by call, between our forward and the stock one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ._autograd import NEEDS_GRADIENT, needs_gradient
from ._binding import Forward
from ._interception import objection_to_context
from ._library import objection_to_device
from ._usage import admit, count_training

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PLAIN_TYPES = (Tensor, nn.Parameter)
AUTOCAST = "autocast is on"


def objection_to_input(input: Any) -> str:
    """Why no kernel can take `input`, or ""."""
    if type(input) not in PLAIN_TYPES:
        return "the input is a tensor subclass"
    if input.is_nested or input.layout is not torch.strided:
        return "the input is nested or sparse"
    if objection := objection_to_device(input.device):
        return str(objection)
    if input.dtype not in DTYPES:
        return "the input is not bf16, fp16 or fp32"
    return "" if input.dim() else "the input has no dimensions"


def is_training(*tensors: Any) -> bool:
    """Whether one of `tensors` needs a gradient, or this may be a pass of gradient checkpointing.

    Its two passes must run the same kernels, or the gradients would belong to slightly other
    values. The reentrant form makes its first pass without gradients, in an autograd.Function.
    """
    if is_dynamo_compiling():
        return needs_gradient(*tensors)
    if not torch.is_grad_enabled():  # Unlike no_grad, a Function also turns forward mode off.
        return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    is_in_backward = torch._C._current_graph_task_id() >= 0
    saves_through_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return is_in_backward or saves_through_hooks or needs_gradient(*tensors)


def may_cache_products() -> bool:
    """Whether selective checkpointing is on, which forbids adding to a product in place."""
    if is_dynamo_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return any(
        type(mode).__module__ == "torch.utils.checkpoint"
        for mode in _get_current_dispatch_mode_stack()
    )


def is_autocast_away(input: Tensor) -> bool:
    """Whether autocast would convert `input` on its way into a product."""
    if not _is_any_autocast_enabled():
        return False
    device = input.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != input.dtype


def objection_to_training(module: nn.Module, *arguments: Any) -> str:
    """For a forward that serves only inference, and only in the dtype of its weights."""
    if is_training(*arguments, *(module.parameters() if torch.is_grad_enabled() else ())):
        return NEEDS_GRADIENT
    if torch.is_grad_enabled() and "_is_replica" in module.__dict__:  # It lists no parameters.
        return NEEDS_GRADIENT
    return AUTOCAST if _is_any_autocast_enabled() else ""


def guarded_by(
    objection_to_call: Callable[..., str] | None, *, trains: bool = True
) -> Callable[[Forward], Forward]:
    """Like `guarded`, with a further check that takes the forward's own arguments."""

    def decorate(ours: Forward) -> Forward:
        input_name = list(inspect.signature(ours).parameters)[1]

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            input: Any = args[0] if args else kwargs.get(input_name)
            objection = objection_to_context() or objection_to_input(input)
            if not objection and not trains:
                objection = objection_to_training(module, *args, *kwargs.values())
            if not objection and is_autocast_away(input) and input.dtype != torch.float32:
                objection = "autocast has another dtype than the input"
            if not objection and objection_to_call is not None:
                objection = objection_to_call(module, *args, **kwargs)
            if not admit(module, objection):
                return type(module).forward(module, *args, **kwargs)
            result = ours(module, *args, **kwargs)
            if torch.is_grad_enabled():
                count_training(module, result)
            return result

        # torch.compile allows each code object a few graphs, so every class gets a copy.
        forward.__code__ = forward.__code__.replace(co_name=ours.__name__)
        return functools.update_wrapper(forward, ours)

    return decorate


def guarded(ours: Forward) -> Forward:
    """Makes a forward give way to the stock one, and say why, when no kernel can serve a call.

    The forward's first parameter after the module is the tensor that it works on.
    """
    return guarded_by(None)(ours)


def inference_only(objection_to_call: Callable[..., str]) -> Callable[[Forward], Forward]:
    """Like `guarded_by`, but a call that needs a gradient or is under autocast runs stock code."""
    return guarded_by(objection_to_call, trains=False)
