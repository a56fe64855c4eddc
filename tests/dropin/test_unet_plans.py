"""A UNet is one plan, with what people add to it: adapters of both kinds, and other processors."""

import peft
import pytest
import torch
from diffusers.models import attention_processor, embeddings

from families import MAIN_FAMILIES
from families.family import drawing, randomised
from ltx_kernels import patch
from ltx_kernels._patching.plans import planner
from target import DEVICE
from test_plans import Doubling, unplanned
from test_stock_plans import CALLS_TO_REPLAY

SDXL = MAIN_FAMILIES["sdxl"]


class UNet:
    def __init__(self, prepare=lambda unet: None, patch_first=True):
        self.model, self.stock, self.inputs = SDXL.build(), SDXL.build(), {}
        if patch_first:
            self.report = patch(self.model)
        self.change(prepare)
        if not patch_first:
            self.report = patch(self.model)

    def change(self, function):
        for model in (self.model, self.stock):
            torch.manual_seed(0)
            self.inputs |= function(model) or {}

    def run(self, seed=0, model=None, **more):
        inputs = SDXL.make_inputs(drawing(seed=seed)) | more
        inputs["added_cond_kwargs"] = inputs["added_cond_kwargs"] | self.inputs
        return (model or self.model)(**inputs).sample

    def check(self, **more):
        found = self.run(9, **more)
        assert torch.equal(found, unplanned(lambda: self.run(9, **more)))
        torch.testing.assert_close(found, self.run(9, self.stock, **more), atol=1e-3, rtol=1e-3)
        return found


def cross_attentions(unet):
    return [x for x in unet.modules() if getattr(x, "is_cross_attention", False)]


def add_ip_adapter(unet):
    width = unet.config.cross_attention_dim
    for attn in cross_attentions(unet):
        processor = attention_processor.IPAdapterAttnProcessor2_0(attn.inner_dim, width)
        attn.set_processor(randomised(processor))
    projections = [embeddings.ImageProjection(8, width, 4)]
    unet.encoder_hid_proj = randomised(embeddings.MultiIPAdapterImageProjection(projections))
    unet.register_to_config(encoder_hid_dim_type="ip_image_proj")
    return {"image_embeds": [drawing()(2, 1, 8)]}


def scale_ip_adapter(unet):
    cross_attentions(unet)[0].processor.scale[0] = 5.0


def add_lora(unet):
    targets = ["conv1", "conv2", "proj_in", "to_q"]
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    unet.eval()


def centre_input(unet):
    unet.config.center_input_sample = True


#: What is added, and a later change to it.
ADDITIONS = {
    "nothing": (lambda _: None, lambda x: setattr(x.time_proj, "flip_sin_to_cos", False)),
    "nothing, and a new configuration": (lambda _: None, centre_input),
    "an IP-Adapter": (add_ip_adapter, scale_ip_adapter),
    "a LoRA on convolutions": (add_lora, lambda x: x.set_adapters("default", 4.0)),
    "sliced attention": (
        lambda x: x.set_attention_slice(1),
        lambda x: x.enable_freeu(0.5, 0.2, 2.0, 2.0),
    ),
}


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "last"])
@pytest.mark.parametrize("what", ADDITIONS)
def test_it_is_one_plan_until_it_changes(what, patch_first):
    add, change = ADDITIONS[what]
    unet = UNet(add, patch_first)
    for seed in range(CALLS_TO_REPLAY - 1):
        unet.run(seed)
    before = unet.check()
    assert (unet.report.plan_replays, unet.report.refused_plans) == (1, {})
    unet.change(change)
    for _ in range(2):
        assert not torch.allclose(unet.check(), before, atol=1e-3)


def test_a_scale_that_comes_with_the_call():
    unet = UNet(add_lora)
    for _ in range(CALLS_TO_REPLAY):
        unet.check(cross_attention_kwargs={"scale": 0.5})
    assert (unet.report.plan_replays, unet.report.refused_plans) == (1, {})
    for scale in (1.0, 0.25, 0.5):
        unet.check(cross_attention_kwargs={"scale": scale})


def test_a_unet_of_another_configuration_does_not_share_the_plan():
    for unet in (UNet(), UNet(centre_input)):
        for _ in range(CALLS_TO_REPLAY):
            unet.check()
        assert unet.report.plan_replays == 1


def test_the_residuals_of_a_controlnet_in_a_list():
    unet, one = UNet(), torch.ones(1, device=DEVICE)
    residuals = {
        "down_block_additional_residuals": [one] * 16,
        "mid_block_additional_residual": one,
    }
    for _ in range(CALLS_TO_REPLAY):
        unet.check(**residuals)
    assert (unet.report.plan_replays, unet.report.refused_plans) == (1, {})


LEARNT = {
    "a LoRA's": (add_lora, lambda x, scale: x.set_adapters("default", [scale])),
    "an IP-Adapter's": (
        add_ip_adapter,
        lambda x, scale: setattr(cross_attentions(x)[0].processor, "scale", [scale]),
    ),
}


@pytest.mark.parametrize("what", LEARNT)
def test_a_scale_that_is_learnt_from_now_on_gets_its_gradient(what):
    add, set_scale = LEARNT[what]
    unet, gradients = UNet(add), []
    with torch.enable_grad():
        for _ in range(CALLS_TO_REPLAY):
            unet.run()
        assert unet.report.plan_replays == 1
        for model in (unet.model, unet.stock):
            scale = torch.tensor(1.0, device=DEVICE, requires_grad=True)
            set_scale(model, scale)
            gradients += torch.autograd.grad(unet.run(model=model).square().sum(), scale)
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


def test_around_a_processor_of_the_users_the_other_blocks_get_plans():
    unet = UNet(lambda x: cross_attentions(x)[0].set_processor(Doubling()))
    for seed in range(CALLS_TO_REPLAY):
        unet.run(seed)
    assert unet.report.plan_replays > 0
    assert all("Doubling" in reason for reason in unet.report.refused_plans)
    unet.check()


def test_the_blocks_within_a_busy_unet_judge_for_themselves(monkeypatch):
    unet = UNet()
    monkeypatch.setattr(planner, "_keeps_gpu_busy", lambda block, _: block is unet.model)
    for seed in range(CALLS_TO_REPLAY):
        unet.run(seed)
    assert unet.report.plan_replays > 0


def test_a_timestep_that_is_a_python_number_leaves_the_blocks_their_plans():
    unet = UNet()
    for seed in range(CALLS_TO_REPLAY):
        unet.run(seed)
    for timestep in range(CALLS_TO_REPLAY):
        unet.check(timestep=timestep)
    assert unet.report.plan_replays > 1
