"""Patched models with the features of diffusers, peft and accelerate, against stock ones.

In fp32 the two agree closely, so any difference shows. But our GEMM and our attention take only
16-bit types, so each transformer also has every feature tried in bf16, on those kernels.
"""

import contextlib
import functools
import re
import zlib

import accelerate
import diffusers
import peft
import pytest
import torch

from accuracy import relative_error
from families import MAIN_FAMILIES, TRANSFORMER_FAMILIES
from families.family import (
    FP32_BOUND,
    assert_only_our_code_ran,
    assert_trained_on_our_code,
    drawing,
)
from families.ltx import LTX
from launches import launched_kernels
from ltx_kernels import patch, unpatch
from ltx_kernels._forwards import thresholds
from ltx_kernels._operators.library import unsupported_wgmma_reason
from target import DEVICE, IS_WHOLE, ON_GPU

BF16 = torch.bfloat16
TILED_GEMM = re.compile(r"workbook::gemm::.*tiled_kernel")
ATTENTION = re.compile(r"workbook::attention::.*attention_kernel")
every_family = pytest.mark.parametrize("name", MAIN_FAMILIES)
both_orders = pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "last"])


@pytest.fixture(autouse=True)
def _one_order_on_the_simulator(request):
    """There, a hash gives each family one of the two orders of a test, so that CI ends in time."""
    given = dict(getattr(getattr(request.node, "callspec", None), "params", {}))
    if IS_WHOLE or "name" not in given:
        return
    words = [request.node.originalname, *(x for x in given.values() if isinstance(x, str))]
    if given.get("patch_first") == (zlib.crc32(" ".join(words).encode()) % 2 == 0):
        pytest.skip("the other order runs here, and both on a GPU or with WORKBOOK_WHOLE_MODELS=1")


def _group_offload(offload_type, **options):
    return lambda model: model.enable_group_offload(DEVICE, offload_type=offload_type, **options)


COMMON = {
    "sequential offload": lambda model: accelerate.cpu_offload(model, DEVICE),
    "leaf offload": _group_offload("leaf_level"),
    "block offload": _group_offload("block_level", num_blocks_per_group=1),
    "streamed leaf offload": _group_offload("leaf_level", use_stream=True),
    "fp8 storage": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn),
}
OPTIONAL = {
    "fused qkv": lambda model: model.fuse_qkv_projections(),
    "first-block cache": lambda model: model.enable_cache(diffusers.FirstBlockCacheConfig(0.2)),
}


def _add_lora(family, model):
    torch.manual_seed(4)
    config = peft.LoraConfig(r=4, target_modules=family.lora_targets, init_lora_weights=False)
    family.add_lora(model, config, "test")


@pytest.fixture
def tensor_core_kernels(kernels_at_any_size, monkeypatch):
    """As at full size, the image's tokens get the tiled GEMM and a short prompt's do not."""
    monkeypatch.setattr(thresholds, "MIN_M", 16)


def assert_tensor_core_kernels_ran(kernels):
    assert any(map(ATTENTION.search, kernels)), kernels
    assert any(map(TILED_GEMM.search, kernels)), kernels


@both_orders
@pytest.mark.parametrize(
    ("name", "feature"),
    [(name, x) for name, family in MAIN_FAMILIES.items() for x in (*COMMON, *family.features)],
)
def test_features_keep_working(name, feature, patch_first):
    if feature.startswith("streamed") and not ON_GPU:
        pytest.skip("needs an H100, and this run uses the simulator")
    family, enable = MAIN_FAMILIES[name], (COMMON | OPTIONAL)[feature]

    def run(model):
        with model.cache_context("test") if "cache" in feature else contextlib.nullcontext():
            return family.run(model)

    stock, model = family.build(), family.build()
    enable(stock)
    expected = run(stock)
    if not patch_first:
        enable(model)
    report = patch(model)
    if patch_first:
        enable(model)
    assert relative_error(run(model), expected) < FP32_BOUND
    assert_only_our_code_ran(family, model, report)
    # On a second pass, streamed offload knows the order of the modules, and a cache skips blocks.
    if feature.startswith("streamed") or "cache" in feature:
        first_calls = report.kernel_calls
        assert relative_error(run(model), run(stock)) < FP32_BOUND
        assert (report.kernel_calls < 2 * first_calls) == ("cache" in feature)
    unpatch(model)
    assert relative_error(run(model), expected) < FP32_BOUND


@pytest.mark.wgmma
@pytest.mark.usefixtures("tensor_core_kernels")
@pytest.mark.parametrize(
    ("name", "feature"),
    [
        pytest.param(name, x, marks=[pytest.mark.gpu] if x.startswith("streamed") else [])
        for name, family in TRANSFORMER_FAMILIES.items()
        for x in (*COMMON, *family.features, "lora", "inference mode")
    ],
)
def test_features_keep_working_on_our_gemm_and_attention(name, feature):
    # The cache needs a block to skip. Otherwise a second one would only cost time.
    family = MAIN_FAMILIES[name].with_head_of_64().with_layers(2 if "cache" in feature else 1)
    changes = COMMON | OPTIONAL | {"lora": functools.partial(_add_lora, family)}

    def run(model, dtype):
        if feature == "inference mode":
            context = torch.inference_mode()
        else:
            changes[feature](model)
            context = model.cache_context("test") if "cache" in feature else torch.no_grad()
        with context:
            return family.run(model, dtype)

    exact, model = run(family.build(), torch.float32), family.build(BF16)
    allowed = 1.1 * relative_error(run(family.build(BF16), BF16), exact)
    report = patch(model)
    output, kernels = launched_kernels(lambda: run(model, BF16))
    assert relative_error(output, exact) <= allowed < 0.05
    assert_only_our_code_ran(family, model, report)
    assert report.stock_attention == {}
    assert_tensor_core_kernels_ran(kernels)


