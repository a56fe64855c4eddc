"""A small UNet whose blocks mostly hold other code runs wholly as stock, and stays patched."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import ControlNetModel
from diffusers.models.attention_processor import AttnProcessor2_0

from families.family import drawing, randomised
from ltx_kernels import patch, unpatch
from ltx_kernels._forwards import thresholds
from ltx_kernels._patching.model_fallback import MODEL_FALLBACK, UNPLANNED_TRAINING
from test_plans import Doubling
from test_stock_plans import CALLS_TO_REPLAY
from test_unet_plans import SDXL, UNet, cross_attentions


@pytest.fixture(autouse=True)
def _as_on_a_card(_inference, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_LATENTS_PER_BLOCK", 2**20)


def customise_all(unet):
    unet.set_attn_processor(Doubling())


def customise_one(unet):
    cross_attentions(unet)[0].set_processor(Doubling())


def forwards_of(model):
    return [vars(x).get("forward") for x in model.modules()]


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "last"])
def test_it_gives_the_stock_bits_until_the_processors_go(patch_first):
    unet = UNet(customise_all, patch_first)
    before = forwards_of(unet.model)
    assert all(torch.equal(unet.run(x), unet.run(x, unet.stock)) for x in range(3))
    assert (unet.report.kernel_calls, unet.report.fallbacks) == (0, {MODEL_FALLBACK: 3})
    assert "Not counted: the stock layers in 3 calls" in str(unet.report)
    assert forwards_of(unet.model) == before
    unet.change(lambda x: x.set_attn_processor(AttnProcessor2_0()))
    unet.check()
    assert unet.report.kernel_calls > 0


def test_a_controlnet_too():
    stock = randomised(ControlNetModel.from_unet(SDXL.build(), conditioning_channels=1))
    customise_all(stock)
    inputs = SDXL.make_inputs(drawing())
    inputs["controlnet_cond"] = drawing()(2, 1, *(8 * x for x in inputs["sample"].shape[2:]))
    expected, report = stock(**inputs, return_dict=False), patch(stock)
    torch.testing.assert_close(stock(**inputs, return_dict=False), expected, rtol=0, atol=0)
    assert report.fallbacks == {MODEL_FALLBACK: 1}


@pytest.mark.parametrize("why", ["one processor", "large"])
def test_otherwise_our_kernels_run(why, monkeypatch):
    unet = UNet(customise_one if why == "one processor" else customise_all)
    if why == "large":
        monkeypatch.setattr(thresholds, "MIN_UNPLANNED_LATENTS_PER_BLOCK", 1)
    unet.run()
    assert MODEL_FALLBACK not in unet.report.fallbacks
    assert unet.report.kernel_calls > 0


def test_an_error_leaves_it_patched():
    unet = UNet(customise_all)
    before = forwards_of(unet.model)
    with pytest.raises(RuntimeError):
        unet.run(encoder_hidden_states=drawing()(2, 3, 1))
    assert forwards_of(unet.model) == before


def test_what_a_hook_does_to_the_forwards_meanwhile_lasts():
    unet = UNet(customise_all)

    def change(*_):
        unpatch(unet.model.down_blocks)
        unet.model.conv_act.forward = torch.tanh

    unet.model.conv_out.register_forward_hook(change)
    unet.run()
    assert unet.model.conv_act.forward is torch.tanh
    assert not any(forwards_of(unet.model.down_blocks))


def test_it_keeps_no_layer_alive():
    unet = UNet(customise_all)
    unet.run()
    gc.disable()
    try:
        weight = weakref.ref(unet.model.conv_out.weight)
        unet.model.conv_out = torch.nn.Identity()
        assert weight() is None
    finally:
        gc.enable()
    unet.run()


@pytest.mark.usefixtures("repeatable_gradients")
def test_it_trains_with_the_stock_bits(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_LONE_ELEMENTS", 2**25)
    unet = UNet(customise_all)

    @torch.enable_grad()
    def gradients(model):
        weights = list(model.requires_grad_().parameters())
        return torch.autograd.grad(unet.run(0, model).square().sum(), weights)

    torch.testing.assert_close(gradients(unet.model), gradients(unet.stock), rtol=0, atol=0)
    assert unet.report.fallbacks[MODEL_FALLBACK] == 1


@pytest.mark.usefixtures("repeatable_gradients")
@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_in_training_one_hook_is_enough_until_it_goes(has_checkpoints, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_LONE_ELEMENTS", 2**25)
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", 2**20)
    unet = UNet(lambda x: has_checkpoints and x.enable_gradient_checkpointing())

    @torch.enable_grad()
    def gradients(model):
        weights = list(model.requires_grad_().parameters())
        return torch.autograd.grad(unet.run(0, model).square().sum(), weights)

    expected = gradients(unet.stock)
    with unet.model.mid_block.register_forward_hook(lambda *_: None):
        for _ in range(3):
            torch.testing.assert_close(gradients(unet.model), expected, rtol=0, atol=0)
        assert unet.report.fallbacks[UNPLANNED_TRAINING] > 0
        assert unet.report.kernel_calls == 0
        unet.run()
        assert unet.report.kernel_calls > 0  # In inference, its parts still gain.
    fallbacks = unet.report.fallbacks[UNPLANNED_TRAINING]
    patch(unet.model)
    for _ in range(CALLS_TO_REPLAY):
        replays = unet.report.plan_replays
        torch.testing.assert_close(gradients(unet.model), expected, rtol=0, atol=0)
    assert unet.report.plan_replays == replays + 1
    assert unet.report.fallbacks[UNPLANNED_TRAINING] == fallbacks


def test_a_call_on_another_thread_meanwhile_is_right_and_leaves_it_patched():
    unet = UNet(customise_all)
    before, expected, found = forwards_of(unet.model), unet.run(1, unet.stock), []

    def interrupt(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as other:
            found.append(other.submit(torch.no_grad()(unet.run), 1).result())

    for _ in range(3):  # Attention is taken from the second call on.
        handle = unet.model.mid_block.register_forward_pre_hook(interrupt)
        found.append(unet.run(1))
    assert len(found) == 6
    assert all(torch.equal(x, expected) for x in found)
    assert forwards_of(unet.model) == before


def test_threads_may_share_it_from_its_first_call_on():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(6):
            unet = UNet(customise_all)
            with ThreadPoolExecutor(3) as threads:
                found = list(threads.map(torch.no_grad()(unet.run), [0] * 12))
            expected = [unet.run(0, unet.stock)] * 12
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    finally:
        sys.setswitchinterval(interval)


def test_with_cuda_graphs_it_falls_back_if_a_hook_rules_them_out():
    unet = UNet(customise_all)
    unet.model.conv_in.register_forward_hook(lambda *_: None)
    report = patch(unet.model, cuda_graphs=True)
    assert torch.equal(unet.run(), unet.run(0, unet.stock))
    assert report.fallbacks == {MODEL_FALLBACK: 1}
