"""What other code does with a quantised model's parameters: copying, replacing and offloading."""

import copy

import diffusers
import peft
import pytest
import torch
from torch import nn

from accuracy import relative_error
from families import FAMILIES, MAIN_FAMILIES
from launches import launched_kernels
from ltx_kernels import quantize, unpatch
from target import DEVICE

pytestmark = [pytest.mark.wgmma, pytest.mark.usefixtures("kernels_at_any_size")]
BF16 = torch.bfloat16
FLUX = FAMILIES["flux one sample"].with_layers(1)


def quantised_layer():
    linear = nn.Linear(64, 64).to(DEVICE, BF16).eval()
    quantize(linear)
    return linear


def assert_has_weights_of(dense, quantised, paths):
    assert paths
    for path in paths:
        ours, theirs = dense.get_submodule(path), quantised.get_submodule(path)
        assert type(ours) is nn.Linear
        assert torch.equal(ours.weight.to(DEVICE, BF16), theirs.weight)


def test_a_controlnet_is_made_from_a_quantised_unet():
    family = next(x for x in MAIN_FAMILIES.values() if x.class_name == "UNet2DConditionModel")
    unet = family.build(BF16)
    paths = [x for x in quantize(unet).quantized if x.startswith(("down_", "mid_"))]
    assert_has_weights_of(diffusers.ControlNetModel.from_unet(unet), unet, paths)


@pytest.mark.parametrize("assign", [False, True])
def test_a_dense_model_loads_the_weights_that_codes_stand_for(assign):
    model, dense = FLUX.build(BF16), FLUX.build(BF16)
    paths = quantize(model).quantized
    model.transformer_blocks[0].attn.to_q.weight[0] += 0.1  # It gets an update.
    state = model.state_dict()
    dense.load_state_dict(state, assign=assign)
    assert_has_weights_of(dense, model, paths)
    assert dense.dtype == BF16
    del state["transformer_blocks.0.attn.to_q.codes"]
    with pytest.raises(ValueError, match="must hold"):
        dense.load_state_dict(state, strict=False)


def test_a_layer_that_had_codes_gets_them_back():
    linear = quantised_layer()
    state = copy.deepcopy(linear.state_dict())
    linear.weight.normal_()
    linear.load_state_dict(state)
    assert torch.equal(linear.codes, state["codes"])
    assert linear.codes.data_ptr() != state["codes"].data_ptr()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_saved_data_can_be_put_back_after_a_dense_change(mode):
    linear, input = quantised_layer(), torch.randn(3, 64).to(DEVICE, BF16)
    values, expected = linear.weight.clone(), linear(input)
    with mode():
        saved = linear.weight.data
        linear.weight.data = torch.randn_like(values)
        linear.weight.data = saved
        del saved
        assert torch.equal(linear.weight, values)
        assert relative_error(linear(input), expected) < 0.015


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.data, lambda x: x.T[8:]])
def test_any_parameter_takes_a_quantised_weight_as_its_data(view):
    linear, parameter = quantised_layer(), nn.Parameter(torch.ones(1).to(DEVICE, BF16))
    parameter.data = view(linear.weight)
    assert torch.equal(parameter, view(linear.weight.clone()))


def offload(model, level, **options):
    model.enable_group_offload(DEVICE, offload_type=level, num_blocks_per_group=1, **options)


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
@pytest.mark.sampled(2)
def test_a_folder_for_offloading_serves_every_format_again_and_again(tmp_path, level):
    counts = []
    for format in ("int8", None, "fp8", "int8"):
        model = FLUX.build(BF16)
        if format:
            quantize(model, format)
        expected = FLUX.run(model, BF16)
        offload(model, level, offload_to_disk_path=str(tmp_path))
        # Hooks part the norms from the quantiser, and then a few of fp8's coarse codes differ.
        assert relative_error(FLUX.run(model, BF16), expected) < (0.04 if format == "fp8" else 0.02)
        counts.append(len(list(tmp_path.iterdir())))
    assert counts[0] < counts[1] < counts[2] == counts[3]
    with pytest.raises(RuntimeError, match="while it is on disk"):
        model.transformer_blocks[0].attn.to_q.weight.add_(1)


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"low_cpu_mem_usage": True}, id="copies"),
        pytest.param({"use_stream": True}, id="streams", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.sampled(3)
def test_weights_change_after_group_offloading(level, options):
    """With either option, a group keeps a copy of each parameter on the CPU."""
    resident, offloaded = models = FLUX.build(BF16), FLUX.build(BF16)
    for model in models:
        quantize(model)
        torch.manual_seed(4)
        targets = ["to_v", "proj_mlp"]
        model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
        model.eval()
    offload(offloaded, level, **options)
    FLUX.run(offloaded, BF16)  # Streams prefetch from the second call on.

    def dense_change(model):
        weight = model.transformer_blocks[0].ff.net[2].weight
        weight.copy_(weight.clone().roll(1, 0))

    def fuse_and_unfuse(model):
        # With no call between: that would leave a prefetched `lora_A` on the GPU, as on stock.
        model.fuse_lora(lora_scale=4)
        model.unfuse_lora()

    before = FLUX.run(resident, BF16)
    for change in (dense_change, fuse_and_unfuse, lambda x: x.fuse_lora(lora_scale=0.25)):
        for model in models:
            change(model)
        expected = FLUX.run(resident, BF16)
        output, kernels = launched_kernels(lambda: FLUX.run(offloaded, BF16))
        assert relative_error(output, expected) < 0.04 < relative_error(before, expected)
        assert any("int8_gemm_kernel" in name for name in kernels)
        before = expected


def test_a_hook_follows_an_unpatched_layer_through_a_dense_change():
    linear, input = quantised_layer(), torch.randn(3, 64).to(DEVICE, BF16)
    unpatch(linear)
    diffusers.hooks.apply_group_offloading(linear, DEVICE, offload_type="leaf_level")
    linear.weight.copy_(torch.eye(64))
    assert relative_error(linear(input), input + linear.bias.to(DEVICE)) < 0.005
