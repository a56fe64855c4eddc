"""A small model's gradient checkpoints do all that torch's do, with less Python."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint as stock
from torch.utils.checkpoint import CheckpointError

from families import FAMILIES
from families.family import drawing
from ltx_kernels import patch
from ltx_kernels._forwards import thresholds
from ltx_kernels._patching.recomputation.lean_hooks import IS_KNOWN_TORCH
from ltx_kernels._patching.recomputation.passes import call_with_linked_passes
from test_block_fallback import LARGE, with_own_processors
from test_linked_passes import checkpointed
from test_stock_plans import CALLS_TO_REPLAY
from test_training import assert_same, gradients

pytestmark = pytest.mark.skipif(not IS_KNOWN_TORCH, reason="this torch keeps its own checkpoints")
stock_checkpoint = functools.partial(stock.checkpoint, use_reentrant=False)


def lean_checkpoint(function, *args):
    return stock_checkpoint(call_with_linked_passes, function, *args)


either = pytest.mark.parametrize("checkpoint", [stock_checkpoint, lean_checkpoint])


@pytest.fixture(autouse=True)
def _as_on_a_card(_inference, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", LARGE)
    monkeypatch.setattr(thresholds, "MIN_LONE_ELEMENTS", LARGE)
    with torch.enable_grad():
        yield


@pytest.fixture
def kept_by_torch(monkeypatch):
    """What torch's own bookkeeping sees, in either pass. A spy in Python would rule plans out."""
    tensors = []
    monkeypatch.setitem(stock._allowed_determinism_checks_to_fns, "default", tensors.append)
    return tensors


def inputs():
    return [drawing(seed=seed)(4, 4).requires_grad_() for seed in range(2)]


def layer(x, weight):
    return F.dropout((x @ weight).sin(), 0.5).exp() * x


def with_inner_checkpoint(x, weight):
    return stock_checkpoint(layer, x.cos(), weight).tanh()


