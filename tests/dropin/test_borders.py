"""A resnet whose convolutions replicate or reflect their edges copies one input, and not two."""

import random

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_hunyuan_video import (
    HunyuanVideoResnetBlockCausal3D,
)
from diffusers.models.autoencoders.autoencoder_kl_ltx2 import LTX2VideoResnetBlock3d

from accuracy import relative_error
from families.family import drawing, randomised
from ltx_kernels import patch
from ltx_kernels._forwards import thresholds
from ltx_kernels._forwards.layers.fused.memory_format import Scope
from test_patched_convolutions import operators_of
from test_stock_plans import CALLS_TO_REPLAY

pytestmark = pytest.mark.wgmma

BLOCKS = {
    "group norm": lambda c, k: HunyuanVideoResnetBlockCausal3D(c, k, groups=2),
    "reflect": lambda c, k: LTX2VideoResnetBlock3d(c, k, spatial_padding_mode="reflect"),
    "replicate": lambda c, k: LTX2VideoResnetBlock3d(c, k, spatial_padding_mode="replicate"),
}


@pytest.fixture(autouse=True)
def _within_a_decoder(monkeypatch):
    for name in ("CONVOLUTION_TILES", "PATCH_FILL", "STATISTICS_ELEMENTS"):
        monkeypatch.setattr(thresholds, f"MIN_{name}", 0)
    with Scope(is_open=True):
        yield


def check(block, shape):
    """Returns how many tensors a call pads."""
    video = drawing(torch.float16)(*shape)
    with Scope(is_open=False):
        expected = block.half().float()(video.float())
    patch(block.half())
    for _ in range(CALLS_TO_REPLAY):
        assert relative_error(block(video), expected) < 2e-3
    return sum(count for name, count in operators_of(block, video).items() if "pad" in name)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BLOCKS)
def test_at_any_size(name, seed):
    draw = random.Random(seed)
    channels, (height, width) = draw.choice([16, 32]), (draw.randint(2, 9) for _ in range(2))
    block = randomised(BLOCKS[name](16, channels)).eval()
    assert check(block, (draw.randint(1, 2), 16, draw.randint(1, 3), height, width)) == 1


def test_a_norm_that_is_too_wide_for_the_convolutions_epilogue():
    assert check(randomised(BLOCKS["reflect"](16, 200)).eval(), (1, 16, 1, 2, 3)) == 1


def test_a_group_norm_that_finds_its_own_statistics_sees_no_border(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_STATISTICS_ELEMENTS", 2**20)
    assert check(randomised(BLOCKS["group norm"](16, 16)).eval(), (1, 16, 2, 3, 4)) == 2
