"""cross_entropy: losses, gradients, ignored rows, layouts, errors and compilation."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from autograd_checks import assert_right_higher_orders
from ltx_kernels import cross_entropy
from reference import DTYPES, random
from target import DEVICE
from test_properties import draw_view, seeded

REDUCTIONS = ("none", "mean", "sum")


def targets(classes, *shape):
    return torch.randint(classes, shape, device=DEVICE)


def both_passes(x, target, incoming=None, function=cross_entropy, **options):
    """The loss, and the gradient of `x`."""
    with torch.enable_grad():
        loss = function(leaf := x.detach().requires_grad_(), target, **options)
        incoming = torch.ones_like(loss) if incoming is None else incoming.to(loss.dtype)
        return loss.detach(), *torch.autograd.grad(loss, leaf, incoming)


def assert_matches_float64(results, x, target, incoming=None, **options):
    loss, gradient = results
    # On a GPU, torch's mean of one unbatched and ignored target is 0. Otherwise it is NaN.
    exact_loss, exact = (
        each.to(DEVICE)
        for each in both_passes(
            x.double().cpu(),
            target.cpu(),
            None if incoming is None else incoming.cpu(),
            F.cross_entropy,
            **options,
        )
    )
    assert (loss.dtype, gradient.dtype) == (torch.float32, x.dtype)
    torch.testing.assert_close(loss.double(), exact_loss, rtol=2e-6, atol=4e-6, equal_nan=True)
    limits = torch.finfo(x.dtype)
    tiny = max(limits.smallest_normal * limits.eps, 2.0**-120)
    # Only a target's gradient is a difference, which may cancel.
    axis = min(1, x.dim() - 1)
    classes = torch.arange(x.size(axis), device=DEVICE).view(-1, *[1] * (x.dim() - axis - 1))
    largest = 1 if incoming is None or not incoming.numel() else incoming.abs().max()
    cancelling = 1e-6 * largest * (classes == target.unsqueeze(axis))
    bound = (limits.eps / 2 + 1e-5) * exact.abs() + cancelling + tiny
    assert (((gradient - exact).abs() <= bound) | (gradient.isnan() & exact.isnan())).all()


def check(x, target, incoming=None, **options):
    results = both_passes(x, target, incoming, **options)
    assert_matches_float64(results, x, target, incoming, **options)
    return results


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_both_passes_are_right_repeat_and_overwrite_nothing(reduction, dtype):
    x, target = 3 * random(7, 1001, dtype=dtype), targets(1001, 7)
    target[2] = -100
    incoming = torch.randn([7] if reduction == "none" else [], device=DEVICE)
    before = x.clone(), target.clone(), incoming.clone()
    results = check(x, target, incoming, reduction=reduction)
    assert all(map(torch.equal, results, both_passes(x, target, incoming, reduction=reduction)))
    assert torch.equal(cross_entropy(x, target, reduction=reduction), results[0])
    assert all(map(torch.equal, (x, target, incoming), before))


@pytest.mark.parametrize("classes", [1, 50257, 262144])
def test_vocabularies(classes):
    check(random(2, classes), torch.tensor([classes - 1, 0], device=DEVICE))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [16, 2049])
def test_extreme_logits_behave_as_in_torch(classes, dtype):
    x = random(9, classes, dtype=dtype)
    x[0] *= 30
    x[1] -= 1000
    x[2] = torch.finfo(dtype).min
    x[3, ::2] = -torch.inf
    x[4, 1] = -torch.inf  # At the target: the loss is infinite, and the gradient is not.
    x[5] = -torch.inf
    x[6, -1] = torch.nan
    x[7, 0] = torch.inf
    loss, gradient = check(x, torch.ones(9, dtype=torch.int64, device=DEVICE), reduction="none")
    assert loss.isnan().nonzero().flatten().tolist() == [5, 6, 7]
    assert not gradient[3, ::2].any()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_with_nothing_to_count(rows, reduction):
    target = torch.full((rows,), 5, device=DEVICE)
    loss, gradient = check(random(rows, 8), target, ignore_index=5, reduction=reduction)
    assert loss.isnan().all() if reduction == "mean" else not loss.any()
    assert not gradient.any()


def test_the_logits_of_an_ignored_row_do_not_matter():
    x, target = random(3, 77), torch.tensor([4, -100, 6], device=DEVICE)
    expected = check(x, target)
    x[1] = torch.nan
    assert all(map(torch.equal, both_passes(x, target), expected))


@pytest.mark.parametrize("wrong", [77, -1, 2**32 + 5, -(2**63)])
def test_a_target_that_is_no_class_gives_nan(wrong):
    x, target = random(2, 77), torch.tensor([wrong, 6], device=DEVICE)
    loss, gradient = both_passes(x, target, reduction="none")
    assert loss[0].isnan()
    assert gradient[0].isnan().all()
    assert_matches_float64((loss[1], gradient[1]), x[1], target[1])
    assert cross_entropy(x, target).isnan()


@settings(seeded, max_examples=60)
@given(st.data(), st.integers(1, 300), st.sampled_from(DTYPES), st.sampled_from(REDUCTIONS))
def test_any_shape_and_layout(data, classes, dtype, reduction):
    batch = data.draw(st.lists(st.integers(1, 4), max_size=3))
    x = draw_view(data.draw, (*batch[:1], classes, *batch[1:]), dtype, may_broadcast=True)
    target = targets(classes, *batch, 2)[..., 0]
    shape = tuple(batch) if reduction == "none" else ()
    incoming = torch.randn(data.draw(st.sampled_from([shape, ()])), device=DEVICE).expand(shape)
    check(x, target, incoming, reduction=reduction, ignore_index=data.draw(st.integers(-1, 2)))


def test_it_saves_the_logits_themselves_and_eight_bytes_a_row():
    x, target = random(2, 5, 64).requires_grad_(), targets(64, 2, 5)
    saved = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        cross_entropy(x.transpose(1, 2), target)
    given = (x.data_ptr(), target.data_ptr())
    assert sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in given) == 8 * 10 + 4


def test_the_loss_may_be_changed_in_place_but_the_logits_may_not():
    x, target = random(4, 8).requires_grad_(), targets(8, 4)
    with torch.enable_grad():
        loss = cross_entropy(logits := x.clone(), target)
        loss /= 2
        loss.backward(retain_graph=True)
        assert torch.equal(2 * x.grad, both_passes(x, target)[1])
        logits += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_second_derivatives_and_batches(reduction):
    target = targets(8, 4)
    target[1] = -100
    ours, exact = (
        functools.partial(function, target=target, reduction=reduction)
        for function in (cross_entropy, torch.nn.functional.cross_entropy)
    )
    assert_right_higher_orders(ours, exact, random(4, 8, dtype=torch.float32))


@pytest.mark.parametrize("level", [60000.0, -1e9, 3e38])
def test_huge_equal_logits_share_alike(level):
    for dtype in (x for x in DTYPES if abs(level) < torch.finfo(x).max):
        x = torch.full((1, 128), level, dtype=dtype, device=DEVICE, requires_grad=True)
        with torch.enable_grad():
            loss = cross_entropy(x, torch.zeros(1, dtype=torch.int64, device=DEVICE))
        loss.backward()
        assert loss.item() == pytest.approx(math.log(128))
        assert x.grad[0].tolist() == pytest.approx([1 / 128 - 1] + [1 / 128] * 127, rel=1e-5)


def test_a_missing_derivative_is_an_error():
    x, target = random(4, 8).requires_grad_(), targets(8, 4)
    with pytest.raises(RuntimeError, match="cross_entropy computes no gradient"):
        torch.func.jvp(lambda x: cross_entropy(x, target), (x,), (x,))


def backward_with(x, target, **changes):
    loss, summaries, counted = torch.ops.ltx_kernels.cross_entropy(x, target, -100, 1)
    arguments = {"grad_loss": loss, "summaries": summaries, "counted": counted, "reduction": 1}
    return torch.ops.ltx_kernels.cross_entropy_backward(
        **{"input": x, "target": target, "ignore_index": -100} | arguments | changes
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, t: cross_entropy(x, t, reduction="max"), ValueError, "it is 'max'"),
        (lambda x, t: cross_entropy(x, t, ignore_index=None), TypeError, "must be an int"),
        (lambda x, t: cross_entropy(x, t.tolist()), TypeError, "target must be a tensor, not list"),
        (lambda x, t: cross_entropy(x, t.int()), ValueError, "int64, but its dtype is torch.int32"),
        (lambda x, t: cross_entropy(x, x.softmax(1)), ValueError, "classes as int64"),
        (lambda x, t: cross_entropy(x.double(), t), ValueError, "bf16, fp16 or fp32"),
        (lambda x, t: cross_entropy(x, t[:3]), ValueError, r"has shape \[3\].* needs \[4\]"),
        (lambda x, t: cross_entropy(x[None], t[None]), ValueError, "classes are dimension 1"),
        (lambda x, t: cross_entropy(x[0, 0], t[0]), ValueError, "a dimension of classes"),
        (lambda x, t: cross_entropy(x[:, :0], t), ValueError, "at least one class"),
        (lambda x, t: cross_entropy(x[:, :1].expand(4, 2**29 + 1), t), ValueError, "at most"),
        (lambda x, t: cross_entropy(x, t.to("meta")), ValueError, "meta"),
        (lambda x, t: backward_with(x, t, reduction=3), ValueError, "reduction must be 0"),
        (lambda x, t: backward_with(x, t, reduction=0), ValueError, r"grad_loss has shape \[1\]"),
        (lambda x, t: backward_with(x, t, summaries=x[0]), ValueError, "must be fp32"),
    ],
)
def test_clear_errors(call, error, message):
    with pytest.raises(error, match=f"ltx_kernels.*({message})"):
        call(random(4, 8), targets(8, 4))


@pytest.mark.parametrize("reduction", [0, 1])
def test_opcheck(reduction):
    arguments = (random(16, 3).t().requires_grad_(), targets(16, 3), -100, reduction)
    with torch.enable_grad():
        results = torch.library.opcheck(torch.ops.ltx_kernels.cross_entropy.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiles_to_one_graph_for_any_size(backend):
    def loss(x, target):
        return cross_entropy(x.transpose(1, 2), target, ignore_index=3)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 12):
        x, target = random(2, tokens, 16), targets(16, 2, tokens)
        results = (both_passes(x, target, function=function) for function in (compiled, loss))
        assert all(map(torch.equal, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 262144])
def test_more_than_2_to_the_31_logits_repeat_bit_for_bit(classes):
    rows = 2**31 // classes + 5
    x = torch.randn(rows, classes, dtype=torch.bfloat16, device=DEVICE)
    target = targets(classes, rows)
    loss, gradient = results = both_passes(x, target, reduction="none")
    for part in (slice(0, 8), slice(rows // 2 - 4, rows // 2 + 4), slice(rows - 8, rows)):
        assert_matches_float64(
            (loss[part], gradient[part]), x[part], target[part], reduction="none"
        )
    assert all(map(torch.equal, results, both_passes(x, target, reduction="none")))
    assert all(torch.equal(cross_entropy(x, target, reduction="none"), loss) for _ in range(20))


@pytest.mark.gpu
def test_a_graph_of_both_passes_replays_with_new_targets():
    x, target = random(33, 50257), targets(50257, 33)
    both_passes(x, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A wait for the GPU would fail the capture.
        results = both_passes(x, target)
    for ignored in (3, 33):
        x.normal_()
        target[:ignored] = -100
        graph.replay()
        assert_matches_float64(results, x, target)
