"""Our forwards for the transformer of Sana."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ..._operators.activation import swiglu
from ..._operators.linear_attention import HEAD_SIZE, linear_attention
from ..deferred_norm import value_of
from ..dispatch import guarded, guarded_by
from ..layers.fused.attention import accepts_only_keywords, mask_of_heads, normalise, output_layers
from ..layers.fused.convolutions import convolve
from ..layers.fused.deferred import call_deferring, defer_layers, ends_in_linear
from ..layers.fused.image_norms import is_our_silu
from ..layers.fused.linears import Branch, queries_keys_values, resolve
from ..layers.fused.memory_format import counts_as_channels_last
from ..layers.fused.plain import unsupported_operands_reason
from ..layers.fused.sdpa import scaled_dot_product
from ..layers.fused.stream import (
    clip_if_fp16,
    gated_add,
    gated_add_and_norm,
    modulated_norm,
    table_modulations,
)
from ..replacement import Replacement

_MODULE = "diffusers.models.transformers.sana_transformer"
_PROCESSORS = "diffusers.models.attention_processor"
#: What linear attention adds to its denominator.
_EPS = 1e-15
_unsupported_keywords_reason = accepts_only_keywords("encoder_hidden_states")


def _unsupported_block_reason(block: Any) -> str:
    return "it has no cross-attention" if block._modules.get("attn2") is None else ""


@guarded
def _block(
    block: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    height: Any = None,
    width: Any = None,
) -> Tensor:
    batch = hidden_states.shape[0]
    shift, scale, gate, ff_shift, ff_scale, ff_gate = table_modulations(
        block.scale_shift_table, timestep.reshape(batch, 1, -1), batch
    )

    normed = modulated_norm(block, block.norm1, hidden_states, scale, shift)
    branch = call_deferring(block.attn1, normed.to(hidden_states.dtype))
    hidden = gated_add(block, hidden_states, branch, gate)
    branch = call_deferring(
        block.attn2,
        hidden,
        encoder_hidden_states=encoder_hidden_states,
        attention_mask=encoder_attention_mask,
    )
    hidden, deferred = gated_add_and_norm(
        block, hidden, branch, None, block.norm2, ff_scale, ff_shift
    )
    images = block.ff(torch.unflatten(value_of(deferred), 1, (height, width)).movedim(-1, 1))
    return gated_add(block, hidden, images.flatten(2).transpose(1, 2), ff_gate)


def _heads(attn: Any, hidden: Tensor, context: Tensor | None) -> list[Tensor]:
    """q, k and v as `[B, H, S, d]`. The norms span all heads."""
    query, key, value = queries_keys_values(attn, hidden, context)
    query = query if attn.norm_q is None else normalise(attn.norm_q, query)
    key = key if attn.norm_k is None else normalise(attn.norm_k, key)
    return [x.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for x in (query, key, value)]


@ends_in_linear
@guarded_by(_unsupported_keywords_reason)
def _linear_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Branch:
    """With no softmax, the keys and values shrink to one small matrix for each head."""
    query, key, value = _heads(attn, hidden_states, encoder_hidden_states)
    if (
        query.shape[-1] == HEAD_SIZE
        and query.dtype == hidden_states.dtype != torch.float32
        and query.shape[0] == key.shape[0]
        and 0 not in (*query.shape, *key.shape)
        and not (unsupported_operands_reason(query, key, value) or _is_any_autocast_enabled())
    ):
        rounded = linear_attention(*(x.transpose(1, 2) for x in (query, key, value)), _EPS)
    else:
        query, key = query.relu().float(), key.relu().float()
        # A column of ones makes the same two products compute the denominator too.
        sums = query @ (key.mT @ nn.functional.pad(value.float(), (0, 1), value=1.0))
        attended = (sums[..., :-1] / (sums[..., -1:] + _EPS)).transpose(1, 2)
        rounded = attended.to(hidden_states.dtype, memory_format=torch.contiguous_format)
    branch = defer_layers(output_layers(attn), rounded.flatten(2))
    return clip_if_fp16(resolve(branch)) if hidden_states.dtype == torch.float16 else branch


@ends_in_linear
@guarded_by(_unsupported_keywords_reason)
def _attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Branch:
    query, key, value = _heads(attn, hidden_states, encoder_hidden_states)
    attention_mask = mask_of_heads(attn, attention_mask, key.shape[0], key.shape[2])
    attended = scaled_dot_product(attn, query, key, value, attention_mask)
    return defer_layers(output_layers(attn), attended.transpose(1, 2).flatten(2).to(query.dtype))


def _unsupported_attention_reason(attn: Any) -> str:
    return "" if attn.rescale_output_factor == 1 else "it rescales its result"


def _unsupported_feed_forward_reason(module: Any) -> str:
    is_bare = module.norm_type is None and not module.residual_connection
    return "" if is_bare else "it has a norm or a skip connection, as in Sana's autoencoder"


def _unsupported_feed_forward_call_reason(module: Any, hidden_states: Tensor) -> str:
    is_last = hidden_states.dim() == 4 and counts_as_channels_last(hidden_states)
    return "" if is_last else "its caller must get the stock memory format"


@guarded_by(_unsupported_feed_forward_call_reason)
def _feed_forward(module: Any, hidden_states: Tensor) -> Any:
    hidden = module.nonlinearity(_convolve(module.conv_inverted, hidden_states))
    hidden = _convolve(module.conv_depth, hidden)
    if is_our_silu(module.nonlinearity):
        hidden = swiglu(hidden.movedim(1, -1), gate_half="second").movedim(-1, 1)
    else:
        value, gate = hidden.chunk(2, dim=1)
        hidden = value * module.nonlinearity(gate)
    return _convolve(module.conv_point, hidden)


def _convolve(conv: Any, images: Tensor) -> Any:
    return conv(images) if _is_any_autocast_enabled() else convolve(conv, images)


REPLACEMENTS = (
    Replacement(_MODULE, "SanaTransformerBlock", _block, _unsupported_block_reason),
    Replacement(_MODULE, "GLUMBConv", _feed_forward, _unsupported_feed_forward_reason),
    Replacement(
        _PROCESSORS, "Attention", _linear_attention, processors=("SanaLinearAttnProcessor2_0",)
    ),
    Replacement(
        _PROCESSORS,
        "Attention",
        _attention,
        _unsupported_attention_reason,
        processors=(f"{_MODULE}:SanaAttnProcessor2_0",),
    ),
)
