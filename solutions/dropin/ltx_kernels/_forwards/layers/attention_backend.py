"""Our attention kernel as one of diffusers' attention backends."""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from ..._operators.attention import attention, merge_attention
from ..._operators.autograd import NEEDS_GRADIENT
from ..dispatch import is_training
from ..interception import own_mode, unsupported_context_reason
from .fused.backends import DISPATCH, OUR_BACKEND
from .fused.sdpa import attention_flops, unsupported_heads_reason, unsupported_scale_reason
from .fused.sdpa_mode import SdpaMode, our_sdpa


def register_attention_backend() -> str:
    """Adds our kernel to diffusers' attention backends, and returns its name: "ltx_kernels".

    `patch` needs no backend, except for ring parallelism: diffusers' default has no log-sum-exp.
    What our kernel cannot take runs the default backend, or in a ring cuDNN's.
    """
    dispatch = importlib.import_module(DISPATCH)
    names = dispatch.AttentionBackendName
    if OUR_BACKEND not in names._value2member_map_:
        # diffusers takes only the members of this enumeration, and offers no way to add one.
        member: Any = str.__new__(names, OUR_BACKEND)
        member._name_, member._value_ = OUR_BACKEND.upper(), OUR_BACKEND
        names._member_map_[member._name_] = names._value2member_map_[OUR_BACKEND] = member
        names._member_names_.append(member._name_)
    registry = dispatch._AttentionBackendRegistry
    registry.register(names(OUR_BACKEND), supports_context_parallel=True)(_backend)
    return OUR_BACKEND


def _backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    dispatch = sys.modules[DISPATCH]
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse)
    parallel = getattr(_parallel_config, "context_parallel_config", None)
    reason = unsupported_context_reason()
    if not return_lse and (parallel is None or parallel.ring_degree == 1):
        if reason:
            return dispatch._native_attention(*arguments, _parallel_config)
        with our_sdpa(None):
            return dispatch._native_attention(*arguments, _parallel_config)

    if attn_mask is not None or dropout_p or is_causal:
        reason = "a log-sum-exp is needed together with a mask or dropout"
    elif is_training(query, key, value):
        reason = NEEDS_GRADIENT
    reason = reason or unsupported_scale_reason(scale)
    if reason := reason or unsupported_heads_reason(query, key, value, None):
        _count(reason, query, key, value)
        return dispatch._native_cudnn_attention(*arguments, _parallel_config)
    if parallel is None:
        return _attend_with_lse(None, *arguments)
    if parallel.ulysses_degree == 1 < parallel.ring_degree and not parallel.ring_anything:
        output, lse = _attend_in_ring(query, key, value, scale, parallel)
        return (output, lse.transpose(1, 2)) if return_lse else output
    return dispatch._templated_context_parallel_attention(
        *arguments, forward_op=_attend_with_lse, backward_op=None, _parallel_config=_parallel_config
    )


def _attend_in_ring(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, parallel: Any
) -> tuple[Tensor, Tensor]:
    """diffusers' ring, with one kernel for each merge in place of its five passes in fp32."""
    collectives = importlib.import_module("torch.distributed._functional_collectives")
    group = parallel._ring_mesh.get_group()
    gathering = collectives.all_gather_tensor(torch.stack([key, value])[None], 0, group)
    output, lse = _attend(query, key, value, scale)  # While the others' keys arrive.
    gathered = collectives.wait_tensor(gathering)
    # With several merges, only the last may round.
    output = output.float() if parallel.ring_degree > 2 else output
    for rank, part in enumerate(gathered):
        if rank != parallel._ring_local_rank:
            output, lse = merge_attention(output, lse, *_attend(query, part[0], part[1], scale))
    return output.to(query.dtype), lse


def _attend_with_lse(
    _ctx: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: Tensor | None,
    _dropout_p: float,
    _is_causal: bool,
    scale: float | None,
    *_args: Any,
    **_kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """`_attend` as diffusers calls it. Its log-sum-exp is `[B, S, H]`."""
    output, lse = _attend(query, key, value, scale)
    return output, lse.transpose(1, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """One rank's queries with one part of the keys."""
    _count("", query, key, value)
    options = {}
    if isinstance(mode := own_mode(), SdpaMode) and mode.choice is not None:
        options = mode.choice.options(mode.owner, query, key, None, scale, is_trained=False)
    output, lse = attention(query, key, value, scale=scale, return_lse=True, **options)
    return output, lse


def _count(reason: str, query: Tensor, key: Tensor, value: Tensor) -> None:
    """diffusers does not tell a backend which module calls. A patched one has entered a mode."""
    if isinstance(mode := own_mode(), SdpaMode):
        mode.count(reason, attention_flops(query, key, value))
