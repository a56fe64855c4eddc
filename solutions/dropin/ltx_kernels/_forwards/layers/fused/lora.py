"""Reads peft's LoRA Linears, and turns any number of adapters into one low-rank product.

peft computes `base(x) + B(A(x)) * scaling` step by step, for each adapter. The GEMMs with A and B
are tiny, so the time goes into moving full-size tensors: B's result is written, scaled and added.
Here one GEMM with every A gives a narrow matrix, which our GEMM multiplies by B as one more k-tile.

Nothing is kept from call to call, so adapters can be swapped, rescaled and trained at any time.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._operators.linear import scaled_linear
from ...._operators.quantise import Codes, quantise
from ...dispatch import may_cache_matmuls
from ...mirroring import unsupported_function_reason
from .plain import (
    is_idle_dropout,
    is_plain,
    only_runs_own_forward,
    unsupported_operands_reason,
    weight_and_bias,
)

PEFT_LORA = "peft.tuners.lora.layer"
MIRRORED = f"{PEFT_LORA}:Linear.forward"
#: TMA needs rows of whole 16-byte vectors.
_RANK_MULTIPLE = 8
_is_mirrored: dict[object, bool] = {}


class Adapter(NamedTuple):
    """It adds `scaling * (x @ torch.cat(downs).T) @ up.T` to its layer's result."""

    downs: Sequence[Tensor]
    up: Tensor
    scaling: float


def is_known_lora(layer: Any) -> bool:
    """Whether `layer` is peft's LoRA Linear, of a release whose forward we mirror."""
    if type(layer) is not getattr(sys.modules.get(PEFT_LORA), "Linear", None):
        return False
    forward = type(layer).forward
    if forward not in _is_mirrored:
        _is_mirrored[forward] = not unsupported_function_reason(MIRRORED)
    return _is_mirrored[forward]


def is_plain_lora(layer: Any) -> bool:
    """Whether calling `layer` would run nothing but such a forward."""
    # torch.compile fuses the scaling and the add itself.
    if torch.compiler.is_compiling() or not is_known_lora(layer):
        return False
    return only_runs_own_forward(layer)


def read_adapters(layer: Any, input: Tensor) -> list[Adapter] | None:
    """Like `read_any_adapters`, but None too if our GEMMs cannot take their matrices."""
    if not (adapters := read_any_adapters(layer)):
        return adapters
    # An fp32 adapter is rounded as autocast would round it. fp16 may lack the range for that.
    fp32 = input.dtype == torch.bfloat16 or torch.is_autocast_enabled(input.device.type)
    matrices = [x for each in adapters for x in (*each.downs, each.up)]
    reason = unsupported_operands_reason(input, *matrices, fp32=fp32, differentiable=True)
    return None if reason or may_cache_matmuls() else adapters


def read_any_adapters(layer: Any) -> list[Adapter] | None:
    """What a known LoRA `layer` adds to its base layer's result; or None if peft must add it."""
    if layer.disable_adapters:
        return None if layer.merged else []  # peft's forward takes a merged adapter out again.
    if layer.merged:
        return []
    children = layer._modules  # Module.__getattr__ would cost a microsecond for each.
    downs, ups = children["lora_A"]._modules, children["lora_B"]._modules
    adapters = []
    for name in layer.active_adapters:
        if name not in downs:
            continue
        if not (
            name not in layer.lora_variant  # Such as DoRA.
            and is_plain(downs[name], nn.Linear)
            and is_plain(ups[name], nn.Linear)
            and _does_nothing(children["lora_dropout"]._modules[name])
            and isinstance(layer.scaling[name], int | float)
        ):
            return None
        (down, down_bias), (up, up_bias) = weight_and_bias(downs[name]), weight_and_bias(ups[name])
        if down_bias is not None or up_bias is not None:
            return None
        adapters.append(Adapter([down], up, layer.scaling[name]))
    return adapters


