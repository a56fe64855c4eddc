"""A trained diffusion model in 8 bits. `pytest -s` prints the figures of docs/quantize.md."""

import contextlib
import copy
import statistics

import diffusers
import pytest
import torch

from accuracy import relative_error
from ltx_kernels import quantize
from target import DEVICE, ON_GPU
from test_trained_models import ConvolvingInFp32, download, draw_picture

pytestmark = [
    pytest.mark.trained,
    pytest.mark.wgmma,
    pytest.mark.slow,
]


def test_ddpm_predicts_the_noise_in_8_bits():
    folder = download("google/ddpm-cifar10-32")
    timesteps = torch.tensor([100, 500, 900], device=DEVICE)
    noise = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    scheduler = diffusers.DDPMScheduler.from_pretrained(folder)
    images = scheduler.add_noise(draw_picture(32).to(DEVICE), noise, timesteps)

    def run(unet):
        with contextlib.nullcontext() if ON_GPU else ConvolvingInFp32():
            return unet(images.to(unet.dtype), timesteps).sample

    stock = diffusers.UNet2DModel.from_pretrained(folder).to(DEVICE)
    exact, inputs = run(stock), {}
    torch.nn.Module.to(stock, torch.bfloat16)
    models = {format: copy.deepcopy(stock) for format in ("int8", "fp8")}
    for module in stock.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, x: inputs.update({module: x[0]}))
    stock_error, worst = relative_error(run(stock), exact), {}
    print(f"\nbf16: model {stock_error:.2%}")

    for format, model in models.items():
        report, errors = quantize(model, format), []
        error = relative_error(run(model), exact)
        assert not any("dequantised" in x for x in report.stock_flops.get("Linear", ()))
        for path in report.quantized:
            ours, dense = model.get_submodule(path), stock.get_submodule(path)
            product = ours(inputs[dense]).double() - dense.bias  # It would hide some error.
            errors.append(relative_error(product, inputs[dense].double() @ dense.weight.double().T))
        worst[format] = max(errors)
        print(
            f"{format}: {len(errors)} of {len(inputs)} layers, "
            f"median {statistics.median(errors):.2%}, worst {worst[format]:.2%}, model {error:.2%}"
        )
        assert error < 3 * stock_error
    assert worst["int8"] <= min(0.025, worst["fp8"])
