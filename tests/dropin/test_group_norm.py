"""group_norm and channel_rmsnorm against float64: formats, operands, errors and compilation."""

import math

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
from hypothesis import given, settings
from hypothesis import strategies as st

from ltx_kernels import channel_rmsnorm, group_norm, group_norm_silu
from reference import DTYPES, random
from target import DEVICE
from test_properties import assert_surroundings_untouched, seeded
from test_rmsnorm import _allocations
from test_transpose import draw_view, stock_last, torch_copies

FORMATS = pytest.mark.parametrize("arrange", [torch.clone, stock_last], ids=["first", "last"])


def spread(operand, x, absent=0.0):
    """`operand` in float64, shaped to broadcast against `x`."""
    if isinstance(operand, tuple):
        return sum(spread(part, x) for part in operand)
    if operand is None:
        return absent
    return operand.double().reshape(-1, x.size(1), *[1] * (x.dim() - 2))


def group_norm64(x, groups, weight=None, bias=None, eps=1e-5, add=None, silu=False):
    grouped = (x.double() + spread(add, x)).reshape(len(x), groups, -1)
    variance, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
    y = ((grouped - mean) / (variance + eps).sqrt()).reshape(x.shape)
    y = y * spread(weight, x, 1.0) + spread(bias, x)
    return F.silu(y) if silu else y


def channel_rmsnorm64(
    x, weight=None, eps=1e-8, add=None, scale=None, shift=None, silu=False, clamp=False
):
    y = x.double() + spread(add, x)
    if clamp:
        y = F.normalize(y, dim=1, eps=eps) * math.sqrt(x.size(1))
    else:
        y = y / (y.square().mean(1, keepdim=True) + eps).sqrt()
    y = y * spread(weight, x, 1.0) * (1 + spread(scale, x)) + spread(shift, x)
    return F.silu(y) if silu else y


def assert_close(actual, exact, atol=1e-5):
    """One rounding, after fp32 arithmetic on terms that may cancel."""
    rtol = torch.finfo(actual.dtype).eps / 2 + 4e-6
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=atol)


@FORMATS
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        *[((2, 80, 6, 8), 8, dtype) for dtype in DTYPES],  # One launch.
        *[((2, 40, 48, 56), 4, dtype) for dtype in DTYPES],  # Two.
        ((1, 240, 2, 20, 24), 8, torch.bfloat16),
        ((1, 160, 24, 24), 2, torch.float16),
        ((1, 64, 90, 88), 32, torch.bfloat16),  # Three, if channels-last.
        ((2, 30, 2501), 3, torch.float16),  # No vectors.
        ((2, 328, 5), 1, torch.bfloat16),  # More channels in a group than in a slab.
        ((3, 48), 3, torch.float32),
    ],
)
def test_group_norm_with_every_operand(shape, groups, dtype, arrange):
    x = arrange(random(*shape, dtype=dtype) + 1)
    weight, bias, table = random(3, shape[1], dtype=dtype)
    add = (table, random(*shape[:2], dtype=torch.float32))
    result = group_norm_silu(x, groups, weight, bias, add=add)
    assert_close(result, group_norm64(x, groups, weight, bias, add=add, silu=True))
    assert result.stride() == x.stride()
    assert group_norm_silu(x, groups, weight, bias, add=add, out=x) is x
    assert torch.equal(x, result)


@FORMATS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [3, 16, 96, 128, 384, 640, 2048, 5128])
def test_channel_rmsnorm_with_every_operand(channels, dtype, arrange):
    x = arrange(random(2, channels, 1, 3 if channels > 1000 else 13, 8, dtype=dtype))
    scale, shift = random(2, 2, channels, 1, 1, 1, dtype=torch.float32).unbind(1)
    weight, table, embedding = random(3, channels, dtype=dtype)
    options = {"add": (table, embedding), "scale": scale, "shift": shift, "silu": True}
    result = channel_rmsnorm(x, weight, **options)
    assert_close(result, channel_rmsnorm64(x, weight, **options))
    assert result.stride() == x.stride()
    assert torch.equal(channel_rmsnorm(x, weight, **options, out=x), result)


def test_channel_rmsnorm_in_several_rounds():
    x = stock_last(random(1, 96, 300, 293, dtype=torch.float32))
    assert_close(channel_rmsnorm(x), channel_rmsnorm64(x))


@FORMATS
def test_they_match_the_stock_modules(arrange):
    x = arrange(random(2, 96, 2, 4, 4, dtype=torch.float32))
    x[0, :, 0, 0, 0] = 0
    x[0, :, 0, 0, 1] *= 1e-14  # Shorter than Wan's eps.
    wan, stock = WanRMS_norm(96, images=False).to(DEVICE), torch.nn.GroupNorm(32, 96).to(DEVICE)
    for parameter in (wan.gamma, stock.weight, stock.bias):
        parameter.normal_()
    torch.testing.assert_close(channel_rmsnorm(x, wan.gamma, 1e-12, clamp=True), wan(x))
    torch.testing.assert_close(group_norm(x, 32, stock.weight, stock.bias), stock(x))


