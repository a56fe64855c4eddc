"""The forward of a video VAE's encoder or decoder that gains only where our convolution runs."""

from typing import Any

from torch import Tensor

from ...replacement import Forward
from .images import channels_last, unsupported_video_reason
from .kernel_convolution import unsupported_card_or_dtype_reason
from .memory_format import (
    StockFormat,
    channels_last_inside,
    counts_as_channels_last,
    has_channels_last_weight,
)


def like_last_weight(coder: Any, _input: Tensor) -> bool:
    """The StockFormat of a coder that ends in a convolution."""
    return has_channels_last_weight(coder.conv_out.conv)


def _unsupported_reason(coder: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> str:
    video = hidden_states
    if reason := unsupported_video_reason(video) or unsupported_card_or_dtype_reason(video):
        return reason
    if counts_as_channels_last(video) and not like_last_weight(coder, video):
        return "its input is channels-last, so the format of the stock result is not known"
    return ""


def coder_forward(stock_format: StockFormat) -> Forward:
    """Runs the stock forward in a scope, where our forwards of its layers take over."""

    @channels_last_inside(_unsupported_reason, stock_format)
    def forward(coder: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return type(coder).forward(coder, channels_last(hidden_states), *args, **kwargs)

    return forward
