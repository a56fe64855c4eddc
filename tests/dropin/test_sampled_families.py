"""The families that only a GPU tries with every feature: what they must do on any device.

test_models.py and test_training.py compare them with stock too, on torch's GEMM and attention.
"""

import diffusers
import peft
import pytest
import torch
from diffusers.models.transformers import transformer_flux2

from accuracy import relative_error
from families import FAMILIES
from families.chroma import CHROMA
from families.cogvideox import COGVIDEOX
from families.family import FP32_BOUND, assert_only_our_code_ran, drawing, randomised
from families.flux2 import FLUX2
from families.hunyuan_video15 import HUNYUAN_VIDEO15
from families.ltx2 import LTX2, LTX23
from families.pixart import PIXART
from families.sd3 import SD3
from ltx_kernels import patch, quantize
from ltx_kernels._forwards.usage import REPLAYS
from target import DEVICE
from test_family_cases import TorchWrites
from test_observers import watch
from test_plans import unplanned

BF16 = torch.bfloat16
SAMPLED = {name: x for name, x in FAMILIES.items() if x.is_sampled and not x.is_variant}
every_family = pytest.mark.parametrize("name", SAMPLED)


def small(family):
    """SD3's last block differs from the others, so it keeps two."""
    return family.with_head_of_64().with_layers(2 if family is SD3 else 1)


def with_lora(family, dtype):
    model = family.build(dtype)
    torch.manual_seed(4)
    config = peft.LoraConfig(r=8, target_modules=family.lora_targets, init_lora_weights=False)
    family.add_lora(model, config)
    return model.eval()


def assert_matches_stock(model, run, fallbacks=()):
    """In fp32. `run` returns a tensor or a tuple of them. Returns the report."""
    expected = run(model)
    report = patch(model)
    torch.testing.assert_close(run(model), expected, rtol=FP32_BOUND, atol=FP32_BOUND)
    assert set(report.fallbacks) == set(fallbacks)
    return report


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
@every_family
def test_a_lora_runs_in_our_gemm(name):
    family = small(SAMPLED[name])
    exact, model = family.run(with_lora(family, torch.float32)), with_lora(family, BF16)
    allowed = 1.1 * relative_error(family.run(model, BF16), exact)
    assert relative_error(family.run(family.build()), exact) > 3 * allowed
    report = patch(model)
    assert relative_error(family.run(model, BF16), exact) <= allowed < 0.05
    assert_only_our_code_ran(family, model, report)
    assert report.flop_shares["Linear"] > 0.9


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
@every_family
@pytest.mark.sampled(2)
def test_it_runs_in_8_bits(name):
    family = small(SAMPLED[name])
    exact, model = family.run(family.build(BF16).float()), family.build(BF16)
    stock_error = relative_error(family.run(model, BF16), exact)
    report = quantize(model, "int8")
    assert relative_error(family.run(model, BF16), exact) < 2.5 * stock_error
    assert report.quantized
    assert not any("dequantised" in reason for reason in report.stock_flops.get("Linear", ()))
    assert report.fallbacks == {}


@every_family
def test_every_block_replays_a_plan(name):
    family = small(SAMPLED[name])
    model = family.build(BF16)
    patch(model)
    for seed in range(3):
        found = family.run(model, BF16, seed=seed)
    blocks = [x for x in model.modules() if type(x).__name__.endswith("Block")]
    assert {x._ltx_kernels.counts[REPLAYS, ""] for x in blocks} == {1}
    assert torch.equal(found, unplanned(lambda: family.run(model, BF16, seed=2)))


@every_family
def test_hooks_on_leaves_see_what_they_would_in_stock(name):
    """So every norm and Linear is called, as often as in stock and on the same axes."""
    family = small(SAMPLED[name])
    stock, model = family.build(), family.build()
    patch(model)
    (result, ours), (expected, theirs) = (
        watch(family, each, lambda x: not x._modules, torch.clone) for each in (model, stock)
    )
    assert relative_error(result, expected) < FP32_BOUND
    assert [(path, x.shape) for path, x in ours] == [(path, x.shape) for path, x in theirs]


