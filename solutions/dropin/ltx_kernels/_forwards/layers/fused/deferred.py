"""Lets a branch leave its last Linear to the add that follows, which then becomes an epilogue,
and lets a norm wait for the Linears that read it.

Either is deferred only between two of our own forwards, and only if nothing could observe it.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ...deferred_norm import call_with_values, value_of
from ...dispatch import AUTOCAST, dispatch_call
from ...replacement import Forward, with_own_code
from ...usage import USAGE
from .linears import Branch, defer, resolve, run_linear
from .plain import is_idle_dropout, is_ours


def defer_layers(layers: Sequence[Any], input: Tensor) -> Branch:
    """Stands for a Linear and the dropouts after it, such as an attention's `to_out`."""
    linear, *others = layers
    if all(map(is_idle_dropout, others)):
        return defer(linear, input)
    output = run_linear(linear, input)
    for layer in others:
        output = layer(output)
    return output


def ends_in_linear(deferring: Forward) -> Forward:
    """For a guarded forward that returns a Branch, or a tuple of them. Callers get tensors."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = deferring(module, *args, **kwargs)
        return tuple(map(resolve, result)) if type(result) is tuple else resolve(result)

    return _in_front_of(deferring, forward)


def starts_with_linear(ours: Forward) -> Forward:
    """For a guarded forward that only hands its inputs to Linears, and so takes a DeferredNorm."""
    vars(ours).update(deferring=ours, takes_norms=True)
    return ours


def ends_in_norm(deferring: Forward) -> Forward:
    """For a guarded forward whose first result may be a DeferredNorm, and under autocast is rounded
    where the stock one is fp32. Only our own forwards get that, since they hand it to a Linear."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_any_autocast_enabled() and not dispatch_call(module, AUTOCAST):
            return type(module).forward(module, *args, **kwargs)
        result = deferring(module, *args, **kwargs)
        return tuple(map(value_of, result)) if type(result) is tuple else value_of(result)

    return _in_front_of(deferring, forward)


def _in_front_of(deferring: Forward, forward: Forward) -> Forward:
    vars(with_own_code(forward, deferring))["deferring"] = deferring
    return forward


def call_deferring(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `module` on arguments that may be deferred, as may its result be.

    A module that is compiled on its own gets and gives tensors.
    """
    if is_ours(module) and module._compiled_call_impl is None:
        deferring = getattr(module, USAGE).forward.deferring
        if hasattr(deferring, "takes_norms"):
            return deferring(module, *args, **kwargs)
        if deferring is not None:
            return call_with_values(deferring, (module, *args), kwargs)
    return call_with_values(module, args, kwargs)
