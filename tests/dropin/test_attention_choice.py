"""Models after `patch(attention="int8")` and `patch(sparsity=...)`."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn

from accuracy import relative_error
from families import FAMILIES
from families.family import timesteps
from launches import launched_kernels
from ltx_kernels import patch, quantize, unpatch
from ltx_kernels._forwards import attention_choice, thresholds
from target import DEVICE

pytestmark = [pytest.mark.wgmma, pytest.mark.usefixtures("kernels_at_any_size")]
BF16 = torch.bfloat16
_HEAD = {"num_attention_heads": 1, "attention_head_dim": 128}
_AXES = (16, 56, 56)
ONE_HEAD_OF_128 = {
    "wan": _HEAD,
    "flux": _HEAD | {"axes_dims_rope": _AXES},
    "qwen": _HEAD | {"axes_dims_rope": _AXES},
    "hunyuan": _HEAD | {"rope_axes_dim": _AXES},
    "sd3": _HEAD | {"caption_projection_dim": 128},
}


def family_of(name):
    family = FAMILIES[name].with_layers(1)
    return family.variant(family.make_inputs, **ONE_HEAD_OF_128[name])


def _long_inputs(draw, timestep=0.5):
    ids = torch.arange(3 * 500.0, device=DEVICE).view(500, 3) // 30
    short = FAMILIES["flux"].make_inputs(draw, batch=1)
    return short | {
        "hidden_states": draw(1, 500, 16),
        "img_ids": ids,
        "timestep": timesteps(timestep, 1),
    }


FLUX = family_of("flux")
LONG = FLUX.variant(_long_inputs, num_single_layers=0)


@pytest.fixture
def chosen(monkeypatch):
    """The `dense_tokens` and the mask of each call of `choose_blocks`."""
    calls, choose = [], attention_choice.choose_blocks

    def spy(*args, **options):
        calls.append((options["dense_tokens"], choose(*args, **options)))
        return calls[-1][1]

    monkeypatch.setattr(attention_choice, "choose_blocks", spy)
    return calls


@pytest.mark.parametrize("name", ONE_HEAD_OF_128)
@pytest.mark.sampled(3)
def test_any_model_gets_both(name, chosen):
    family = family_of(name)
    model = family.build(BF16)
    exact = family.run(family.build(BF16).float())
    report = patch(model, attention="int8", sparsity=0.1)
    output, kernels = launched_kernels(lambda: family.run(model, BF16))
    assert relative_error(output, exact) < 0.03
    assert any("int8_attention_kernel" in x for x in kernels)
    calls = len(chosen)
    assert report.int8_attention[""] == report.sparse_attention[""] == calls > 0
    assert all((text == 0) == (name == "wan") for text, _ in chosen)
    assert f"Calls of 8-bit attention: {calls} of " in str(report)
    for _ in range(3):
        assert torch.equal(family.run(model, BF16), output)


def test_text_stays_dense_where_an_image_is_joined_to_it(chosen):
    family = FAMILIES["hunyuan15"].with_layers(1)
    family = family.variant(family.make_inputs, **ONE_HEAD_OF_128["hunyuan"])
    model = family.build(BF16)
    patch(model, sparsity=0.1)
    family.run(model, BF16)
    assert [text for text, _ in chosen] == [4 + 3 + 2]


def test_the_report_says_where_16_bits_stay(monkeypatch):
    small = FAMILIES["flux"].with_layers(1).with_head_of_64()
    monkeypatch.setattr(thresholds, "MIN_INT8_TOKENS", 31)
    for family, reason in ((small, "the head size is not 128"), (FLUX, "too few queries or keys")):
        model = family.build(BF16)
        patch(model)
        expected = family.run(model, BF16)
        report = patch(model, attention="int8")
        assert torch.equal(family.run(model, BF16), expected)
        assert "Calls of 8-bit attention: 0 of 2" in str(report)
        assert reason in str(report)


def test_a_choice_replaces_plans_and_lasts_until_it_is_undone():
    model = FLUX.build(BF16)
    attributes = [set(vars(x)) for x in model.modules()]
    report = patch(model)
    plain = [FLUX.run(model, BF16) for _ in range(3)][-1]
    patch(model, attention="int8")
    int8 = FLUX.run(model, BF16)
    assert not torch.equal(int8, plain)
    patch(model, sparsity=0.1)
    patch(model, sparsity=0)
    replays = report.plan_replays
    assert all(torch.equal(FLUX.run(model, BF16), int8) for _ in range(8))
    assert report.plan_replays > replays
    assert torch.equal(FLUX.run(copy.deepcopy(model), BF16), int8)
    patch(model, attention="16bit")
    assert torch.equal(FLUX.run(model, BF16), plain)
    patch(model, attention="int8", sparsity=0.1)
    assert b"StepHook" not in pickle.dumps(model)
    assert len(model._forward_pre_hooks) == 1
    unpatch(model)
    assert [set(vars(x)) for x in model.modules()] == attributes
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_first_steps_and_the_text_stay_dense(mode, chosen):
    model = LONG.build(BF16)
    with mode():
        patch(model, sparsity=0.5)
    for timestep, is_dense in ((0.95, True), (0.6, False), (990.0, True), (600.0, False)):
        LONG.run(model, BF16, timestep=timestep)
        text, blocks = chosen[-1]
        assert (text, bool(blocks.all())) == (6, is_dense)
        assert blocks[..., 0].all()
        assert blocks[..., 0, :].all()


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.sampled(2)
def test_it_compiles(is_whole):
    model = LONG.build(BF16)
    patch(model, attention="int8", sparsity=0.5)
    expected = [LONG.run(model, BF16, timestep=x) for x in (0.95, 0.6)]
    compile = model.compile if is_whole else model.compile_repeated_blocks
    compile(fullgraph=True, backend="eager")
    for timestep, each in zip((0.95, 0.6), expected, strict=True):
        assert relative_error(LONG.run(model, BF16, timestep=timestep), each) < 0.002


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_timestep_and_the_host_never_waits():
    model = LONG.build(BF16)
    patch(model, attention="int8", sparsity=0.5)
    inputs = [LONG.inputs(BF16, timestep=x) for x in (0.95, 0.6)]
    expected = [model(**x).sample for x in inputs]
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**inputs[1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    report = patch(model, cuda_graphs=True)
    for _ in range(3):
        assert all(torch.equal(model(**x).sample, y) for x, y in zip(inputs, expected, strict=True))
    assert report.graphs[""].captures == 1
    assert report.graphs[""].replays > 2


def test_training_keeps_16_bits_and_every_block():
    model = FLUX.build(BF16)
    report = patch(model, attention="int8", sparsity=0.5)
    with torch.enable_grad():
        _, kernels = launched_kernels(lambda: FLUX.run(model, BF16).sum().backward())
    assert not any("int8_attention" in x or "choose" in x for x in kernels)
    assert "" not in report.int8_attention | report.sparse_attention


def test_quantize_takes_the_same_choices():
    model = FLUX.build(BF16)
    report = quantize(model, attention="int8", sparsity=0.1)
    assert relative_error(FLUX.run(model, BF16), FLUX.run(FLUX.build(BF16).float())) < 0.03
    assert report.quantized
    assert report.int8_attention == report.sparse_attention == {"": 2}


def test_only_a_pipelines_denoiser_changes():
    pipe = types.SimpleNamespace(transformer=FLUX.build(BF16), text_encoder=FLUX.build(BF16))
    report = patch(pipe, attention="int8")
    FLUX.run(pipe.text_encoder, BF16)
    assert not report.int8_attention
    with pytest.raises(ValueError, match="has no transformer"):
        patch(types.SimpleNamespace(vae=nn.Linear(1, 1)), sparsity=0.1)


@pytest.mark.parametrize("change", [patch, quantize])
@pytest.mark.parametrize("options", [{"attention": "fp8"}, {"sparsity": 1}, {"sparsity": "0.1"}])
def test_a_bad_choice_changes_nothing(change, options):
    model = FLUX.build(BF16)
    with pytest.raises(ValueError, match=next(iter(options))):
        change(model, **options)
    assert not any("forward" in vars(x) or hasattr(x, "codes") for x in model.modules())
