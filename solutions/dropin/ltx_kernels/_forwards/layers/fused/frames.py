"""Pads a video in time for a causal convolution. A norm can write straight between the padding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._operators.group_norm import channel_rmsnorm
from .image_norms import fits_channels, is_our_silu
from .images import can_assemble, channels_last, copy_pixels, empty_channels_last
from .plain import is_idle_dropout


class NormAndSilu(NamedTuple):
    """The operands of `channel_rmsnorm`, for a norm that has yet to run."""

    weight: Tensor | None
    eps: float
    add: Tensor | None
    scale: Tensor | None = None
    shift: Tensor | None = None
    clamp: bool = False

    def can_replace(self, activation: Any, dropout: Any, video: Tensor, channels: int = 0) -> bool:
        """Whether `run` also does the work of these modules. See `fits_channels` for the last."""
        operands = (self.weight, self.add, self.scale, self.shift)
        return (
            (dropout is None or is_idle_dropout(dropout))
            and is_our_silu(activation)
            and fits_channels(video, *operands, channels=channels)
        )

    def run(self, video: Tensor, out: Tensor | None = None) -> Tensor:
        return channel_rmsnorm(
            channels_last(video),
            self.weight,
            self.eps,
            add=self.add,
            scale=self.scale,
            shift=self.shift,
            silu=True,
            clamp=self.clamp,
            out=out,
        )


def repeat_ends(video: Tensor, before: int, after: int, norm: NormAndSilu | None = None) -> Tensor:
    """`video`, through `norm` if there is one, with its first and last frames repeated."""
    if before + after == 0 or not can_assemble(video):
        video = video if norm is None else norm.run(video)
        parts = [video[:, :, :1]] * before + [video] + [video[:, :, -1:]] * after
        return torch.cat(parts, dim=2) if len(parts) > 1 else video
    padded = _with_room(video, before, after, norm)
    last = padded.shape[2] - after - 1
    for frame in range(before):
        copy_pixels(padded[:, :, before], padded[:, :, frame])
    for frame in range(after):
        copy_pixels(padded[:, :, last], padded[:, :, last + 1 + frame])
    return padded


def prepend_frames(
    video: Tensor, earlier: Tensor | None, count: int, norm: NormAndSilu | None = None
) -> Tensor:
    """`video`, through `norm` if there is one, after `count` frames: zeros, then `earlier`."""
    known = [] if earlier is None else [earlier.to(video.device)]
    zeros = count - sum(part.shape[2] for part in known)
    if count == 0 or zeros < 0 or not can_assemble(video, *known):
        video = video if norm is None else norm.run(video)
        video = torch.cat([*known, video], dim=2) if known else video
        return torch.nn.functional.pad(video, (0, 0, 0, 0, zeros, 0)) if zeros else video
    padded = _with_room(video, count, 0, norm)
    if zeros:
        padded[:, :, :zeros].zero_()
    for part in known:
        copy_pixels(channels_last(part), padded[:, :, zeros:count])
    return padded


def copy_frames(video: Tensor) -> Tensor:
    """Returns `video.clone()`: unlike a slice, it does not keep the other frames alive."""
    return _with_room(video, 0, 0, None) if can_assemble(video) else video.clone()


def _with_room(video: Tensor, before: int, after: int, norm: NormAndSilu | None) -> Tensor:
    batch, channels, frames, *size = video.shape
    padded = empty_channels_last(video, batch, channels, before + frames + after, *size)
    middle = padded[:, :, before : before + frames]
    if norm is None:
        copy_pixels(channels_last(video), middle)
    else:
        norm.run(video, out=middle)
    return padded
