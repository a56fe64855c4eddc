"""Replaces and restores the forwards of a model or a pipeline, each at the best tier that fits."""

import inspect
import os
import re
from functools import cache, partial

import torch
from torch import nn

from .._forwards import layers, models
from .._forwards.attention_choice import choice_of
from .._forwards.layers import text_encoders
from .._forwards.layers.any_attention import is_attention_block
from .._forwards.layers.rms_norm import is_diffusers_rms_norm
from .._forwards.replacement import Forward, Replacement
from .._forwards.usage import USAGE, Guard, Usage
from .._operators.attention import Precision, check_precision, check_sparsity
from . import choosing_attention, forward_chain
from .advice import warn_if_little_is_gained
from .binding import add_copiers, release, wrapped_as_stock
from .block_fallback import bypassed_in_fallback, with_block_fallback
from .components import DENOISERS, Census, denoisers_of, is_unet, named_modules
from .graphs import installing
from .guards import guard_on_forward, make_guards, unsupported_module_reason
from .model_fallback import with_model_fallback
from .plans.planner import planned
from .plans.stock_blocks import wrapped_stock_forward
from .recomputation.passes import with_linked_passes
from .report import PatchReport
from .stock_layers import STOCK_IN_TRAINING

REPLACEMENTS = (*layers.REPLACEMENTS, *models.REPLACEMENTS)
# Classes that a user would expect to be patched, so that the report must account for them.
_LOOKALIKE = re.compile(
    r"rms_?norm|(LayerNorm|GroupNorm|TransformerBlock|MultiheadAttention|(?-i:Conv1D))$",
    re.IGNORECASE,
)
_CUSTOMISED = "its forward has been customised"


def patch(
    pipe_or_model: object,
    *,
    cuda_graphs: bool = False,
    attention: Precision | None = None,
    sparsity: float | None = None,
) -> PatchReport:
    """Makes a pipeline or a model run our kernels, in place.

    In any model, these are its large Linears, attention, norms and activations. The blocks of the
    families that we know are fused across their layers. Transformers also train on the kernels.

    Classes, parameters and hooks stay as they are. A call that the kernels cannot serve runs the
    stock code. Patching twice is harmless. With LTX_KERNELS_DISABLE=1, nothing is changed.
    It warns if the machine or the release of diffusers leaves little to gain.

    With `cuda_graphs`, the pipeline's denoiser and ControlNet, or the model given, is also replayed
    as a CUDA graph whenever that gives the same result. This lasts until `unpatch`.

    The other two options change results, in the long attention of those same models. They last
    until `unpatch`, or until they are given as "16bit" and 0. With `attention="int8"`, it runs in 8
    bits. With `sparsity`, it skips blocks that together hold that share of its mass.
    """
    modules = dict(named_modules(pipe_or_model))
    check_attention(pipe_or_model, attention, sparsity)
    if is_disabled():
        return PatchReport(disabled=True)

    report = PatchReport(Census(pipe_or_model, modules.values()))
    covering: dict[type, list[Replacement]] = {}
    too_short: set[nn.Module] = set()
    for path, module in modules.items():
        if module not in too_short and (reason := text_encoders.too_short_reason(module)):
            report.left[path] = reason
            too_short.update(x for x in module.modules() if not text_encoders.saves_launches(x))
        if module in too_short:
            _restore(module)
            continue
        if type(module) not in covering:
            covering[type(module)] = [each for each in REPLACEMENTS if each.covers(module)]
        replacement = max(covering[type(module)], key=partial(_match, module), default=None)
        label, reason = _replace(module, replacement)
        if reason:
            report.left[path] = reason
        if usage := vars(module).get(USAGE):
            report._add(path, label, usage)
    for model in denoisers_of(pipe_or_model).values():
        choosing_attention.choose(model, attention, sparsity)
        if choice_of(model) is None:
            release(model)
        else:
            add_copiers(model)
    if cuda_graphs:
        report.graphs, not_replayed = installing.install(pipe_or_model)
        report.left |= not_replayed
    warn_if_little_is_gained(report, list(modules.values()))
    return report


def unpatch(pipe_or_model: object) -> None:
    """Restores the stock forwards. Hooks stay, whether they came before or after `patch`."""
    for _, module in named_modules(pipe_or_model):
        installing.remove(module)
        choosing_attention.remove(vars(module))
        _restore(module)
        release(module)