def with_selective_checkpoint(x, weight):
    contexts = functools.partial(
        stock.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    return stock_checkpoint(layer, x.cos(), weight, context_fn=contexts).tanh()


def with_inner_gradient(x, weight):
    (guidance,) = torch.autograd.grad(layer(x, weight).sum(), x)
    return layer(x + guidance, weight)


def with_dropped_graph(x, weight):
    return layer(x, weight) * x.sin().cos().detach()


def once(y, given):
    return torch.autograd.grad(y.sum(), given)


def twice(y, given):
    return [torch.autograd.grad(y.sum() * n, given, retain_graph=True) for n in (1, 2)]


def second_order(y, given):
    return once(torch.autograd.grad(y.sum(), given[0], create_graph=True)[0].square(), given)


def after_a_look(y, given):
    return [y.grad_fn._saved_self, y.grad_fn._saved_self, once(y, given)]


def outcome(checkpoint, function, backward, context=contextlib.nullcontext):
    torch.manual_seed(0)
    given = inputs()
    with context():
        y = checkpoint(function, *given)
    return y, backward(y, given), torch.rand(1, device=y.device)


@pytest.mark.parametrize(
    ("function", "backward"),
    [
        *((layer, x) for x in (once, twice, second_order, after_a_look)),
        (with_inner_checkpoint, twice),
        (with_selective_checkpoint, once),
        (with_inner_gradient, twice),
        (with_dropped_graph, twice),
    ],
)
@pytest.mark.parametrize("has_autocast", [False, True])
@pytest.mark.parametrize("stops_early", [False, True])
def test_it_gives_torchs_bits(function, backward, has_autocast, stops_early):
    context = functools.partial(torch.autocast, inputs()[0].device.type, enabled=has_autocast)
    with stock.set_checkpoint_early_stop(stops_early):
        found = [
            outcome(x, function, backward, context) for x in (lean_checkpoint, stock_checkpoint)
        ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_torch_keeps_one_empty_tensor_unless_the_input_is_large(kept_by_torch, monkeypatch):
    outcome(lean_checkpoint, layer, once)
    assert [x.numel() for x in kept_by_torch] == [0, 0]
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", 16)
    outcome(lean_checkpoint, layer, once)
    assert sum(x.numel() == 16 for x in kept_by_torch) > 8


@either
@pytest.mark.parametrize("stops_early", [False, True])
def test_the_second_pass_runs_once_and_ends_at_the_last_saved_tensor(checkpoint, stops_early):
    events = []

    def noting(x, weight):
        events.append("start")
        result = layer(x, weight)
        events.append("end")
        return result

    with stock.set_checkpoint_early_stop(stops_early):
        outcome(checkpoint, noting, once)
    assert events == ["start", "end", "start", "end"][: 3 if stops_early else 4]


@either
def test_a_group_of_backward_passes_shares_one_second_pass(checkpoint):
    calls = []

    def both(x, weight):
        calls.append(None)
        return x.sin(), weight.sin()

    given = inputs()
    results = checkpoint(both, *given)
    with stock.GraphExecGroup():
        found = [once(y, x)[0] for y, x in zip(results, given, strict=True)]
    torch.testing.assert_close(found, [x.cos() for x in given])
    assert len(calls) == 2


@either
@pytest.mark.parametrize(
    "second", [lambda x: x.sin(), lambda x: x[:2].sin().sin(), lambda x: x.double().sin().sin()]
)
def test_a_second_pass_that_differs_is_an_error(checkpoint, second):
    passes = [second, lambda x: x.sin().sin()]
    with pytest.raises(CheckpointError):
        outcome(checkpoint, lambda x, weight: passes.pop()(x + weight), once)


@either
@pytest.mark.parametrize("backward", [None, once, twice])
def test_nothing_outlives_its_use_or_waits_for_the_garbage_collector(checkpoint, backward):
    made = []

    def noting(x, weight):
        dropped, used = x.exp(), (x @ weight).exp()
        made.extend(weakref.ref(each.untyped_storage()) for each in (dropped, used))
        return used * dropped.sum().detach()

    outcome(checkpoint, noting, once)  # A first call loads modules, which leaves cycles.
    made.clear()
    given = inputs()
    gc.disable()
    try:
        y = checkpoint(noting, given[0] + 1, given[1])
        if backward:
            backward(y, given)
        assert not any(x() is not None for x in made)
        function = weakref.ref(noting)
        del y, noting
        assert function() is None
    finally:
        gc.enable()


def test_a_compiled_function_with_a_graph_break_needs_no_more_graphs():
    def broken(x, weight):
        for _ in range(2):  # A break within a loop leaves these operators to eager mode.
            x = x.sin()
            torch._dynamo.graph_break()
        return layer(x, weight)

    def compiled(checkpoint):
        torch.compiler.reset()
        function = torch.compile(broken, backend="aot_eager")
        before = torch._dynamo.utils.counters["frames"]["total"]
        found = [outcome(checkpoint, function, once) for _ in range(3)]
        return found, torch._dynamo.utils.counters["frames"]["total"] - before

    (found, frames), (expected, most) = compiled(lean_checkpoint), compiled(stock_checkpoint)
    torch.testing.assert_close(found, expected)
    assert frames <= most


def test_compiled_autograd_gives_the_same_gradients():
    def compiled(y, given):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            return once(y, given)

    torch.compiler.reset()
    found = outcome(lean_checkpoint, layer, compiled)
    torch.testing.assert_close(found, outcome(stock_checkpoint, layer, once))


@pytest.mark.parametrize("function", [torch.add, layer])
def test_a_checkpoint_may_save_more_before_and_after(function):
    def around(call):
        return lambda x, weight: call(function, call(function, x.sin(), weight).cos(), weight) * x

    found = [
        outcome(stock_checkpoint, around(call), twice)
        for call in (call_with_linked_passes, lambda function, *args: function(*args))
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def with_one_hook(model):
    next(x for x in model.modules() if hasattr(x, "processor")).register_forward_hook(
        lambda *_: None
    )


@pytest.mark.parametrize("prepare", [with_own_processors, with_one_hook, lambda _: None])
@pytest.mark.parametrize("name", ["sdxl", "flux", "z-image"])
def test_a_patched_model_keeps_every_checkpoint_and_each_is_lean(name, prepare, kept_by_torch):
    def saved_outside_checkpoints(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x.detach(), lambda x: x
        ):
            model.zero_grad()
            return gradients(FAMILIES[name], model), sum(sizes)

    model = checkpointed(FAMILIES[name])
    prepare(model)
    expected, most = saved_outside_checkpoints(copy.deepcopy(model))
    functions = [vars(x).get("_gradient_checkpointing_func") for x in model.modules()]
    patch(model)
    counts = set()
    for _ in range(2 * CALLS_TO_REPLAY):
        kept_by_torch.clear()
        found, size = saved_outside_checkpoints(model)
        assert_same(found, expected)
        assert size <= most
        assert {x.numel() for x in kept_by_torch} == {0}
        counts.add(len(kept_by_torch))
    assert len(counts) == 1
    assert functions == [vars(x).get("_gradient_checkpointing_func") for x in model.modules()]


@pytest.mark.parametrize("part", ["Transformer2DModel", "BasicTransformerBlock"])
def test_parts_of_the_model_may_be_compiled(part):
    torch.compiler.reset()
    model = checkpointed(FAMILIES["sdxl"])
    expected = gradients(FAMILIES["sdxl"], copy.deepcopy(model))
    patch(model)
    found = next(x for x in model.modules() if type(x).__name__ == part)
    found.compile(backend="aot_eager", fullgraph=True)
    assert_same(gradients(FAMILIES["sdxl"], model), expected)
