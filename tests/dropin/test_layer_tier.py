"""Models and code that we have no forward for still run our GEMM, attention and norms."""

import copy
import random

import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from accuracy import relative_error
from families import FAMILIES
from families.family import drawing, randomised, timesteps
from ltx_kernels import patch, register_attention_backend, unpatch
from ltx_kernels._forwards import thresholds
from target import DEVICE

pytestmark = [pytest.mark.wgmma, pytest.mark.usefixtures("kernels_at_any_size")]

BF16 = torch.bfloat16
ALL_OURS = {"Linear": 1.0, "attention": 1.0}


def assert_as_accurate_as_stock(model, run):
    """`run` takes a model and a dtype. Returns the report of the patched one."""
    reference = run(model, torch.float32)
    stock = run(model.to(BF16), BF16)
    report = patch(model)
    found = run(model, BF16)
    assert relative_error(found, reference) <= 1.1 * relative_error(stock, reference) < 0.05
    assert (found.dtype, found.stride()) == (stock.dtype, stock.stride())
    return report


def test_a_family_that_we_do_not_know():
    sizes = {"attention_head_dim": 64, "joint_attention_dim": 16, "caption_projection_dim": 64}
    model = diffusers.AuraFlowTransformer2DModel(
        num_mmdit_layers=1, num_single_dit_layers=1, num_attention_heads=1, **sizes
    )

    def run(model, dtype):
        draw = drawing(dtype)
        return model(draw(2, 4, 6, 6), draw(2, 6, 16), timesteps(0.5)).sample

    report = assert_as_accurate_as_stock(randomised(model), run)
    assert report.flop_shares == ALL_OURS
    assert "AuraFlowAttnProcessor2_0" in report.left["joint_transformer_blocks.0.attn"]


_SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_T5 = {"vocab_size": 50, "d_model": 64, "d_ff": 64, "num_layers": 2, "num_heads": 1}
ENCODERS = {
    "CLIPTextModel": (_SIZES | {"num_attention_heads": 1}, {"QuickGELU"}),
    "T5EncoderModel": (_T5 | {"feed_forward_proj": "gated-gelu"}, {"RMSNorm", "GELU"}),
    "Qwen3Model": (_SIZES | {"num_attention_heads": 1, "num_key_value_heads": 1}, {"RMSNorm"}),
    # Its norm multiplies by 1 + weight.
    "Gemma2Model": (_SIZES | {"num_attention_heads": 1, "num_key_value_heads": 1}, set()),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_text_encoders(name):
    config, kinds = ENCODERS[name]
    model_class = getattr(transformers, name)
    tokens = torch.arange(40, device=DEVICE).view(2, 20)
    model = randomised(model_class(model_class.config_class(**config)))
    report = assert_as_accurate_as_stock(model, lambda model, _: model(tokens)[0])
    found = {x.split()[1] for x in report.replaced.values() if x.startswith("transformers ")}
    assert found == kinds
    assert report.flop_shares["Linear"] == 1
    assert report.fallbacks == {}


def test_a_model_of_few_tokens_gets_only_what_saves_launches(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_QUERIES", 256)
    config = transformers.CLIPTextConfig(**ENCODERS["CLIPTextModel"][0])
    report = patch(transformers.CLIPTextModel(config))
    assert set(report.replaced.values()) == {"transformers QuickGELU"}
    assert list(report.left) == [""]
    assert "77 tokens are too few" in str(report)


def test_quick_gelu_counts_its_calls_and_follows_a_new_forward_of_its_class(monkeypatch):
    activation, x = transformers.activations.QuickGELUActivation(), drawing()(3, 8)
    expected, report = activation(x), patch(activation)
    torch.testing.assert_close(activation(x), expected)
    monkeypatch.setattr(type(activation), "forward", lambda _, x: x.relu())
    assert torch.equal(activation(x), x.relu())
    assert (report.kernel_calls, sum(report.fallbacks.values())) == (1, 1)


def test_a_norm_of_transformers_that_computes_something_else_is_left(monkeypatch):
    llama = transformers.models.llama.modeling_llama
    monkeypatch.setattr(llama.torch, "rsqrt", torch.reciprocal)
    assert patch(nn.Sequential(llama.LlamaRMSNorm(8), nn.SiLU())).left.keys() == {"0"}


class Mixer(nn.Module):
    """Attention as anyone might write it, under a name that does not say so."""

    def __init__(self, order=(0, 2, 1, 3), **options):
        super().__init__()
        self.qkv, self.order, self.options = nn.Linear(32, 3 * 128), order, options

    def forward(self, x):
        heads = [x.transpose(1, 2) for x in self.qkv(x).unflatten(-1, (3, 2, 64)).unbind(2)]
        inverse = [self.order.index(axis) for axis in range(4)]
        heads = [x.permute(self.order).contiguous().permute(inverse) for x in heads]
        return F.scaled_dot_product_attention(*heads, **self.options)


def run_mixer(model, dtype):
    return model(drawing(dtype)(2, 24, 32))


_KEYS = torch.arange(24, device=DEVICE).view(1, 1, 1, 24) < 17


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 1),
        ({"order": (0, 1, 2, 3)}, 1),
        ({"order": (2, 0, 1, 3), "scale": 0.05}, 1),
        ({"attn_mask": _KEYS}, 1),
        ({"attn_mask": _KEYS.expand(1, 1, 24, 24).tril()}, 1),
        ({"is_causal": True}, 1),
        ({"attn_mask": _KEYS.mT}, 0),
    ],
    ids=str,
)
def test_any_module_that_calls_torchs_attention(options, share):
    model = randomised(Mixer(**options))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        run_mixer(model, torch.float32)
    report = assert_as_accurate_as_stock(model, run_mixer)
    assert report.flop_shares == {"Linear": 1, "attention": share}
    if not share:  # The second call has no mode, and is counted all the same.
        run_mixer(model, BF16)
        flops = 2 * counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
        assert list(report.stock_flops["attention"].values()) == [flops]


