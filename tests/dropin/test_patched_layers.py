"""Patched GroupNorms, LayerNorms and activations return what the stock ones do."""

import pytest
import torch
from diffusers.models.activations import GEGLU, GELU, SwiGLU
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
from diffusers.models.normalization import FP32LayerNorm
from torch import nn

from ltx_kernels import patch
from reference import DTYPES, random
from test_patched_norms import Tagged, assert_fell_back, assert_like_stock, stock_and_patched

# Each takes a tensor whose second and last dimensions are 16.
LAYERS = {
    "GroupNorm": lambda: nn.GroupNorm(4, 16, 1e-2),
    "GroupNorm, no weight": lambda: nn.GroupNorm(1, 16, 1e-2, affine=False),
    "LayerNorm": lambda: nn.LayerNorm(16, 1e-2),
    "LayerNorm, no bias": lambda: nn.LayerNorm(16, 1e-2, bias=False),
    "LayerNorm, no weight": lambda: nn.LayerNorm(16, 1e-2, elementwise_affine=False),
    "FP32LayerNorm": lambda: FP32LayerNorm(16, 1e-2),
    "SiLU": nn.SiLU,
    "GELU": nn.GELU,
    "GELU, tanh": lambda: nn.GELU("tanh"),
    "diffusers GELU": lambda: GELU(16, 24),
    "diffusers GELU, tanh": lambda: GELU(16, 24, "tanh"),
    "GEGLU": lambda: GEGLU(16, 24),
    "SwiGLU": lambda: SwiGLU(16, 24),
}
LAYOUTS = {
    "matrix": lambda dtype: random(3, 16, dtype=dtype),
    "contiguous": lambda dtype: random(2, 16, 3, 16, dtype=dtype),
    "channels-last": lambda dtype: random(2, 3, 16, 16, dtype=dtype).movedim(-1, 1),
    "transposed": lambda dtype: random(2, 16, 16, dtype=dtype).transpose(1, 2),
    "cropped": lambda dtype: random(2, 16, 5, 24, dtype=dtype)[:, :, 1:4, 3:19],
    "empty": lambda dtype: random(0, 16, 3, 16, dtype=dtype),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)


@pytest.mark.parametrize("layout", LAYOUTS)
@every_layer
def test_values_dtype_and_strides_are_stock(kind, layout):
    for dtype in DTYPES:
        stock, patched, report = stock_and_patched(LAYERS[kind](), dtype)
        x = LAYOUTS[layout](dtype)
        expected = stock(x)
        assert_like_stock(patched(x), expected)
        assert (report.kernel_calls, report.fallbacks) == (1, {})


@every_layer
def test_float64_tensor_subclasses_fall_back(kind):
    x = LAYOUTS["contiguous"](torch.float32)
    stock, patched, report = stock_and_patched(LAYERS[kind](), torch.float64)
    assert torch.equal(patched(x.double()), stock(x.double()))
    assert_fell_back(report, "not bf16, fp16 or fp32")

    stock, patched, report = stock_and_patched(LAYERS[kind](), torch.float32)
    assert type(patched(x.as_subclass(Tagged))) is Tagged
    assert_fell_back(report, "tensor subclass")


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast(kind, dtype):
    stock, patched, report = stock_and_patched(LAYERS[kind](), dtype)
    x = LAYOUTS["contiguous"](dtype)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_like_stock(patched(x), stock(x))
    if kind.startswith(("GroupNorm", "LayerNorm")):
        assert_fell_back(report, "autocast is on")
    else:
        assert (report.kernel_calls, report.fallbacks) == (1, {})


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "cropped", "empty"])
@every_layer
def test_gradients_are_stock(kind, layout):
    stock, patched, report = stock_and_patched(LAYERS[kind](), torch.float32)
    x = LAYOUTS[layout](torch.float32).requires_grad_()
    with torch.enable_grad():
        actual, expected = (torch.autograd.grad(f(x).sin().sum(), x) for f in (patched, stock))
    torch.testing.assert_close(actual, expected)
    if kind.startswith("GroupNorm"):
        assert_fell_back(report, "a gradient is needed")
    else:
        assert (report.training_calls, report.fallbacks) == (1, {})


@pytest.mark.parametrize("kind", ["GroupNorm", "LayerNorm", "FP32LayerNorm"])
def test_a_wrong_width_raises_the_stock_error(kind):
    stock, patched, _ = stock_and_patched(LAYERS[kind]())
    with pytest.raises(RuntimeError) as expected:
        stock(random(2, 24, 24))
    with pytest.raises(RuntimeError) as actual:
        patched(random(2, 24, 24))
    assert str(actual.value) == str(expected.value)


def test_fp32_layer_norm_takes_fp32_weights():
    stock, patched, report = stock_and_patched(LAYERS["FP32LayerNorm"](), torch.float32)
    x = LAYOUTS["contiguous"](torch.bfloat16)
    assert_like_stock(patched(x), stock(x))
    assert report.kernel_calls == 1


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_the_norm_of_wan_keeps_a_zero_pixel_and_the_format(layout):
    stock, patched, report = stock_and_patched(WanRMS_norm(16), torch.float32)
    x = LAYOUTS[layout](torch.float32)
    x[0, :, 1, 2] = 0
    x[1] *= 1e-7  # An eps under the root would show here.
    assert_like_stock(patched(x), stock(x))
    assert report.kernel_calls == 1


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.SiLU(inplace=True), "it works in place"),
        (nn.LayerNorm((4, 16)), "it normalises over several dimensions"),
        (nn.GroupNorm(4, 16, eps=-1.0), "its eps is not a plain, non-negative number"),
        (WanRMS_norm(16, bias=True), "it has a bias, or its channels come last"),
    ],
)
def test_other_settings_are_left(layer, reason):
    assert patch(layer).left == {"": reason}
