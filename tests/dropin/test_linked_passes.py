"""A checkpoint's second pass fuses what its first did, whatever hooks and contexts come and go."""

import contextlib
import copy
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from accuracy import relative_error
from families import FAMILIES
from families.family import drawing, randomised
from ltx_kernels import patch
from ltx_kernels._forwards import thresholds
from ltx_kernels._forwards.layers.fused.sdpa import CHOSEN
from ltx_kernels._patching import model_fallback
from ltx_kernels._patching.recomputation import passes
from test_block_fallback import LARGE, with_own_processors, wrapping
from test_stock_plans import CALLS_TO_REPLAY
from test_training import BF16, FP32, assert_same, backward, forward, gradients, with_lora

FLUX = FAMILIES["flux"].with_layers(1)
pytestmark = pytest.mark.usefixtures("repeatable_gradients")


@pytest.fixture(autouse=True, params=["large", "small"])
def _size(request, _inference, monkeypatch):
    if request.param == "small":
        monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", LARGE)
    with torch.enable_grad():
        yield


def checkpointed(family, has_lora=False):
    model = with_lora(family) if has_lora else family.build().train().requires_grad_()
    model.enable_gradient_checkpointing()
    return model


def step(family, model, in_forward=contextlib.nullcontext, in_backward=contextlib.nullcontext):
    model.zero_grad()
    with in_forward():
        loss = forward(family, model, FP32, False)
    with in_backward():
        return backward(model, *loss)


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("name", ["flux", "ltx", "sdxl"])
def test_any_module_of_a_block_may_have_a_hook_in_the_forward_pass_alone(name, has_lora):
    family = FAMILIES[name] if name == "sdxl" else FAMILIES[name].with_layers(1)
    model = checkpointed(family, has_lora)
    expected = gradients(family, copy.deepcopy(model))
    patch(model)
    block = next(x for path, x in model.named_modules() if path.endswith("transformer_blocks.0"))
    modules = [x for path, x in block.named_modules() if "lora_" not in path]
    for module in modules[:: 3 if has_lora or name == "sdxl" else 1]:
        hooked = functools.partial(module.register_forward_hook, lambda *_: None)
        assert_same(step(family, model, hooked), expected)


def own_processor(attn):
    own = with_own_processors(copy.deepcopy(attn)).processor
    return mock.patch.object(attn, "processor", own)


def wrapped(holder, name):
    return mock.patch.object(holder, name, wrapping(getattr(holder, name)))


def stock_code_of(module):
    return mock.patch.object(module, "forward", functools.partial(type(module).forward, module))


def nothing(*_):
    return None


HOOKS_AND_PROCESSORS = {
    "forward hook": lambda x: x.attn.norm_q.register_forward_hook(nothing),
    "pre-hook": lambda x: x.norm2.register_forward_pre_hook(nothing),
    "backward hook": lambda x: x.attn.norm_k.register_full_backward_hook(nothing),
    "global hook": lambda _: register_module_forward_hook(nothing),
    "processor": lambda x: own_processor(x.attn),
}
OTHER_CODE = HOOKS_AND_PROCESSORS | {
    "wrapped forward": lambda x: wrapped(x.attn.norm_q, "forward"),
    "replaced forward": lambda x: stock_code_of(x.attn),
    "replaced forward of the block": stock_code_of,
    "replaced helper": lambda x: wrapped(sys.modules[type(x).__module__], "apply_rotary_emb"),
    "replaced function": lambda _: wrapped(F, "layer_norm"),
    "function mode": lambda _: BaseTorchFunctionMode(),
}


def attributes_of(model):
    """torch itself remembers the kind of a backward hook."""
    states = [vars(x) | {"_is_full_backward_hook": None} for x in model.modules()]
    return states, F.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("what", "when"),
    [*((x, "in_forward") for x in OTHER_CODE), *((x, "in_backward") for x in HOOKS_AND_PROCESSORS)],
)
def test_other_code_may_be_there_in_one_pass_alone(what, when):
    stock = checkpointed(FLUX)
    model = copy.deepcopy(stock)
    patch(model)
    before = attributes_of(model)
    found = [
        step(FLUX, x, **{when: functools.partial(OTHER_CODE[what], x.transformer_blocks[0])})
        for x in (model, stock)
    ]
    assert_same(*found)
    assert attributes_of(model) == before


def wrapped_backend():
    name, function = _AttentionBackendRegistry.get_active_backend()
    return mock.patch.dict(_AttentionBackendRegistry._backends, {name: wrapping(function)})


