"""Convolutions of images and videos. Sizes are checked here, and tensors in C++."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from .autograd import mark_written, missing_gradient_error, needs_gradient
from .devices import check_devices
from .library import operators
from .transpose import to_channels_last

T = TypeVar("T")
PaddingMode = Literal["zeros", "replicate", "reflect"]
Padding = int | Sequence[int | tuple[int, int]]

#: As in common/operators/convolution.h.
MAX_NORM_CHANNELS, STATISTICS_CHANNELS, VECTOR = 192, 4, 8

_convolution_out = operators.convolution_out.default
_im2col_out = operators.im2col_out.default


class PixelNorm(NamedTuple):
    """The operands of `channel_rmsnorm(..., silu=True)`, for a convolution that ends in it."""

    weight: Tensor | None = None
    eps: float = 1e-8
    scale: Tensor | None = None
    shift: Tensor | None = None
    clamp: bool = False


class Geometry(NamedTuple):
    """Which inputs each output reads. An image counts as a video of one frame."""

    #: Along frames, rows and columns.
    stride: tuple[int, ...]
    #: Before and after each of those.
    padding: tuple[tuple[int, int], ...]
    #: In space.
    padding_mode: str = "zeros"
    repeats_frames: bool = False
    upsample: bool = False

    def unsupported_reason(self, weight: Sequence[int]) -> str:
        """Why the kernel does not take this geometry with a weight of this shape, or ""."""
        frames, height, width = _as_video(weight[2:], 1)
        in_space = {*self.padding[1], *self.padding[2]}
        if height != width or width not in (1, 3) or not 1 <= frames <= 3:
            return "the kernel must be 1x1 or 3x3 in space, and span at most 3 frames"
        if self.stride[1] != self.stride[2] or not {*self.stride} <= {1, 2}:
            return "the stride must be 1 or 2, and the same for rows and columns"
        if not in_space <= {0, width // 2} or not {*self.padding[0]} <= {*range(frames)}:
            return "the padding must be at most half the kernel in space, and less than it in time"
        if self.padding_mode not in ("zeros", "replicate", "reflect"):
            return 'the padding mode must be "zeros", "replicate" or "reflect"'
        if self.padding_mode != "zeros" and len(in_space) > 1:
            return "only zeros can pad one side and not another"
        if self.upsample and (in_space != {1} or self.stride[2] != 1):
            return "upsampling needs a 3x3 kernel with a stride and a padding of 1"
        return ""

    def output_size(self, input: Sequence[int], weight: Sequence[int]) -> list[int]:
        """The frames, the height and the width, given the shapes of both."""
        factor = 2 if self.upsample else 1
        sizes, taps = _as_video(input[2:], 1), _as_video(weight[2:], 1)
        return [
            (scale * sizes[i] + sum(self.padding[i]) - taps[i]) // self.stride[i] + 1
            for i, scale in enumerate((1, factor, factor))
        ]


def make_geometry(
    stride: int | Sequence[int], padding: Padding, axes: int, **options: Any
) -> Geometry:
    """From the arguments of a convolution over so many `axes`."""
    try:
        strides = [operator.index(x) for x in _one_for_each(stride, axes)]
        sides = [_one_for_each(side, 2) for side in _one_for_each(padding, axes)]
        pairs = [(operator.index(before), operator.index(after)) for before, after in sides]
    except TypeError:
        raise ValueError(
            f"ltx_kernels: stride and padding must be an int, or have {axes} entries. An entry of "
            f"the padding may be a pair. They are {stride!r} and {padding!r}"
        ) from None
    return Geometry(_as_video(strides, 1), _as_video(pairs, (0, 0)), **options)


def _one_for_each(value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, (tuple, list)) else (value,) * count
    if len(values) != count:
        raise TypeError
    return values


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    *,
    padding_mode: PaddingMode = "zeros",
    upsample: bool = False,
    add: Tensor | None = None,
    residual: Tensor | None = None,
    norm: PixelNorm | None = None,
    return_statistics: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `F.conv2d(input, weight, bias, stride, padding) + add + residual`, channels-last.

    Sums in fp32 and rounds once. There is no gradient.

    Args:
        input: `[N, C, H, W]` in bf16 or fp16, on an H100. It is copied unless it is channels-last.
        weight: `[K, C, 3, 3]` or `[K, C, 1, 1]`, with any strides. Channels-last is fastest.
        bias: `[K]`.
        stride: 1 or 2.
        padding: 0, or for 3x3 also 1. Each axis may have its own, or a pair `(before, after)`.
        padding_mode: What lies beyond the edges. All but "zeros" cost a copy of `input`.
        upsample: First makes each pixel a square of four. Needs a stride and a padding of 1.
        add: `[K]` or `[N, K]`, such as a UNet's time vector.
        residual: Shaped like the result.
        norm: Ends with `channel_rmsnorm` and SiLU. K must be a multiple of 8, from 16 to 192.
        return_statistics: Also returns the `statistics` that `group_norm` takes. K must be a
            multiple of 8 from 16 on, and there can be no `norm`.
        out: Receives the result. It is channels-last, may have gaps, and overlaps no operand.
    """
    geometry = make_geometry(stride, padding, 2, padding_mode=padding_mode, upsample=upsample)
    operands = Operands(bias, None, add, residual, _with_flat_operands(norm))
    _check("conv2d", 4, geometry, input, weight, operands, out)
    result, statistics = convolution(input, weight, geometry, operands, return_statistics, out)
    return result if statistics is None else (result, statistics)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    *,
    padding_mode: PaddingMode = "zeros",
    frame_padding_mode: Literal["zeros", "replicate"] | None = None,
    cache: Tensor | None = None,
    upsample: bool = False,
    add: Tensor | None = None,
    residual: Tensor | None = None,
    norm: PixelNorm | None = None,
    return_statistics: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`conv2d` for videos, `[N, C, T, H, W]`, with a kernel that spans up to 3 frames.

    A causal 3x3x3 convolution has `padding=((2, 0), 1, 1)`. `upsample` leaves the frames alone.

    Args:
        frame_padding_mode: What lies before and after the video, if that is not `padding_mode`.
        cache: The frames just before `input`, which are read in place. They take the place of so
            many frames of the padding, and may not be more.
    """
    in_time = frame_padding_mode or padding_mode
    geometry = make_geometry(
        stride,
        padding,
        3,
        padding_mode=padding_mode,
        repeats_frames=in_time == "replicate",
        upsample=upsample,
    )
    operands = Operands(bias, cache, add, residual, _with_flat_operands(norm))
    _check("conv3d", 5, geometry, input, weight, operands, out)
    if in_time not in ("zeros", "replicate") and any(geometry.padding[0]):
        raise ValueError(
            f'ltx_kernels: frames are padded by "zeros" or "replicate", not {in_time!r}'
        )
    if cache is not None and cache.shape[:2] + cache.shape[3:] != input.shape[:2] + input.shape[3:]:
        raise ValueError(
            f"ltx_kernels: cache of shape {list(cache.shape)} must differ from input of shape "
            f"{list(input.shape)} only in its frames"
        )
    if cache is not None and cache.shape[2] > geometry.padding[0][0]:
        raise ValueError(
            f"ltx_kernels: cache has {cache.shape[2]} frames, "
            f"but the padding before input has only {geometry.padding[0][0]}"
        )
    result, statistics = convolution(input, weight, geometry, operands, return_statistics, out)
    return result if statistics is None else (result, statistics)


class Operands(NamedTuple):
    """What a convolution takes besides its input and its weight."""

    bias: Tensor | None = None
    cache: Tensor | None = None
    add: Tensor | None = None
    residual: Tensor | None = None
    norm: PixelNorm | None = None


def convolution(
    input: Tensor,
    weight: Tensor,
    geometry: Geometry,
    operands: Operands,
    wants_statistics: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result and its statistics, for a caller that has checked the geometry and gradients."""
    size = geometry.output_size(input.shape, weight.shape)[5 - input.dim() :]
    shape = (input.shape[0], weight.shape[0], *size)
    if out is None:
        result = torch.empty_permuted(
            shape, (0, *range(2, input.dim()), 1), dtype=input.dtype, device=input.device
        )
    elif out.shape == shape:
        result = out
    else:
        raise ValueError(f"ltx_kernels: out has shape {list(out.shape)}, but needs {list(shape)}")
    statistics = None
    if wants_statistics:
        entries = weight.shape[0] // STATISTICS_CHANNELS
        statistics = input.new_empty(shape[0], entries, 4, dtype=torch.float32)

    (frames, _), (top, _), (left, _) = geometry.padding
    videos = [_with_adjacent_channels(x) for x in (input, operands.cache) if x is not None]
    if geometry.padding_mode != "zeros" and top:
        # Next to the edge of a doubled image lies a copy of the edge.
        mode = "replicate" if geometry.upsample else geometry.padding_mode
        videos, top, left = [_with_border(x, mode) for x in videos], 0, 0
    cache = None if operands.cache is None else videos[1]
    norm = operands.norm or PixelNorm()
    _convolution_out(
        *(videos[0], weight, operands.bias, cache, operands.add, operands.residual),
        *(geometry.stride[0], geometry.stride[2], frames, top, left),
        *(geometry.upsample, geometry.repeats_frames),
        *(operands.norm is not None, norm.weight, float(norm.eps), *norm[2:]),
        result,
        statistics,
    )
    if out is not None:
        mark_written(out)
    return result, statistics


