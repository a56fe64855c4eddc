"""Whole models after `quantize`, against the same models in bf16."""

import copy
from unittest import mock

import accelerate
import peft
import pytest
import torch
from torch import nn

from accuracy import relative_error
from families import FAMILIES, MAIN_FAMILIES
from families.family import drawing
from launches import launched_kernels
from ltx_kernels import patch, quantize
from ltx_kernels._forwards.layers.fused import linears
from ltx_kernels._operators import library
from target import DEVICE

pytestmark = [pytest.mark.wgmma, pytest.mark.usefixtures("kernels_at_any_size")]
BF16 = torch.bfloat16
FLUX = FAMILIES["flux one sample"].with_layers(1)
DENOISERS = [name for name, x in MAIN_FAMILIES.items() if "Autoencoder" not in x.class_name]


def is_unchanged(model, state):
    now = model.state_dict()
    return now.keys() == state.keys() and all(now[x].data_ptr() == state[x].data_ptr() for x in now)


def dense_twin(family, model):
    """The stock model in fp32, with the weights that the codes of `model` stand for."""
    twin = family.build(BF16).float()
    for path, linear in twin.named_modules():
        if isinstance(linear, nn.Linear):
            linear.weight.copy_(model.get_submodule(path).weight)
    return twin


@pytest.mark.parametrize("name", DENOISERS)
@pytest.mark.sampled(4)
def test_every_family_runs_in_8_bits_and_gets_plans(name):
    family = MAIN_FAMILIES[name].with_layers(1)
    exact, errors = family.run(family.build(BF16).float()), {}
    stock_error = relative_error(family.run(family.build(BF16), BF16), exact)
    for format in ("int8", "fp8"):
        model = family.build(BF16)
        report = quantize(model, format)
        output = family.run(model, BF16)
        errors[format] = relative_error(output, exact)
        assert report.quantized
        assert not any("dequantised" in reason for reason in report.stock_flops.get("Linear", ()))
        assert report.fallbacks == {}
    # Rounding to int8 costs a layer some three times what bf16 does, and to e4m3 twelve times.
    assert errors["int8"] < min(errors["fp8"], 2.5 * stock_error)
    assert errors["fp8"] < 12 * stock_error
    for _ in range(3):  # A plan for stock code serves the fourth call.
        assert torch.equal(family.run(model, BF16), output)
    assert bool(report.plan_replays) == bool(family.blocks)


def test_the_report_says_which_layers_stay_and_why():
    model = FLUX.build(BF16)
    report = quantize(model, keep=["*.ff_context.*"])
    paths = {path for path, x in model.named_modules() if isinstance(x, nn.Linear)}
    assert report.quantized.keys() ^ report.unquantized.keys() == paths
    assert report.quantized["single_transformer_blocks.0.proj_out"].startswith("int8")
    assert (
        report.unquantized.items()
        >= {
            "x_embedder": "it embeds an input",
            "transformer_blocks.0.norm1.linear": "it modulates a norm",
            "transformer_blocks.0.ff_context.net.2": "it matches `keep`",
            "proj_out": "it lies before or after the blocks",
        }.items()
    )
    assert f"Linears in 8 bits: {len(report.quantized)}" in str(report)


def test_wrappers_change_nothing_about_which_layers_are_chosen():
    plain, compiled, nets = (FLUX.build(BF16) for _ in range(3))
    keep = ["transformer_blocks.0.ff.*"]
    chosen = quantize(plain, keep=keep).quantized
    assert quantize(torch.compile(compiled, backend="eager"), keep=keep).quantized == chosen
    several = nn.ModuleList([nets])  # As round a pipeline's ControlNets, it is in training mode.
    assert {f"0.{path}" for path in chosen} < quantize(several).quantized.keys()


def test_q_k_and_v_share_their_smoothing_and_the_codes_of_their_input():
    model = FLUX.build(BF16)
    attention = model.transformer_blocks[0].attn
    layers = attention.to_q, attention.to_k, attention.to_v
    for layer in layers:
        layer.weight[:, 3] /= 100
    quantize(model)
    assert attention.to_q.smoothing is not None
    assert len({layer.input_key for layer in layers}) == 1
    assert attention.to_q.input_key != attention.add_q_proj.input_key


