"""UNets and VAEs whose convolutions run our kernel, with all that it fuses."""

import copy
import dataclasses
from collections import Counter

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock
from diffusers.models.resnet import ResnetBlock2D
from torch import nn

from accuracy import relative_error
from families import FAMILIES
from families.family import FP32_BOUND, Family, drawing, randomised
from ltx_kernels import patch
from ltx_kernels._forwards import thresholds
from target import ON_GPU
from test_convolutional_models import Recorder

pytestmark = pytest.mark.wgmma


def _video(frames, side=8):
    return lambda draw: {"sample": draw(1, 3, frames, side, side + 4)}


def _images(draw):
    return {"sample": draw(2, 3, 8, 12)}


# Sixteen channels are the fewest with which the kernel fuses a norm or its statistics.
KL = FAMILIES["vae"].variant(_images, block_out_channels=(16, 32))
WAN = FAMILIES["wan vae"].variant(_video(9), base_dim=16)
LTX = FAMILIES["ltx vae"].variant(
    _video(3), block_out_channels=(16, 16), decoder_block_out_channels=(16, 16)
)
MODELS = {
    "vae": KL,
    "vae tiled": FAMILIES["vae tiled"],
    "sdxl": FAMILIES["sdxl"],
    "wan vae": WAN,
    "ltx vae": LTX,
    "ltx vae conditioned": FAMILIES["ltx vae conditioned"],
    "ltx2 vae": Family("AutoencoderKLLTX2Video", _video(3)),
    "hunyuan vae": Family("AutoencoderKLHunyuanVideo", _video(5)),
    "cogvideox vae": Family("AutoencoderKLCogVideoX", _video(17)),
    "sana vae": Family("AutoencoderDC", _images),
}


def _in_tiles_and_slices(name, shape, *sizes):
    def prepare(model):
        model.enable_tiling(*sizes)
        model.enable_slicing()

    family = MODELS[name].variant(lambda draw: {"sample": draw(2, 3, *shape)})
    return dataclasses.replace(family, prepare=prepare)


TILED = {
    "wan vae tiled": FAMILIES["wan vae tiled"],
    "ltx2 vae tiled": _in_tiles_and_slices("ltx2 vae", (3, 8, 24), 16, 16, 16, 8, 8, 8),
    "hunyuan vae tiled": _in_tiles_and_slices("hunyuan vae", (5, 8, 24), 16, 16, 16, 8, 8, 12),
    "cogvideox vae tiled": _in_tiles_and_slices("cogvideox vae", (9, 8, 24), 16, 16, 0.5, 0.5),
    "sana vae tiled": _in_tiles_and_slices("sana vae", (8, 24), 16, 16, 8, 8),
}


@pytest.fixture(autouse=True)
def _convolutions_at_any_size(monkeypatch):
    for name in ("CONVOLUTION_TILES", "PATCH_FILL", "STATISTICS_ELEMENTS", "LONE_CONVOLVED"):
        monkeypatch.setattr(thresholds, f"MIN_{name}", 0)


def operators_of(module, *args, **kwargs):
    with Recorder() as recorder:
        module(*args, **kwargs)
    return Counter(
        name for name, _ in recorder.calls if not name.startswith(("empty", "new_empty"))
    )


@pytest.mark.parametrize(
    "name", [*MODELS, *(pytest.param(x, marks=pytest.mark.slow) for x in TILED)]
)
def test_a_model_is_as_accurate_as_stock_and_its_result_lies_as_stock(name):
    # One tiny input is too noisy for the accuracy rule. A GPU has the time for more.
    family = dataclasses.replace((MODELS | TILED)[name], draws=16 if ON_GPU else 1)
    reference = family.run_every_draw(family.build())
    model = family.build(torch.float16)
    stock = family.run_every_draw(model, torch.float16)
    strides = family.run(model, torch.float16).stride()
    report = patch(model)
    ours = [family.run(model, torch.float16, seed=2 + i) for i in range(family.draws)]
    bound = (1.1 if ON_GPU else 2) * relative_error(stock, reference)
    assert relative_error(torch.stack(ours), reference) <= bound < 0.02
    assert ours[0].stride() == strides
    assert report.flop_shares["convolution"] > 0.7


@pytest.mark.parametrize("name", ["ltx2 vae", "hunyuan vae", "cogvideox vae", "sana vae"])
def test_these_vaes_work_where_the_kernel_does_not_run(name, monkeypatch):
    family = MODELS[name]
    model, half = family.build(), family.build(torch.float16)
    expected = family.run(model)
    monkeypatch.setattr(thresholds, "MIN_CONVOLUTION_TILES", 100)
    reports = patch(model), patch(half)
    assert relative_error(family.run(model), expected) < FP32_BOUND
    assert relative_error(family.run(half, torch.float16), expected) < 0.01
    assert [report.flop_shares["convolution"] for report in reports] == [0, 0]


def _seamless(decoder, _monkeypatch):
    for conv in (decoder.conv_out, decoder.mid_block.resnets[0].conv1):
        conv._padding, conv.padding = (0, 0, 0, 0, 2, 0), (0, 1, 1)
        conv.padding_mode, conv._reversed_padding_repeated_twice = "circular", (1, 1, 1, 1, 0, 0)


