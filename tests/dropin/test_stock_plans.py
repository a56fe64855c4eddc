"""Plans for diffusers' blocks that have no fused forward: a replay does all that the code would."""

import copy
import cProfile
import gc
import inspect
import pickle
import random
import sys
import types
import weakref

import peft
import pytest
import torch
from diffusers.models import attention_dispatch, embeddings
from diffusers.models.transformers import transformer_cosmos as cosmos
from torch import nn

import ltx_kernels
from families.family import drawing, randomised
from ltx_kernels import patch, quantize, unpatch
from ltx_kernels._patching.plans import replay
from ltx_kernels._patching.plans.recording import Recording
from ltx_kernels._patching.plans.stock_trace import StockTrace
from target import DEVICE
from test_customised import halved
from test_plans import BF16, unplanned

#: A first call, a traced one, a recorded one, and a replay.
CALLS_TO_REPLAY = 4


class Blocks:
    """Blocks of Cosmos, each with weights of its own."""

    tokens = 12

    def __init__(self, count=1, prepare=lambda blocks: None, dtype=torch.float32, head=16):
        blocks = [cosmos.CosmosTransformerBlock(1, head, 16, 2.0, 16) for _ in range(count)]
        self.blocks = randomised(nn.ModuleList(blocks)).to(dtype)
        prepare(self.blocks)
        self.stock, self.head, self.dtype = copy.deepcopy(self.blocks), head, dtype
        self.report = patch(self.blocks)

    def run(self, seed=0, blocks=None):
        draw = drawing(seed=seed)
        shapes = (2, self.tokens, self.head), (2, 5, 16), (2, self.head), (2, 3 * self.head)
        hidden, *others = (draw(*shape).to(self.dtype) for shape in shapes)
        angles = draw(self.tokens, self.head)
        for block in blocks or self.blocks:
            hidden = block(hidden, *others, image_rotary_emb=[angles.cos(), angles.sin()])
        return hidden

    def planned(self):
        for seed in range(1, CALLS_TO_REPLAY + 1):
            self.run(seed)
        assert self.report.refused_plans == {}
        assert self.report.plan_replays > 0
        return self


def with_lora(blocks):
    config = peft.LoraConfig(r=2, target_modules=["to_q", "net.2"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, blocks).eval()


@pytest.fixture
def recordings(monkeypatch):
    made = []
    monkeypatch.setattr(replay, "Recording", lambda x: made.append(None) or Recording(x))
    return made


@pytest.mark.parametrize("has_lora", [False, True])
def test_one_recording_serves_all_blocks_that_are_alike(has_lora, recordings):
    def make_one_differ(blocks):
        if has_lora:
            with_lora(blocks)
        blocks[2].norm2.norm.eps = 5.0

    model = Blocks(4, make_one_differ).planned()
    before = model.report.plan_replays
    found = model.run()
    assert (len(recordings), model.report.plan_replays - before) == (2, 4)
    assert torch.equal(found, unplanned(model.run))
    torch.testing.assert_close(found, model.run(blocks=model.stock), atol=1e-4, rtol=1e-4)


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
@pytest.mark.parametrize("how", ["plain", "lora", "8-bit"])
def test_a_replay_gives_the_bits_and_the_counts_of_our_layers(how):
    model = Blocks(1, with_lora if how == "lora" else lambda _: None, BF16, head=64)
    if how == "8-bit":
        model.report = quantize(model.blocks)
        assert model.report.quantized
    report = model.planned().report

    def counted():
        before = report.kernel_calls
        return model.run(), report.kernel_calls - before

    (found, calls), (expected, expected_calls) = counted(), unplanned(counted)
    assert torch.equal(found, expected)
    assert (found.stride(), calls) == (expected.stride(), expected_calls)
    assert report.flop_shares["attention"] == 1


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
def test_a_choice_of_attention_acts_after_a_plan():
    model = Blocks(dtype=BF16, head=128).planned()
    dense = model.run()
    report = patch(model.blocks, attention="int8")
    found = [model.run() for _ in range(2 * CALLS_TO_REPLAY)]  # A second plan comes later.
    assert not torch.equal(found[0], dense)
    assert torch.equal(found[-1], found[0])
    replays = report.plan_replays
    assert report.int8_attention == {"": 2 * len(found)}
    assert torch.equal(model.run(), found[0])
    assert report.plan_replays == replays + 1


def _halve(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))


