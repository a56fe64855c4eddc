"""Plans for the transformer blocks and the UNets of diffusers that have no fused forward.

Their stock code calls our layers one by one, and each of those pays for its checks. A replay saves
the checks and the stock Python too, so a model that waits for the CPU gains as well.
"""

import functools
from typing import Any

from torch import nn

from ..._forwards.dispatch import stock_forward
from ..._forwards.layers.any_attention import is_attention_block
from ..._forwards.replacement import Forward, with_own_code
from ..block_fallback import with_block_fallback
from ..components import is_transformer, is_unet
from ..model_fallback import with_model_fallback
from .planner import planned


def wrapped_stock_forward(module: nn.Module) -> Forward | None:
    """None unless `module` is such a block or a UNet, or a transformer, which only falls back."""
    if not type(module).__module__.startswith("diffusers."):
        return None
    forward = type(module).forward
    if is_unet(module):  # Its blocks have so little Python that only a plan for all saves any.
        return planned(with_model_fallback(_calling(forward)), is_fused=False)
    if is_attention_block(module):
        return planned(with_block_fallback(_calling(forward)), is_fused=False)
    return with_model_fallback(_calling(forward)) if is_transformer(module) else None


@functools.cache
def _calling(stock: Forward) -> Forward:
    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return stock_forward(block)(block, *args, **kwargs)

    return with_own_code(forward, stock)