@both_orders
@pytest.mark.parametrize("name", [name for name, x in MAIN_FAMILIES.items() if x.has_lora])
def test_lora_loaded_rescaled_and_unloaded(name, patch_first):
    family = MAIN_FAMILIES[name]
    load = functools.partial(_add_lora, family)
    stock, model = family.build(), family.build()
    previous = family.run(stock)
    report = patch(model) if patch_first else None
    for change in (load, lambda m: m.set_adapters("test", 0.3), lambda m: m.unload_lora()):
        change(stock)
        change(model)
        report = report or patch(model)
        expected = family.run(stock)
        assert relative_error(expected, previous) > 10 * FP32_BOUND
        assert relative_error(family.run(model), expected) < FP32_BOUND
        previous = expected
    assert_only_our_code_ran(family, model, report)


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [(name, False) for name in MAIN_FAMILIES if "vae" in name]  # test_training.py has the others.
    + [(name, True) for name, x in MAIN_FAMILIES.items() if x.has_checkpointing],
)
def test_training_the_projections_gives_stock_gradients(name, checkpointing):
    family = MAIN_FAMILIES[name]

    def gradients(model):
        for path, parameter in model.named_parameters():
            parameter.requires_grad_(any(f"{x}." in path for x in family.lora_targets[:2]))
        if checkpointing:
            model.enable_gradient_checkpointing()
        with torch.enable_grad():
            family.run(model).square().mean().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    model = family.build()
    report = patch(model)
    assert relative_error(gradients(model), gradients(family.build())) < FP32_BOUND
    assert_trained_on_our_code(family, report)


def run_compiled_as_one_graph(family, model, dtype):
    """Patches `model`. Runs it compiled, eagerly and compiled, and notes the last run's kernels."""
    report, graphs = patch(model), []

    def backend(graph, _example_inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    first = family.run(compiled, dtype)
    eager = family.run(model, dtype)  # Moves the counts, which no graph may depend on.
    second, kernels = launched_kernels(lambda: family.run(compiled, dtype))
    [targets] = graphs
    assert any(target.startswith("ltx_kernels.") for target in targets)
    assert list(report.traced) == ["kernel"]
    return (first, eager, second), kernels


@pytest.mark.slow  # test_patched_convolutions.py compiles a decoder on the simulator.
@pytest.mark.parametrize("name", [x for x in MAIN_FAMILIES if x not in TRANSFORMER_FAMILIES])
def test_a_whole_convolutional_model_compiles_to_one_graph(name):
    family = MAIN_FAMILIES[name]
    model = family.build()
    expected = family.run(model)
    for output in run_compiled_as_one_graph(family, model, torch.float32)[0]:
        assert relative_error(output, expected) < FP32_BOUND


@pytest.mark.usefixtures("tensor_core_kernels")
# The stock forward of HunyuanVideo 1.5 branches on the values of its inputs.
@pytest.mark.parametrize("name", [x for x in TRANSFORMER_FAMILIES if x != "hunyuan15"])
@pytest.mark.sampled(4)
def test_a_whole_transformer_compiles_to_one_graph(name):
    """One block of each kind: the compiler would take as long again to trace a second."""
    family = MAIN_FAMILIES[name].with_head_of_64().with_layers(1)
    exact, model = family.run(family.build()), family.build(BF16)
    allowed = 1.1 * relative_error(family.run(model, BF16), exact)
    (first, eager, second), kernels = run_compiled_as_one_graph(family, model, BF16)
    assert max(relative_error(x, exact) for x in (first, eager)) <= allowed < 0.05
    assert torch.equal(first, second)
    # These have a lone norm or activation, which a graph gets in its stock form.
    assert name in ("qwen", "sana", "z-image") or torch.equal(first, eager)
    if not unsupported_wgmma_reason(DEVICE):
        assert_tensor_core_kernels_ran(kernels)


@every_family
def test_inference_mode(name):
    family = MAIN_FAMILIES[name]
    model = family.build()
    expected = family.run(model)
    report = patch(model)
    with torch.inference_mode():
        assert relative_error(family.run(model), expected) < FP32_BOUND
    assert_only_our_code_ran(family, model, report)


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["ltx", "flux", "sdxl"])
def test_inference_under_autocast(name, dtype):
    family = MAIN_FAMILIES[name]
    reference, model = family.run_every_draw(family.build()), family.build(dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        stock = family.run_every_draw(model, dtype)
        report = patch(model)
        ours = family.run_every_draw(model, dtype)
    assert ours.dtype == stock.dtype
    # Both round at nearly the same places, so chance decides which is ahead.
    assert relative_error(ours, reference) <= 1.3 * relative_error(stock, reference)
    assert report.kernel_calls > 0
    assert list(report.fallbacks) == ["autocast is on"]


def test_autocast_to_the_other_16_bit_dtype_runs_the_stock_block():
    stock, model = (LTX.build(torch.float16).transformer_blocks[0] for _ in range(2))
    report, draw = patch(model), drawing(torch.float16)
    inputs = draw(2, 8, 64), draw(2, 6, 64), draw(2, 1, 6 * 64)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual, expected = model(*inputs), stock(*inputs)
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 0.02
    assert "autocast has another dtype than the input" in report.fallbacks


@every_family
def test_save_pretrained_writes_the_stock_model(name, tmp_path):
    family = MAIN_FAMILIES[name]
    model = family.build()
    expected = family.run(model)
    patch(model)
    family.run(model)
    assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert relative_error(family.run(loaded), expected) < FP32_BOUND
    assert patch(loaded).kernel_calls == 0
