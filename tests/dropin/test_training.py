"""The gradients of patched models, against those of stock models."""

import collections
import contextlib
import functools
import statistics

import peft
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

from accuracy import relative_error
from families import FAMILIES
from families.family import FP32_BOUND, assert_only_our_code_ran, drawing
from families.flux import FLUX
from families.ltx import LTX
from ltx_kernels import patch
from ltx_kernels._forwards.thresholds import TOO_SMALL
from ltx_kernels.verify.gradient_layout import one_gradient_layout
from ltx_kernels.verify.training import TARGETS
from target import DEVICE, ON_GPU

BF16, FP32 = torch.bfloat16, torch.float32
BEYOND_CHANCE = 1.7  # See error_ratio.
NEEDED = "a gradient is needed"
DENOISERS = {name: x for name, x in FAMILIES.items() if "Autoencoder" not in x.class_name}
TRANSFORMERS = {name: x for name, x in DENOISERS.items() if not x.is_convolutional}
MAIN = [name for name, family in DENOISERS.items() if not family.is_variant]
ltx_and_flux = pytest.mark.parametrize("family", [LTX, FLUX], ids=["ltx", "flux"])
# torch says so of an fp32 RMSNorm under autocast.
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")


@pytest.fixture(autouse=True)
def _gradients_enabled(_inference):
    with torch.enable_grad(), one_gradient_layout(DEVICE):
        yield


class OurOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator.namespace == "ltx_kernels":
            self.calls[operator.name()] += 1
        return operator(*args, **(kwargs or {}))


def with_lora(family, dtype=FP32, adapter_dtype=None, **options):
    """The same random adapters in every dtype."""
    model = family.build(dtype)
    targets = (*TARGETS, *family.lora_targets)
    family.add_lora(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **options))
    draw = drawing(adapter_dtype or dtype)
    for name, parameter in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            parameter.data = draw(*parameter.shape) / (2 * parameter[0].numel() ** 0.5)
    return model.train()


def forward(family, model, dtype=FP32, autocast=False):
    """A loss to which every element of the output matters, and the inputs that were drawn."""
    draw, drawn = drawing(dtype), []

    def keep(*shape):
        drawn.append(draw(*shape).requires_grad_())
        return drawn[-1]

    with torch.autocast(DEVICE.type, BF16, enabled=autocast):
        output = model(**family.make_inputs(keep), return_dict=False)[0]
    output = torch.cat([x.flatten() for x in output])
    return (output * drawing(seed=5)(*output.shape)).sum(), drawn


def backward(model, loss, inputs):
    """The gradients of the parameters and of the inputs, by name."""
    loss.backward()
    named = dict(model.named_parameters()) | {f"input {i}": x for i, x in enumerate(inputs)}
    return {name: x.grad for name, x in named.items() if x.grad is not None}


def gradients(family, model, dtype=FP32, autocast=False):
    return backward(model, *forward(family, model, dtype, autocast))


def our_gradients(family, model, dtype=FP32, autocast=False):
    """Patches `model`, and makes sure that our backward kernels ran."""
    report = patch(model)
    loss, inputs = forward(family, model, dtype, autocast)
    with OurOperators() as operators:
        found = backward(model, loss, inputs)
    kinds = ["::norm_backward", "activation_backward"]
    has_qk_rmsnorm = not family.class_name.startswith(("Sana", "PixArt", "CogVideoX"))
    kinds += ["qk_norm_rope_backward"] if has_qk_rmsnorm and not family.is_convolutional else []
    for kind in kinds:
        assert any(kind in name for name in operators.calls), kind
    assert report.training_calls > 0
    return found, report


def assert_same(found, expected):
    """Each on its own. Some, such as that of a key's bias, are zero but for rounding."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * torch.stack([x.norm() for x in expected.values()]).median()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 3 * FP32_BOUND * (gradient.norm() + floor), name


def error_ratio(found, stock, exact):
    """Our error over stock's. On one tiny model, chance puts it anywhere from 0.7 to 1.4."""
    assert {k: x.dtype for k, x in found.items()} == {k: x.dtype for k, x in stock.items()}
    ours, theirs, reference = (
        torch.cat([each[name].flatten().float() for name in exact])
        for each in (found, stock, exact)
    )
    assert relative_error(theirs, reference) < 0.1, "so noisy a model would hide a mistake"
    return relative_error(ours, reference) / relative_error(theirs, reference)


