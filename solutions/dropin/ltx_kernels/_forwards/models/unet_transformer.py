"""Our forwards for the transformers inside a UNet, whose tokens are pixels."""

import sys
from typing import Any

from torch import Tensor

from ..deferred_norm import value_of
from ..dispatch import dispatch_call, guarded_by
from ..layers.fused.convolutions import convolve, convolve_unbiased
from ..layers.fused.deferred import call_deferring
from ..layers.fused.image_norms import group_norm_and_activation
from ..layers.fused.images import add_skip, channels_last, to_images, to_tokens
from ..layers.fused.linears import resolve
from ..layers.fused.memory_format import Scope, channels_last_inside, has_channels_last_weight
from ..layers.fused.plain import is_ours
from ..layers.fused.stream import defer_norm, gated_add, gated_add_and_norm
from ..layers.resnet import unsupported_images_reason
from ..replacement import Replacement
from . import pixart

_TRANSFORMER = "diffusers.models.transformers.transformer_2d"


def _unsupported_options_reason(cross_attention_kwargs: dict[str, Any] | None) -> str:
    for name in ("gligen", "scale"):
        if name in (cross_attention_kwargs or ()):
            return f"cross_attention_kwargs has {name}"
    return ""


def _unsupported_block_reason(block: Any) -> str:
    if block.norm_type not in ("layer_norm", pixart.NORM_TYPE):
        return f"its norm_type is {block.norm_type}"
    return "" if block.pos_embed is None else "it adds positional embeddings"


def _unsupported_block_call_reason(
    block: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    timestep: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    *_args: Any,
    **_kwargs: Any,
) -> str:
    if block._chunk_size is not None:
        return "the feed-forward is chunked"
    if hidden_states.dim() != 3:
        return "the input is not [B, S, D]"
    return _unsupported_options_reason(cross_attention_kwargs)


@guarded_by(_unsupported_block_call_reason)
def _block(
    block: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    class_labels: Any = None,
    added_cond_kwargs: Any = None,
) -> Tensor:
    options = cross_attention_kwargs or {}
    for_attention = attention_mask, encoder_hidden_states, encoder_attention_mask, options
    if block.norm_type == pixart.NORM_TYPE:
        return pixart.run_block(block, hidden_states, timestep, *for_attention)
    hidden, branch = _block_between_adds(block, hidden_states, None, *for_attention)
    return gated_add(block, hidden, branch, None)


def _block_between_adds(
    block: Any,
    hidden: Tensor,
    branch: Tensor | None,
    mask: Tensor | None,
    context: Any,
    context_mask: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Runs a block on `hidden + branch`, and returns two tensors whose sum is its result."""
    if branch is None:
        normed = defer_norm(block, block.norm1, hidden, None, None)
    else:
        hidden, normed = gated_add_and_norm(block, hidden, branch, None, block.norm1)
    first_context = context if block.only_cross_attention else None
    attended = block.attn1(
        value_of(normed), encoder_hidden_states=first_context, attention_mask=mask, **options
    )
    if block.attn2 is not None:
        hidden, normed = gated_add_and_norm(block, hidden, attended, None, block.norm2)
        attended = block.attn2(
            value_of(normed), encoder_hidden_states=context, attention_mask=context_mask, **options
        )
    hidden, normed = gated_add_and_norm(block, hidden, attended, None, block.norm3)
    del attended
    return hidden, resolve(call_deferring(block.ff, normed))


def _unsupported_transformer_reason(model: Any) -> str:
    return "" if model.is_input_continuous else "its input is patches or indices"


def _unsupported_transformer_call_reason(
    _model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    timestep: Any = None,
    added_cond_kwargs: Any = None,
    class_labels: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    *_args: Any,
    **_kwargs: Any,
) -> str:
    return unsupported_images_reason(hidden_states) or _unsupported_options_reason(
        cross_attention_kwargs
    )


@channels_last_inside(
    _unsupported_transformer_call_reason, lambda model, _: has_channels_last_weight(model.proj_out)
)
def _transformer(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    timestep: Any = None,
    added_cond_kwargs: Any = None,
    class_labels: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    return_dict: bool = True,
) -> Any:
    mask = _as_bias(attention_mask, hidden_states)
    context_mask = _as_bias(encoder_attention_mask, hidden_states)
    skip = channels_last(hidden_states)
    hidden = group_norm_and_activation(model.norm, None, skip)
    if model.use_linear_projection:
        hidden = model.proj_in(to_tokens(hidden))
    else:
        hidden = to_tokens(convolve(model.proj_in, hidden))

    with Scope(is_open=False):
        hidden = _blocks(
            model,
            hidden,
            mask,
            encoder_hidden_states,
            context_mask,
            timestep,
            cross_attention_kwargs,
            class_labels,
        )

    if model.use_linear_projection:
        hidden, bias = to_images(model.proj_out(hidden), skip), None
    else:
        hidden, bias = convolve_unbiased(model.proj_out, to_images(hidden, skip))
    output = add_skip(model, skip, hidden, bias)
    if return_dict:
        return sys.modules[_TRANSFORMER].Transformer2DModelOutput(sample=output)
    return (output,)


def _blocks(
    model: Any,
    hidden: Tensor,
    mask: Tensor | None,
    context: Any,
    context_mask: Tensor | None,
    timestep: Any,
    cross_attention_kwargs: dict[str, Any] | None,
    class_labels: Any,
) -> Tensor:
    """A block that nothing watches leaves its last add to the next block's first norm."""
    branch = None
    for block in model.transformer_blocks:
        if _can_run_between_adds(block, hidden):
            options = cross_attention_kwargs or {}
            hidden, branch = _block_between_adds(
                block, hidden, branch, mask, context, context_mask, options
            )
            continue
        if branch is not None:
            hidden, branch = gated_add(model, hidden, branch, None), None
        hidden = block(
            hidden,
            attention_mask=mask,
            encoder_hidden_states=context,
            encoder_attention_mask=context_mask,
            timestep=timestep,
            cross_attention_kwargs=cross_attention_kwargs,
            class_labels=class_labels,
        )
    return hidden if branch is None else gated_add(model, hidden, branch, None)


def _as_bias(mask: Tensor | None, model: Tensor) -> Tensor | None:
    """Turns a `[B, keys]` mask of ones and zeros into what attention adds to its scores."""
    if mask is None or mask.dim() != 2:
        return mask
    return ((1 - mask.to(model.dtype)) * -10000.0).unsqueeze(1)


def _can_run_between_adds(block: Any, hidden: Tensor) -> bool:
    """If so, this counts as a call of the block. One that the user has compiled must be called."""
    return (
        type(block).__name__ == "BasicTransformerBlock"
        and is_ours(block)
        and block.norm_type == "layer_norm"
        and block._compiled_call_impl is None
        and not _unsupported_block_call_reason(block, hidden)
        and dispatch_call(block, "")
    )


REPLACEMENTS = (
    Replacement(
        "diffusers.models.attention",
        "BasicTransformerBlock",
        _block,
        _unsupported_block_reason,
        falls_back_if_small=True,
    ),
    Replacement(
        _TRANSFORMER,
        "Transformer2DModel",
        _transformer,
        _unsupported_transformer_reason,
        also_mirrors=(
            "Transformer2DModel._operate_on_continuous_inputs",
            "Transformer2DModel._get_output_for_continuous_inputs",
        ),
        falls_back_if_small=True,
    ),
)
