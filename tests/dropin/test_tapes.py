"""Tapes of stock code: in training and under autocast too, a replay skips each layer's checks."""

import contextlib
import copy
import dataclasses

import diffusers
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from families import MAIN_FAMILIES
from families.family import drawing, randomised
from ltx_kernels import patch
from ltx_kernels._patching.plans import NoPlanError, checkpoints
from ltx_kernels._patching.plans.tape import TapeRecording
from target import DEVICE
from test_plans import BF16, peak_bytes, unplanned
from test_stock_plans import CALLS_TO_REPLAY, UNREPEATABLE, Blocks, block_of_release, with_lora
from test_training import gradients
from test_training import with_lora as trainable

pytestmark = [
    pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight"),
    pytest.mark.usefixtures("repeatable_gradients"),
]


@contextlib.contextmanager
def autocast_in_inference_mode():
    with torch.inference_mode(), torch.autocast(DEVICE.type, BF16):
        yield


MODES = {
    "training": torch.enable_grad,
    "autocast": lambda: torch.autocast(DEVICE.type, BF16),
    "inference mode": autocast_in_inference_mode,
}


def small_unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
    blocks |= {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    sizes = {"block_out_channels": (16, 16), "norm_num_groups": 2, "layers_per_block": 1}
    return randomised(diffusers.UNet2DModel(**blocks, **sizes, dropout=0.25)).train()


def step(model, seed):
    """The result, and any gradients."""
    torch.manual_seed(seed)
    timestep = torch.full((2,), seed, device=DEVICE)
    output = model(drawing(seed=seed)(2, 3, 8, 8), timestep).sample
    if not output.requires_grad:
        return [output]
    return [output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))]


@pytest.mark.parametrize("mode", MODES)
def test_a_unet_that_runs_no_kernel_is_one_tape_with_the_stock_bits(mode, monkeypatch):
    monkeypatch.setattr("ltx_kernels._forwards.thresholds.MIN_LONE_ELEMENTS", 2**25)
    stock = small_unet()
    model = copy.deepcopy(stock)
    report = patch(model)
    for seed in range(CALLS_TO_REPLAY + 1):
        with MODES[mode]():
            torch.testing.assert_close(step(model, seed), step(stock, seed), rtol=0, atol=0)
    assert (report.plan_replays, report.refused_plans, report.kernel_calls) == (2, {}, 0)


def checkpointed_pair(function=None):
    stock = small_unet()
    stock.enable_gradient_checkpointing(function)
    model = copy.deepcopy(stock)
    return stock, model, patch(model)


@torch.enable_grad()
def test_a_unet_with_checkpoints_is_one_tape_with_the_stock_bits(monkeypatch):
    monkeypatch.setattr("ltx_kernels._forwards.thresholds.MIN_LONE_ELEMENTS", 2**25)
    stock, model, report = checkpointed_pair()
    for seed in range(CALLS_TO_REPLAY + 1):
        before = report.plan_replays
        torch.testing.assert_close(step(model, seed), step(stock, seed), rtol=0, atol=0)
    assert (report.plan_replays - before, report.refused_plans) == (1, {})
    assert model.mid_block._gradient_checkpointing_func is (
        stock.mid_block._gradient_checkpointing_func
    )


@torch.enable_grad()
def test_a_tape_saves_no_more_for_the_backward_pass_than_the_checkpoints_do():
    def saved_by(unet):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            unet(drawing()(2, 3, 8, 8), torch.ones(2, device=DEVICE))
        return sum(sizes)

    stock, model, report = checkpointed_pair()
    found = [saved_by(model) for _ in range(CALLS_TO_REPLAY)][-1]
    assert report.plan_replays == 1
    assert found <= saved_by(stock) < saved_by(small_unet()) / 2


@torch.enable_grad()
def test_a_checkpoint_of_the_users_is_given_modules_and_the_blocks_get_tapes():
    def own(module, *args):
        assert isinstance(module, torch.nn.Module)
        return checkpoint(module, *args, use_reentrant=False)

    stock, model, report = checkpointed_pair(own)
    for seed in range(2 * CALLS_TO_REPLAY):
        before = report.plan_replays
        torch.testing.assert_close(step(model, seed), step(stock, seed), rtol=1e-3, atol=1e-2)
    resnets = sum(type(x).__name__ == "ResnetBlock2D" for x in model.modules())
    assert report.plan_replays - before >= resnets


@torch.enable_grad()
def test_a_lora_scale_that_ends_before_the_second_pass_gives_the_stock_gradients_in_every_call():
    family = MAIN_FAMILIES["sdxl"]

    def gradient(unet):
        output = unet(**family.make_inputs(drawing()), cross_attention_kwargs={"scale": 0.5})
        adapters = [x for x in unet.parameters() if x.requires_grad]
        return torch.cat([x.flatten() for x in torch.autograd.grad(output[0].sum(), adapters)])

    stock = trainable(family, torch.float32)
    stock.enable_gradient_checkpointing()
    model, expected = copy.deepcopy(stock), gradient(stock)
    patch(model)
    for _ in range(CALLS_TO_REPLAY + 1):
        assert (gradient(model) - expected).norm() < 1e-3 * expected.norm()


