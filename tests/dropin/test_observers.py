"""Hooks and callers get tensors in the stock layout, and may keep them or change them."""

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import nn
from torch.utils._pytree import tree_leaves

from accuracy import relative_error
from families import FAMILIES, MAIN_FAMILIES
from families.family import FP32_BOUND, drawing, kernel_calls_of
from families.ltx import LTX
from families.sdxl import SDXL
from ltx_kernels import patch
from ltx_kernels._forwards.layers.fused.observers import OBSERVED
from target import DEVICE


def floats_in(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()]


def layout_of(tensor):
    """The shape, and the strides of the axes that have more than one element."""
    return tensor.shape, [y for x, y in zip(tensor.shape, tensor.stride(), strict=True) if x > 1]


def watch(family, model, is_watched, action):
    """Runs the model with `action` on each tensor that enters or leaves a watched module."""
    seen, handles = [], []
    for path, module in model.named_modules():
        if is_watched(module):

            def before(_module, args, kwargs, path=path):
                # The frames that Wan's layers cache for themselves are no input or result.
                given = [x for x in (*args, *kwargs.values()) if not isinstance(x, list)]
                seen.extend((f"into {path}", action(x)) for x in floats_in(given))

            def after(_module, _args, output, path=path):
                seen.extend((f"out of {path}", action(x)) for x in floats_in(output))

            handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
            handles.append(module.register_forward_hook(after))
    result = family.run(model)
    for handle in handles:
        handle.remove()
    return result, sorted(seen, key=lambda entry: entry[0])


def assert_stock_layouts(family, prepare=lambda model: model):
    """With hooks on one class at a time, so that the rest of the model runs our code."""
    stock, model = prepare(family.build()), prepare(family.build())
    report = patch(model)
    for kind in dict.fromkeys(type(module) for module in stock.modules()):
        if kind is nn.ModuleList:
            continue
        (result, ours), (expected, theirs) = (
            watch(family, each, lambda module, kind=kind: type(module) is kind, layout_of)
            for each in (model, stock)
        )
        assert relative_error(result, expected) < FP32_BOUND
        assert result.stride() == expected.stride()
        for (path, layout), (stock_path, stock_layout) in zip(ours, theirs, strict=True):
            # Where stock's tokens are a slice or a transpose, ours may be simply contiguous.
            shape = stock_layout[0]
            is_plain = len(shape) == 3 and layout == layout_of(torch.empty(shape))
            assert path == stock_path
            assert layout == stock_layout or is_plain, path
    assert report.kernel_calls > 0


@pytest.mark.parametrize("name", [*MAIN_FAMILIES, "sd 1.5"])
@pytest.mark.sampled(4)
def test_hooks_see_the_stock_layouts(name):
    assert_stock_layouts(FAMILIES[name])


@pytest.mark.parametrize("name", ["sdxl", "vae"])
@pytest.mark.sampled(2)
def test_hooks_see_the_stock_layouts_with_channels_last_weights(name):
    assert_stock_layouts(FAMILIES[name], lambda x: x.to(memory_format=torch.channels_last))


def test_hooks_see_the_stock_layouts_of_a_single_image():
    assert_stock_layouts(FAMILIES["vae"].variant(lambda draw: {"sample": draw(1, 3, 8, 6)}))


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (3, 1)], ids=str)
def test_a_decoder_of_a_few_pixels_gives_the_stock_layout(size):
    model = FAMILIES["vae"].build()
    latents = drawing(torch.float32)(2, model.config.latent_channels, *size)
    expected = model.decode(latents).sample
    patch(model)
    assert model.decode(latents).sample.stride() == expected.stride()


@pytest.mark.parametrize("name", MAIN_FAMILIES)
def test_hooks_may_keep_every_tensor_and_change_it_in_place(name):
    family = FAMILIES[name]
    stock, model = family.build(), family.build()
    patch(model)

    def change(tensor):
        return tensor if 0 in tensor.stride() and not is_table(tensor) else tensor.mul_(0.99)

    def is_table(tensor):
        return name == "ltx" and tensor.dim() == 3

    def is_watched(module):  # Not leaves: the order in which they read a shared input is free.
        return any(True for _ in module.children()) or "Rotary" in type(module).__name__

    (result, ours), (expected, theirs) = (
        watch(family, x, is_watched, change) for x in (model, stock)
    )
    assert relative_error(result, expected) < FP32_BOUND
    for (path, kept), (_, stock_kept) in zip(ours, theirs, strict=True):
        assert relative_error(kept, stock_kept) < FP32_BOUND, path


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_to_one_sample_of_the_rotary_table_takes_effect(mode):
    def turn_back(_module, _args, table):
        table[1][1].neg_()

    stock, model = LTX.build(), LTX.build()
    unchanged = LTX.run(stock)
    patch(model)
    for each in (stock, model):
        each.rope.register_forward_hook(turn_back)
    with mode():
        assert relative_error(LTX.run(stock), unchanged) > 10 * FP32_BOUND
        assert relative_error(LTX.run(model), LTX.run(stock)) < FP32_BOUND


def _flatten(tensor):
    return tensor.view(tensor.shape[0], -1).view(tensor.shape)


def _wrap_forward(unet):
    inner = unet.mid_block.forward
    unet.mid_block.forward = lambda *args, **kwargs: _flatten(inner(*args, **kwargs))


class _Flattening(nn.Module):
    def forward(self, images):
        return _flatten(images)


class _FlatteningHook(diffusers.hooks.ModelHook):
    def post_forward(self, module, output):
        return _flatten(output)


def _add_diffusers_hook(unet):
    registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(unet.mid_block)
    registry.register_hook(_FlatteningHook(), "flatten")


OBSERVERS = {
    "hook": lambda unet: unet.mid_block.register_forward_hook(lambda _, __, y: _flatten(y)),
    "wrapper": _wrap_forward,
    "module": lambda unet: setattr(unet.mid_block.resnets[0], "dropout", _Flattening()),
    "diffusers hook": _add_diffusers_hook,
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_other_code_inside_a_unet_may_view_its_images(observer):
    model = SDXL.build()
    expected, report = SDXL.run(model), patch(model)
    OBSERVERS[observer](model)
    assert relative_error(SDXL.run(model), expected) < FP32_BOUND
    assert list(report.fallbacks) == [OBSERVED]
    assert kernel_calls_of(model.down_blocks[0].resnets[0]) == 1


def test_offloading_and_attention_processors_cost_a_unet_nothing():
    class Previewing(AttnProcessor2_0):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            _flatten(preview(drawing()(2, 16, 4, 6), drawing()(2, 64)))
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)

    model, preview = SDXL.build(), SDXL.build().down_blocks[0].resnets[0]
    expected = SDXL.run(model)
    model.set_attn_processor(Previewing())
    model.enable_group_offload(DEVICE, offload_type="leaf_level")
    patch(preview)
    report = patch(model)
    assert relative_error(SDXL.run(model), expected) < FP32_BOUND
    assert OBSERVED not in report.fallbacks
