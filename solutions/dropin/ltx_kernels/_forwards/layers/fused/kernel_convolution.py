"""Decides whether our kernel runs a convolution layer, and runs it there with what follows it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._operators.convolution import (
    MAX_NORM_CHANNELS,
    VECTOR,
    Geometry,
    Operands,
    Padding,
    PixelNorm,
    convolution,
    make_geometry,
)
from ...._operators.library import unsupported_wgmma_reason
from ... import thresholds
from ...usage import CONVOLUTION, count
from .frames import NormAndSilu
from .image_norms import takes_statistics
from .plain import is_from_torch, is_static, only_runs_own_forward, unsupported_operands_reason

_PATCH_PIXELS, _PATCH_WIDTHS, _TILE_CHANNELS = 256, (8, 16, 32), 96


def unsupported_card_or_dtype_reason(input: Tensor) -> str:
    if input.dtype == torch.float32:
        return "our convolution takes only bf16 and fp16"
    return str(unsupported_wgmma_reason(input.device))


def is_torchs_convolution(conv: Any) -> bool:
    """Whether torch's own code does the work of `conv`. Recipes for seamless tiles replace it."""
    base = nn.Conv2d if isinstance(conv, nn.Conv2d) else nn.Conv3d
    return (
        isinstance(conv, base)
        and "_conv_forward" not in conv.__dict__
        and is_from_torch(type(conv)._conv_forward, base)
        and is_from_torch(base.forward, base)
    )


class KernelConvolution(NamedTuple):
    """A layer, with the padding and the upsampling that its owner puts before it."""

    module: Any
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry

    @staticmethod
    def of(conv: Any, padding: Padding | None = None, **changes: Any) -> "KernelConvolution":
        """`padding` takes the place of the layer's own, and `changes` are to the Geometry."""
        sides = conv.padding if padding is None else padding
        geometry = make_geometry(conv.stride, sides, len(conv.stride))
        changes = {"padding_mode": conv.padding_mode, **changes}
        return KernelConvolution(conv, conv.weight, conv.bias, geometry._replace(**changes))

    def unsupported_reason(self, input: Tensor) -> str:
        """Why the kernel should not run it, or "". `input` may have other channels than it will."""
        conv, weight, geometry = self.module, self.weight, self.geometry
        reason = unsupported_operands_reason(input, weight, self.bias)
        if reason := reason or unsupported_card_or_dtype_reason(input):
            return reason
        if conv.groups != 1 or set(conv.dilation) != {1} or weight.dim() != input.dim():
            return "it has groups or a dilation"
        if all(size == 1 for size in weight.shape[2:]):
            return "it is 1x1, which is a plain matrix product"
        if reason := geometry.unsupported_reason(weight):
            return f"for our convolution, {reason}"
        if not all(map(is_static, input.shape)):
            return "torch.compile has made its size dynamic"
        frames, height, width = geometry.output_size(input, weight)
        is_large = min(frames, height, width, input.numel()) > 0 and is_large_enough(
            input.shape[0] * frames, height, width, weight.shape[0], geometry.upsample
        )
        return "" if is_large else thresholds.TOO_SMALL

    def run(
        self,
        input: Tensor,
        *,
        cache: Tensor | None = None,
        residual: Tensor | None = None,
        norm: NormAndSilu | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The layer's channels-last result, plus `residual`, and then through `norm`."""
        fused = None
        if norm is not None and self._has_vectors() and self.weight.shape[0] <= MAX_NORM_CHANNELS:
            fused = PixelNorm(norm.weight, norm.eps, norm.scale, norm.shift, norm.clamp)
        result, _ = self._run(input, Operands(self.bias, cache, None, residual, fused), False, out)
        return result if norm is None or fused is not None else norm.run(result, out=result)

    def run_before_group_norm(
        self, input: Tensor, groups: int, add: Tensor | None = None, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The result plus both addends; and its statistics, if they help so many `groups`."""
        channels = self.weight.shape[0]
        elements = (
            input.shape[0] * channels * math.prod(self.geometry.output_size(input, self.weight))
        )
        is_wanted = (
            self._has_vectors()
            and takes_statistics(channels, groups)
            and elements >= thresholds.MIN_STATISTICS_ELEMENTS
        )
        return self._run(input, Operands(self.bias, None, add, residual), is_wanted, None)

    def _has_vectors(self) -> bool:
        return self.weight.shape[0] % VECTOR == 0 and self.weight.shape[0] > VECTOR

    def _run(
        self, input: Tensor, operands: Operands, wants_statistics: bool, out: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        results = convolution(input, self.weight, self.geometry, operands, wants_statistics, out)
        count(
            self.module, CONVOLUTION, "", 2 * results[0].numel() * math.prod(self.weight.shape[1:])
        )
        return results


def read_convolution(
    conv: Any, input: Tensor, padding: Padding | None = None, **changes: Any
) -> KernelConvolution | None:
    """`KernelConvolution.of(...)`, if the kernel may and should stand in for calling `conv`."""
    if (
        type(conv) not in (nn.Conv2d, nn.Conv3d)
        or not (only_runs_own_forward(conv) and is_torchs_convolution(conv))
        or isinstance(conv.padding, str)
        or (type(conv) is nn.Conv3d and conv.padding[0])  # The owners that we know pad in time.
    ):
        return None
    layer = KernelConvolution.of(conv, padding, **changes)
    return None if layer.unsupported_reason(input) else layer


def is_large_enough(images: int, height: int, width: int, channels: int, upsample: bool) -> bool:
    """Whether an output of this size fills the SMs, and patches of the best shape."""
    tiles = images * height * width / _PATCH_PIXELS * math.ceil(channels / _TILE_CHANNELS)
    if upsample:
        height, width = height // 2, width // 2
    patches = min(
        math.ceil(width / side) * math.ceil(height * side / _PATCH_PIXELS) for side in _PATCH_WIDTHS
    )
    fill = height * width / (patches * _PATCH_PIXELS)
    return tiles >= thresholds.MIN_CONVOLUTION_TILES and fill >= thresholds.MIN_PATCH_FILL