@FORMATS
def test_a_large_mean_costs_no_more_accuracy_than_in_torch(arrange):
    x = 300 + 0.05 * random(1, 80, 64, 64, dtype=torch.float32)
    exact = group_norm64(x, 8, silu=True)
    stock_error = (F.silu(F.group_norm(x, 8)) - exact).abs().max()
    assert (group_norm_silu(arrange(x), 8) - exact).abs().max() <= 3 * stock_error


@FORMATS
def test_an_outlier_in_the_corner_costs_no_accuracy(arrange):
    x = random(1, 16, 64, 64, dtype=torch.float32)
    x[:, :, 0, 0] = 1000
    assert_close(group_norm(arrange(x), 2), group_norm64(x, 2))


@FORMATS
def test_a_nan_spoils_only_the_values_that_share_its_statistics(arrange):
    x = arrange(random(2, 40, 4, 8))
    x[1, 12, 2, 3] = torch.nan
    assert torch.equal(group_norm(x, 4).isnan(), group_norm64(x, 4).isnan())
    assert torch.equal(channel_rmsnorm(x, clamp=True).isnan(), channel_rmsnorm64(x).isnan())


def draw_operand(draw, x):
    samples, channels, *pixels = x.shape
    ones = [1] * len(pixels)
    shapes = [(channels,), (channels, *ones), (1, channels), (samples, channels, *ones), None]
    if (shape := draw(st.sampled_from(shapes))) is None:
        return None
    dtype = draw(st.sampled_from([x.dtype, torch.float32]))
    offset, step = draw(st.sampled_from([(0, 1)] * 6 + [(1, 1), (0, 2)]))
    return random(math.prod(shape) * step + offset, dtype=dtype)[offset::step].view(shape)


@settings(seeded, max_examples=120)
@given(
    st.data(),
    st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 4]), st.sampled_from([1, 3, 8, 10])),
    st.lists(st.sampled_from([1, 3, 4, 8]), min_size=1, max_size=3),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_any_layout(data, sizes, pixels, dtype, last):
    samples, groups, width = sizes
    shape = (samples, groups * width, *pixels)
    x = draw_view(data.draw, shape, dtype, last).copy_(random(*shape, dtype=dtype))
    if data.draw(st.integers(0, 7)) == 7:
        x = x.narrow(data.draw(st.integers(0, 2)), 0, 1).expand(shape)
    weight, bias, scale, *add = (draw_operand(data.draw, x) for _ in range(5))
    options = {"weight": weight, "eps": 0.1, "add": tuple(add), "silu": data.draw(st.booleans())}
    if data.draw(st.booleans()):
        function, arguments = group_norm, (groups,)
        options |= {"bias": bias}
        exact = group_norm64(x, groups, **options)
    else:
        function, arguments = channel_rmsnorm, ()
        options |= {"scale": scale, "shift": bias, "clamp": data.draw(st.booleans())}
        exact = channel_rmsnorm64(x, **options)
    result = function(x, *arguments, **options)
    assert_close(result, exact)
    meta = torch.empty_strided(shape, x.stride(), dtype=dtype, device="meta")
    assert result.stride() == function(meta, *arguments).stride(), "torch.compile expects others"

    out = draw_view(data.draw, shape, dtype, data.draw(st.sampled_from([last, last, not last])))
    assert function(x, *arguments, **options, out=out) is out
    assert_close(out, exact)
    assert_surroundings_untouched(out)


@FORMATS
def test_the_result_goes_straight_behind_cached_frames(arrange):
    x, joined = arrange(random(2, 96, 3, 4, 4)), arrange(random(2, 96, 5, 4, 4))
    expected = torch.cat([joined[:, :, :2], channel_rmsnorm(x, silu=True)], 2)
    frames = joined[:, :, 2:]
    assert torch_copies(lambda: channel_rmsnorm(x, silu=True, out=frames)) == 0
    assert _allocations(lambda: channel_rmsnorm(x, silu=True, out=frames)) == 0
    assert torch.equal(joined, expected)


