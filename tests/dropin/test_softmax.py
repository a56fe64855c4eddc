"""softmax: values, masks, layouts, gradients, errors and compilation."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autograd_checks import assert_right_higher_orders
from ltx_kernels import softmax
from reference import DTYPES, random
from target import DEVICE
from test_properties import assert_surroundings_untouched, draw_view, seeded, shapes
from test_rmsnorm import _allocations

# One for each kind of team: part of a warp, single elements, a block, and a cluster.
WIDTHS = (16, 77, 2048, 16392)


def assert_is_softmax(actual, logits, dim=-1):
    """Requires float64's result, computed in fp32 and rounded once, and exact zeros for -inf."""
    assert actual.dtype == logits.dtype
    limits = torch.finfo(logits.dtype)
    torch.testing.assert_close(
        actual.double(),
        logits.double().softmax(dim),
        rtol=limits.eps / 2 + 1e-5,  # The rounding of an exponent of up to 87 is most of that.
        atol=max(limits.smallest_normal * limits.eps, 2.0**-126),
        equal_nan=True,
    )
    assert not actual[logits.isneginf() & ~actual.isnan()].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", WIDTHS)
def test_extreme_logits_behave_as_in_torch(width, dtype):
    x = random(9, width, dtype=dtype)
    limits = torch.finfo(dtype)
    x[0] *= 30
    x[1] -= 1000
    x[2] = limits.min  # How many models mask. A row of it is uniform, not NaN.
    x[3, 1], x[3, 2] = limits.max, limits.min
    x[4, ::2] = -torch.inf
    x[5] = -torch.inf
    x[6, -1] = torch.nan
    x[7, 0] = torch.inf
    before = x.clone()
    result = softmax(x)
    assert_is_softmax(result, x)
    assert torch.equal(result.isnan(), torch.softmax(x, -1).isnan())
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)


def test_a_wide_row_that_is_masked_but_for_its_end():
    x = random(4, 32768, dtype=torch.float32)
    x[:, :-5] = -torch.inf
    result = softmax(x)
    assert_is_softmax(result, x)
    torch.testing.assert_close(result.sum(-1), torch.ones(4, device=DEVICE))


@settings(seeded, max_examples=100)
@given(st.data(), shapes, st.sampled_from(DTYPES))
def test_any_layout_and_dim(data, shape, dtype):
    dim = data.draw(st.just(-1) | st.integers(-len(shape), len(shape) - 1))
    x = draw_view(data.draw, shape, dtype, may_broadcast=True)
    result = softmax(x, dim)
    assert_is_softmax(result, x, dim)
    if dim == -1:
        assert result.stride() == softmax(x.to("meta").as_strided(shape, x.stride())).stride()

    out = draw_view(data.draw, shape, dtype)
    assert softmax(x, dim, out=out) is out
    assert_is_softmax(out, x, dim)
    assert_surroundings_untouched(out)

    softmax(out.copy_(x), dim, out=out)
    assert_is_softmax(out, x, dim)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_contiguous_input_gives_a_contiguous_result(dim):
    assert softmax(random(2, 3, 8), dim).is_contiguous()