def check_attention(pipe_or_model: object, attention: object, sparsity: object) -> None:
    if attention is not None:
        check_precision(attention)
    if sparsity is not None:
        check_sparsity(sparsity)
    if (attention == "int8" or sparsity) and not denoisers_of(pipe_or_model):
        raise ValueError(
            "ltx_kernels: attention and sparsity are for a denoiser, "
            f"but this pipeline has no {' or '.join(DENOISERS)}"
        )


def is_disabled() -> bool:
    return os.environ.get("LTX_KERNELS_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def _restore(module: nn.Module) -> None:
    usage = vars(module).pop(USAGE, None)
    if usage is not None:
        forward_chain.remove(module, usage.forward)
        if usage.planner is not None:
            usage.planner.forget()


def _match(module: nn.Module, replacement: Replacement) -> tuple[bool, bool]:
    """Ranks the replacements that cover `module`: its own class's, then its processor's."""
    return type(module).__name__ == replacement.class_name, replacement.suits_processor_of(module)


def _replace(module: nn.Module, replacement: Replacement | None) -> tuple[str | None, str]:
    """Returns what the report calls `module`, and why it has not got `replacement`, or ""."""
    if isinstance(module, torch.jit.ScriptModule):  # Its class has no forward to read.
        return None, ""
    recognised = next((each for each in layers.RECOGNISED if each.recognises(module)), None)
    reason = "" if replacement is None else unsupported_module_reason(replacement, module)
    if replacement is not None and not reason:
        forward = _fused_forward(module, replacement)
        guards = make_guards(replacement, type(module))
        fallback = None if recognised is None else recognised.forward
        is_installed = _install(module, forward, guards, True, fallback)
        return replacement.label, "" if is_installed else _CUSTOMISED
    if recognised is not None:
        guards = guard_on_forward(type(module))
        forward = recognised.forward
        if not isinstance(module, STOCK_IN_TRAINING):
            forward = with_linked_passes(forward)
        if recognised.in_fallback is not None:
            forward = bypassed_in_fallback(forward)
        is_installed = _install(module, forward, guards, recognised.is_pure, recognised.in_fallback)
        return recognised.label, reason if is_installed or not recognised.label else _CUSTOMISED
    if stock := wrapped_stock_forward(module):
        forward = bypassed_in_fallback(with_linked_passes(stock))
        _install(module, forward, guard_on_forward(type(module)), False, None)
    else:
        _restore(module)  # An earlier `patch` may have found it unchanged.
    if not reason and _LOOKALIKE.search(name := type(module).__name__):
        reason = f"{name} is not a class that we replace"
    return None, reason


def _fused_forward(module: nn.Module, replacement: Replacement) -> Forward:
    """With all that decides whether it runs, from the innermost outwards."""
    forward = replacement.forward
    if replacement.falls_back_if_small:
        forward = with_block_fallback(forward)
    elif is_attention_block(module):
        forward = with_block_fallback(forward, gains_in_training=True)
    if is_unet(module):
        forward = with_model_fallback(forward)
    if module._modules and not _changes_a_cache(type(module).forward):
        forward = planned(forward, is_fused=True)
    forward = with_linked_passes(forward)
    return forward if is_diffusers_rms_norm(module) else bypassed_in_fallback(forward)


@cache
def _changes_a_cache(stock: Forward) -> bool:
    """The blocks of the causal VAEs do on every call, which no plan would repeat."""
    return "feat_cache" in inspect.signature(stock).parameters


def _install(
    module: nn.Module, ours: Forward, guards: Guard, is_pure: bool, fallback: Forward | None
) -> bool:
    usage, forward = vars(module).get(USAGE), wrapped_as_stock(ours, type(module).forward)
    if usage is not None and usage.forward is not forward:  # It has a new processor, say.
        _restore(module)
        usage = None
    if usage is not None:
        usage.decisions.clear()
        if usage.planner is not None:
            usage.planner.resume()
    is_installed = forward_chain.install(module, forward)
    if usage is None and is_installed:
        vars(module)[USAGE] = Usage(forward, guards, is_pure, fallback)
    return is_installed or usage is not None