@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 0, 4), (2, 8, 0, 4, 4)])
def test_empty_tensor(shape):
    assert group_norm(random(*shape), 2).shape == shape
    assert channel_rmsnorm(random(*shape)).shape == shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: group_norm(x.flatten(), 2), "N, C"),
        (lambda x: group_norm(x, 3), "divide the 8 channels"),
        (lambda x: group_norm(x, 0), "positive"),
        (lambda x: group_norm(x, 2, eps=-1.0), "eps"),
        (lambda x: group_norm(x.double(), 2), "bf16"),
        (lambda x: group_norm(x, 2, random(4)), "weight has shape"),
        (lambda x: group_norm(x, 2, None, random(8).half()), "bias has dtype"),
        (lambda x: group_norm(x, 2, random(8).to("meta")), "meta"),
        (lambda x: group_norm(x, 2, add=x), "add has shape"),
        (lambda x: group_norm(x, 2, add=random(3, 8)), "add has shape"),
        (lambda x: group_norm(x, 2, add=(None, None, None)), "pair"),
        (lambda x: group_norm(x, 2, out=x[:1]), "out has shape"),
        (lambda x: group_norm(x, 2, out=x.transpose(2, 3)), "out overlaps input"),
        (lambda x: group_norm(x, 2, x[0, :, 0, 0], out=x), "out overlaps weight"),
        (lambda x: channel_rmsnorm(x, shift=random(2, 4)), "shift has shape"),
        (lambda x: channel_rmsnorm(x, out=x.float()), "out has dtype"),
    ],
)
def test_clear_errors(call, message):
    with pytest.raises((ValueError, RuntimeError), match=f"ltx_kernels.*{message}"):
        call(random(2, 8, 4, 4))


def test_a_missing_gradient_is_an_error():
    x, learned = random(1, 8, 4), random(8).requires_grad_()
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="group_norm computes no"):
            group_norm(x, 2, add=(None, learned))
        with pytest.raises(RuntimeError, match="channel_rmsnorm computes no"):
            channel_rmsnorm(x, scale=learned)


@pytest.mark.parametrize("suffix", ["", "_out"])
@pytest.mark.parametrize("name", ["group_norm", "channel_rmsnorm"])
def test_opcheck(name, suffix):
    x, row = stock_last(random(2, 8, 3, 4)), random(8)
    if name == "group_norm":
        arguments = (x, 2, row, None, 1e-5, None, random(2, 8), True, None)
    else:
        arguments = (x, row, 1e-8, None, None, random(2, 8), None, True, False)
    arguments += (x.clone(),) if suffix else ()
    operator = getattr(torch.ops.ltx_kernels, name + suffix).default
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiles_to_one_graph_for_any_size(backend):
    def step(x, row):
        y = group_norm_silu(x, 2, row, add=(row, None))
        return channel_rmsnorm(y, row, silu=True, out=y)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for height in (5, 12):
        x, row = stock_last(random(2, 16, height, 4)), random(16)
        assert torch.equal(compiled(x, row), step(x, row))


@pytest.mark.gpu
@FORMATS
@pytest.mark.parametrize(
    "shape", [(2, 320, 128, 128), (2, 1920, 32, 32), (1, 128, 1024, 1024), (70000, 64, 4, 4)]
)
def test_model_sizes_in_a_replayed_graph(shape, arrange):
    source, add = arrange(random(*shape)), random(*shape[:2])
    graph = torch.cuda.CUDAGraph()
    group_norm(source, 32)
    with torch.cuda.graph(graph):
        x = channel_rmsnorm(source)  # It lets the next kernel start early.
        first = group_norm_silu(x, 32, add=add)
        second = group_norm(first, 32)
    for _ in range(3):
        source.normal_()
        graph.replay()
        assert_close(x, channel_rmsnorm64(source))
        assert_close(first, group_norm64(x, 32, add=add, silu=True))
        assert_close(second, group_norm64(first, 32))
        assert torch.equal(second, group_norm(first, 32))


@pytest.mark.gpu
@FORMATS
def test_more_than_2_to_the_31_elements(arrange):
    tile = random(1, 136, 4, 4096)
    x = arrange(tile.repeat(1, 1, 1024, 1))  # It has the statistics of the tile.
    assert_close(group_norm(x, 17)[:, :, -4:], group_norm64(tile, 17))
    assert_close(channel_rmsnorm(x)[:, :, -4:], channel_rmsnorm64(tile))


@pytest.mark.parametrize("pixels", [16, 48], ids=["one launch", "two"])
@pytest.mark.parametrize("where", [(0, 0), (0, ...), (..., 0)], ids=["value", "channel", "pixel"])
def test_an_outlier_where_the_sums_take_their_pivot(where, pixels):
    x = random(1, pixels, pixels, 80, dtype=torch.float32).movedim(-1, 1)
    x.flatten(2)[0][where] += 1e4
    exact = torch.nn.functional.group_norm(x.double(), 2)
    torch.testing.assert_close(group_norm(x, 2).double(), exact, rtol=2e-5, atol=2e-5)
