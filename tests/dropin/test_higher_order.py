"""Second derivatives and batched gradients of patched models. The functions' are with their own."""

import peft
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from accuracy import relative_error
from families import FAMILIES, MAIN_FAMILIES
from families.family import FP32_BOUND
from ltx_kernels import patch


@pytest.fixture(autouse=True)
def _training(_inference):
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # The others have no second derivative.
        yield


def stock_and_patched(name):
    family = FAMILIES[name.removesuffix(" lora")]
    models = family.build(), family.build()
    for model in models if name.endswith("lora") else ():
        torch.manual_seed(4)
        targets = ["to_q", "to_k", "proj_out"]
        model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    return family, models, patch(models[1])


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors if x is not None])


NAMES = [*(name for name in MAIN_FAMILIES if "vae" not in name), "flux lora"]


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_penalty(name):
    family, models, report = stock_and_patched(name)
    results = []
    for model in models:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        loss = family.run(model).square().mean()
        gradient = flat(torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True))
        second = torch.autograd.grad(gradient.square().sum(), weights, materialize_grads=True)
        results.append((gradient, flat(second)))
    for expected, actual in zip(*results, strict=True):
        assert relative_error(actual, expected) < 10 * FP32_BOUND
    assert report.training_calls > 0


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["ltx", "flux lora", "z-image"])
def test_a_vectorised_jacobian(name, create_graph):
    family, models, report = stock_and_patched(name)
    results = []
    for model in models:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        output, rows = family.run(model).flatten()[:2], torch.eye(2, device=weights[0].device)
        options = {"is_grads_batched": True, "allow_unused": True, "create_graph": create_graph}
        results.append(flat(torch.autograd.grad(output, weights, rows, **options)))
    assert relative_error(*results) < 10 * FP32_BOUND
    assert report.training_calls > 0