@functools.cache
def exact_gradients(name, lora):
    family = DENOISERS[name]
    return gradients(family, with_lora(family) if lora else family.build().train())


@pytest.mark.parametrize("name", DENOISERS)
def test_every_gradient_of_an_fp32_model_is_the_stock_one(name):
    family = DENOISERS[name]
    model = family.build().train()
    found, report = our_gradients(family, model)
    assert_same(found, exact_gradients(name, lora=False))
    if name in TRANSFORMERS:
        assert_only_our_code_ran(family, model, report)
        assert set(report.stock_attention) == (
            {"the heads are fp32"} if family.blocks else {TOO_SMALL}
        )
    else:
        assert list(report.fallbacks) == [NEEDED]


@pytest.mark.parametrize("name", MAIN)
def test_every_gradient_of_an_fp32_lora_is_the_stock_one(name):
    found, _ = our_gradients(DENOISERS[name], with_lora(DENOISERS[name]))
    assert_same(found, exact_gradients(name, lora=True))


#: The dtype of the model, that of its adapters if it has any, and whether autocast is on.
RECIPES = {
    "full": (BF16, None, False),
    "full under autocast": (FP32, None, True),
    "fp32 lora under autocast": (BF16, FP32, True),
    "lora": (BF16, BF16, False),
    "fp32 lora": (BF16, FP32, False),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.sampled(3)
def test_bf16_gradients_are_as_accurate_as_stock(recipe):
    dtype, adapter_dtype, autocast = RECIPES[recipe]

    def build(family):
        if adapter_dtype:
            return with_lora(family, dtype, adapter_dtype)
        return family.build(dtype).train()

    ratios = {}
    for name in ("ltx", "flux", "wan") if adapter_dtype and not autocast else MAIN:
        family = DENOISERS[name]
        found, report = our_gradients(family, build(family), dtype, autocast)
        stock = gradients(family, build(family), dtype, autocast)
        ratios[name] = error_ratio(found, stock, exact_gradients(name, lora=bool(adapter_dtype)))
        if name in TRANSFORMERS:
            assert set(report.fallbacks) <= ({"autocast is on"} if autocast else set()), name
    assert max(ratios.values()) < BEYOND_CHANCE, ratios
    assert statistics.geometric_mean(ratios.values()) <= 1.1, ratios


@pytest.mark.parametrize("name", ["ltx", "flux", "wan", "z-image"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_under_autocast_each_block_returns_the_stock_dtype(name, dtype):
    def dtypes(model):
        seen = []
        for module in model.modules():
            if type(module).__name__.endswith("Block"):
                module.register_forward_hook(lambda _, __, output: seen.append(output[0].dtype))
        forward(DENOISERS[name], model, dtype, autocast=True)
        return seen

    stock, model = DENOISERS[name].build(dtype), DENOISERS[name].build(dtype)
    patch(model)
    assert dtypes(model) == dtypes(stock) != []


@pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
@pytest.mark.parametrize(
    "family",
    [LTX.with_head_of_64(), FLUX],
    ids=["ltx", "flux"],
)
@pytest.mark.usefixtures("kernels_at_any_size")
def test_checkpointing_repeats_each_block_exactly(family, reentrant):
    """In bf16 at any size, so that our Linear and attention kernels would take a first pass."""
    passes = collections.defaultdict(list)

    def recorded(block, *arguments):
        # On a GPU, torch may itself choose another backend for a pass without gradients.
        with sdpa_kernel(SDPBackend.MATH) if ON_GPU else contextlib.nullcontext():
            output = block(*arguments)
        passes[block].append([x.detach().clone() for x in output])
        return output

    def checkpointed(block, *arguments):
        with set_checkpoint_early_stop(False):
            return checkpoint(recorded, block, *arguments, use_reentrant=reentrant)

    def build(dtype):
        model = family.build(dtype).train()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("to_q." in name)
        model.enable_gradient_checkpointing(checkpointed)
        return model

    exact, stock = gradients(family, build(FP32)), gradients(family, build(BF16), BF16)
    passes.clear()
    model = build(BF16)
    patch(model)
    assert error_ratio(gradients(family, model, BF16), stock, exact) < BEYOND_CHANCE
    assert passes
    for first, second in passes.values():
        torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_selective_checkpointing_may_keep_every_matmul(lora):
    matmuls = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, matmuls)
    model = with_lora(FLUX) if lora else FLUX.build().train()
    model.enable_gradient_checkpointing(
        functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    )
    assert_same(our_gradients(FLUX, model)[0], exact_gradients("flux", lora=lora))


@pytest.mark.parametrize(("name", "lora"), [("qwen", False), ("sdxl", True)])
def test_a_prompt_may_be_encoded_in_inference_mode(name, lora):
    """Qwen's goes into a norm, and SDXL's into adapters. Their stock forms save only copies."""
    family = DENOISERS[name]

    def run(model, mode):
        inputs = family.inputs(BF16)
        with mode:
            inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"].clone()
        with sdpa_kernel(SDPBackend.MATH):  # The others' gradients may vary from run to run.
            loss = model(**inputs).sample.square().sum()
        return backward(model.get_submodule("mid_block" if lora else "txt_norm"), loss, [])

    models = [with_lora(family, BF16, FP32) if lora else family.build(BF16) for _ in range(2)]
    for model in models:
        patch(model)
    found, expected = map(run, models, (torch.inference_mode(), torch.no_grad()))
    assert found.keys() == expected.keys() != set()
    assert all(relative_error(found[key], expected[key]) < 0.1 for key in expected)


@pytest.mark.parametrize(
    ("family", "backend"),
    [(FLUX, "aot_eager"), pytest.param(LTX, "inductor", marks=pytest.mark.gpu)],
    ids=["flux", "ltx"],
)
@pytest.mark.sampled(2)
def test_compiled_training(family, backend):
    family = family.with_layers(1)
    model = with_lora(family)
    report = patch(model)
    torch.compiler.reset()
    model.enable_gradient_checkpointing()
    model.compile_repeated_blocks(fullgraph=True, backend=backend)
    assert_same(gradients(family, model), gradients(family, with_lora(family)))
    assert list(report.traced) == ["kernel"]


def test_compiled_training_under_autocast():
    family = LTX.with_layers(1)
    model = family.build()
    report = patch(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    found, stock = (gradients(family, x, autocast=True) for x in (model, family.build()))
    assert error_ratio(found, stock, gradients(family, family.build())) < BEYOND_CHANCE
    assert list(report.traced) == ["kernel"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_torchs_cuda_graphs_replay_both_passes():
    inputs = FLUX.make_inputs(drawing(BF16))

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = with_lora(FLUX, BF16)
            self.report = patch(self.model)

        def forward(self, latents):
            with torch.autocast(DEVICE.type, BF16, cache_enabled=False):
                return self.model(**inputs | {"hidden_states": latents}, return_dict=False)[0]

    def step(denoiser, latents):
        denoiser.zero_grad()
        found = backward(denoiser, denoiser(latents).float().square().sum(), [])
        return torch.cat([x.flatten().float() for x in found.values()])

    latents = inputs["hidden_states"]
    plain = Denoiser()
    graphed = torch.cuda.make_graphed_callables(Denoiser(), (latents,), allow_unused_input=True)
    calls = graphed.report.training_calls
    for seed in (7, 8):
        other = drawing(BF16, seed)(*latents.shape)
        assert relative_error(step(graphed, other), step(plain, other)) < 0.01
    assert graphed.report.training_calls == calls > 0


@pytest.mark.parametrize("name", MAIN)
def test_attention_gets_every_gradient_in_one_layout(name):
    class Layouts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            if "scaled_dot_product" in operator.name() and "backward" in operator.name():
                are_contiguous.append(args[0].transpose(1, 2).is_contiguous())
            return operator(*args, **(kwargs or {}))

    are_contiguous = []
    model = with_lora(DENOISERS[name])
    patch(model)
    loss, _ = forward(DENOISERS[name], model)
    with Layouts():
        loss.backward()
    assert are_contiguous
    assert all(are_contiguous)


def test_dropout_drops_what_it_does_in_stock():
    def run(model):
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.25
        torch.manual_seed(1)
        return gradients(LTX, model)

    model = with_lora(LTX, lora_dropout=0.25)
    patch(model)
    found, undropped = run(model), exact_gradients("ltx", lora=True)
    assert_same(found, run(with_lora(LTX, lora_dropout=0.25)))
    assert relative_error(found["input 0"], undropped["input 0"]) > 0.1


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("name", ["ltx", "flux", "hunyuan"])
def test_a_backward_hook_on_any_module_still_runs(name):
    family = DENOISERS[name]

    def damp(_module, incoming):
        return tuple(None if x is None else 0.9 * x for x in incoming)

    def run(model):
        for module in list(model.modules())[1::3]:
            module.register_full_backward_pre_hook(damp)
        return gradients(family, model)

    model = with_lora(family)
    patch(model)
    assert_same(run(model), run(with_lora(family)))


def test_a_rotary_table_that_is_learnt_gets_its_gradient():
    def run(model):
        factor = torch.ones((), device=DEVICE, requires_grad=True)
        model.rope.register_forward_hook(lambda _, __, table: tuple(factor * x for x in table))
        return gradients(LTX, model) | {"factor": factor.grad}

    model = LTX.build()
    report = patch(model)
    assert_same(run(model), run(LTX.build()))
    assert list(report.fallbacks) == ["the rotary table needs a gradient"]


@ltx_and_flux
def test_the_result_of_a_block_may_be_changed_in_place(family):
    def run(model):
        for module in model.modules():
            if type(module).__name__.endswith("Block"):
                module.register_forward_hook(lambda _, __, x: (x[1].mul_(0.5), None)[1])
        return gradients(family, model)

    model = family.build()
    patch(model)
    assert_same(run(model), run(family.build()))


@ltx_and_flux
def test_a_step_overwrites_no_argument_result_or_gradient_of_a_block(family):
    model, seen = with_lora(family), []
    patch(model)

    def keep(*values):
        for x in torch.utils._pytree.tree_leaves(values):
            if torch.is_tensor(x):
                seen.append((x, x.detach().clone()))
                if x.requires_grad:
                    x.register_hook(keep)

    for module in model.modules():
        if type(module).__name__ in family.blocks:
            module.register_forward_hook(keep, with_kwargs=True)
    loss, _ = forward(family, model)
    before = len(seen)
    loss.backward()
    assert len(seen) > before > 0
    assert all(torch.equal(tensor, earlier) for tensor, earlier in seen)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("name", [name for name in MAIN if name in TRANSFORMERS])
def test_less_is_saved_for_the_backward_pass(name, lora):
    family = DENOISERS[name]

    def saved_bytes(model):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            forward(family, model, BF16)
        return sum(storage.nbytes() for storage in storages.values())

    stock, model = (with_lora(family, BF16) if lora else family.build(BF16) for _ in range(2))
    patch(model)
    assert saved_bytes(model) < saved_bytes(stock)


def test_fifty_steps_follow_the_stock_loss_curve():
    family = LTX.with_layers(1)
    inputs, target = family.inputs(BF16, frames=1), drawing(seed=5)(2, 16, 16)

    def losses(model):
        optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 3e-3)
        for _ in range(50):
            with torch.autocast(DEVICE.type, BF16):
                prediction = model(**inputs).sample
            loss = nn.functional.mse_loss(prediction.float(), target)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.item()

    model = with_lora(family, BF16, FP32)
    report = patch(model)
    ours, stock = list(losses(model)), list(losses(with_lora(family, BF16, FP32)))
    assert stock[-1] < stock[0] / 2
    assert ours == pytest.approx(stock, rel=0.02)
    assert report.training_calls >= 50


@pytest.mark.wgmma
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
def test_lora_training_on_our_gemm_and_attention(checkpointing, kernels_at_any_size):
    family = FLUX.with_head_of_64().with_layers(1)
    exact, stock = (gradients(family, with_lora(family, x), x) for x in (FP32, BF16))
    model = with_lora(family, BF16)
    if checkpointing:
        model.enable_gradient_checkpointing()
    with OurOperators() as operators:
        found, report = our_gradients(family, model, BF16)
    assert error_ratio(found, stock, exact) < BEYOND_CHANCE
    assert operators.calls["ltx_kernels::linear"] > 0
    assert report.flop_shares["attention"] == 1
