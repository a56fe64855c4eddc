"""Dispatches each call to our forward or to the stock one.

Here and in every forward, a function named `unsupported_..._reason` returns why our kernels cannot
serve a call, or "" if they can. The report counts the calls that fell back, by reason.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _get_tracing_state, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._operators.autograd import NEEDS_GRADIENT, needs_gradient
from .._operators.library import unsupported_device_reason
from . import thresholds
from .deferred_norm import call_with_values, stand_in
from .interception import outside_own_mode, unsupported_context_reason
from .replacement import Forward, with_own_code
from .usage import CALLS, USAGE, count, count_call, count_training

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PLAIN_TYPES = (Tensor, nn.Parameter)
AUTOCAST = "autocast is on"
_TRACES_STATIC_LOOKUP = torch.__version__ >= "2.16"


def unsupported_input_reason(input: Any) -> str:
    """Why no kernel can take `input`, or ""."""
    if type(input) not in PLAIN_TYPES:
        return "the input is a tensor subclass"
    if input.is_nested or input.layout is not torch.strided:
        return "the input is nested or sparse"
    if reason := unsupported_device_reason(input.device):
        return str(reason)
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


def may_cache_matmuls() -> bool:
    """Whether selective checkpointing is on, which forbids adding to a matmul's result in place."""
    if is_dynamo_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return any(
        type(mode).__module__ == "torch.utils.checkpoint"
        for mode in _get_current_dispatch_mode_stack()
    )


def is_autocast_away(input: Tensor) -> bool:
    """Whether autocast would convert `input` on its way into a matmul."""
    if not _is_any_autocast_enabled():
        return False
    device = input.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != input.dtype


def unsupported_training_reason(module: nn.Module, *arguments: Any) -> str:
    """For a forward that serves only inference, and only in the dtype of its weights."""
    if is_training(*arguments) or (torch.is_grad_enabled() and _may_be_trained(module)):
        return NEEDS_GRADIENT
    return AUTOCAST if _is_any_autocast_enabled() else ""


def _may_be_trained(module: nn.Module) -> bool:
    """A replica of nn.DataParallel lists no parameters."""
    return "_is_replica" in module.__dict__ or any(x.requires_grad for x in module.parameters())


def dispatch_call(module: nn.Module, reason: str) -> bool:
    """Whether this call goes to our kernel, given its unsupported reason or "". Counts the call."""
    usage = getattr(module, USAGE, None)
    if usage is None:  # Unpatched, but a wrapper that we do not know still holds our forward.
        return False
    reason = usage.guards.unsupported_reason(module) or reason
    count_call(module, reason)
    return not reason


def dispatch_step(module: nn.Module, reason: str) -> bool:
    """Like `dispatch_call`, for one step of a call that has already been counted as ours."""
    return not reason or dispatch_call(module, reason)


def stock_forward(module: nn.Module) -> Forward:
    """`type(module).forward`. Recent releases of torch.compile cannot call that if the class is
    marked `allow_in_graph`, as diffusers' attention and blocks are."""
    forward: Forward = type(module).forward
    if not is_dynamo_compiling():
        return forward
    usage = getattr(module, USAGE, None)
    if usage is not None and forward is usage.guards.stock_forward:
        forward = usage.guards.stock_forward
    elif _TRACES_STATIC_LOOKUP:
        forward = inspect.getattr_static(type(module), "forward")
    return forward


def next_tier(module: nn.Module) -> Forward:
    """For a call that our forward cannot serve: the layer tier's forward, or the stock one."""
    usage = getattr(module, USAGE, None)
    forward: Forward = (usage and usage.fallback) or stock_forward(module)
    return forward


def guarded_by(
    unsupported_call_reason: Callable[..., str] | None, *, trains: bool = True
) -> Callable[[Forward], Forward]:
    """Like `guarded`, with a further check that takes the forward's own arguments."""

    def decorate(ours: Forward) -> Forward:
        input_name = list(inspect.signature(ours).parameters)[1]

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            input = stand_in(args[0] if args else kwargs.get(input_name))
            reason = unsupported_context_reason() or unsupported_input_reason(input)
            if not reason and not trains:
                reason = unsupported_training_reason(module, *args, *kwargs.values())
            if not reason and is_autocast_away(input) and input.dtype != torch.float32:
                reason = "autocast has another dtype than the input"
            if not reason and unsupported_call_reason is not None:
                reason = unsupported_call_reason(module, *args, **kwargs)
            if not dispatch_call(module, reason):
                return call_with_values(next_tier(module), (module, *args), kwargs)
            result = ours(module, *args, **kwargs)
            if torch.is_grad_enabled():
                count_training(module, result)
            return result

        return with_own_code(forward, ours)

    return decorate


def guarded(ours: Forward) -> Forward:
    """Makes a forward fall back to the stock one, and say why, when no kernel can serve a call.

    The forward's first parameter after the module is the tensor that it works on.
    """
    return guarded_by(None)(ours)


def inference_only(unsupported_call_reason: Callable[..., str]) -> Callable[[Forward], Forward]:
    """Like `guarded_by`, but a call that needs a gradient or is under autocast runs stock code."""
    return guarded_by(unsupported_call_reason, trains=False)


def unless_compiled(ours: Forward) -> Forward:
    """For a lone norm or activation. torch.compile can fuse the stock one with its neighbours."""
    ours = outside_own_mode(ours)

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call_with_values(stock_forward(module), (module, *args), kwargs)
        return ours(module, *args, **kwargs)

    return with_own_code(forward, ours)


def unless_small(ours: Forward) -> Forward:
    """Likewise, for one that is one kernel in torch too, and so wins only on the GPU."""
    ours = unless_compiled(ours)

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (
            not is_dynamo_compiling()
            and _get_tracing_state() is None
            and args
            and type(args[0]) is Tensor
            and args[0].numel() < thresholds.MIN_LONE_ELEMENTS
        ):
            count(module, CALLS, thresholds.TOO_SMALL)
            return type(module).forward(module, *args, **kwargs)
        return ours(module, *args, **kwargs)

    return with_own_code(forward, ours)
