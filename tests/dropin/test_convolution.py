"""ltx_kernels.conv2d and conv3d, against PyTorch in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import ltx_kernels
from launches import launched_kernels
from ltx_kernels import PixelNorm, conv2d, conv3d
from target import DEVICE

pytestmark = pytest.mark.wgmma
CAUSAL = ((2, 0), 1, 1)


def draw(*shape, dtype=torch.bfloat16, scale=1.0):
    return (scale * torch.randn(shape)).to(DEVICE, dtype)


def draw_weight(*shape, dtype=torch.bfloat16):
    return draw(*shape, dtype=dtype, scale=torch.Size(shape[1:]).numel() ** -0.5)


def last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def exact(tensor):
    return None if tensor is None else tensor.double()


def assert_rounded_once(actual, expected, roundings=1):
    """`roundings` of 4 allows for upsampling's rounded sums of weights."""
    eps = torch.finfo(actual.dtype).eps
    assert actual.shape == expected.shape
    assert actual.movedim(1, -1).is_contiguous()
    torch.testing.assert_close(
        actual.double(), expected, rtol=0.51 * eps, atol=1e-4 + (roundings - 1) * eps
    )


def relaid(tensor, rng):
    """The same values, as one of the layouts that a caller may have."""
    kind = rng.choice(["first", "last", "cropped", "misaligned"])
    if kind == "cropped":
        return last(F.pad(tensor, (1, 2)))[..., 1:-2]
    if kind == "misaligned":
        pixels = tensor.movedim(1, -1)
        return F.pad(pixels.flatten(), (1, 0))[1:].view(pixels.shape).movedim(-1, 1)
    return last(tensor) if kind == "last" else tensor


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_layout_and_geometry(seed):
    rng = random.Random(seed)
    dtype, axes = rng.choice([torch.bfloat16, torch.float16]), rng.choice([2, 3])
    side, stride = rng.choice([1, 3, 3, 3]), rng.choice([1, 1, 2])
    taps = (rng.choice([1, 2, 3]), side, side)[-axes:]
    size = (rng.randint(3, 4), rng.randint(3, 19), rng.randint(3, 19))[-axes:]
    strides = (rng.choice([1, 2]), stride, stride)[-axes:]
    most = (taps[0] - 1, side // 2, side // 2)[-axes:]
    padding = [(rng.randint(0, x), rng.randint(0, x)) for x in most]
    batch, inner, outer = rng.choice([1, 2]), rng.choice([3, 4, 8, 40]), rng.choice([1, 3, 16, 32])
    input = draw(batch, inner, *size, dtype=dtype)
    weight = draw_weight(outer, inner, *taps, dtype=dtype)
    bias, add = draw(2 * outer, dtype=dtype)[::2], draw(batch, outer + 1, dtype=dtype)[:, 1:]

    padded = F.pad(exact(input), [x for pair in reversed(padding) for x in pair])
    expected = getattr(F, f"conv{axes}d")(padded, exact(weight), exact(bias), strides)
    residual = draw(*expected.shape, dtype=dtype)
    expected += exact(residual) + exact(add).view(batch, outer, *[1] * axes)
    arguments = relaid(input, rng), relaid(weight, rng), bias, strides, padding
    function = conv2d if axes == 2 else conv3d
    assert_rounded_once(function(*arguments, add=add, residual=relaid(residual, rng)), expected)


@pytest.mark.parametrize("mode", ["zeros", "replicate", "reflect"])
@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("channels", [3, 16])
def test_borders_and_upsampling(mode, upsample, channels):
    input, weight = draw(2, channels, 4, 5), draw_weight(16, channels, 3, 3)
    large = F.interpolate(exact(input), scale_factor=2 if upsample else 1)
    padded = F.pad(large, (1, 1, 1, 1), "constant" if mode == "zeros" else mode)
    actual = conv2d(input, weight, padding=1, padding_mode=mode, upsample=upsample)
    assert_rounded_once(actual, F.conv2d(padded, exact(weight)), 4 if upsample else 1)


@pytest.mark.parametrize(
    ("largest_weight", "largest_input"), [(57344.0, 2.0**-8), (7 * 2.0**-24, 2.0**12)]
)
@pytest.mark.parametrize("outer", [3, 16])
def test_upsampling_is_exact_at_both_ends_of_fp16(largest_weight, largest_input, outer):
    """Sums of the largest weights overflow fp16, and a quarter of the smallest would vanish."""
    input = (torch.randint(-4, 5, (2, 8, 3, 4)) * largest_input / 4).to(DEVICE, torch.float16)
    weight = (torch.randint(8, (outer, 8, 3, 3)) * largest_weight / 7).to(DEVICE, torch.float16)
    bias = draw(outer, dtype=torch.float16, scale=largest_input * largest_weight)
    large = F.interpolate(exact(input), scale_factor=2)
    expected = F.conv2d(large, exact(weight), exact(bias), padding=1)
    actual = conv2d(input, weight, bias, padding=1, upsample=True)
    torch.testing.assert_close(actual.double(), expected, rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("chunks", [(9,), (1, 4, 4), (1, 1, 7)], ids=str)
def test_a_causal_convolution_has_one_result_in_any_chunks(chunks, mode):
    video, weight = draw(1, 8, 9, 3, 4), draw_weight(16, 8, 3, 3, 3)
    padded = F.pad(exact(video), (1, 1, 1, 1, 2, 0), "constant" if mode == "zeros" else mode)
    result, start = last(video.new_empty(1, 16, 9, 3, 4)), 0
    for length in chunks:
        cache, part = video[:, :, max(start - 2, 0) : start], slice(start, start + length)
        options = {"padding_mode": mode, "cache": cache, "out": result[:, :, part]}
        conv3d(last(video)[:, :, part], weight, padding=CAUSAL, **options)
        start += length
    assert_rounded_once(result, F.conv3d(padded, exact(weight)))


def test_channels_last_operands_take_one_launch():
    input, weight = last(draw(1, 32, 2, 3, 4)), last(draw_weight(32, 32, 3, 3, 3))
    cache = last(draw(1, 32, 2, 3, 4))
    _, names = launched_kernels(lambda: conv3d(input, weight, padding=CAUSAL, cache=cache))
    assert ["convolution_kernel" in name for name in names] == [True]


@pytest.mark.parametrize("clamp", [False, True])
def test_the_norm_is_channel_rmsnorm_of_the_unrounded_result(clamp):
    input, weight, bias = draw(2, 8, 4, 5), draw_weight(24, 8, 3, 3), draw(24)
    norm = PixelNorm(draw(24), 1e-6, draw(2, 24), draw(1, 24), clamp)
    y = F.conv2d(exact(input), exact(weight), exact(bias), padding=1)
    y = y * (y.square().mean(1, keepdim=True) + (0 if clamp else norm.eps)).rsqrt()
    gain = exact(norm.weight) * (1 + exact(norm.scale))
    expected = F.silu(y * gain[..., None, None] + exact(norm.shift)[..., None, None])
    assert_rounded_once(conv2d(input, weight, bias, padding=1, norm=norm), expected)


@pytest.mark.parametrize("groups", [1, 3, 12])
def test_group_norm_takes_the_statistics_and_makes_one_pass(groups):
    input, weight, bias = draw(2, 8, 18, 9), draw_weight(48, 8, 3, 3), draw(48) + 30
    images, statistics = conv2d(input, weight, bias, padding=1, return_statistics=True)
    actual, names = launched_kernels(
        lambda: ltx_kernels.group_norm(images, groups, statistics=statistics)
    )
    assert_rounded_once(actual, F.group_norm(exact(images), groups))
    assert ["apply_kernel" in name for name in names] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_groups": 8}, "multiple of 4 channels"),
        ({"add": lambda: draw(16)}, "cannot be combined with add"),
        ({"statistics": lambda: draw(1, 4, 3, dtype=torch.float32)}, r"\[N, C / 4, 4\]"),
        ({"statistics": lambda: draw(1, 4, 4)}, "must be fp32"),
    ],
)
def test_statistics_that_do_not_fit_are_refused(options, message):
    arguments = {"num_groups": 2, "statistics": draw(1, 4, 4, dtype=torch.float32)}
    arguments |= {name: x() if callable(x) else x for name, x in options.items()}
    with pytest.raises(ValueError, match=message):
        ltx_kernels.group_norm(draw(1, 16, 2, 2), **arguments)