#: The copies that joint attention needs with two samples, and what concerns only masks.
TORCH_PASSES = {
    "sd3": ["cat", "clone"],
    "ltx2": [],
    "cogvideox": [],
    "chroma": ["mul"],
    "hunyuan15": ["cat", "clone"],
    "pixart": [],
}


@every_family
def test_a_block_leaves_torch_only_the_known_passes_over_the_stream(name):
    family = SAMPLED[name]
    model, writes = family.build(BF16), TorchWrites(limit=2 * 9 * 64)
    patch(model)
    block = [x for x in model.modules() if type(x).__name__.endswith("Block")][-1]
    forward = block.forward

    def watched(*args, **kwargs):
        with writes:
            return forward(*args, **kwargs)

    block.forward = watched
    family.run(model, BF16)
    assert [x.partition(".")[0] for x in writes.names] == TORCH_PASSES[name]


@pytest.mark.parametrize("family", [LTX2, HUNYUAN_VIDEO15], ids=["ltx2", "hunyuan15"])
@pytest.mark.sampled(2)
def test_its_repeated_blocks_compile_without_a_break(family):
    family = family.with_layers(1)
    model = family.build()
    expected, report = family.run(model), patch(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert relative_error(family.run(model), expected) < FP32_BOUND
    assert set(report.traced) == {"kernel"}


def test_sd3_of_one_sample_without_qk_norms():
    family = SD3.variant(lambda draw: SD3.make_inputs(draw, batch=1), qk_norm=None)
    assert_matches_stock(family.build(), family.run)


@pytest.mark.parametrize("family", [SD3, PIXART], ids=["sd3", "pixart"])
def test_a_chunked_feed_forward_runs_the_stock_block(family):
    model = family.build()
    model.transformer_blocks[0].set_chunk_feed_forward(1)
    assert_matches_stock(model, family.run, ["the feed-forward is chunked"])


def test_sd3_with_fused_projections_keeps_its_processor():
    """That processor skips the norms of q and k."""
    model = SD3.build()
    model.fuse_qkv_projections()
    draw = drawing()
    inputs = draw(2, 5, 64), draw(2, 3, 64), draw(2, 64)
    report = assert_matches_stock(model.transformer_blocks[1], lambda block: block(*inputs))
    assert "FusedJointAttnProcessor2_0" in report.left["attn"]


PERTURBED = "guidance perturbs this attention"
LTX2_CASES = {
    "split": (LTX2.with_layers(1), {}, ()),
    "2.3": (LTX23, {}, ()),
    "no timestep for the text": (
        LTX23.variant(LTX23.make_inputs, use_prompt_adaln_single=False),
        {},
        (),
    ),
    "isolated": (LTX2.with_layers(1), {"isolate_modalities": True}, ()),
    "masked": (
        LTX2.with_layers(1),
        {"video_self_attention_mask": torch.ones(2, 24, 24, device=DEVICE).tril()},
        (),
    ),
    "all perturbed": (LTX23, {"spatio_temporal_guidance_blocks": [0]}, [PERTURBED]),
    "one perturbed": (
        LTX23,
        {
            "spatio_temporal_guidance_blocks": [0],
            "perturbation_mask": torch.tensor([0.0, 1.0], device=DEVICE),
        },
        [PERTURBED],
    ),
}


@pytest.mark.parametrize("case", LTX2_CASES)
def test_ltx2_video_and_audio(case):
    family, extra, fallbacks = LTX2_CASES[case]
    inputs = family.inputs() | extra | {"return_dict": False}
    assert_matches_stock(family.build(), lambda model: model(**inputs), fallbacks)


def test_ltx2_with_a_table_that_the_kernel_does_not_take():
    attn, draw = LTX2.build().transformer_blocks[0].attn1, drawing()
    hidden, table = draw(2, 5, 64), (draw(2, 2, 5, 1), draw(2, 2, 5, 1))
    reason = "the rotary table has a shape that the kernel does not broadcast"
    assert_matches_stock(attn, lambda x: x(hidden, query_rotary_emb=table), [reason])


def test_cogvideox_2b_with_fused_projections():
    """It has no rotary table."""
    family = COGVIDEOX.variant(
        lambda draw: COGVIDEOX.make_inputs(draw) | {"image_rotary_emb": None},
        use_rotary_positional_embeddings=False,
        num_layers=1,
    )
    model = family.build()
    model.fuse_qkv_projections()
    assert_only_our_code_ran(family, model, assert_matches_stock(model, family.run))


def test_cogvideox_with_an_fp64_table_rotates_only_the_video_in_torch():
    inputs = COGVIDEOX.inputs()
    inputs["image_rotary_emb"] = tuple(x.double() for x in inputs["image_rotary_emb"])
    reason = "an operand has another dtype than the input"
    assert_matches_stock(COGVIDEOX.with_layers(1).build(), lambda x: x(**inputs)[0], [reason])


@pytest.mark.parametrize("convert", [torch.Tensor.bool, lambda _: None], ids=["bool", "none"])
def test_chroma_with_other_masks(convert):
    inputs = CHROMA.inputs()
    inputs["attention_mask"] = convert(inputs["attention_mask"])
    assert_matches_stock(CHROMA.with_layers(1).build(), lambda model: model(**inputs)[0])


@pytest.mark.parametrize("length", [4, 9], ids=["of the text", "of all tokens"])
def test_hunyuan15_gives_padded_queries_what_stock_does(length):
    attn, draw = HUNYUAN_VIDEO15.build().transformer_blocks[0].attn, drawing()
    mask = torch.arange(length, device=DEVICE) < torch.tensor([[2], [3]], device=DEVICE)
    inputs = draw(2, 5, 64), draw(2, 4, 64), mask
    reasons = [] if length == 4 else ["attention was given no text stream, or no mask of its shape"]
    assert_matches_stock(attn, lambda x: x(*inputs), reasons)


def test_a_pixart_block_without_cross_attention():
    """As the temporal blocks of Latte are."""
    block = diffusers.models.attention.BasicTransformerBlock(64, 2, 32, norm_type="ada_norm_single")
    hidden, timestep = drawing()(2, 5, 64), drawing()(2, 6 * 64)
    report = assert_matches_stock(randomised(block), lambda x: x(hidden, timestep=timestep))
    assert report.left == {}


def klein(dtype):
    model = FLUX2.with_head_of_64().with_layers(1).build(dtype)
    model.transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    processor = transformer_flux2.Flux2KVParallelSelfAttnProcessor()
    model.single_transformer_blocks[0].attn.set_processor(processor)
    return model


def extract_and_reuse(model, dtype=torch.float32, reuses=1):
    first = FLUX2.inputs(dtype, batch=1) | {"return_dict": False}
    output, cache = model(**first, kv_cache_mode="extract", num_ref_tokens=8)
    outputs = [output]
    for seed in range(reuses):
        later = FLUX2.inputs(dtype, seed, batch=1)
        outputs.append(model(**later, kv_cache_mode="cached", kv_cache=cache)[0])
    return torch.cat(outputs, 1)


def test_flux2_klein_with_and_without_its_cache():
    def run(model):
        """A plan would have been recorded by the third call, and must not keep the first cache."""
        return extract_and_reuse(model, reuses=3), FLUX2.run(model)

    model = klein(torch.float32)
    assert_only_our_code_ran(FLUX2, model, assert_matches_stock(model, run))


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
def test_flux2_klein_in_8_bits_with_a_lora():
    def adapted(dtype):
        model = klein(dtype)
        torch.manual_seed(4)
        config = peft.LoraConfig(r=8, target_modules=FLUX2.lora_targets, init_lora_weights=False)
        model.add_adapter(config)
        return model

    exact, model = extract_and_reuse(adapted(torch.float32)), adapted(BF16)
    stock_error = relative_error(extract_and_reuse(model, BF16), exact)
    report = quantize(model, "int8")
    assert relative_error(extract_and_reuse(model, BF16), exact) < 2.5 * stock_error
    assert (report.fallbacks, report.stock_attention) == ({}, {})