@pytest.mark.parametrize(
    "choose",
    [
        wrapped_backend,
        lambda: wrapped(F, "scaled_dot_product_attention"),
        lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]),
    ],
)
def test_another_attention_may_be_chosen_for_the_forward_pass_alone(choose, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_QUERIES", 0)
    stock = randomised(FluxSingleTransformerBlock(64, 1, 64)).to(BF16)
    block, draw = copy.deepcopy(stock), drawing(BF16)
    report, given = patch(block), (draw(1, 16, 64), draw(1, 8, 64), draw(1, 64).requires_grad_())

    def gradient(module, context):
        with context():
            output = checkpoint(module, *given, use_reentrant=False)[1]
        return torch.autograd.grad(output.sum(), given[2])[0]

    assert relative_error(gradient(block, choose), gradient(stock, choose)) < 0.02
    assert report.stock_attention.keys() == {CHOSEN}


def test_a_hook_that_has_gone_is_not_called_again_and_a_tape_does_not_serve_its_second_pass():
    model, calls = checkpointed(FLUX), []
    report = patch(model)
    expected = [step(FLUX, model) for _ in range(CALLS_TO_REPLAY)][-1]
    assert report.plan_replays > 0
    hook = model.transformer_blocks[0].norm2.register_forward_hook
    assert_same(step(FLUX, model, lambda: hook(lambda *_: calls.append(None))), expected)
    assert len(calls) == 1


def test_a_processor_may_go_before_the_backward_pass_of_every_step():
    model = checkpointed(FLUX)
    expected, report = gradients(FLUX, copy.deepcopy(model)), patch(model)
    own = functools.partial(own_processor, model.transformer_blocks[0].attn)
    for _ in range(CALLS_TO_REPLAY + 1):
        assert_same(step(FLUX, model, own), expected)
    assert report.refused_plans


def test_calls_with_and_without_a_hook_may_share_a_backward_pass():
    def found(model):
        loss = FLUX.run(model).square().sum()
        with model.transformer_blocks[0].norm2.register_forward_hook(nothing):
            loss = loss + FLUX.run(model, seed=1).square().sum()
        return backward(model, loss + FLUX.run(model, seed=2).square().sum(), [])

    model = checkpointed(FLUX)
    expected = found(copy.deepcopy(model))
    patch(model)
    assert_same(found(model), expected)


def test_a_hook_that_the_first_pass_adds_acts_in_the_second():
    def found(model):
        block = model.transformer_blocks[0]

        def add_once(*_):
            if not block.norm2._forward_hooks:
                block.norm2.register_forward_hook(lambda _, __, y: 2 * y)

        block.norm1.register_forward_pre_hook(add_once)
        return step(FLUX, model)

    model = checkpointed(FLUX)
    expected = found(copy.deepcopy(model))
    patch(model)
    assert_same(found(model), expected)


@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_block_may_hold_a_compiled_or_scripted_module(is_scripted):
    if is_scripted and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    convert = torch.jit.script if is_scripted else functools.partial(torch.compile, backend="eager")
    model = checkpointed(FLUX)
    expected, block = gradients(FLUX, copy.deepcopy(model)), model.transformer_blocks[0]
    block.norm2 = convert(block.norm2)
    patch(model)
    hooked = functools.partial(block.attn.norm_q.register_forward_hook, nothing)
    assert_same(step(FLUX, model, hooked), expected)


def test_a_checkpoint_may_hold_one_module_twice_or_only_a_layer():
    def found(ff):
        x = drawing()(2, 5, ff.net[2].in_features // 4).requires_grad_()
        with ff.net[0].proj.base_layer.register_forward_hook(nothing):
            y = checkpoint(lambda x: ff(ff(x.detach()) * x).sin(), x, use_reentrant=False)
            y = checkpoint(ff.net[0].proj, y, use_reentrant=False)
        return backward(ff, y.sum(), [x])

    ff = with_lora(FLUX).transformer_blocks[0].ff
    expected = found(copy.deepcopy(ff))
    patch(ff)
    assert_same(found(ff), expected)


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_plain_block_may_lie_in_a_model_that_falls_back(has_lora, is_linked, monkeypatch):
    """Another library's checkpoint has no link."""
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", LARGE)
    monkeypatch.setattr(model_fallback, "_PLAIN_IN_TRANSFORMER", 1)
    if not is_linked:
        monkeypatch.setattr(passes, "_pass_of", nothing)
    model = checkpointed(FLUX, has_lora)
    with_own_processors(model.single_transformer_blocks)
    expected, report = gradients(FLUX, copy.deepcopy(model)), patch(model)
    for _ in range(CALLS_TO_REPLAY + 1):
        assert_same(step(FLUX, model), expected)
    assert model_fallback.MODEL_FALLBACK in report.fallbacks
