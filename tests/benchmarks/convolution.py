"""Chapter 17: the convolutions of three VAEs and of SDXL, against cuDNN.

Everything is channels-last. cuDNN's time leaves out what it cannot do itself: the bias, the padding
in time, and the upsampling. Ours includes them.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import workbook_operators as operators

import ltx_kernels
from benchmarks.catalogue import name_of
from benchmarks.device import DRY_RUN, shrunk
from benchmarks.steps import ladder
from benchmarks.timing import bf16_normal, time_kernels, time_with_errors
from ltx_kernels._forwards.layers.fused.kernel_convolution import unsupported_shape_reason
from ltx_kernels._operators.adaln import biased_residual
from ltx_kernels._operators.convolution import Operands, convolution, im2col, make_geometry
from ltx_kernels.verify.reference import relative_error

CHAPTER = "17_convolution"
# One rounding costs 0.17%. Rounding an upsampler's summed weights adds to that.
MAX_ERROR = 0.004
CHECKED_CHANNELS = 8
#: Encoders pad below and on the right. cuDNN's time includes the copy that it needs for that.
FAR_PADDED = "stride 2, padded on two sides"


class Layer(NamedTuple):
    #: Of the input: the batch, any frames, the height and the width.
    size: tuple
    inner: int
    outer: int
    #: "", "upsampled" or "stride 2"; for a video also "3x1x1", and "repeated" for its end frames.
    form: str = ""


_SDXL = [(128, 320, 320), (128, 640, 320), (128, 960, 320), (128, 320, 4), (64, 320, 640)]
_SDXL += [(64, 640, 640), (64, 1280, 640), (64, 1920, 640), (32, 1280, 1280), (32, 2560, 1280)]
_KL = [(128, 512, 512), (256, 512, 512), (512, 512, 256), (512, 256, 256), (1024, 256, 128)]
_KL += [(1024, 128, 128), (1024, 128, 3)]
LAYERS = {
    "vae": [
        *(Layer((1, side, side), inner, outer) for side, inner, outer in _KL),
        *(Layer((1, x, x), c, c, "upsampled") for x, c in ((128, 512), (256, 512), (512, 256))),
    ],
    # The blocks take two frames at a time, with two more in the cache.
    "wan_vae": [
        Layer((1, 1, 60, 104), 384, 384),
        Layer((1, 2, 120, 208), 192, 384),
        Layer((1, 2, 120, 208), 384, 384),
        Layer((1, 2, 240, 416), 192, 192),
        Layer((1, 2, 480, 832), 96, 96),
        Layer((1, 4, 480, 832), 96, 3),
        Layer((1, 2, 120, 208), 384, 768, "3x1x1"),
        Layer((4, 120, 208), 384, 192, "upsampled"),
        Layer((4, 240, 416), 192, 96, "upsampled"),
    ],
    "ltx_vae": [
        Layer((1, 7, 16, 22), 512, 512, "repeated"),
        Layer((1, 13, 32, 44), 512, 512, "repeated"),
        Layer((1, 25, 64, 88), 256, 256, "repeated"),
        Layer((1, 49, 128, 176), 128, 128, "repeated"),
        Layer((1, 49, 128, 176), 128, 48, "repeated"),
    ],
    "sdxl": [
        *(Layer((2, side, side), inner, outer) for side, inner, outer in _SDXL),
        Layer((2, 128, 128), 320, 320, "stride 2"),
        Layer((2, 32, 32), 1280, 1280, "upsampled"),
        Layer((2, 64, 64), 640, 640, "upsampled"),
    ],
    "vae encoder": [Layer((1, 1024, 1024), 3, 128), Layer((1, 1024, 1024), 128, 128, FAR_PADDED)],
}
LESSON, LESSON_UPSAMPLED = (
    Layer((1, 256, 256), 256, 256),
    Layer((1, 128, 128), 256, 256, "upsampled"),
)
HALO_STEP, FUSED_STEP, UPSAMPLING_STEP = "step:4_halo", "step:5_fused_epilogue", "step:6_upsampling"


def channels_last(first, channels, *sides):
    return bf16_normal(first, *sides, channels).movedim(-1, 1)


def taps_of(layer):
    return (3, 1, 1) if layer.form == "3x1x1" else (3,) * (len(layer.size) - 1)


def geometry_of(layer):
    side = {"3x1x1": 0, FAR_PADDED: (0, 1)}.get(layer.form, 1)
    padding = (1 if layer.form == "repeated" else (2, 0), side, side)[1 - len(layer.size) :]
    options = {"repeats_frames": layer.form == "repeated", "upsample": layer.form == "upsampled"}
    return make_geometry(2 if "stride 2" in layer.form else 1, padding, len(padding), **options)


def make_layer(layer):
    """The input, the weight, the bias, and the input as cuDNN needs it. A cache comes last."""
    (batch, *size), inner, outer = layer.size, layer.inner, layer.outer
    if DRY_RUN:
        size, inner, outer = [min(shrunk(x), 4) for x in size], min(inner, 32), min(outer, 32)
        batch = 1
    taps = taps_of(layer)
    input = channels_last(batch, inner, *size)
    weight = channels_last(outer, inner, *taps).div_(math.sqrt(inner * math.prod(taps)))
    tensors = input, weight, bf16_normal(outer)
    if len(size) == 2:
        return *tensors, F.interpolate(
            input, scale_factor=2
        ) if layer.form == "upsampled" else input
    if layer.form == "repeated":
        return *tensors, join_frames(input[:, :, :1], input, input[:, :, -1:])
    cache = channels_last(batch, inner, 2, *size[1:])
    return *tensors, join_frames(cache, input), cache


def join_frames(*parts):
    return torch.cat([part.movedim(1, -1) for part in parts], 1).movedim(-1, 1)


def implementations_of(layer):
    geometry = geometry_of(layer)

    def ours(input, weight, bias, _padded, cache=None):
        return convolution(input, weight, geometry, Operands(bias, cache))[0]

    def cudnn(_input, weight, _bias, padded, *_):
        if layer.form == FAR_PADDED:
            return F.conv2d(F.pad(padded, (0, 1, 0, 1)), weight, None, 2)
        if padded.dim() == 4:
            return F.conv2d(padded, weight, None, geometry.stride[1:], 1)
        return F.conv3d(padded, weight, None, 1, (0, *(side for side, _ in geometry.padding[1:])))

    return {"ours": ours, "cudnn": cudnn}


def errors_from(reference):
    """Checks the last channels of every pixel. `reference` gives those, from the inputs."""

    def errors_of(outputs, inputs):
        expected, bias = reference(*inputs), inputs[2][-CHECKED_CHANNELS:].float()
        errors = {}
        for name, (output, *_) in outputs.items():
            actual = output[:, -CHECKED_CHANNELS:].float().movedim(1, -1)
            actual = actual + bias if name == "cudnn" else actual
            errors[name] = relative_error(actual, expected.movedim(1, -1))
            if not (errors[name] <= MAX_ERROR and output.isfinite().all()):
                raise AssertionError(f"{name} gave a wrong result: its error is {errors[name]:.3g}")
        return errors

    return errors_of


def in_fp32(layer):
    """cuDNN's result in fp32. Even TF32 holds every bf16 exactly."""
    cudnn = implementations_of(layer)["cudnn"]

    def reference(_input, weight, bias, padded, *_):
        sums = cudnn(None, weight[-CHECKED_CHANNELS:].float(), None, padded.float())
        return (sums.movedim(1, -1) + bias[-CHECKED_CHANNELS:]).movedim(-1, 1)

    return reference


