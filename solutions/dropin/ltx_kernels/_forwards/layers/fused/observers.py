"""Finds code that sees the tensors inside a module, and so must find them as they are in stock.

The hooks of diffusers and accelerate, and peft's layers, only move or multiply a tensor. Anyone
else's code may `view` it, keep it, or change it in place.
"""

import functools
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ...dispatch import is_training
from ...hooks import stored_forwards
from ...usage import USAGE

_LIBRARIES = ("torch.nn.", "diffusers.", "accelerate.", "peft.")
OBSERVED = "a hook or other code inside it must see the stock memory format"


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` runs such code, in itself or in a module within it."""
    return runs_other_code(module) or has_observers_within(module)


def has_observers_within(module: nn.Module) -> bool:
    """Like `is_observed`, but leaves out what wraps the forward of `module` itself."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    # These hold most of a UNet's modules, and work on tokens as the stock ones do.
    return holds_other_code(module, skipped_class="BasicTransformerBlock")


def holds_other_code(module: nn.Module, skipped_class: str = "") -> bool:
    """Whether a module within it runs such code. It does not look into one of `skipped_class`."""
    for child in module._modules.values():
        if child is not None and (
            runs_other_code(child)
            or (type(child).__name__ != skipped_class and holds_other_code(child, skipped_class))
        ):
            return True
    return False


def holds_costly_other_code(block: nn.Module) -> bool:
    """Like `holds_other_code`, but in inference it leaves out a hook on an attention module itself.

    A fused block then still gains, since that module has a plan beneath its hook.
    """
    if torch.is_grad_enabled() or is_training():
        return holds_other_code(block)
    for child in block._modules.values():
        if child is not None:
            is_attention = "processor" in child.__dict__ or "processor" in child._modules
            test = has_other_processor if is_attention else runs_other_code
            if test(child) or holds_other_code(child):
                return True
    return False


def has_other_processor(module: Any) -> bool:
    return "processor" in module.__dict__ and not _is_from_library(type(module.processor))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_from_library(kind: type) -> bool:
    """Whether the code of a class of modules, processors or hooks is from one of _LIBRARIES."""
    code = getattr(kind, "forward", kind)
    return code.__module__.startswith(_LIBRARIES) and not hasattr(code, "__wrapped__")


def runs_other_code(module: Any) -> bool:
    """Like `is_observed`, but leaves out the modules within it."""
    if module._forward_hooks or module._forward_pre_hooks or has_other_processor(module):
        return True
    # Quantisers bring Linears of their own.
    if not _is_from_library(type(module)) and not isinstance(module, nn.Linear):
        return True
    return "forward" in module.__dict__ and not (
        _is_own(module, module.forward) or _has_only_known_hooks(module)
    )


def _is_own(module: Any, forward: object) -> bool:
    usage = getattr(module, USAGE) if USAGE in module.__dict__ else None
    own = type(module).forward if usage is None else usage.forward
    return isinstance(forward, MethodType) and forward.__func__ is own


def _has_only_known_hooks(module: Any) -> bool:
    registry, hook = getattr(module, "_diffusers_hook", None), getattr(module, "_hf_hook", None)
    hooks = [] if registry is None else list(registry.hooks.values())
    hooks += [] if hook is None else getattr(hook, "hooks", [hook])
    forwards = [getattr(holder, name, None) for holder, name in stored_forwards(module)]
    return (
        bool(hooks)
        and all(_is_from_library(type(each)) for each in hooks)
        and all(x is None or type(x) is functools.partial or _is_own(module, x) for x in forwards)
    )