def combined(adapters: Sequence[Adapter], dtype: torch.dtype, *, for_kernel: bool) -> Adapter:
    """One adapter that adds what all of `adapters` add. Its `up` has `dtype`."""
    # The largest scaling stays a number, so that it cannot push an fp16 `up` out of range.
    scaling = max((each.scaling for each in adapters), key=abs)
    downs = [down for each in adapters for down in each.downs]
    ups = [x.up if x.scaling == scaling else x.up * (x.scaling / scaling) for x in adapters]
    if for_kernel and (missing := -sum(up.shape[1] for up in ups) % _RANK_MULTIPLE):
        downs.append(downs[0].new_zeros(missing, downs[0].shape[1]))
        ups.append(ups[0].new_zeros(ups[0].shape[0], missing))
    return Adapter(downs, _joined(ups, 1, dtype), scaling)


def stacked_downs(adapters: Sequence[Adapter], dtype: torch.dtype) -> Tensor:
    """Layers with one input share one pass over it, by this matrix."""
    return _joined([down for each in adapters for down in each.downs], 0, dtype)


def project_down(adapters: Sequence[Adapter], input: Tensor, tail: Tensor | None) -> list[Tensor]:
    """Each adapter's narrow matrix for `input` and `tail` joined, times its scaling."""
    downs, width = stacked_downs(adapters, input.dtype).t(), input.shape[-1]
    rows, shared = input.reshape(-1, width), _shared_scaling(adapters)
    if tail is None:
        narrow = torch.mm(rows, downs) if shared == 1 else matmul(rows, downs, shared)
    else:
        narrow = matmul(rows, downs[:width], shared)
        narrow.addmm_(tail.reshape(-1, tail.shape[-1]), downs[width:], alpha=shared)
    return _parts(narrow.view(*input.shape[:-1], downs.shape[1]), adapters, shared)


def project_codes_down(
    adapters: Sequence[Adapter],
    input: Codes,
    recipe: tuple[Tensor | None, int, str],
    dtype: torch.dtype,
) -> list[Tensor]:
    """Like `project_down`, for the codes that `recipe` has made of an input.

    They are half the bytes, and may be all there is. The matrices are quantised as a weight is, so
    an adapter's share of the result has the same relative error as the rest.
    """
    (smoothing, group, format), shared = recipe, _shared_scaling(adapters)
    inverse = None if smoothing is None else smoothing.view(torch.float32).reciprocal()
    downs = quantise(stacked_downs(adapters, dtype), None, inverse, group, format)
    if shared != 1:
        downs.scales.mul_(shared)
    return _parts(scaled_linear(input, downs, None, dtype), adapters, shared)


def _shared_scaling(adapters: Sequence[Adapter]) -> float:
    return adapters[0].scaling if len({each.scaling for each in adapters}) == 1 else 1


def _parts(narrow: Tensor, adapters: Sequence[Adapter], shared: float) -> list[Tensor]:
    """Each adapter's columns of `narrow`, which has been multiplied by `shared`."""
    parts = narrow.split_with_sizes([each.up.shape[1] for each in adapters], dim=-1)
    pairs = zip(parts, adapters, strict=True)
    return [x if each.scaling == shared else x.mul_(each.scaling) for x, each in pairs]


def matmul(first: Tensor, second: Tensor, factor: float = 1.0, bias: Any = None) -> Tensor:
    """Returns `factor * first @ second + bias` from one kernel.

    Without a bias it is in their dtype, even if the backward pass runs under another autocast.
    """
    if bias is not None:
        return torch.addmm(bias, first, second, alpha=factor)
    result = first.new_empty(first.shape[0], second.shape[1])
    return result.addmm_(first, second, beta=0, alpha=factor)


def _joined(matrices: list[Tensor], dim: int, dtype: torch.dtype) -> Tensor:
    matrices = [x if x.dtype == dtype else x.to(dtype) for x in matrices]
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices, dim)


def _does_nothing(dropout: Any) -> bool:
    return is_plain(dropout, nn.Identity) or is_idle_dropout(dropout)
