"""Decides whether our kernel runs a convolution layer, and runs it there with what follows it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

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
from ...usage import CONVOLUTION, USAGE, count
from .frames import NormAndSilu
from .image_norms import takes_statistics
from .plain import (
    is_from_torch,
    is_static,
    only_runs_own_forward,
    unsupported_operands_reason,
    weight_and_bias,
)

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
    def of(conv: Any, padding: Padding | None = None, **options: Any) -> "KernelConvolution":
        """`padding` takes the place of the layer's own, and `options` are those of a Geometry."""
        sides = conv.padding if padding is None else padding
        options.setdefault("padding_mode", conv.padding_mode)
        geometry = make_geometry(conv.stride, sides, len(conv.stride), **options)
        return KernelConvolution(conv, *weight_and_bias(conv), geometry)

    def unsupported_reason(self, input: Tensor) -> str:
        """Why the kernel should not run it, or "". `input` may have other channels than it will."""
        conv, weight = self.module, self.weight
        reason = unsupported_operands_reason(input, weight, self.bias)
        if reason := reason or unsupported_card_or_dtype_reason(input):
            return reason
        if conv.groups != 1 or max(conv.dilation) != 1:
            return "it has groups or a dilation"
        if is_dynamo_compiling() and not all(map(is_static, input.shape)):
            return "torch.compile has made its size dynamic"
        shapes = self.geometry, input.shape, weight.shape
        # A video VAE has no plans, and asks this for each layer of each chunk of frames.
        if is_dynamo_compiling() or (usage := conv.__dict__.get(USAGE)) is None:
            return unsupported_shape_reason(*shapes)
        if (known := usage.decisions.get(shapes)) is None:
            usage.remember(shapes, known := unsupported_shape_reason(*shapes))
        return str(known)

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
        if norm is not None and self.fuses_norm():
            fused = PixelNorm(norm.weight, norm.eps, norm.scale, norm.shift, norm.clamp)
        result, _ = self._run(input, Operands(self.bias, cache, None, residual, fused), False, out)
        return result if norm is None or fused is not None else norm.run(result, out=result)

    def run_before_group_norm(
        self,
        input: Tensor,
        groups: int,
        add: Tensor | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The result plus both addends; and its statistics, if they help so many `groups`."""
        is_wanted = self.leaves_statistics(input, groups)
        return self._run(input, Operands(self.bias, None, add, residual), is_wanted, out)

    def leaves_statistics(self, input: Tensor, groups: int) -> bool:
        channels = self.weight.shape[0]
        pixels = math.prod(self.geometry.output_size(input.shape, self.weight.shape))
        return (
            self._has_vectors()
            and takes_statistics(channels, groups)
            and input.shape[0] * channels * pixels >= thresholds.MIN_STATISTICS_ELEMENTS
        )

    def fuses_norm(self) -> bool:
        return self._has_vectors() and self.weight.shape[0] <= MAX_NORM_CHANNELS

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


def unsupported_shape_reason(
    geometry: Geometry, input: Sequence[int], weight: Sequence[int]
) -> str:
    """Why the kernel does not take tensors of these shapes, or would lose to torch's; or ""."""
    if len(weight) != len(input):
        return "its input has no batch"
    if math.prod(weight[2:]) == 1:
        return "it is 1x1, which is a plain matrix product"
    if reason := geometry.unsupported_reason(weight):
        return f"for our convolution, {reason}"
    # Without a halo our kernel gains only if cuDNN would need a padded copy of the input.
    in_time, *in_space = geometry.padding
    needs_copy = (
        any(in_time) or geometry.padding_mode != "zeros" or any(x != y for x, y in in_space)
    )
    if geometry.stride[2] == 2 and not needs_copy:
        return "cuDNN is faster at a stride of 2"

    frames, height, width = geometry.output_size(input, weight)
    if min(frames, height, width, *input) < 1:
        return thresholds.TOO_SMALL
    tiles = (
        input[0] * frames * height * width / _PATCH_PIXELS * math.ceil(weight[0] / _TILE_CHANNELS)
    )
    if geometry.upsample:
        height, width = height // 2, width // 2
    patches = min(
        math.ceil(width / side) * math.ceil(height * side / _PATCH_PIXELS) for side in _PATCH_WIDTHS
    )
    fewest = thresholds.MIN_CONVOLUTION_TILES * (
        thresholds.WIDE_CONVOLUTION_FACTOR if weight[0] >= thresholds.WIDE_CONVOLUTION else 1
    )
    is_full = height * width >= thresholds.MIN_PATCH_FILL * patches * _PATCH_PIXELS
    return "" if tiles >= fewest and is_full else thresholds.TOO_SMALL
