"""Trained models, from the Hugging Face Hub. Their activations have outliers that random ones lack.

The accuracy rule: against the stock fp32 model, ours is off by at most 1.1 times what stock is.
"""

import contextlib
import copy
import statistics

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from accuracy import relative_error
from ltx_kernels import patch, quantize
from target import DEVICE, IS_WHOLE, ON_GPU

pytestmark = pytest.mark.trained
#: The simulator takes a minute to quantise and run the two transformers, so CI keeps one block.


def download(name):
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} is not in the cache, and the Hub cannot be reached")


def draw_picture(side):
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij")
    return torch.stack([x, (x * x + y * y < 0.4) * 1.6 - 0.8, (6 * y).sin()])[None]


class ConvolvingInFp32(TorchDispatchMode):
    """Many CPUs lack bf16 arithmetic, and torch then convolves it in a very slow loop.

    This does what that loop and a GPU do: it accumulates in fp32, and rounds once.
    """

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator is not torch.ops.aten.convolution.default:
            return operator(*args, **(kwargs or {}))
        return operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args)).to(args[0].dtype)


def assert_as_accurate_as_stock(model, run, dtype=torch.bfloat16):
    exact = run(model.to(DEVICE))
    torch.nn.Module.to(model, dtype)
    with contextlib.nullcontext() if ON_GPU else ConvolvingInFp32():
        allowed = 1.1 * relative_error(run(model), exact)
        report = patch(model)
        error = relative_error(run(model), exact)
    print(f"error against fp32: {error:.5f} patched, {allowed / 1.1:.5f} stock")
    assert error <= allowed < 0.05
    assert report.kernel_calls > 0
    assert report.fallbacks == {}
    return report


def test_the_vae_of_stable_diffusion_decodes_a_picture():
    vae = diffusers.AutoencoderKL.from_pretrained(download("stabilityai/sd-vae-ft-mse"))
    latents = vae.encode(draw_picture(32)).latent_dist.mode().to(DEVICE)
    assert_as_accurate_as_stock(vae, lambda vae: vae.decode(latents.to(vae.dtype)).sample)


@pytest.mark.gpu
@pytest.mark.wgmma
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_our_convolutions_decode_a_photograph(dtype):
    from matplotlib import cbook, image

    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))[:512, :512])
    vae = diffusers.AutoencoderKL.from_pretrained(download("stabilityai/sd-vae-ft-mse")).to(DEVICE)
    latents = vae.encode(pixels.to(DEVICE).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist.mode()
    report = assert_as_accurate_as_stock(vae, lambda x: x.decode(latents.to(x.dtype)).sample, dtype)
    assert report.flop_shares["convolution"] > 0.9


def test_ddpm_takes_sampling_steps():
    folder = download("google/ddpm-cifar10-32")
    scheduler = diffusers.DDIMScheduler.from_pretrained(folder)
    scheduler.set_timesteps(50)
    side = 32 if ON_GPU else 16  # The full size would take a CPU most of a minute.
    noise = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def sample(unet):
        images, predictions = noise, []
        for timestep in scheduler.timesteps[:3]:
            predictions.append(unet(images.to(unet.dtype), timestep).sample.float())
            images = scheduler.step(predictions[-1], timestep, images).prev_sample
        return torch.cat([*predictions, images])

    assert_as_accurate_as_stock(diffusers.UNet2DModel.from_pretrained(folder), sample)


def _flan_t5():
    folder = download("google/flan-t5-small")
    prompt = "A red fox runs through deep snow at dawn, filmed from a drone in slow motion."
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    model = transformers.T5EncoderModel.from_pretrained(folder)
    model.encoder.block = model.encoder.block[: None if IS_WHOLE else 1]
    return model, lambda model: model(tokens.input_ids.to(DEVICE)).last_hidden_state


def _dinov2():
    model = transformers.Dinov2Model.from_pretrained(download("facebook/dinov2-small"))
    model.encoder.layer = model.encoder.layer[: None if IS_WHOLE else 1]
    picture = draw_picture(70).to(DEVICE)
    return model, lambda model: model(picture.to(model.dtype)).last_hidden_state


@pytest.mark.wgmma
@pytest.mark.parametrize("load", [_flan_t5, _dinov2])
def test_int8_keeps_every_trained_layer_within_its_bound_and_beats_fp8(load):
    """With whole models, `pytest -s` prints the figures of docs/quantize.md."""
    stock, run = load()
    exact = run(stock.to(DEVICE, torch.float32))
    seen, stock = {}, stock.to(torch.bfloat16)
    with contextlib.ExitStack() as hooks:
        for path, linear in stock.named_modules():
            if isinstance(linear, torch.nn.Linear):
                hooks.enter_context(
                    linear.register_forward_pre_hook(
                        lambda _, x, path=path: seen.update({path: x[0]})
                    )
                )
        print(f"\nbf16: model {relative_error(run(stock), exact):.2%}")

    worst, of_model = {}, {}
    for format in ("int8", "fp8"):
        model = copy.deepcopy(stock)
        report, errors = quantize(model, format), []
        for path in report.quantized:
            # Without the bias, which would hide some of the error.
            ours, dense = model.get_submodule(path), stock.get_submodule(path)
            product = ours(seen[path]).double() - (0 if dense.bias is None else dense.bias)
            errors.append(relative_error(product, seen[path].double() @ dense.weight.double().T))
        worst[format], of_model[format] = max(errors), relative_error(run(model), exact)
        print(
            f"{format}: {len(errors)} of {len(seen)} layers, "
            f"median {statistics.median(errors):.2%}, worst {worst[format]:.2%}, "
            f"model {of_model[format]:.2%}"
        )
        assert len(errors) >= 0.9 * len(seen)
    assert worst["int8"] <= 0.025
    assert of_model["int8"] < of_model["fp8"]
