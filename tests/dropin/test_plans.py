"""Plans: a block's third call is replayed from C++, and nothing can tell but the clock."""

import copy
import gc
import itertools
import weakref

import accelerate
import peft
import pytest
import torch
from diffusers.models import attention_processor
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

from families import FAMILIES, MAIN_FAMILIES
from families.family import drawing, randomised
from ltx_kernels import patch, rmsnorm, unpatch
from ltx_kernels._operators.program import Layout, Operand, ProgramWriter, run_program
from ltx_kernels._patching.plans import NoPlanError, planner, replay
from ltx_kernels._patching.plans.plan import Plan
from ltx_kernels._patching.plans.recording import Recording
from ltx_kernels.verify.memory import passing_bytes
from target import DEVICE
from test_customised import halved
from test_training import gradients
from test_training import with_lora as trainable

BF16 = torch.bfloat16


def unplanned(run):
    """What our forwards give when they decide everything anew."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(planner.context, "is_usual", lambda: False)
        return run()


def peak_bytes(run):
    """The most that `run` adds to the memory in use. Only the profiler knows it for the CPU."""
    if DEVICE.type == "cuda":
        return passing_bytes(run, DEVICE)[1]
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


@pytest.mark.parametrize("name", [*MAIN_FAMILIES, "flux one sample"])
def test_a_replay_gives_the_bits_and_the_counts_of_the_forward(name):
    family = FAMILIES[name]
    model = family.build(BF16)
    report = patch(model)
    for seed in range(4):
        family.run(model, BF16, seed=seed)

    def measured():
        before = report.kernel_calls, report.stock_flops["Linear"] if "vae" not in name else {}
        output = family.run(model, BF16, seed=9)
        flops = {x: report.stock_flops["Linear"][x] - y for x, y in before[1].items()}
        return output, (report.kernel_calls - before[0], flops)

    replays = report.plan_replays
    found, counts = measured()
    # The causal VAEs hand their blocks a list, which those change.
    assert report.plan_replays > replays or name in ("wan vae", "qwen vae")
    assert report.refused_plans == {}
    expected, expected_counts = unplanned(measured)
    assert torch.equal(found, expected)
    assert (found.stride(), counts) == (expected.stride(), expected_counts)


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
@pytest.mark.parametrize("adapters", [0, 2])
def test_with_our_gemm_and_attention(adapters):
    family = FAMILIES["flux one sample"].with_head_of_64().with_layers(1)
    model = family.build(BF16)
    report = patch(model)
    for index in range(adapters):
        config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
        model.add_adapter(config, f"a{index}")
    if adapters:
        model.set_adapters(["a0", "a1"], [0.5, 0.25])
    for seed in range(3):
        found = family.run(model, BF16, seed=seed)
    assert report.refused_plans == {}
    assert report.plan_replays == 3  # Two blocks and the last norm.
    assert torch.equal(found, unplanned(lambda: family.run(model, BF16, seed=2)))


TRAINED = [(name, "") for name in MAIN_FAMILIES if "vae" not in name]
TRAINED += [("flux", x) for x in ("autocast", "checkpoints", "our kernels", "dropout")]


@pytest.mark.parametrize(("name", "how"), TRAINED)
def test_a_step_of_training_gives_the_same_bits_from_a_tape(name, how, request):
    family = MAIN_FAMILIES[name]
    if how == "our kernels":
        request.getfixturevalue("kernels_at_any_size")
        family = family.with_head_of_64().with_layers(1)
    model = trainable(family, BF16, lora_dropout=0.5 * (how == "dropout"))
    if how == "checkpoints":
        model.enable_gradient_checkpointing()
    report = patch(model)

    @torch.enable_grad()
    def step():
        model.zero_grad()
        torch.manual_seed(0)
        return gradients(family, model, BF16, autocast=how == "autocast")

    found = [step() for _ in range(4)][-1]
    assert report.plan_replays > 0
    torch.testing.assert_close(found, unplanned(step), rtol=0, atol=0)


class Planned:
    """A block that has been replayed once."""

    def __init__(self, prepare=lambda block: None, is_training=False):
        self.is_training = is_training
        self.block = randomised(BasicTransformerBlock(32, 2, 16, 0.5, cross_attention_dim=16))
        prepare(self.block)
        self.report, draw = patch(self.block), drawing()
        self.hidden, self.context = draw(2, 12, 32), draw(2, 5, 16)
        self.results = [self.run() for _ in range(3 + is_training)]  # A tape is traced first.

    def run(self):
        torch.manual_seed(0)
        with torch.set_grad_enabled(self.is_training):
            return self.block(self.hidden, encoder_hidden_states=self.context)


def with_lora(block):
    config = peft.LoraConfig(r=2, target_modules=["to_q", "net.2"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, block).eval()


class Doubling(attention_processor.AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


def _transposed_in_memory(weight):
    weight.data = 2 * weight.data.t().contiguous().t()


def _other_class(module):
    module.__class__ = type("Halved", (type(module),), {"forward": halved(type(module).forward)})


CHANGES = {
    "a weight, in place": lambda x, _: x.attn1.to_v.weight.mul_(2),
    "a new weight": lambda x, _: setattr(x.norm1, "weight", nn.Parameter(2 * x.norm1.weight)),
    "a weight's strides": lambda x, _: _transposed_in_memory(x.attn1.to_v.weight),
    "a new bias": lambda x, _: setattr(x.attn1.to_v, "bias", nn.Parameter(x.norm1.weight + 1)),
    "no bias": lambda x, _: setattr(x.attn1.to_out[0], "bias", None),
    "a setting": lambda x, _: setattr(x.norm2, "eps", 5.0),
    "a hook": lambda x, _: x.attn2.to_v.register_forward_hook(lambda _, __, y: 2 * y),
    "a hook before": lambda x, _: x.ff.register_forward_pre_hook(lambda _, y: 2 * y[0]),
    "a forward": lambda x, _: setattr(x.attn2.to_k, "forward", halved(x.attn2.to_k.forward)),
    "a module": lambda x, _: setattr(x, "norm3", nn.Identity()),
    "two modules swapped": lambda x, _: x._modules.update(norm1=x.norm2, norm2=x.norm1),
    "one more module": lambda x, _: x.ff.net.append(nn.Tanh()),
    "a module's class": lambda x, _: _other_class(x.norm1),
    "a processor": lambda x, _: x.attn1.set_processor(Doubling()),
    "a processor's class": lambda x, _: setattr(x.attn1.processor, "__class__", Doubling),
    "dropout": lambda x, _: x.train(),
    "a class's forward": lambda _, y: y.setattr(nn.Linear, "forward", halved(nn.Linear.forward)),
    "how a class is called": lambda x, y: y.setattr(
        type(x.attn1), "__call__", halved(nn.Module.__call__), raising=False
    ),
    "a function": lambda _, y: y.setattr(nn.functional, "linear", halved(nn.functional.linear)),
    "attention": lambda _, y: y.setattr(
        nn.functional,
        "scaled_dot_product_attention",
        halved(nn.functional.scaled_dot_product_attention),
    ),
    "a LoRA's scale": lambda x, _: x.attn1.to_q.set_scale("default", 3.0),
    "a LoRA turned off": lambda x, _: x.ff.net[2].enable_adapters(False),
    "no active LoRA": lambda x, _: x.ff.net[2].set_adapter([]),
    "a LoRA's weights": lambda x, _: x.ff.net[2].lora_B.default.weight.mul_(2),
}


@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("what", CHANGES)
def test_a_change_acts_at_once(what, is_training, monkeypatch):
    planned = Planned(with_lora, is_training)
    assert (planned.report.plan_replays, planned.report.refused_plans) == (1, {})
    CHANGES[what](planned.block, monkeypatch)
    found = [planned.run() for _ in range(3)]
    assert not torch.allclose(found[0], planned.results[0], atol=1e-3)
    expected = unplanned(planned.run)
    assert all(torch.equal(each, expected) for each in found)


def test_a_tape_follows_what_is_frozen_and_backward_hooks():
    planned, seen = Planned(with_lora, is_training=True), []
    weight = planned.block.attn1.to_v.weight.requires_grad_()
    with torch.enable_grad():
        for _ in range(planner.RECORDING_COST + 5):
            assert torch.autograd.grad(planned.run().sum(), weight)[0].any()
        assert planned.report.plan_replays == 2
        planned.block.attn1.to_v.register_full_backward_hook(lambda *_: seen.append(None))
        planned.run().sum().backward()
    assert seen


def test_a_block_with_a_hook_of_its_own_has_a_plan():
    def hook(block):
        block.register_forward_hook(lambda _, __, output: 2 * output)
        accelerate.hooks.add_hook_to_module(block, accelerate.hooks.ModelHook())

    planned = Planned(hook)
    assert (planned.report.plan_replays, planned.report.refused_plans) == (1, {})
    torch.testing.assert_close(planned.results[2], 2 * Planned().results[0])


def test_compiling_another_model_leaves_a_plan_valid(monkeypatch):
    planned, other = Planned(with_lora), BasicTransformerBlock(32, 2, 16).to(DEVICE)
    torch.compiler.reset()
    other.compile(backend="eager")
    other(planned.hidden)
    # Whether Dynamo leaves such a name too depends on what it has compiled before.
    monkeypatch.setitem(vars(attention_processor), f"_{id(other)}_c2", None)
    planned.run()
    assert planned.report.plan_replays == 2


def test_a_merged_lora_is_not_added_twice():
    planned = Planned(with_lora)
    planned.block.attn1.to_q.merge()
    torch.testing.assert_close(planned.run(), planned.results[0], atol=1e-4, rtol=1e-4)


def test_a_hook_on_all_modules_runs():
    planned, seen = Planned(), []
    with nn.modules.module.register_module_forward_hook(lambda x, *_: seen.append(x)):
        planned.run()
    assert planned.block.attn1.to_q in seen


def test_other_code_that_was_there_before_the_recording_runs_on_every_call(monkeypatch):
    calls, stock = [], attention_processor.Attention.prepare_attention_mask

    def counting(*args, **kwargs):
        calls.append(None)
        return stock(*args, **kwargs)

    monkeypatch.setattr(attention_processor.Attention, "prepare_attention_mask", counting)
    planned, mask = Planned(), torch.zeros(2, 1, 12, device=DEVICE)
    for _ in range(4):
        planned.block(planned.hidden, mask, planned.context)
    assert len(calls) == 4
    assert "other code has replaced a method of Attention" in str(planned.report)


def test_a_helper_of_another_class_that_is_replaced_after_the_recording(monkeypatch):
    family = FAMILIES["flux2"].with_layers(1)
    stock, model = family.build(), family.build()
    patch(model)
    before = [family.run(model) for _ in range(3)][-1]
    modulation = type(model.single_stream_modulation)
    split = modulation.split
    monkeypatch.setattr(modulation, "split", staticmethod(lambda x, sets: split(2 * x, sets)))
    assert not torch.allclose(family.run(model), before, atol=1e-2)
    torch.testing.assert_close(family.run(model), family.run(stock), atol=1e-3, rtol=1e-3)


def test_results_are_new_tensors_and_arguments_stay():
    planned = Planned()
    before = planned.hidden.clone()
    planned.run().zero_()
    assert torch.equal(planned.run(), planned.results[0])
    assert torch.equal(planned.results[2], planned.results[0])
    assert torch.equal(planned.hidden, before)


def test_arguments_that_shared_memory_and_no_longer_do():
    family = FAMILIES["flux"].with_layers(1)
    block, draw = family.build().single_transformer_blocks[0], drawing()
    report, joined, temb = patch(block), draw(2, 9, 64), draw(2, 64)
    for _ in range(3):
        block(joined[:, 4:], joined[:, :4], temb)
    assert report.plan_replays == 1
    apart = joined[:, 4:], draw(2, 9, 64)[:, :4], temb
    torch.testing.assert_close(block(*apart), unplanned(lambda: block(*apart)), rtol=0, atol=0)


def test_a_gradient_and_inference_mode_after_a_plan():
    planned = Planned()
    planned.is_training = True
    assert planned.run().grad_fn is not None
    planned.is_training = False
    with torch.inference_mode():
        found = planned.run()
    assert found.is_inference()
    assert planned.report.plan_replays == 2
    assert torch.equal(found, planned.results[0])


def test_a_plan_keeps_nothing_alive():
    planned = Planned()
    gc.disable()
    try:
        weight = weakref.ref(planned.block.norm1.weight)
        planned.block.norm1.weight = nn.Parameter(planned.block.norm1.weight + 1)
        assert weight() is None
        weight = weakref.ref(planned.block.ff.net[2].weight)
        planned.block.ff = nn.Identity()
        assert weight() is None
        planned = Planned()
        weight = weakref.ref(planned.block.norm1.weight)
        del planned.block
        assert weight() is None
    finally:
        gc.enable()


def test_a_copy_has_its_own_plan_and_unpatch_ends_all():
    planned = Planned()
    original, planned.block = planned.block, copy.deepcopy(planned.block)
    planned.block.norm1.eps = 5.0
    assert torch.equal(planned.run(), unplanned(planned.run))
    planned.block = original
    unpatch(original)
    planned.run()
    assert planned.report.plan_replays == 1


def test_restless_shapes_and_scales_cause_few_recordings(monkeypatch):
    recordings = []
    monkeypatch.setattr(replay, "Recording", lambda x: recordings.append(len(x)) or Recording(x))
    planned = Planned(with_lora)
    for request in range(12):
        planned.block.attn1.to_q.set_scale("default", 1 + request)
        planned.hidden = drawing()(2, 3 + request % 2, 32)
        for _ in range(4):
            planned.run()
    assert len(recordings) <= 5
    assert max(map(recordings.count, recordings)) <= 3  # Of the block, or of a module in it.


def test_a_block_that_keeps_the_gpu_busy_is_not_recorded(monkeypatch):
    monkeypatch.setattr(planner, "MAX_MEAN_FLOPS", 100)
    assert Planned().report.plan_replays == 0


def recorded(function, *inputs):
    recording = Recording(inputs)
    with recording:
        results = function(*inputs)
    return Plan(recording, results)


@pytest.mark.parametrize("seed", range(8))
def test_views_copies_and_steps_in_python_at_any_offset(seed):
    def function(x, y):
        joined = x.new_empty(8, 6)
        torch.mm(x[1:5], y.t().contiguous()[:, ::2], out=joined[:4])
        joined[4:].copy_(rmsnorm(x, None).t()[:4] * 1.5)
        turned = torch.view_as_real(torch.view_as_complex(joined.view(8, 3, 2)) * 1j)
        return joined.t()[1:], torch.cat([turned.flatten(1), x.to(BF16).float()]).cumsum(0)

    def inputs(offset):
        draw = drawing(seed=offset)
        return draw(8 + offset, 9)[offset + 2 :, 3:], draw(72 + offset)[offset:].view(12, 6)

    plan = recorded(function, *inputs(seed))
    torch.testing.assert_close(plan.replay(inputs(seed + 1)), function(*inputs(seed + 1)))
    with pytest.raises(NoPlanError, match="not laid out as it was recorded"):
        plan.replay([each.contiguous() for each in inputs(seed)])


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.int32])
def test_a_product_with_a_number_has_the_same_bits_and_stays_in_the_program(dtype):
    def function(x):
        return [torch.cat([x, x * 0.8]) * 1e-3]

    first, second = ((100 * drawing(seed=seed)(4, 8)).to(dtype) for seed in range(2))
    plan = recorded(function, first)
    for _ in range(2):
        torch.testing.assert_close(plan.replay([second]), function(second), rtol=0, atol=0)
    assert bool(plan._stages) != dtype.is_floating_point


def test_a_step_in_python_does_not_raise_the_peak():
    def function(x):
        narrow = (x.repeat(4) + 1)[: len(x)] * x  # The stable ABI cannot pass the 1.
        return [narrow.repeat(8)]

    x = drawing()(1024)
    plan = recorded(function, x)
    # `narrow` and the result. Holding the sum until then would make it 13.
    assert peak_bytes(lambda: plan.replay([x])) // x.nbytes == 9


OUTSIDE = torch.ones(4, device=DEVICE)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: [x * x.sum().item()], "gives the host a value"),
        (lambda x: [2 * x.narrow(0, x.argmax(), 1)], "gives the host a value"),
        (lambda x: [x + OUTSIDE], "neither an argument nor a weight"),
        (lambda x: [x + torch.rand_like(x)], "random"),
        (lambda x: [x.mul_(2) + 1], "changes a tensor that it did not make"),
        (lambda x: [x[1:]], "returns an argument"),
    ],
)
def test_what_a_replay_would_not_repeat_is_refused(function, reason):
    with pytest.raises(NoPlanError, match=reason):
        recorded(function, torch.ones(4, device=DEVICE))


def test_a_broken_program_is_an_error():
    writer = ProgramWriter([])
    writer.allocate(0, Layout((2,), (1,), BF16, DEVICE))
    program = writer.finish([Operand(0)])
    assert run_program(program, [])[0].shape == (2,)
    for length in range(len(program)):
        with pytest.raises(ValueError, match="ends too soon"):
            run_program(program[:length], [])