def test_views_whose_dim_has_stride_1_need_no_temporary():
    packed = random(2, 5, 3, 4, 16)
    images = random(2, 16, 3, 3).contiguous(memory_format=torch.channels_last)
    assert _allocations(lambda: softmax(packed[:, :, 1])) == 1
    assert _allocations(lambda: softmax(packed[..., 1:])) == 1
    assert _allocations(lambda: softmax(images, 1, out=images)) == 0


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 3072), (3, 0)])
@pytest.mark.parametrize("dim", [0, -1])
def test_empty_tensor(shape, dim):
    result = softmax(random(*shape), dim)
    assert (result.shape, result.dtype) == (shape, torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: softmax(x, 2), IndexError, "dim is 2, but input has 2 dimensions"),
        (lambda x: softmax(x, -3), IndexError, "dim is -3"),
        (lambda x: softmax(x, None), TypeError, "dim must be an int, but it is None"),
        (lambda x: softmax(x.double()), ValueError, "bf16, fp16 or fp32"),
        (lambda x: softmax(x.int(), 0), ValueError, "bf16, fp16 or fp32"),
        (lambda x: softmax(x[0, 0]), ValueError, "1 to 64 dimensions"),
        (lambda x: softmax(x[:1, :1].expand(1, 2**30 + 1)), ValueError, "at most 1073741824"),
        (lambda x: softmax(x, out=x[:1].clone()), ValueError, r"out has shape \[1, 8\]"),
        (lambda x: softmax(x, 0, out=x[:1].clone()), ValueError, r"out has shape \[1, 8\]"),
        (lambda x: softmax(x, out=x.float()), ValueError, "out has dtype fp32"),
        (lambda x: softmax(x[1:], out=x[:-1]), ValueError, "overlap|share"),
        (lambda x: softmax(x, out=x[:1].clone().expand(4, 8)), ValueError, "overlap|share"),
        (lambda x: softmax(x, out=x.to("meta")), ValueError, "meta"),
    ],
)
def test_clear_errors(call, error, message):
    with pytest.raises(error, match=f"ltx_kernels.*({message})"):
        call(random(4, 8))


def gradient_of(x, incoming, dim=-1, function=softmax):
    """The result, and the gradient of `x`."""
    with torch.enable_grad():
        result = function(leaf := x.detach().requires_grad_(), dim)
        return result.detach(), *torch.autograd.grad(result, leaf, incoming)


def assert_is_gradient(actual, x, incoming, dim=-1):
    """Allows two roundings: the gradient's own, and that of the probabilities that were saved."""
    assert actual.dtype == x.dtype
    y, exact = gradient_of(x.double(), incoming.double(), dim, torch.softmax)
    limits = torch.finfo(x.dtype)
    tiny = max(limits.smallest_normal * limits.eps, 2.0**-126)
    rounding = (limits.eps / 2 + 1e-5) * y + tiny
    size = incoming.double().abs()
    bound = 2 * rounding * (size + (y * size).sum(dim, True)) + y * (rounding * size).sum(dim, True)
    assert ((actual - exact).abs() <= bound + tiny).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", WIDTHS)
def test_the_gradient_is_right_repeats_and_overwrites_nothing(width, dtype):
    x, incoming = random(3, width, dtype=dtype), random(3, width, dtype=dtype) + 1
    x[1, ::2] = -torch.inf
    x[2] *= 10
    before = x.clone(), incoming.clone()
    result, gradient = gradient_of(x, incoming)
    assert_is_softmax(result, x)
    assert_is_gradient(gradient, x, incoming)
    assert not gradient[1, ::2].any()
    assert torch.equal(gradient, gradient_of(x, incoming)[1])
    assert all(map(torch.equal, (x, incoming), before))


@settings(seeded, max_examples=50)
@given(st.data(), shapes, st.sampled_from(DTYPES))
def test_the_gradient_in_any_layout_and_dim(data, shape, dtype):
    dim = data.draw(st.just(-1) | st.integers(-len(shape), len(shape) - 1))
    x, incoming = (draw_view(data.draw, shape, dtype, may_broadcast=True) for _ in range(2))
    result, gradient = gradient_of(x, incoming, dim)
    assert result.stride() == softmax(x, dim).stride()
    assert_is_gradient(gradient, x, incoming, dim)


@pytest.mark.parametrize("dim", [0, -1])
def test_only_the_result_is_saved_and_it_serves_a_second_derivative(dim):
    x = random(4, 8, dtype=torch.float32).requires_grad_()
    with torch.enable_grad():
        result = softmax(x, dim)
        assert [saved.data_ptr() for saved in result.grad_fn.saved_tensors] == [result.data_ptr()]
    assert_right_higher_orders(lambda x: softmax(x, dim), lambda x: x.softmax(dim), x)


