"""A small UNet whose blocks mostly hold other code runs wholly as stock, and stays patched."""

import gc
import weakref

import pytest
import torch
from diffusers import ControlNetModel
from diffusers.models.attention_processor import AttnProcessor2_0

from families.family import drawing, randomised
from ltx_kernels import patch, unpatch
from ltx_kernels._forwards import thresholds
from ltx_kernels._patching.unet_fallback import UNET_FALLBACK
from test_plans import Doubling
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
    assert (unet.report.kernel_calls, unet.report.fallbacks) == (0, {UNET_FALLBACK: 3})
    assert "Not counted: 3 calls of a UNet" in str(unet.report)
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
    assert report.fallbacks == {UNET_FALLBACK: 1}


@pytest.mark.parametrize("why", ["one processor", "large", "a gradient"])
def test_otherwise_our_kernels_run(why, monkeypatch):
    unet = UNet(customise_one if why == "one processor" else customise_all)
    if why == "large":
        monkeypatch.setattr(thresholds, "MIN_UNPLANNED_LATENTS_PER_BLOCK", 1)
    with torch.set_grad_enabled(why == "a gradient"):
        unet.run()
    assert UNET_FALLBACK not in unet.report.fallbacks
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