def test_the_mode_ends_with_an_error_and_honours_a_chosen_backend():
    model = randomised(Mixer()).to(BF16)
    report = patch(model)
    with pytest.raises(RuntimeError):
        model(drawing(BF16)(2, 24, 31))
    assert torch._C._len_torch_function_stack() == 0
    with sdpa_kernel(SDPBackend.MATH):
        run_mixer(model, BF16)
    assert "attention" not in report.flop_shares
    assert "a backend has been chosen" in str(report)


def test_compiled_it_has_our_products_and_attention():
    model, targets = randomised(Mixer()).to(BF16), []
    patch(model)
    expected = run_mixer(model, BF16)

    def backend(graph, _inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    model.compile(fullgraph=True, backend=backend)
    assert torch.equal(run_mixer(model, BF16), expected)
    ours = torch.ops.ltx_kernels
    assert {ours.attention.default, ours.linear.default} <= set(targets)


@pytest.mark.parametrize("what", ["a processor", "a block"])
def test_stock_code_of_diffusers_compiles_to_one_graph(what, monkeypatch):
    block = randomised(BasicTransformerBlock(64, 1, 64)).to(BF16)
    report, x, stock = patch(block), drawing(BF16)(2, 24, 64), BasicTransformerBlock.forward
    if what == "a processor":
        block.attn1.set_processor(type("Mine", (type(block.attn1.processor),), {})())
    else:
        monkeypatch.setattr(BasicTransformerBlock, "forward", lambda *args: 2 * stock(*args))
    expected = block(x)
    assert report.fallbacks
    torch.compiler.reset()
    block.compile(fullgraph=True, backend="eager")
    # A stock block's norms are lone ones, which a graph gets in their stock form.
    assert relative_error(block(x), expected) <= (0 if what == "a processor" else 2**-8)
    assert report.flop_shares == ALL_OURS


@pytest.mark.parametrize("layer", [nn.SiLU, nn.GELU])
@pytest.mark.parametrize("size", [(1, 4), (4, 1), (1, 3, 4), (2, 1, 2), (2, 3, 1)], ids=str)
@pytest.mark.parametrize("gap", [0, 16])
def test_an_axis_of_length_1_does_not_change_the_memory_format_of_the_next_layer(layer, size, gap):
    convolution = (nn.Conv2d if len(size) == 2 else nn.Conv3d)(16, 8, 1)
    model = randomised(nn.Sequential(layer(), convolution))
    x = drawing(torch.float32)(2, *size, 16 + gap).movedim(-1, 1)[:, :16]
    expected = model(x)
    report = patch(model)
    assert model(x).stride() == expected.stride()
    assert report.kernel_calls == 1


def test_lone_layers_that_cannot_win_give_the_stock_bits(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(thresholds, "MIN_LONE_ELEMENTS", 2**23)
    layers = nn.LayerNorm(32), nn.SiLU(), Mixer(), nn.RMSNorm(64), nn.GELU()
    model = randomised(nn.Sequential(*layers)).to(BF16)
    x = drawing(BF16)(1, 512, 32)
    expected = model(x)
    report = patch(model)
    assert torch.equal(model(x), expected)
    assert report.kernel_calls == 0
    assert report.fallbacks == {thresholds.TOO_SMALL: 4}
    assert {x for kind in ALL_OURS for x in report.stock_flops[kind]} == {thresholds.TOO_SMALL}


@pytest.mark.parametrize("seed", range(12))
def test_a_linear_of_any_shape_strides_and_dtype(seed):
    choose = random.Random(seed).choice
    dtype, k, n = choose((BF16, torch.float16)), choose((8, 20, 72)), choose((16, 21, 48))
    layer = randomised(nn.Linear(k, n, bias=choose((True, False)))).to(dtype)
    x = drawing(dtype)(choose((1, 3)), choose((0, 1, 11)), 2 * k)
    x = choose((x[..., :k], x[..., ::2], x[..., k:].transpose(0, 1)))
    exact, stock = copy.deepcopy(layer).double()(x.double()), layer(x)
    report = patch(layer)
    found = layer(input=x)
    assert torch.equal(layer(x), found)  # Its decision is remembered.
    assert (found.dtype, found.shape, found.is_contiguous()) == (dtype, stock.shape, True)
    assert (found - exact).norm() <= torch.finfo(dtype).eps * exact.norm()
    assert report.kernel_calls == 2 * (k != 20 and n != 21)


def test_a_remembered_decision_yields_to_every_change(monkeypatch):
    layer, x = randomised(nn.Linear(16, 16)).to(BF16), drawing(BF16)(12, 16)
    report, first = patch(layer), layer(x)
    with torch.enable_grad():
        assert layer(x).grad_fn is not None
    with torch.autocast(DEVICE.type, torch.float16):
        assert layer(x).dtype == torch.float16
    with monkeypatch.context() as context:
        context.setattr(F, "linear", lambda *_: None)
        assert layer(x) is None
    assert torch.equal(layer(x), first)
    assert report.kernel_calls == 2
    with pytest.raises(RuntimeError, match="dtype"):
        layer.half()(x)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_within_attention(is_reentrant):
    class CheckpointedAttention(Mixer):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=is_reentrant)

    model, x = randomised(CheckpointedAttention()).to(BF16), drawing(BF16)(2, 24, 32)
    results = []
    for prepare in (unpatch, patch):
        prepare(model)
        with torch.enable_grad():
            model(leaf := x.clone().requires_grad_()).square().sum().backward()
        results.append(leaf.grad)
    assert relative_error(*results) < 0.01


def test_our_backend_in_a_small_lone_attention_takes_one_path_in_every_call(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_INTERCEPTED_ATTENTION_FLOPS", 2**34)
    family = FAMILIES["ltx"].with_head_of_64().with_layers(1)
    model = family.build(BF16)
    attn = model.transformer_blocks[0].attn1
    attn.set_processor(type("Mine", (type(attn.processor),), {})())
    report = patch(model)
    with attention_backend(register_attention_backend()):
        assert torch.equal(family.run(model, BF16), family.run(model, BF16))
    assert report.flop_shares["attention"] == 1


@pytest.mark.parametrize(
    ("head_size", "options", "share"),
    [(64, {}, 0), (264, {}, 1), (64, {"attention": "int8"}, 1)],
    ids=["plain", "wide heads", "with a choice"],
)
def test_a_lone_attention_must_gain_what_finding_it_costs(head_size, options, share, monkeypatch):
    class OneHead(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    monkeypatch.setattr(thresholds, "MIN_INTERCEPTED_ATTENTION_FLOPS", 2**34)
    model, x = OneHead(), drawing(BF16)(1, 1, 24, head_size)
    expected = model(x.float())
    report = patch(model, **options)
    assert all(relative_error(model(x), expected) < 0.01 for _ in range(2))
    assert report.flop_shares == {"attention": share}


def test_a_short_product_runs_our_kernel_in_a_block_but_not_alone(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(thresholds, "SHORT_K", range(32, 65))
    x = drawing(BF16)(1, 16, 32)
    for layer, share in ((nn.Linear(32, 64), 0), (FeedForward(32, 32, 2, 0.0, "gelu"), 1)):
        model = randomised(layer)
        expected, report = model(x.float()), patch(model.to(BF16))
        assert relative_error(model(x), expected) < 0.01
        assert report.flop_shares == {"Linear": share}


@pytest.mark.parametrize(("rows", "share"), [(128, 0), (250, 1), (257, 0)])
def test_a_lone_linear_must_fill_its_tiles(rows, share, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_LONE_ROW_FILL", 0.975)
    model, x = randomised(nn.Linear(16, 16)), drawing(BF16)(rows, 16)
    expected, report = model(x.float()), patch(model.to(BF16))
    assert all(relative_error(model(x), expected) < 0.01 for _ in range(2))
    assert report.flop_shares == {"Linear": share}


def test_attention_is_looked_for_again_when_transformers_is_told_to_use_it():
    config = transformers.CLIPTextConfig(**ENCODERS["CLIPTextModel"][0])
    attention = transformers.models.clip.modeling_clip.CLIPAttention(config).to(DEVICE, BF16)
    report, x = patch(attention), drawing(BF16)(1, 24, 64)
    for implementation, shares in (("eager", None), ("sdpa", 1)):
        config._attn_implementation = implementation
        attention(x, is_causal=False)
        assert report.flop_shares.get("attention") == shares


def test_modules_whose_products_we_cannot_count_are_listed():
    layers = nn.MultiheadAttention(8, 1), transformers.Conv1D(8, 8), nn.Conv1d(1, 1, 1)
    assert patch(nn.Sequential(*layers)).left.keys() == {"0", "1"}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch no longer has TorchScript")
def test_a_scripted_module_within_a_model_is_passed_over():
    model = nn.Sequential(torch.jit.script(nn.Linear(8, 8)), nn.Linear(8, 8))
    assert patch(model).replaced == {"1": "torch Linear"}


def test_linears_that_are_more_than_a_product():
    class Clamped(nn.Linear):
        def forward(self, x, low=0):
            return super().forward(x).clamp(min=low)

    model = nn.Sequential(Clamped(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)).to(DEVICE, BF16)
    report, x = patch(model), drawing(BF16)(12, 16)
    nn.utils.parametrizations.weight_norm(model[1])
    model[2].register_forward_hook(lambda _, __, output: 2 * output)
    found = model(x)
    assert report.flop_shares == {"Linear": pytest.approx(1 / 3)}
    assert model[0](x, low=1).min() == 1
    unpatch(model)
    torch.testing.assert_close(found, model(x))


def test_a_lora_in_a_model_that_we_do_not_know():
    model = nn.Sequential(nn.Linear(32, 48))
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["0"]), model)
    report = assert_as_accurate_as_stock(randomised(model), run_mixer)
    assert report.kernel_calls == 1
    assert report.flop_shares == {"Linear": 1}


def test_the_report_leads_with_flops_and_notices_what_was_added():
    family = FAMILIES["flux"].with_head_of_64().with_layers(1)
    pipe, _ = FAMILIES["flux"].make_pipeline(family.build(BF16), drawing(BF16))
    report = patch(pipe)
    assert "none counted yet" in str(report)
    family.run(pipe.transformer, BF16)
    assert str(report).splitlines()[1:3] == [" 100.0% of Linear", " 100.0% of attention"]

    pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    assert report.added == []
    pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["x_embedder"]), "lone")
    pipe.text_encoder, pipe.transformer.proj_out = Mixer(), nn.Linear(64, 16)
    assert set(report.added) == {"text_encoder", "transformer.proj_out", "transformer.x_embedder"}
    assert "Added after patch" in str(report)
    assert patch(pipe).added == report.added == []


def test_our_attention_backend_needs_no_patch_and_has_a_log_sum_exp():
    query, key, value = (drawing(BF16, seed)(2, 24, 2, 64) for seed in range(3))
    scores = torch.einsum("bqhd,bkhd->bqhk", query.double(), key.double()) / 8
    exact = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), value.double())
    with attention_backend(register_attention_backend()), FlopCounterMode(display=False) as counter:
        output = dispatch_attention_fn(query, key, value)
        again, lse = dispatch_attention_fn(query, key, value, attention_kwargs={"return_lse": True})
        small = dispatch_attention_fn(query[..., :8], key[..., :8], value[..., :8])
    assert (
        counter.get_flop_counts()["Global"][torch.ops.ltx_kernels.attention]
        == 8 * 64 * scores.numel()
    )
    assert relative_error(output, exact) < 0.005
    assert torch.equal(output, again)
    assert relative_error(lse, scores.logsumexp(-1)) < 5e-4
    assert torch.equal(small, dispatch_attention_fn(query[..., :8], key[..., :8], value[..., :8]))