def _halved_convolutions(_decoder, monkeypatch):
    def forward(conv, input):
        return conv._conv_forward(input, conv.weight, conv.bias) / 2

    monkeypatch.setattr(nn.Conv3d, "forward", forward)


def _channels_last_weights(decoder, _monkeypatch):
    for weight in (x for x in decoder.parameters() if x.dim() == 5):
        weight.data = weight.data.contiguous(memory_format=torch.channels_last_3d)


def _without_a_norm(decoder, _monkeypatch):
    decoder.mid_block.resnets[0].norm1.norm_layer = nn.Identity()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("wan vae", _seamless),
        ("wan vae", _halved_convolutions),
        ("wan vae", _channels_last_weights),
        ("cogvideox vae", _without_a_norm),
    ],
)
def test_a_change_to_a_patched_decoder_acts_as_in_stock(name, change, monkeypatch):
    stock, model = (MODELS[name].build(torch.bfloat16) for _ in range(2))
    patch(model)
    for each in (stock, model):
        change(each.decoder, monkeypatch)
    latents = drawing(torch.bfloat16)(2, 4, 1, 2, 2)
    actual, expected = model.decode(latents).sample, stock.decode(latents).sample
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
    assert relative_error(actual, expected) < 0.05


def test_a_resnet_is_two_norms_and_two_convolutions():
    block = randomised(ResnetBlock2D(in_channels=16, out_channels=16, temb_channels=8, groups=4))
    patch(block.bfloat16())
    draw = drawing(torch.bfloat16)
    images, temb = draw(2, 4, 6, 16).movedim(-1, 1), draw(2, 8)
    expected = {"group_norm": 2, "convolution_out": 2, "activation": 1, "addmm": 1}
    assert operators_of(block, images, temb) == expected


def test_a_decoders_norms_get_their_statistics_from_the_layer_before():
    decoder = KL.build(torch.bfloat16).decoder
    patch(decoder)
    with Recorder() as recorder:
        decoder(drawing(torch.bfloat16)(1, 4, 4, 4))
    given = [args[8] is not None for name, args in recorder.calls if name == "group_norm"]
    # The middle block has five norms. It hands nothing on, within itself or to the next block.
    assert given == [False, True, False, False, True, False] + [True] * (len(given) - 6)


def test_wan_keeps_two_frames_of_each_input_and_copies_none():
    block = randomised(WanResidualBlock(16, 16)).bfloat16()
    patch(block)
    video, cache = drawing(torch.bfloat16)(1, 4, 3, 4, 16).movedim(-1, 1), [None, None]
    assert operators_of(block, video, cache, [0]) == {"channel_rmsnorm": 2, "convolution_out": 4}
    assert [x.untyped_storage().nbytes() for x in cache] == [video.nbytes // 2] * 2


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"padding": 1}, 1),
        ({"bias": False}, 1),
        ({"stride": 2}, 0),
        ({"padding": "same"}, 0),
        ({"padding": 2}, 0),
        ({"groups": 2}, 0),
        ({"dilation": 2}, 0),
        ({"padding": 1, "padding_mode": "circular"}, 0),
    ],
    ids=str,
)
def test_a_lone_layer_of_any_model(options, share, memory_format):
    stock = randomised(nn.Conv2d(8, 16, 3, **options)).half()
    images = drawing(torch.float16)(2, 8, 6, 7).contiguous(memory_format=memory_format)
    conv = copy.deepcopy(stock)
    report = patch(conv)
    actual, expected = conv(images), stock(images)
    assert relative_error(actual, expected) < 1e-3
    assert actual.stride() == expected.stride()
    assert report.flop_shares["convolution"] == share


def test_a_lone_layer_that_is_trained_or_customised_runs_torchs_code():
    conv, images = randomised(nn.Conv2d(8, 16, 3)).half(), drawing(torch.float16)(1, 8, 4, 4)
    report = patch(conv)
    with torch.enable_grad():
        assert conv(images).requires_grad
    conv._conv_forward = lambda input, *_: input
    assert conv(images) is images
    assert report.flop_shares["convolution"] == 0


def test_a_weight_that_is_larger_than_the_unfolded_input_is_not_rearranged(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_CONVOLUTION_TILES", 100)
    stock = randomised(ResnetBlock2D(in_channels=32, temb_channels=None, groups=4)).half()
    block, images = copy.deepcopy(stock), drawing(torch.float16)(2, 4, 4, 32).movedim(-1, 1)
    patch(block)
    assert operators_of(block, images, None) == {
        "group_norm": 2,
        "im2col_out": 2,
        "addmm": 2,
        "adaln": 1,
    }
    assert relative_error(block(images, None), stock(images, None)) < 2e-3


@pytest.mark.parametrize("name", ["vae", "ltx vae"])
@pytest.mark.sampled(2)
def test_plans_and_torch_compile_give_the_result_of_the_first_call(name):
    model = MODELS[name].build(torch.float16)
    decoder, shape = model.decoder, (1, 4, 2, 3) if name == "vae" else (1, 4, 2, 2, 3)
    report, latents = patch(decoder), drawing(torch.float16)(*shape)
    first = decoder(latents)
    assert all(torch.equal(decoder(latents), first) for _ in range(3))
    assert report.plan_replays > 0 or name != "vae"
    compiled = torch.compile(decoder, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(latents), first) < 5e-3
