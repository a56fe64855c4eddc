"""Plans for the transformer blocks and the UNets of diffusers that have no fused forward.

Their stock code calls our layers one by one, and each of those pays for its checks. A replay saves
the checks and the stock Python too, so a model that waits for the CPU gains as well.
"""

import functools
from typing import Any

from torch import nn

from ..._forwards.dispatch import stock_forward
from ..._forwards.layers.any_attention import is_attention
from ..._forwards.replacement import Forward, with_own_code
from .planner import planned


def is_stock_block(module: nn.Module) -> bool:
    is_from_diffusers = type(module).__module__.startswith("diffusers.")
    # A UNet's blocks have so little Python that only a plan for all of them saves any.
    is_unet = "down_blocks" in module._modules and "time_embedding" in module._modules
    return is_from_diffusers and (is_unet or any(map(is_attention, module.children())))


@functools.cache
def planned_stock_forward(stock: Forward) -> Forward:
    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return stock_forward(block)(block, *args, **kwargs)

    return planned(with_own_code(forward, stock), is_fused=False)