@pytest.mark.parametrize("has_lora", [False, True])
def test_the_quantiser_joins_the_two_inputs_of_a_single_blocks_last_linear(has_lora):
    model = FLUX.build(BF16)
    quantize(model)
    block = model.single_transformer_blocks[0]
    if has_lora:
        config = peft.LoraConfig(r=4, target_modules=["0.proj_out"], init_lora_weights=False)
        model.add_adapter(config)
        model.eval()
    with mock.patch.object(linears, "quantise", wraps=linears.quantise) as spy:
        fused = FLUX.run(model, BF16)
    tails = [call.args[1].shape[-1] for call in spy.call_args_list if call.args[1] is not None]
    assert tails == [block.mlp_hidden_dim]
    with block.proj_out.register_forward_hook(lambda *_: None):  # It is then called, on one tensor.
        assert relative_error(fused, FLUX.run(model, BF16)) < 0.005


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_blocks_norms_write_the_codes_of_its_linears(has_lora):
    model = FLUX.build(BF16)
    quantize(model)
    if has_lora:
        _add_lora(model, size=0.5)
    _, kernels = launched_kernels(lambda: FLUX.run(model, BF16))
    assert sum("adaln" in name for name in kernels) == 1  # The model's last norm.


@pytest.mark.parametrize("path", ["norm", "attn", "proj_mlp", "attn.to_k"])
def test_a_hook_gets_the_norms_result_and_may_change_it_for_later_readers(path):
    def halve(_module, args, kwargs, *output):
        (output[0] if output else (*args, *kwargs.values()))[0].mul_(0.5).add_(1)

    stock, model = FLUX.build(BF16), FLUX.build(BF16)
    quantize(model)
    without = FLUX.run(stock, BF16)
    for each in (stock, model):
        module = each.single_transformer_blocks[0].get_submodule(path)
        add = module.register_forward_hook if path == "norm" else module.register_forward_pre_hook
        add(halve, with_kwargs=True)
    expected = FLUX.run(stock, BF16)
    assert relative_error(FLUX.run(model, BF16), expected) < 0.3 * relative_error(without, expected)


def test_a_pipeline_has_only_its_denoiser_quantised():
    family = MAIN_FAMILIES["flux"]
    outputs = []
    for change in (patch, quantize):
        pipe, arguments = family.make_pipeline(FLUX.build(BF16), drawing(BF16))
        pipe.vae.to(BF16)
        pipe.set_progress_bar_config(disable=True)
        report = change(pipe)
        generator = torch.Generator().manual_seed(0)
        call = {"num_inference_steps": 2, "output_type": "latent", "generator": generator}
        outputs.append(pipe(**arguments, **call).images)
    assert 0 < relative_error(*outputs) < 0.02
    assert {path.partition(".")[0] for path in report.quantized | report.unquantized} == {
        "transformer"
    }
    assert pipe.transformer.dtype == BF16


