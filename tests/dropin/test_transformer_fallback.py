"""A small transformer whose blocks hold other code runs wholly as stock, but for its RMSNorms."""

import copy
import pickle

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from accuracy import relative_error
from families import FAMILIES, TRANSFORMER_FAMILIES
from families.family import FP32_BOUND
from ltx_kernels import patch, unpatch
from ltx_kernels._forwards import thresholds
from ltx_kernels._forwards.layers.any_attention import is_attention
from ltx_kernels._forwards.layers.rms_norm import is_diffusers_rms_norm
from ltx_kernels._patching.block_fallback import SMALL_WITH_OTHER_CODE
from ltx_kernels._patching.model_fallback import MODEL_FALLBACK
from test_block_fallback import with_own_processors
from test_training import assert_same, gradients, with_lora
from test_unet_fallback import forwards_of

FLUX, LTX = FAMILIES["flux"], FAMILIES["ltx"]
LARGE = 2**20


@pytest.fixture(autouse=True)
def _as_on_a_card(_inference, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", LARGE)
    monkeypatch.setattr(thresholds, "MIN_LONE_ELEMENTS", LARGE)


@pytest.mark.parametrize("name", TRANSFORMER_FAMILIES)
def test_every_call_gives_the_same_bits_and_only_rms_norms_run_our_kernel(name):
    family = FAMILIES[name]
    model = with_own_processors(family.build())
    expected, report = family.run(model), patch(model)
    before, found = forwards_of(model), [family.run(model) for _ in range(3)]
    assert all(torch.equal(x, found[0]) for x in found)
    assert relative_error(found[0], expected) < FP32_BOUND
    assert forwards_of(model) == before
    if hasattr(model, "proj_out"):
        assert report.fallbacks == {MODEL_FALLBACK: 3}
        assert (report.kernel_calls > 0) == any(map(is_diffusers_rms_norm, model.modules()))
    else:
        assert report.fallbacks[SMALL_WITH_OTHER_CODE] > 0


@pytest.mark.parametrize(
    ("name", "elements"),
    [("flux", 3072), ("qwen", 3072), ("wan", 3072), ("cogvideox", 6144), ("pixart", 3072)],
)
def test_it_is_as_small_as_the_input_of_its_blocks(name, elements, monkeypatch):
    model = FAMILIES[name].build()
    report = patch(model)
    with_own_processors(model)
    for limit, fallbacks in ((elements, 0), (elements + 1, 1)):
        monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", limit)
        FAMILIES[name].run(model)
        assert report.fallbacks.get(MODEL_FALLBACK, 0) == fallbacks


@pytest.mark.parametrize("channels", [None, 0, (16, 16)])
def test_if_its_size_is_unknown_each_block_decides(channels):
    model = with_own_processors(FLUX.build())
    model.register_to_config(in_channels=channels)
    report = patch(model)
    FLUX.run(model)
    assert MODEL_FALLBACK not in report.fallbacks
    assert report.fallbacks[SMALL_WITH_OTHER_CODE] > 0


@pytest.mark.parametrize(("plain_blocks", "falls_back"), [(1, True), (2, False)])
def test_a_few_plain_blocks_do_not_count(plain_blocks, falls_back):
    family = LTX.variant(LTX.make_inputs, num_layers=32)
    model = family.build()
    with_own_processors(model.transformer_blocks[plain_blocks:])
    report = patch(model)
    family.run(model)
    assert (MODEL_FALLBACK in report.fallbacks) == falls_back


def test_fused_blocks_keep_our_kernels_beneath_a_hook_on_their_attention():
    model = FLUX.build()
    for module in filter(is_attention, model.modules()):
        module.register_forward_hook(lambda *_: None)
    report = patch(model)
    FLUX.run(model)
    assert not {MODEL_FALLBACK, SMALL_WITH_OTHER_CODE} & report.fallbacks.keys()
    assert report.kernel_calls > 0


@pytest.mark.parametrize("checkpoints", [None, "of diffusers", "around each block"])
def test_it_trains(checkpoints):
    def build():
        model = with_own_processors(with_lora(LTX))
        if checkpoints == "of diffusers":
            model.enable_gradient_checkpointing()
        elif checkpoints:
            for place, block in enumerate(model.transformer_blocks):
                model.transformer_blocks[place] = checkpoint_wrapper(block)
        return model

    model = build()
    report = patch(model)
    with torch.enable_grad():
        assert_same(gradients(LTX, model), gradients(LTX, build()))
    assert MODEL_FALLBACK in report.fallbacks
    assert report.training_calls > 0


def copies_made_by_a_hook(model, make):
    """Attention is taken from the second call on."""
    copies = []
    FLUX.run(model)
    with model.proj_out.register_forward_hook(lambda *_: copies.append(make())):
        FLUX.run(model)
    return copies[0]


def functions_of(model):
    return [x and x.__func__ for x in forwards_of(model)]


def test_a_deep_copy_that_is_made_meanwhile_is_patched():
    model = with_own_processors(FLUX.build())
    patch(model)
    blocks = model.transformer_blocks
    copied = copies_made_by_a_hook(model, lambda: copy.deepcopy(blocks))
    assert functions_of(copied) == functions_of(blocks)
    assert all(x.forward.__self__ == x for x in copied.modules())
    unpatch(copied)
    assert not any(forwards_of(copied))


@pytest.mark.parametrize("make", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_any_other_copy_is_stock(make):
    model = FLUX.build()
    attentions = list(filter(is_attention, model.modules()))
    for attention in attentions:
        attention.to_q.register_forward_hook(ignore)
    report = patch(model)
    assert "forward" not in vars(copies_made_by_a_hook(model, lambda: make(attentions[0])))
    assert report.fallbacks == {MODEL_FALLBACK: 2}


def ignore(*_):
    """Unlike a lambda, it can be pickled."""