CHANGES = {
    "a weight": lambda x, _: x.norm1.linear_2.weight.mul_(2),
    "a setting": lambda x, _: setattr(x.attn1.norm_q, "eps", 5.0),
    "a hook": lambda x, _: x.attn2.register_forward_hook(lambda _, __, y: 2 * y),
    "a LoRA's scale": lambda x, _: x.ff.net[2].set_scale("default", 3.0),
    "the block's class": lambda x, y: _halve(y, type(x), "forward"),
    "the processor's class": lambda x, y: _halve(y, type(x.attn1.processor), "__call__"),
    "a name in its file": lambda _, y: _halve(y, cosmos, "dispatch_attention_fn"),
    "a helper in another file": lambda _, y: _halve(y, embeddings, "apply_rotary_emb"),
    "a method of tensors": lambda _, y: _halve(y, torch.Tensor, "repeat_interleave"),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_acts_at_once_and_for_good(what, monkeypatch):
    model = Blocks(2, with_lora).planned()
    before = model.run()
    CHANGES[what](model.blocks[1], monkeypatch)
    expected = unplanned(model.run)
    assert not torch.allclose(expected, before, atol=1e-4)
    assert all(torch.equal(model.run(), expected) for _ in range(12))


@pytest.mark.wgmma
def test_a_backend_that_is_chosen_for_a_while(monkeypatch):
    monkeypatch.setattr("ltx_kernels._forwards.thresholds.MIN_QUERIES", 0)
    model = Blocks(dtype=BF16, head=64).planned()
    assert model.report.flop_shares["attention"] == 0
    with attention_dispatch.attention_backend(ltx_kernels.register_attention_backend()):
        model.run()
    assert model.report.flop_shares["attention"] > 0


def test_a_profiler_goes_on_running():
    model = Blocks()
    with cProfile.Profile() as profile:
        for _ in range(CALLS_TO_REPLAY):
            model.run()
    code = cosmos.CosmosTransformerBlock.forward.__code__
    [calls] = (x.callcount for x in profile.getstats() if x.code is code)
    assert calls >= CALLS_TO_REPLAY - 1


RESTLESS = {
    "a file": lambda _, __, monkeypatch: monkeypatch.setitem(vars(embeddings), "x", torch.ones(2)),
    "a LoRA's scale": lambda x, step, _: x.blocks[0].attn1.to_q.set_scale("default", 1 + step),
    "the shape": lambda x, step, _: setattr(x, "tokens", 2 + step // 2),
}


@pytest.mark.parametrize("what", RESTLESS)
def test_what_keeps_changing_is_seldom_traced(what, monkeypatch):
    model, traces, run = Blocks(1, with_lora), [], StockTrace.run
    monkeypatch.setattr(StockTrace, "run", lambda *x, **y: traces.append(None) or run(*x, **y))
    for step in range(20):
        RESTLESS[what](model, step, monkeypatch)
        model.run()
    assert len(traces) == 1


def test_two_shapes_in_turn_both_get_a_plan():
    """As a prompt and a negative one of another length do."""
    model = Blocks()
    for step in range(32):
        before, model.tokens = model.report.plan_replays, 4 + step % 2
        model.run()
        assert step < 30 or model.report.plan_replays == before + 1
    assert model.report.refused_plans == {}


def test_the_block_is_inspected_saved_and_freed_as_stock():
    model = Blocks(2).planned()
    assert inspect.signature(model.blocks[0].forward) == inspect.signature(model.stock[0].forward)
    assert "CosmosTransformerBlock is not a class that we replace" in model.report.left["0"]
    expected = model.run(blocks=model.stock)
    assert torch.equal(model.run(blocks=pickle.loads(pickle.dumps(model.blocks))), expected)
    gc.disable()
    try:
        weight = weakref.ref(model.blocks[1].attn1.to_q.weight)
        del model.blocks[1]  # It has made the plan that the other goes on using.
        assert weight() is None
    finally:
        gc.enable()
    unpatch(model.blocks)
    assert vars(model.blocks[0]).keys() == vars(model.stock[0]).keys()


#: A file that a later release of diffusers might have. `{line}` may change `y`.
RELEASE = """
import contextlib, logging, random, types, warnings
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from diffusers.models.attention_processor import Attention

CALLS = 0

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.calls, self.history = Attention(16, heads=1, dim_head=16), 0, [[0]]
        self.register_buffer("last", torch.zeros(2, 4, 16))
        {setting}

    {decorator}
    def forward(self, x, lengths, given):
        global CALLS
        y = self.attn(x)
        {line}
        return y
"""
UNREPEATABLE = {
    "nothing": ({}, ""),
    "a counter": ({"line": "self.calls += 1; y = y * self.calls"}, "changes an attribute"),
    "a nested list": ({"line": "self.history[0][0] += 1; y *= self.history[0][0]"}, "an attribute"),
    "a new buffer": ({"line": "y, self.last = y + self.last, y"}, "changes an attribute"),
    "a buffer in place": ({"line": "y = y * self.last.add_(1)"}, "did not make"),
    "a global": ({"line": "CALLS += 1; y = y * CALLS"}, "or a global"),
    "a dict that it is given": ({"line": "given['y'] = 2 * y"}, "changes an argument"),
    "an argument's attribute": ({"line": "x.output = y"}, "changes an argument"),
    "a list in itself": ({"setting": "self.history.append(self.history)"}, "holds a list"),
    "a sparse buffer": (
        {"setting": "self.register_buffer('eye', torch.eye(2).to_sparse())"},
        "more than its memory",
    ),
    "a count by value": ({"line": "y = y * len(torch.where(lengths > 1)[0])"}, ""),
    "text": ({"line": "y = y * int(str(lengths)[8])"}, "it runs"),
    "an object": (
        {
            "setting": "self.cache = types.SimpleNamespace(calls=0)",
            "line": "self.cache.calls += 1; y = y * self.cache.calls",
        },
        "holds a SimpleNamespace",
    ),
    "tolist": ({"line": "y = y * lengths.tolist()[0]"}, "tolist"),
    "tolist from C": ({"line": "y = y * sum(map(torch.Tensor.tolist, lengths))"}, "tolist"),
    "a slice by value": ({"line": "y = y[:, : lengths[0]] * 2"}, "gives the host a value"),
    "a branch": ({"line": "y = y * (2 if lengths[0] > 1 else 3)"}, "gives the host a value"),
    "a shape by value": ({"line": "y = y * len(lengths[lengths > 1])"}, ""),
    "random": ({"line": "y = y * random.random()"}, "it runs random"),
    "a logger": ({"line": "logging.getLogger('block').debug('')"}, "it runs logging"),
    "a warning": ({"line": "warnings.warn('of the block')"}, "it runs warn"),
    "a context": ({"line": "with sdpa_kernel(SDPBackend.MATH): y = self.attn(y)"}, "it runs"),
    "a decorator": ({"decorator": f"@torch.autocast('{DEVICE.type}', torch.bfloat16)"}, "amp"),
}


def block_of_release(name, monkeypatch, setting="", decorator="", line=""):
    file = types.ModuleType(f"diffusers.models.{name}")
    monkeypatch.setitem(sys.modules, file.__name__, file)
    exec(RELEASE.format(setting=setting, decorator=decorator, line=line), vars(file))
    return randomised(file.Block())


@pytest.mark.parametrize(("owner", "name"), [(torch, "cos"), (torch.linalg, "norm")])
def test_a_function_of_torch_that_is_replaced_later(owner, name, monkeypatch):
    block = block_of_release("release", monkeypatch, line=f"y = {owner.__name__}.{name}(y)")
    report, x = patch(block), drawing()(2, 4, 16)
    before = [block(x, None, None) for _ in range(CALLS_TO_REPLAY)][-1]
    assert report.plan_replays == 1
    _halve(monkeypatch, owner, name)
    torch.testing.assert_close(block(x, None, None), before / 2)


def test_a_conjugate_is_not_taken_for_its_memory(monkeypatch):
    block = block_of_release("release", monkeypatch, line="y = y * (given[1:] * 1j).real")
    stock, report, x = copy.deepcopy(block), patch(block), drawing()(2, 4, 16)
    turns = torch.view_as_complex(drawing()(17, 2))
    for given in (turns, turns.conj()):
        for _ in range(3 * CALLS_TO_REPLAY):
            torch.testing.assert_close(block(x, None, given), stock(x, None, given))
    assert report.plan_replays > 0


@pytest.mark.filterwarnings("ignore:of the block")
@pytest.mark.parametrize("what", UNREPEATABLE)
def test_what_a_replay_would_not_repeat_runs_every_time(what, monkeypatch):
    parts, reason = UNREPEATABLE[what]

    def results(name, prepare):
        block, found = block_of_release(name, monkeypatch, **parts), []
        random.seed(0)
        report = prepare(block)
        for seed in range(2 * CALLS_TO_REPLAY):
            given, lengths = {}, torch.tensor([1 + seed % 3, 2], device=DEVICE)
            found.append([block(drawing(seed=seed)(2, 4, 16), lengths, given), *given.values()])
        return found, report

    found, report = results("patched_release", patch)
    torch.testing.assert_close(found, results("stock_release", lambda _: None)[0])
    assert [reason in each for each in report.refused_plans] == [True] * bool(reason)
    if what == "nothing":
        assert report.plan_replays == CALLS_TO_REPLAY + 1


def test_a_refusal_is_shared_too(recordings):
    model = Blocks(3, lambda blocks: [setattr(x.attn1.to_out[1], "p", 0.5) for x in blocks.train()])
    for _ in range(CALLS_TO_REPLAY):
        model.run()
    assert model.report.refused_plans["it draws random numbers"] == 3
    assert len(recordings) == 1 + 3  # The feed-forwards within them get plans instead.