def output_size(layer):
    factor = 2 if layer.form == "upsampled" else 1 / geometry_of(layer).stride[2]
    return (*layer.size[:-2], *(int(factor * side) for side in layer.size[-2:]))


def flops_of(layer):
    """Those of the plain formula, whatever upsampling saves."""
    return 2 * math.prod((*output_size(layer), *taps_of(layer))) * layer.inner * layer.outer


def name_of_layer(layer):
    return f"{name_of(layer.size)} from {layer.inner} to {layer.outer} {layer.form}".strip()


def measure_layer(name, layer, others=None):
    implementations = (others or {}) | implementations_of(layer)
    errors_of = errors_from(in_fp32(layer))
    yield from time_with_errors(
        name, lambda: make_layer(layer), implementations, errors_of, flops_of(layer)
    )


def as_function(launch):
    def call(input, weight, bias, large, residual=None):
        output = input.new_empty(len(input), *large.shape[2:], len(weight)).movedim(-1, 1)
        args = operators.convolution.Args(
            samples=len(input),
            in_channels=input.shape[1],
            out_channels=len(weight),
            input_size=input.shape[2:],
            output_size=output.shape[2:],
            upsamples=large.shape != input.shape,
            input=input,
            weight=weight,
            bias=bias,
            output=output,
        )
        statistics = input.new_empty(len(input), len(weight) // 4, 4, dtype=torch.float32)
        if residual is not None:
            args.residual, args.statistics = residual, statistics
        workspace = input.new_empty(operators.convolution.workspace_bytes(args) // 2 + 1)
        args.workspace = workspace
        launch(args)
        return output if residual is None else (output, statistics)

    return call


def unfolded(input, weight, bias, _padded):
    """Step 2 and chapter 11's GEMM, after a copy of the weight to the order that step 2 has."""
    return ltx_kernels.linear(im2col(input, 1, 1), weight.flatten(1), bias).movedim(-1, 1)


def measure_im2col():
    """Step 2 alone, which memory limits."""

    def eager(input):
        columns = F.unfold(input, 3, padding=1).mT
        return columns.unflatten(1, input.shape[2:])

    def ours(input):
        return im2col(input, 1, 1)

    yield from time_kernels(
        f"{name_of((*LESSON.size, LESSON.inner))} im2col alone",
        lambda: make_layer(LESSON)[:1],
        eager,
        {"ours": ours, "step:2_im2col": ours},
    )


def measure_resnet_half(steps):
    """A convolution, its residual, and the GroupNorm after them."""
    groups = 8 if DRY_RUN else 32

    def make_inputs():
        input, *others = make_layer(LESSON)
        return input, *others, torch.randn_like(input)

    def fused(input, weight, bias, _padded, residual):
        return ltx_kernels.conv2d(
            input, weight, bias, 1, 1, residual=residual, return_statistics=True
        )

    def then_norm(convolve):
        def call(*inputs):
            output, statistics = convolve(*inputs)
            return output, ltx_kernels.group_norm(output, groups, statistics=statistics, silu=True)

        return call

    def halo_step(input, weight, bias, padded, residual):
        return steps[HALO_STEP](input, weight, bias, padded).add_(residual), None

    def cudnn(input, weight, bias, _padded, residual):
        rows = (x.movedim(1, -1) for x in (residual, F.conv2d(input, weight, None, 1, 1)))
        return biased_residual(*rows, bias).movedim(-1, 1), None

    def reference(*inputs):
        return in_fp32(LESSON)(*inputs[:-1]) + inputs[-1][:, -CHECKED_CHANNELS:]

    convolutions = {HALO_STEP: halo_step, FUSED_STEP: steps[FUSED_STEP]} if steps else {}
    convolutions |= {"ours": fused, "cudnn unfused": cudnn}
    yield from time_with_errors(
        f"{name_of_layer(LESSON)} with a residual and GroupNorm",
        make_inputs,
        {name: then_norm(convolve) for name, convolve in convolutions.items()},
        errors_from(reference),
        flops_of(LESSON),
    )


def with_use(case, model, layer):
    """Its rows also name the model, and say whether `patch` runs our kernel on this layer."""
    shapes = (
        (layer.size[0], layer.inner, *layer.size[1:]),
        (layer.outer, layer.inner, *taps_of(layer)),
    )
    is_used = not unsupported_shape_reason(geometry_of(layer), *shapes)
    fields = {"model": model, "patch_uses": is_used}
    return dataclasses.replace(
        case, measure=lambda: [row | fields for row in case.measure()], sweep=True
    )


def measure(build):
    steps = ladder(build, CHAPTER, operators.convolution, as_function)
    del steps["ours"]
    plain = {
        name: step for name, step in steps.items() if name not in (FUSED_STEP, UPSAMPLING_STEP)
    }
    yield from measure_layer(name_of_layer(LESSON), LESSON, plain | {"step:2_im2col": unfolded})
    yield from measure_im2col()
    yield from measure_resnet_half(steps)
    upsampling = {name: step for name, step in steps.items() if name == UPSAMPLING_STEP}
    yield from measure_layer(name_of_layer(LESSON_UPSAMPLED), LESSON_UPSAMPLED, upsampling)
    for model, layers in LAYERS.items():
        for layer in layers:
            for case in measure_layer(f"{model}: {name_of_layer(layer)}", layer):
                yield with_use(case, model, layer)