def test_the_norms_operands_may_have_the_shapes_that_channel_rmsnorm_takes():
    input, weight, gamma, shift = draw(2, 8, 3, 3), draw(16, 8, 3, 3), draw(16), draw(2, 16)
    shaped = PixelNorm(gamma[:, None, None], shift=shift[..., None, None])
    expected = conv2d(input, weight, norm=PixelNorm(gamma, shift=shift))
    assert torch.equal(conv2d(input, weight, norm=shaped), expected)


def test_statistics_that_overlap_an_operand_are_refused(monkeypatch):
    input = last(draw(1, 8, 4, 4))
    statistics = input.movedim(1, -1).flatten().view(torch.float32)[:16].view(1, 4, 4)
    monkeypatch.setattr(input, "new_empty", lambda *_, **__: statistics, raising=False)
    with pytest.raises(ValueError, match="statistics overlaps input"):
        conv2d(input, draw_weight(16, 8, 3, 3), return_statistics=True)


def test_an_empty_batch_gives_an_empty_result():
    assert conv2d(draw(0, 8, 4, 4), draw(16, 8, 3, 3)).shape == (0, 16, 2, 2)


BAD_CALLS = {
    "1x1 or 3x3": lambda x, w: conv2d(x, draw(16, 8, 5, 5)),
    "stride must be 1 or 2": lambda x, w: conv2d(x, w, stride=3),
    "same for rows and columns": lambda x, w: conv2d(x, w, stride=(1, 2)),
    "at most half the kernel": lambda x, w: conv2d(x, w, padding=2),
    "must be an int, or have 2": lambda x, w: conv2d(x, w, padding="same"),
    "are 1.0 and 0": lambda x, w: conv2d(x, w, stride=1.0),
    "may be a pair": lambda x, w: conv2d(x, w, padding=((1, 1, 1), 1)),
    "must be a PixelNorm": lambda x, w: conv2d(x, w, norm=(None, 1e-6)),
    "too few pixels": lambda x, w: conv2d(x[:, :, :1], w, padding=1, padding_mode="reflect"),
    "fp32, but input has": lambda x, w: conv2d(x, w, draw(16).float()),
    "padding mode must be": lambda x, w: conv2d(x, w, padding=1, padding_mode="circular"),
    "only zeros can": lambda x, w: conv2d(x, w, padding=(1, 0), padding_mode="reflect"),
    "upsampling needs": lambda x, w: conv2d(x, w, upsample=True),
    "of 4 dimensions": lambda x, w: conv2d(x[0], w),
    "smaller, with its padding": lambda x, w: conv2d(x[:, :, :2], w),
    "does not fit a weight": lambda x, w: conv2d(x, w[:, :4]),
    "bf16 or fp16": lambda x, w: conv2d(x.float(), w.float()),
    "weight has dtype fp16": lambda x, w: conv2d(x, w.half()),
    r"bias has shape \[8\]": lambda x, w: conv2d(x, w, draw(8)),
    "residual has shape": lambda x, w: conv2d(x, w, residual=x),
    "out has shape": lambda x, w: conv2d(x, w, out=x),
    "out must be channels-last": lambda x, w: conv2d(x, w, out=draw(1, 16, 3, 3)),
    "overlap": lambda x, w: conv2d(x, w[:8], padding=1, out=x),
    "a norm at most 192": lambda x, w: conv2d(x, draw(200, 8, 3, 3), norm=PixelNorm()),
    "but not both": lambda x, w: conv2d(x, w, norm=PixelNorm(), return_statistics=True),
    "cache has 1 frames": lambda x, w: conv3d(x[:, :, None], w[:, :, None], cache=x[:, :, None]),
    "only in its frames": lambda x, w: conv3d(
        x[:, :, None], draw(16, 8, 3, 3, 3), padding=CAUSAL, cache=draw(1, 8, 1, 5, 4)
    ),
    "frames are padded by": lambda x, w: conv3d(
        x[:, :, None], draw(16, 8, 3, 3, 3), padding=1, padding_mode="reflect"
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_anything_else_is_a_clear_error(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](last(draw(1, 8, 5, 5)), draw(16, 8, 3, 3))


def test_it_refuses_to_drop_a_gradient():
    with torch.enable_grad(), pytest.raises(RuntimeError, match="conv2d"):
        conv2d(draw(1, 8, 4, 4), draw(16, 8, 3, 3).requires_grad_())


def test_it_compiles_to_one_graph_and_counts_torchs_flops():
    input, weight = draw(1, 8, 4, 5), draw_weight(16, 8, 3, 3)

    def layer(x):
        y, statistics = conv2d(x, weight, padding=1, padding_mode="reflect", return_statistics=True)
        return ltx_kernels.group_norm(y, 2, statistics=statistics)

    with FlopCounterMode(display=False) as counter:
        expected = layer(input)
    assert counter.get_total_flops() == 2 * 20 * weight.numel()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(input), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("left_over", [1, 2], ids=["single blocks", "clusters"])
def test_a_last_wave_in_narrower_tiles_has_the_same_results(left_over):
    patches = torch.cuda.get_device_properties(0).multi_processor_count + left_over
    input, weight = last(draw(1, 512, 16, 16 * patches)), last(draw_weight(192, 512, 3, 3))
    residual = last(draw(1, 192, 16, 16 * patches))
    (result, statistics), names = launched_kernels(
        lambda: conv2d(input, weight, padding=1, residual=residual, return_statistics=True)
    )
    assert sum("convolution_kernel" in name for name in names) == 2
    assert_rounded_once(result, F.conv2d(exact(input), exact(weight), padding=1) + residual)
    means = exact(result).view(1, 48, 4, 16, -1).mean((2, 3, 4))
    torch.testing.assert_close(statistics[..., 1].double(), means, rtol=0, atol=1e-5)


@pytest.mark.gpu
def test_the_last_pixel_of_more_than_2_to_the_31_elements_is_as_right_as_the_first():
    video = torch.randn(1, 57, 480, 832, 96, device=DEVICE, dtype=torch.bfloat16).movedim(-1, 1)
    weight = draw_weight(96, 96, 3, 3, 3)
    result = conv3d(video, weight, padding=CAUSAL, residual=video)
    assert result.numel() > 2**31
    corner = exact(video[:, :, -3:, -9:, -9:])
    expected = F.conv3d(F.pad(corner, (0, 1, 0, 1)), exact(weight)) + corner[:, :, -1:, 1:, 1:]
    assert_rounded_once(last(result[:, :, -1:, -8:, -8:]), expected)
