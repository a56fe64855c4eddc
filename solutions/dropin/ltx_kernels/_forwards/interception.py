"""Notices code that intercepts or records the functions of torch whose work our kernels do."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch._C import _get_tracing_state, _len_torch_function_stack
from torch._C._dynamo.guards import dict_version
from torch.compiler import is_dynamo_compiling
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode_temporarily,
)
from torch.utils._device import DeviceContext

from .._operators.autograd import NEEDS_GRADIENT, is_transformed
from .replacement import Forward, with_own_code

# What the stock forwards call, and ours may not. Replacing attention costs only attention's kernel.
_IN_FUNCTIONAL = (
    *("linear", "conv2d", "conv3d", "layer_norm", "group_norm", "rms_norm", "normalize"),
    *("silu", "gelu", "dropout", "interpolate", "pad", "relu"),
)
_IN_TORCH = (
    *("layer_norm", "group_norm", "rms_norm", "rsqrt", "cat", "concatenate", "stack", "chunk"),
    *(
        "split",
        "where",
        "view_as_complex",
        "view_as_real",
        "outer",
        "matmul",
        "sigmoid",
        "tanh",
        "pow",
    ),
)
WATCHED = (*((F, name) for name in _IN_FUNCTIONAL), *((torch, name) for name in _IN_TORCH))


def _is_torchs(owner: ModuleType, name: str) -> bool:
    """Asks the function itself, since it may have been replaced before this package was loaded."""
    function = getattr(owner, name)
    if inspect.isfunction(function):  # Unlike `__module__`, functools.wraps does not copy these.
        home = function.__globals__.get("__name__", "")
        return function.__code__.co_name == name and home.startswith("torch.")
    return inspect.isbuiltin(function) and function.__name__ == name


_ORIGINALS = tuple(getattr(*each) if _is_torchs(*each) else None for each in WATCHED)
_FUNCTIONAL_NAMES, _TORCH_NAMES = vars(F), vars(torch)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unsupported_functions_reason() -> str:
    for owner, name in WATCHED:
        if not _is_torchs(owner, name):
            return f"other code has replaced {owner.__name__}.{name}"
    return ""


@functools.lru_cache(maxsize=1)
def _reason_at(*_versions: int) -> str:
    """The answer holds until one of the two dicts is written to, which changes its version."""
    return str(_unsupported_functions_reason())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Where torch 2.10 traces this question, it always says yes. So it is run instead."""
    return torch.compiler.is_exporting()


class OwnMode(TorchFunctionMode):
    """A mode by which we intercept a function ourselves. Our forwards need not honour it."""


class RecordingMode(TorchFunctionMode):
    """A mode by which we record our own forwards, which must then do just what they always do."""


_OURS = (OwnMode, RecordingMode)


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode is active, besides ours and the one that sets the device."""
    modes = _get_current_function_mode_stack()
    return any(type(x) is not DeviceContext and not isinstance(x, _OURS) for x in modes)


def own_mode() -> OwnMode | None:
    """The innermost mode, if it is ours."""
    mode = _get_current_function_mode_stack()[-1] if _len_torch_function_stack() else None
    return mode if isinstance(mode, OwnMode) else None


def outside_own_mode(ours: Forward) -> Forward:
    """For a layer of attention modules. Our mode would make each of its checks a call of Python."""

    def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not own_mode():
            return ours(module, *args, **kwargs)
        with _pop_mode_temporarily():
            return ours(module, *args, **kwargs)

    return with_own_code(forward, ours)


def unsupported_context_reason() -> str:
    """Why no patched module may run our forward just now, or ""."""
    if is_transformed():
        return NEEDS_GRADIENT
    if _len_torch_function_stack() and has_function_mode():
        return "a TorchFunctionMode intercepts torch's functions"
    if is_dynamo_compiling():
        if _is_exporting():
            return "the model is being exported"
        # torch.compile guards on each of these comparisons.
        pairs = zip(WATCHED, _ORIGINALS, strict=True)
        is_unchanged = all(getattr(*place) is original for place, original in pairs)
        return "" if is_unchanged else str(_unsupported_functions_reason())
    if _get_tracing_state() is not None:
        return "the model is being exported"
    return _reason_at(dict_version(_FUNCTIONAL_NAMES), dict_version(_TORCH_NAMES))
