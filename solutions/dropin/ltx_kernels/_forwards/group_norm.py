"""Our forward for torch.nn.GroupNorm."""

from typing import Any

from torch import Tensor

from .._admission import inference_only
from .._fused.image_norms import objection_to_group_norm
from .._fused.images import channels_last, contiguous
from .._fused.memory_format import (
    counts_as_channels_last,
    group_norm_keeps_channels_last,
    is_in_scope,
)
from .._fused.norms import objection_to_eps
from .._group_norm import group_norm
from .._replacement import Replacement


@inference_only(lambda norm, input: objection_to_group_norm(norm, input))
def _group_norm(norm: Any, input: Tensor) -> Tensor:
    is_last = counts_as_channels_last(input) and (
        is_in_scope() or group_norm_keeps_channels_last(input.device)
    )
    images = channels_last(input) if is_last else contiguous(input)
    return group_norm(images, norm.num_groups, norm.weight, norm.bias, norm.eps)


REPLACEMENTS = (
    Replacement(
        "torch.nn.modules.normalization",
        "GroupNorm",
        _group_norm,
        lambda norm: objection_to_eps(norm.eps),
    ),
)