def test_tied_weights_and_other_peoples_linears_stay():
    class Doubling(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    model = nn.Sequential(
        *(nn.Linear(32, 32) for _ in range(5)), Doubling(32, 32), nn.Linear(32, 8)
    )
    model[1].weight = model[0].weight
    model[2].forward = lambda input: input
    model[3].weight[0, 0] = torch.inf
    report = quantize(model.to(DEVICE, BF16).eval())
    assert list(report.quantized) == ["4"]
    assert len(set(report.unquantized.values())) == 5


@pytest.mark.parametrize(
    ("prepare", "arguments", "message"),
    [
        (nn.Module.train, {}, "training mode"),
        (nn.Module.eval, {"format": "int4"}, "format must be"),
        (nn.Module.eval, {"keep": ["blocks.7.*"]}, "matches no Linear"),
        (lambda x: accelerate.cpu_offload(x, DEVICE), {}, "Call quantize first"),
        (lambda x: x.enable_group_offload(DEVICE, offload_type="leaf_level"), {}, "quantize first"),
    ],
)
def test_a_refusal_changes_nothing(prepare, arguments, message):
    model = FLUX.build(BF16)
    prepare(model)
    state = model.state_dict()
    with pytest.raises(ValueError, match=message):
        quantize(model, **arguments)
    assert is_unchanged(model, state)
    assert not any(hasattr(module, "_ltx_kernels") for module in model.modules())


def test_another_card_is_refused_and_the_switch_turns_it_off(monkeypatch):
    model = FLUX.build(BF16)
    state = model.state_dict()
    monkeypatch.setitem(library.wgmma_reasons, DEVICE, "it is an A100")
    with pytest.raises(ValueError, match="because it is an A100"):
        quantize(model)
    monkeypatch.setenv("LTX_KERNELS_DISABLE", "1")
    assert quantize(model).quantized == {}
    assert is_unchanged(model, state)


@pytest.mark.parametrize(
    "enable",
    [
        lambda model: accelerate.cpu_offload(model, DEVICE),
        lambda model: accelerate.cpu_offload_with_hook(model, DEVICE),
        lambda model: model.enable_group_offload(DEVICE, offload_type="leaf_level"),
        lambda model: model.enable_group_offload(DEVICE, num_blocks_per_group=1),
        lambda model: model.cpu().to(DEVICE),
        lambda model: model.fuse_qkv_projections(),
    ],
    ids=["sequential", "model", "leaf", "block", "to", "fused qkv"],
)
@pytest.mark.sampled(2)
def test_features_work_afterwards(enable):
    model = FLUX.build(BF16)
    quantize(model)
    expected = FLUX.run(model, BF16)
    enable(model)
    output, kernels = launched_kernels(lambda: FLUX.run(model, BF16))
    assert relative_error(output, expected) < 0.01
    assert any("int8_gemm_kernel" in name for name in kernels)


def test_quantising_a_model_that_has_plans_replaces_them():
    planned, fresh = FLUX.build(BF16), FLUX.build(BF16)
    report = patch(planned)
    while not report.plan_replays:
        FLUX.run(planned, BF16)
    for model in (planned, fresh):
        quantize(model)
    assert torch.equal(FLUX.run(planned, BF16), FLUX.run(fresh, BF16))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_block_compiles_to_one_graph(backend):
    model = FLUX.build(BF16)
    quantize(model)
    expected = FLUX.run(model, BF16)
    model.single_transformer_blocks[0].compile(fullgraph=True, backend=backend)
    assert relative_error(FLUX.run(model, BF16), expected) < 0.01


def _add_lora(model, size, **options):
    """Its change to each weight has `size` times that weight's norm."""
    torch.manual_seed(4)
    targets = ["to_q", "to_v", "proj_mlp", "net.2"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    model.add_adapter(config, "test")
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            share = layer.get_delta_weight("test").norm() / layer.base_layer.weight.norm()
            layer.lora_B["test"].weight.mul_(size / share)
    model.eval()


@pytest.mark.parametrize("fusing", [None, {}, {"safe_fusing": True}], ids=str)
@pytest.mark.parametrize("is_first", [False, True], ids=["after", "before"])
@pytest.mark.sampled(2)
def test_a_lora_does_what_it_does_in_bf16(is_first, fusing):
    stock, model = FLUX.build(BF16), FLUX.build(BF16)
    without = FLUX.run(stock, BF16)
    _add_lora(stock, size=0.5)
    expected = FLUX.run(stock, BF16)
    assert relative_error(without, expected) > 0.04
    if not is_first:
        quantize(model)
    _add_lora(model, size=0.5)
    if fusing is not None:
        model.fuse_lora(**fusing)
    report = quantize(model)
    assert "single_transformer_blocks.0.proj_mlp" in report.quantized
    assert relative_error(FLUX.run(model, BF16), expected) < 0.015
    assert not any("dequantised" in reason for reason in report.stock_flops.get("Linear", ()))
    if fusing is not None:
        model.unfuse_lora()
    model.unload_lora()
    assert relative_error(FLUX.run(model, BF16), without) < 0.015


@pytest.mark.parametrize(("is_safe", "noise"), [(False, 0.05), (True, 0.4)])
def test_a_lora_of_one_percent_survives_fusing(is_safe, noise):
    """Safe fusing rounds the sum to bf16, as it does in a stock model."""
    model = FLUX.build(BF16)
    quantize(model)
    before = FLUX.run(dense_twin(FLUX, model))
    twin = dense_twin(FLUX, model)
    for each in (model, twin):
        _add_lora(each, size=0.01)
        each.fuse_lora(safe_fusing=is_safe)
        each.unload_lora()
    # In fp32, a quantised layer dequantises. So no rounding of activations hides the change.
    baseline = copy.deepcopy(model).float()
    for layer in baseline.modules():
        if getattr(layer, "update_up", None) is not None:
            layer.update_up.zero_()
    change = FLUX.run(model.float()) - FLUX.run(baseline)
    assert relative_error(change, FLUX.run(twin) - before) < noise
    assert model.single_transformer_blocks[0].proj_mlp.update_up is not None


def test_dora_reads_the_weight():
    stock, model = FLUX.build(BF16), FLUX.build(BF16)
    quantize(model)
    for each in (stock, model):
        _add_lora(each, size=0.5, use_dora=True)
    assert relative_error(FLUX.run(model, BF16), FLUX.run(stock, BF16)) < 0.02


def test_a_pipeline_loads_a_lora_from_its_state_dict():
    outputs = []
    for change in (patch, quantize):
        model = FLUX.build(BF16)
        pipe, _ = MAIN_FAMILIES["flux"].make_pipeline(model, drawing(BF16))
        change(pipe)
        draw, name = drawing(BF16), "transformer.single_transformer_blocks.0.attn.to_v"
        width = model.inner_dim
        lora = {
            f"{name}.lora_A.weight": draw(4, width) / 4,
            f"{name}.lora_B.weight": draw(width, 4) / 4,
        }
        pipe.load_lora_weights(lora)
        outputs.append(FLUX.run(model, BF16))
    assert (
        relative_error(*outputs)
        < 0.02
        < relative_error(FLUX.run(FLUX.build(BF16), BF16), outputs[0])
    )