def im2col(images: Tensor, stride: int, padding: int) -> Tensor:
    """`[N, H, W, C * 9]`: what each output of a 3x3 convolution reads, in its weight's order."""
    height, width = ((size + 2 * padding - 3) // stride + 1 for size in images.shape[2:])
    rows = images.new_empty(images.shape[0], height, width, images.shape[1] * 9)
    _im2col_out(images, stride, padding, rows)
    return rows


def _as_video(values: Sequence[T], of_frames: T) -> tuple[T, ...]:
    return (of_frames, *values)[-3:]


def _with_flat_operands(norm: PixelNorm | None) -> PixelNorm | None:
    """Turns `[C, 1, ...]` into `[C]`, and `[N, C, 1, ...]` into `[N, C]`."""

    def flat(operand: Tensor | None) -> Tensor | None:
        while operand is not None and operand.dim() > 1 and operand.shape[-1] == 1:
            operand = operand.squeeze(-1)
        return operand

    if norm is None:
        return None
    if not isinstance(norm, PixelNorm):
        raise ValueError(f"ltx_kernels: norm must be a PixelNorm, not a {type(norm).__name__}")
    return PixelNorm(flat(norm.weight), norm.eps, flat(norm.scale), flat(norm.shift), norm.clamp)


def _check(
    name: str,
    axes: int,
    geometry: Geometry,
    input: Tensor,
    weight: Tensor,
    operands: Operands,
    out: Tensor | None,
) -> None:
    if input.dim() != axes or weight.dim() != axes:
        raise ValueError(
            f"ltx_kernels: {name} needs an input and a weight of {axes} dimensions, "
            f"but they have shapes {list(input.shape)} and {list(weight.shape)}"
        )
    if reason := geometry.unsupported_reason(weight.shape):
        raise ValueError(f"ltx_kernels: in {name}, {reason}. The weight is {list(weight.shape)}")
    if min(geometry.output_size(input.shape, weight.shape)) < 1:
        raise ValueError(
            f"ltx_kernels: input of shape {list(input.shape)} is smaller, with its padding, "
            f"than the kernel of a weight of shape {list(weight.shape)}"
        )
    if (
        geometry.padding_mode == "reflect"
        and geometry.padding[1][0]
        and not geometry.upsample
        and 1 in input.shape[-2:]
    ):
        raise ValueError(
            f"ltx_kernels: input of shape {list(input.shape)} has too few pixels to reflect"
        )
    others = (*operands, *(operands.norm or ()), out)
    if needs_gradient(input, weight, *(x for x in others if isinstance(x, Tensor))):
        raise missing_gradient_error(name)


def _with_adjacent_channels(video: Tensor) -> Tensor:
    """The operator would copy any other layout too, but not as fast as chapter 8's kernel."""
    if video.dim() < 4 or video.stride(1) == 1 or video.shape[1] % VECTOR:
        return video
    return to_channels_last(video)


def _with_border(video: Tensor, mode: str) -> Tensor:
    """Pads by one pixel in space. The result is channels-last."""
    if video.dim() < 4:  # The operator will refuse it.
        return video
    if not video.numel():
        return video.new_empty(*video.shape[:-2], video.shape[-2] + 2, video.shape[-1] + 2)
    pixels = video.movedim(1, -1)
    # torch moves one element for each thread, so it is shown elements of 16 bytes.
    is_wide = not torch.compiler.is_compiling() and not any(
        x % VECTOR for x in (pixels.shape[-1], pixels.storage_offset(), *pixels.stride()[:-1])
    )
    pixels = pixels.view(torch.complex128) if is_wide else pixels
    padded = torch.nn.functional.pad(pixels, (0, 0, 1, 1, 1, 1), mode).contiguous()
    return padded.view(video.dtype).movedim(-1, 1)


torch.library.register_fake(_convolution_out, check_devices)
torch.library.register_fake(_im2col_out, check_devices)