def test_a_checkpoint_may_rename_a_tensor_that_is_needed_after_it():
    def keep_and_double(x):
        return 2 * x.contiguous()

    def forward(checkpointed, x):
        return checkpointed(keep_and_double, x) + checkpointed(keep_and_double, x) * x

    holder, x = small_unet(), drawing()(4).requires_grad_()
    holder.enable_gradient_checkpointing()
    with torch.enable_grad():
        recording = TapeRecording([x])
        with checkpoints.shown_to(recording, holder), recording:
            result = forward(holder.mid_block._gradient_checkpointing_func, x)
        y = drawing(seed=1)(4).requires_grad_()
        (found,) = recording.plan([result]).replay([y])
        torch.testing.assert_close(torch.autograd.grad(found.sum(), y)[0], 2 + 4 * y)


@pytest.mark.parametrize("has_checkpoints", [False, True])
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_unet_with_our_transformer_blocks_is_one_tape(has_lora, has_checkpoints):
    family = dataclasses.replace(MAIN_FAMILIES["sdxl"], lora_targets=())  # None on convolutions.
    model = trainable(family, BF16) if has_lora else family.build(BF16).train()
    if has_checkpoints:
        model.enable_gradient_checkpointing()
    report = patch(model)

    @torch.enable_grad()
    def train():
        model.zero_grad()
        return gradients(family, model, BF16, autocast=True)

    found = [train() for _ in range(CALLS_TO_REPLAY)][-1]
    assert (report.plan_replays, report.refused_plans) == (1, {})
    torch.testing.assert_close(found, unplanned(train), rtol=0, atol=0)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_alike_blocks_share_a_tape_only_if_they_train_the_same_weights(is_checkpointed):
    def freeze_one(blocks):
        with_lora(blocks)
        blocks.requires_grad_(True)[1].attn1.requires_grad_(False)

    model = Blocks(3, freeze_one, BF16)
    weights = [x for x in model.blocks.parameters() if x.requires_grad]

    def in_checkpoint(block):
        return lambda *x, **y: checkpoint(block, *x, **y, use_reentrant=False)

    @torch.enable_grad()
    def train():
        blocks = [in_checkpoint(x) if is_checkpointed else x for x in model.blocks]
        return torch.autograd.grad(model.run(blocks=blocks).sum(), weights)

    for _ in range(CALLS_TO_REPLAY):
        train()
    before, found = model.report.plan_replays, train()
    assert model.report.plan_replays - before >= 3
    assert model.report.refused_plans == {}
    torch.testing.assert_close(found, unplanned(train), rtol=0, atol=0)


#: A tape repeats a change to a tensor, and keeps no value.
CASES = {x: y for x, (y, _) in UNREPEATABLE.items() if x != "a sparse buffer"} | {
    "repeats by value": {"line": "y = y * len(lengths.repeat_interleave(lengths))"},
    "a size by value": {"line": "y = y * len(torch.arange(lengths[0]))"},
    "a list that grows": {"line": "size = [2, 64]; y = y.reshape(size); size.append(1)"},
    "a named tuple": {"line": "y = torch.stack(torch.aminmax(y.detach(), dim=0))"},
    "no gradient": {"line": "with torch.no_grad(): y = 2 * y"},
}


@pytest.mark.filterwarnings("ignore:of the block")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("what", [x for x in CASES if x != "random"])
def test_a_tape_does_all_that_the_code_would(what, mode, monkeypatch):
    def results(name, prepare):
        block, found = block_of_release(name, monkeypatch, **CASES[what]), []
        report = prepare(block)
        for seed in range(2 * CALLS_TO_REPLAY):
            given, lengths = {}, torch.tensor([1 + seed % 3, 2], device=DEVICE)
            with MODES[mode]():
                y = block(drawing(seed=seed)(2, 4, 16), lengths, given)
            found.append([y, y.requires_grad, *given.values()])
        return found, report

    found, report = results("patched_release", patch)
    torch.testing.assert_close(found, results("stock_release", lambda _: None)[0])
    if what in ("nothing", "a buffer in place", "a list that grows"):
        assert (report.plan_replays, report.refused_plans) == (CALLS_TO_REPLAY + 1, {})


def taped(function, *inputs):
    recording = TapeRecording(inputs)
    with recording:
        results = function(*inputs)
    return recording.plan(results)


def test_a_tape_takes_any_keyword_and_only_the_inputs_that_it_knows():
    x = drawing()(8)
    tape = taped(lambda x: [x.clone().random_(**{"from": 3, "to": 4})], x)
    assert tape.replay([x])[0].tolist() == [3] * 8
    for other in (x[:4], x.to(BF16), x.repeat(2)[::2], x.clone().requires_grad_()):
        with pytest.raises(NoPlanError, match="not as it was recorded"):
            tape.replay([other])


def test_a_tape_frees_each_tensor_after_its_last_use():
    x = drawing()(1024)
    tape = taped(lambda x: [x.sin().cos().exp().tanh()], x)
    assert peak_bytes(lambda: tape.replay([x])) // x.nbytes == 2