@pytest.mark.parametrize("level", [60000.0, -1e9, 3e38])
def test_huge_equal_logits_share_alike(level):
    for dtype in (x for x in DTYPES if abs(level) < torch.finfo(x).max):
        for width in (128, 2**16):
            x = torch.full((1, width), level, dtype=dtype, device=DEVICE)
            torch.testing.assert_close(softmax(x), torch.full_like(x, 1 / width), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dim", [0, -1])
def test_a_missing_gradient_is_an_error(dim):
    x, leaf = random(2, 8), random(2, 8).requires_grad_()
    for logits, out in ((leaf, x), (x, leaf)):
        with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient when it writes"):
            softmax(logits, dim, out=out)
    with pytest.raises(RuntimeError, match="softmax computes no gradient"):
        torch.func.jvp(lambda x: softmax(x, dim), (x,), (x,))


@pytest.mark.parametrize("dim", [0, -1])
def test_backward_notices_that_a_saved_tensor_was_overwritten(dim):
    x = random(2, 8)
    with torch.enable_grad():
        loss = (x * random(2, 8).requires_grad_()).sum()
    softmax(x, dim, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["softmax", "softmax_out", "softmax_backward"])
def test_opcheck(name):
    x = random(2, 3, 16).transpose(0, 1)
    arguments = (x.requires_grad_(),) if name == "softmax" else (x, random(3, 2, 16))
    with torch.enable_grad():
        results = torch.library.opcheck(getattr(torch.ops.ltx_kernels, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiles_to_one_graph_for_any_size(backend):
    def step(x, out):
        return softmax(x), softmax(x, 0), softmax(x, out=out)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 12):
        x = random(rows, 16)
        results = compiled(x, torch.empty_like(x))
        assert all(map(torch.equal, results, step(x, torch.empty_like(x))))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_the_gradient_compiles(backend):
    def twice(x, dim):
        return softmax(softmax(x, 0), dim)

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, backend=backend)
    x, incoming = random(5, 16), random(5, 16)
    results = (gradient_of(x, incoming, function=function) for function in (compiled, twice))
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4096, 50257, 262144])
def test_the_gradient_of_more_than_2_to_the_31_elements_repeats(width):
    rows = 2**31 // width + 5
    x, incoming = torch.randn(2, rows, width, dtype=torch.bfloat16, device=DEVICE)
    gradient = gradient_of(x, incoming)[1]
    for part in (slice(0, 8), slice(rows // 2 - 4, rows // 2 + 4), slice(rows - 8, rows)):
        assert_is_gradient(gradient[part], x[part], incoming[part])
    assert torch.equal(gradient, gradient_of(x, incoming)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8, 4096, 50257, 131072, 2**20])
def test_more_than_2_to_the_31_elements(width):
    rows = 2**31 // width + 5
    x = torch.randn(rows, width, dtype=torch.bfloat16, device=DEVICE)
    result = softmax(x)
    for start in (0, rows // 2 - 4, rows - 8):  # Past 2^31 bytes, then past 2^31 elements.
        assert_is_softmax(result[start : start + 8], x[start : start + 8])


@pytest.mark.gpu
def test_the_widest_row():
    x = torch.full((2**30,), -torch.inf, dtype=torch.bfloat16, device=DEVICE)
    x[-4096:].normal_()
    result = softmax(x)
    assert_is_softmax(result[-4096:], x[-4096:])
    assert not result[:-4096].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 262144), (300, 262144), (900, 40000), (50, 600001)])
def test_repeated_calls_agree_bit_for_bit(shape, dtype):
    x = random(*shape, dtype=dtype)
    first = softmax(x)
    assert_is_softmax(first, x)
    assert all(torch.equal(softmax(x), first) for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [512, 131072])
def test_a_graph_of_dependent_calls_replays_with_new_inputs(width):
    x = random(33, width)
    softmax(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # It captures on a side stream.
        first = softmax(x)
        second = softmax(first)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_is_softmax(first, x)
        assert_is_softmax(second, first)
