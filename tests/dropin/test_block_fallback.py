"""A small block runs its stock code in training, and around other code. The report counts it."""

import copy
import functools

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import AttnProcessor2_0
from torch.utils.checkpoint import checkpoint

from families import MAIN_FAMILIES
from families.family import drawing, randomised
from ltx_kernels import patch
from ltx_kernels._forwards import thresholds
from ltx_kernels._forwards.layers.rms_norm import is_diffusers_rms_norm
from ltx_kernels._patching.block_fallback import SMALL_IN_TRAINING, SMALL_WITH_OTHER_CODE
from test_plans import BF16, Doubling, with_lora
from test_stock_plans import CALLS_TO_REPLAY, Blocks
from test_training import gradients
from test_training import with_lora as trainable

SDXL = MAIN_FAMILIES["sdxl"]
LARGE = 2**20
pytestmark = pytest.mark.usefixtures("repeatable_gradients")


@pytest.fixture(autouse=True)
def _as_on_a_card(_inference, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", LARGE)
    monkeypatch.setattr(thresholds, "MIN_LONE_ELEMENTS", LARGE)


def block_pair(prepare):
    stock = randomised(BasicTransformerBlock(32, 2, 16)).to(BF16)
    prepare(stock)
    block = copy.deepcopy(stock)
    return stock, block, patch(block)


def observe(block):
    block.attn1.set_processor(Doubling())


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_small_unet_trains_with_the_stock_bits(has_lora, checkpoints):
    def build():
        model = trainable(SDXL, BF16) if has_lora else SDXL.build(BF16).train()
        if has_lora:
            model.set_adapters("default", 4 / 6)  # Any other scaling than 1 saves a rounding.
        if checkpoints:
            model.enable_gradient_checkpointing()
        return model

    stock, model = build(), build()
    report = patch(model)
    with torch.enable_grad():
        expected = gradients(SDXL, stock, BF16, autocast=True)
        for _ in range(2 * CALLS_TO_REPLAY):
            model.zero_grad()
            found = gradients(SDXL, model, BF16, autocast=True)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert min(report.fallbacks[SMALL_IN_TRAINING], report.plan_replays) > 0


def test_the_report_has_the_flops_that_the_layers_would_count(monkeypatch):
    def counted():
        model = SDXL.build()
        report = patch(model)
        with torch.enable_grad():
            for _ in range(CALLS_TO_REPLAY + 1):
                SDXL.run(model)
        flops = {kind: sum(found.values()) for kind, found in report.stock_flops.items()}
        return flops, sum(report.stock_attention.values()), SMALL_IN_TRAINING in report.fallbacks

    flops, attentions, has_fallen_back = counted()
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", 0)
    assert has_fallen_back
    assert counted() == (flops, attentions, False)


@pytest.mark.parametrize(
    "prepare", [observe, lambda x: x.ff.net[2].register_forward_hook(lambda _, __, y: 2 * y)]
)
def test_around_other_code_only_a_large_block_runs_our_kernels(prepare, monkeypatch):
    stock, block, report = block_pair(prepare)
    tokens = drawing(BF16)(2, 12, 32)
    assert all(torch.equal(block(tokens), stock(tokens)) for _ in range(CALLS_TO_REPLAY))
    assert (report.kernel_calls, report.fallbacks) == (0, {SMALL_WITH_OTHER_CODE: CALLS_TO_REPLAY})
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", tokens.numel())
    block(tokens)
    assert report.kernel_calls > 0


def test_a_block_that_we_do_not_fuse_falls_back_too():
    model = Blocks(1, lambda x: x[0].attn1.register_forward_hook(lambda *_: None))
    for norm in filter(is_diffusers_rms_norm, model.stock.modules()):
        patch(norm)
    assert torch.equal(model.run(), model.run(blocks=model.stock))
    assert model.report.fallbacks == {SMALL_WITH_OTHER_CODE: 1}
    assert model.report.kernel_calls == 4  # The RMSNorms of its queries and keys.


def test_a_block_that_can_have_a_plan_does_not():
    _, block, report = block_pair(lambda _: None)
    block(drawing(BF16)(2, 12, 32))
    assert report.kernel_calls > 0
    assert SMALL_WITH_OTHER_CODE not in report.fallbacks


class Checkpointing(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, **_):
        return checkpoint(super().__call__, attn, hidden_states, use_reentrant=False)


def test_a_checkpoint_within_the_block_makes_both_passes_alike():
    def prepare(block):
        with_lora(block)
        block.attn1.set_processor(Checkpointing())

    stock, block, _ = block_pair(prepare)
    tokens = drawing(BF16)(2, 12, 32).requires_grad_()
    with torch.enable_grad():
        found = [torch.autograd.grad(x(tokens).sum(), tokens)[0] for x in (block, stock)]
    assert (found[0] - found[1]).norm() <= 0.02 * found[1].norm()


def test_compiled_blocks_within_need_no_more_graphs_than_in_stock():
    def graphs(prepare):
        torch.compiler.reset()
        model, made = SDXL.build(), []
        model.set_attn_processor(Doubling())
        prepare(model)
        block = next(x for x in model.modules() if type(x) is BasicTransformerBlock)
        block.compile(backend=lambda graph, _: made.append(graph) or graph, fullgraph=True)
        for _ in range(3):
            SDXL.run(model)
        return len(made)

    assert graphs(patch) == graphs(lambda _: None)


@pytest.mark.parametrize("how", ["in place", "wrapped"])
def test_a_block_may_be_compiled_after_its_attention_has_run_as_stock(how):
    torch.compiler.reset()
    model = SDXL.build()
    model.set_attn_processor(Doubling())
    patch(model)
    expected = [SDXL.run(model) for _ in range(3)][-1]
    blocks = model.mid_block.attentions[0].transformer_blocks
    if how == "wrapped":
        blocks[0] = torch.compile(blocks[0], backend="eager", fullgraph=True)
    else:
        blocks[0].compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(SDXL.run(model), expected, rtol=1e-3, atol=1e-3)


def with_own_processors(model):
    for module in model.modules():
        if hasattr(module, "processor"):
            module.processor = type("Own", (type(module.processor),), {})()
            type(module.processor).__call__ = wrapping(type(module.processor).__call__)
    return model


def wrapping(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize("name", ["flux", "ltx"])
def test_a_fused_block_falls_back_for_a_processor_but_not_for_a_hook_on_its_attention(name):
    family = MAIN_FAMILIES[name]
    model = family.build()
    report = patch(model.transformer_blocks)  # Or the model would fall back as a whole.
    for module in model.modules():
        if hasattr(module, "processor"):
            module.register_forward_hook(lambda *_: None)
    family.run(model)
    assert SMALL_WITH_OTHER_CODE not in report.fallbacks

    expected = family.run(with_own_processors(family.build()))
    with_own_processors(model)
    found = [family.run(model) for _ in range(3)]
    torch.testing.assert_close(found, [found[0]] * 3, rtol=0, atol=0)
    torch.testing.assert_close(found[0], expected, rtol=1e-3, atol=1e-3)
    assert report.fallbacks[SMALL_WITH_OTHER_CODE] == 3 * len(model.transformer_blocks)


@pytest.mark.parametrize(("part", "is_trained"), [("ff", False), ("norm2", False), ("attn1", True)])
def test_any_other_hook_rules_out_too_much_of_a_fused_block(part, is_trained):
    family = MAIN_FAMILIES["ltx"]
    model = family.build().requires_grad_(is_trained)
    expected, report = family.run(model), patch(model.transformer_blocks)
    getattr(model.transformer_blocks[0], part).register_forward_hook(lambda *_: None)
    with torch.set_grad_enabled(is_trained):
        torch.testing.assert_close(family.run(model), expected, rtol=1e-3, atol=1e-3)
    assert report.fallbacks[SMALL_WITH_OTHER_CODE] == 1


def test_attention_that_our_kernel_takes_stays_patched(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_QUERIES", 0)
    monkeypatch.setattr(thresholds, "MIN_INTERCEPTED_ATTENTION_FLOPS", 2**20)
    block = randomised(BasicTransformerBlock(64, 1, 64)).to(BF16)
    observe(block)
    report = patch(block)
    for tokens in (8, 8, 128, 8, 128, 128):
        block(drawing(BF16)(1, tokens, 64))
    assert report.kernel_calls == 3


def test_a_block_gets_a_plan_soon_after_its_hook_has_gone():
    _, block, report = block_pair(lambda _: None)
    tokens = drawing(BF16)(2, 12, 32)
    with block.attn1.register_forward_hook(lambda *_: None):
        for _ in range(200):
            block(tokens)
    patch(block)
    for _ in range(CALLS_TO_REPLAY):
        block(tokens)
    assert report.plan_replays > 0


def test_an_error_within_the_block_leaves_the_other_layers_patched():
    _, block, report = block_pair(observe)
    with pytest.raises(RuntimeError):
        block(drawing(BF16)(2, 12, 8))
    block.ff(drawing(BF16)(2, 12, 32))
    assert report.kernel_calls > 0
