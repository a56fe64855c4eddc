"""Gives the operators their gradients, and keeps autograd truthful where there are none."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd
from torch.autograd import forward_ad

Operator = Callable[..., Any]
#: Why a call runs the stock code, for the report.
NEEDS_GRADIENT = "a gradient is needed"


class _OneStepRecorder(threading.local):
    #: While a tape is recorded: takes a function, its arguments and its keywords, and calls it.
    record: Operator | None = None


one_step_recorder = _OneStepRecorder()


def as_one_step(function: Operator, *arguments: Any) -> Any:
    """Calls `function`. torch's modes see only the calls within an autograd Function, but a tape
    must repeat the Function itself."""
    if torch.compiler.is_compiling() or one_step_recorder.record is None:
        return function(*arguments)
    return one_step_recorder.record(function, arguments, {})


def is_transformed() -> bool:
    """Whether forward-mode autograd or a `torch.func` transform is active. No kernel serves those.

    Their tangents, and gradients beneath a vmap, do not show in `requires_grad`.
    """
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    """Whether autograd may want a derivative of an operation on `tensors`."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return is_transformed()


def missing_gradient_error(function: str) -> RuntimeError:
    """What `function` raises if `needs_gradient` is true of a tensor that it has none for."""
    return RuntimeError(
        f"ltx_kernels.{function} computes no gradient, but an argument requires one or "
        "forward-mode autograd or a torch.func transform is active. Call it under "
        "torch.no_grad(), or use ltx_kernels.patch, which runs the stock code in these cases."
    )


def refuse_gradient_with_out(function: str, *tensors: torch.Tensor | None) -> None:
    """Raises if `function`, which is about to write to a given tensor, would need a gradient."""
    if needs_gradient(*tensors):
        raise RuntimeError(
            f"ltx_kernels.{function} computes no gradient when it writes to a tensor that it is "
            "given, but autograd needs one. Let it return new tensors, or call it under "
            "torch.no_grad()."
        )


def differentiable(operator: Any, backward: Operator, setup_context: Operator) -> Operator:
    """Registers the gradient of `operator`, as `torch.library.register_autograd` does.

    Returns a function to call in its place, with all of the operator's arguments. It goes round the
    layer that torch has just registered, which costs a tenth of a millisecond with many arguments.
    """
    torch.library.register_autograd(operator, backward, setup_context=setup_context)
    name = operator.name().partition("::")[2]

    def below_autograd(*arguments: Any) -> Any:
        with _AutoDispatchBelowAutograd():
            return operator(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = below_autograd(*arguments)
        setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"ltx_kernels_{name}_", (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if is_transformed():
            raise RuntimeError(
                f"ltx_kernels.{name} computes no gradient for forward-mode autograd or under a "
                "torch.func transform. ltx_kernels.patch runs the stock code in these cases."
            )
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if torch.is_grad_enabled() and needs_gradient(*arguments):
            return as_one_step(function.apply, *arguments)
        return as_one_step(below_autograd, *arguments)

    return call


def backward_operator(operator: Any, formula: Operator) -> Operator:
    """A function to call in place of `operator`, which computes a gradient and has none of its own.

    For a backward pass that is itself differentiated or batched, it calls `formula` instead.
    """

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if torch.is_grad_enabled() or is_transformed():  # The first means create_graph=True.
            return formula(*arguments)
        with _AutoDispatchBelowAutograd():
            return operator(*arguments)

    return call


def save_for_backward(ctx: Any, *tensors: torch.Tensor | None) -> None:
    """Copies any that was made in inference mode, such as a prompt's embedding.

    torch refuses to save those, and the stock code may get by because it saves other tensors.
    """
    ctx.save_for_backward(*[x if x is None or not x.is_inference() else x.clone() for x in tensors])


def mark_written(*tensors: torch.Tensor) -> None:
    """Makes a backward pass that saved one of `tensors` fail, not use the overwritten values."""
    if not torch.compiler.is_compiling():  # A compiled graph does this for its own inputs.
        torch.autograd.graph.increment_version(tensors)
