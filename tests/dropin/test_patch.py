"""What patch chooses and reports, what unpatch restores, and copies of patched models."""

import copy
import functools
import itertools
import pickle
import types

import accelerate.hooks
import diffusers.hooks
import pytest
import torch
from diffusers.models import normalization
from diffusers.models.normalization import MochiRMSNorm, RMSNorm
from torch import nn

from accuracy import randomise_parameters
from ltx_kernels import patch, unpatch
from ltx_kernels._forwards.mirroring import SUPPORTED_DIFFUSERS
from ltx_kernels._patching import advice
from reference import random
from target import DEVICE, REPOSITORY


@pytest.fixture
def model():
    model = nn.Sequential(RMSNorm(16, 1e-6), nn.Linear(16, 16), nn.RMSNorm(16))
    randomise_parameters(model, seed=0)
    return model.to(DEVICE, torch.bfloat16)


def attribute_names(model):
    return [set(vars(module)) for module in model.modules()]


def test_the_report_is_live_and_printable(model, monkeypatch):
    # In a build without wgmma, an earlier test's Linears would add a line about the card.
    monkeypatch.setattr("ltx_kernels._patching.report.wgmma_reasons", {})
    model.append(MochiRMSNorm(16, 1e-6).to(DEVICE))
    report = patch(model)
    assert report.replaced == {"0": "diffusers RMSNorm", "1": "torch Linear", "2": "torch RMSNorm"}
    assert report.kernel_calls == 0
    model(random(24, 16))
    with torch.enable_grad():
        model[0](random(4, 16))
    model[0](random(4, 16, dtype=torch.float64))
    assert str(report).splitlines() == [
        "ltx_kernels: share of the FLOPs that ran our kernels:",
        "   0.0% of Linear",
        "         100.0% did not: it is too small to gain from our kernel",
        "Modules replaced: 3",
        "     1 x diffusers RMSNorm (0)",
        "     1 x torch Linear (1)",
        "     1 x torch RMSNorm (2)",
        "Modules without our fused forward: 1",
        "     1 x MochiRMSNorm is not a class that we replace (3)",
        "Calls that ran our kernels: 3",
        "     1 x with a gradient",
        "Stock calls of blocks, norms and activations: 1",
        "     1 x the input is not bf16, fp16 or fp32",
    ]


def test_kernel_calls_counts_calls_of_our_operator(model):
    report = patch(model)
    with torch.autograd.profiler.profile() as profile:
        model(random(4, 16))
    names = [event.name for event in profile.function_events]
    assert names.count("ltx_kernels::rmsnorm") == report.kernel_calls == 2
    assert not {"aten::rms_norm", "aten::rsqrt"} & set(names)


class Doubled(nn.RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def _with_own_forward():
    norm = nn.RMSNorm(16)
    norm.forward = types.MethodType(lambda self, x: x + 1, norm)
    return norm


def _hooked_with_own_forward():
    return accelerate.hooks.add_hook_to_module(_with_own_forward(), accelerate.hooks.ModelHook())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(16), "Doubled is a subclass of torch RMSNorm"),
        (_with_own_forward, "its forward has been customised"),
        (_hooked_with_own_forward, "its forward has been customised"),
        (lambda: nn.RMSNorm((4, 16)), "it normalises over several dimensions"),
        (lambda: RMSNorm((4, 16), 1e-6), "its weight has several dimensions"),
        (lambda: RMSNorm(16, torch.tensor(1e-6)), "its eps is not a plain"),
    ],
)
def test_unusual_modules_are_left_with_a_reason(make, reason):
    norm, x = make().to(DEVICE), random(4, 16, dtype=torch.float32)
    expected, attributes = norm(x), dict(vars(norm))
    report = patch(norm)
    assert not report.replaced
    assert reason in report.left[""]
    assert torch.equal(norm(x), expected)
    unpatch(norm)
    assert vars(norm) == attributes


def test_a_class_that_other_code_has_patched_is_left(model, monkeypatch):
    monkeypatch.setattr(nn.RMSNorm, "forward", functools.wraps(nn.RMSNorm.forward)(lambda _, x: x))
    assert "other code has replaced the forward" in patch(model).left["2"]


def test_a_diffusers_release_with_another_forward_is_left(model, monkeypatch):
    def forward(self, hidden_states):
        return hidden_states

    monkeypatch.setattr(
        RMSNorm, "forward", types.FunctionType(forward.__code__, vars(normalization))
    )
    with pytest.warns(UserWarning, match=r"not know diffusers .* pip install 'diffusers") as warned:
        assert "in this release is not one that we mirror" in patch(model).left["0"]
    assert [each.filename for each in warned] == [__file__]
    assert SUPPORTED_DIFFUSERS in (REPOSITORY / "pyproject.toml").read_text()


@pytest.mark.wgmma
@pytest.mark.filterwarnings("error:ltx_kernels")
def test_it_warns_only_if_there_is_little_to_gain(model, monkeypatch):
    patch(model)
    model.cpu()(torch.ones(16, dtype=torch.bfloat16))
    with pytest.raises(UserWarning, match="nothing in this model was replaced"):
        patch(nn.Conv1d(1, 1, 1))
    monkeypatch.setattr(advice, "DEVICE_TYPE", "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserWarning, match="sees no GPU"):
        patch(model)


def test_the_environment_can_disable_it(model, monkeypatch):
    names = attribute_names(model)
    monkeypatch.setenv("LTX_KERNELS_DISABLE", "1")
    report = patch(model)
    assert not report.replaced
    assert "LTX_KERNELS_DISABLE" in str(report)
    assert attribute_names(model) == names
    monkeypatch.setenv("LTX_KERNELS_DISABLE", "0")
    assert len(patch(model).replaced) == 3


@pytest.mark.parametrize("function", [patch, unpatch])
def test_something_without_modules_is_an_error(function):
    with pytest.raises(TypeError, match="this str is neither"):
        function("Lightricks/LTX-Video")


def test_a_shared_module_counts_once(model):
    report = patch(types.SimpleNamespace(first=model, second=nn.Sequential(model[0]), steps=3))
    assert list(report.replaced) == ["first.0", "first.1", "first.2"]


def test_patching_twice_then_restoring_touches_no_other_model(model):
    other, x = copy.deepcopy(model), random(4, 16)
    expected, names = model(x), attribute_names(model)
    first, second = patch(model), patch(model)
    assert first.replaced == second.replaced
    model(x)
    assert torch.equal(other(x), expected)
    assert attribute_names(other) == names
    unpatch(model)
    assert attribute_names(model) == names
    assert torch.equal(model(x), expected)
    assert first.kernel_calls == second.kernel_calls == 2


def test_state_dict_classes_and_repr_do_not_change(model):
    state, text = copy.deepcopy(model.state_dict()), repr(model)
    patch(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert repr(model) == text
    assert (type(model[0]), type(model[2])) == (RMSNorm, nn.RMSNorm)


def test_a_pickled_model_loads_as_stock_and_can_be_patched_again(model):
    x = random(4, 16)
    expected = model(x)
    patch(model)
    pickled = pickle.dumps(model)
    assert b"ltx_kernels." not in pickled, "loading it would import this package"
    loaded = pickle.loads(pickled)
    assert torch.equal(loaded(x), expected)
    report = patch(loaded)
    assert torch.equal(loaded(x), model(x))
    assert report.kernel_calls == 2


def test_a_deep_copy_is_patched_and_independent(model):
    x, names = random(4, 16), attribute_names(model)
    report = patch(model)
    copied = copy.deepcopy(model)
    expected = model(x)
    model[2].weight.zero_()
    assert torch.equal(copied(x), expected)
    assert report.kernel_calls == patch(copied).kernel_calls == 2
    unpatch(copied)
    assert attribute_names(copied) == names
    model(x)
    assert report.kernel_calls == 4


def test_unpatch_reaches_beneath_an_unknown_wrapper(model):
    x = random(4, 16)
    expected, report = model(x), patch(model)
    inner = model[0].forward
    model[0].forward = lambda x: inner(x)
    unpatch(model)
    assert torch.equal(model(x), expected)
    assert report.kernel_calls == 0


class AddOne(diffusers.hooks.ModelHook):
    def post_forward(self, module, output):
        return output + 1


class AddTwoRoundForward(diffusers.hooks.ModelHook):
    def new_forward(self, module, x):
        return self.fn_ref.original_forward(x) + 2


class AddFour(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return output + 4


def _diffusers_hook(hook_class):
    registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize
    return (
        lambda norm: registry(norm).register_hook(hook_class(), hook_class.__name__),
        lambda norm: registry(norm).remove_hook(hook_class.__name__),
    )


# How to add and remove each hook, by what it adds to the output.
HOOKS = {
    1: _diffusers_hook(AddOne),
    2: _diffusers_hook(AddTwoRoundForward),
    4: (
        lambda norm: accelerate.hooks.add_hook_to_module(norm, AddFour()),
        accelerate.hooks.remove_hook_from_module,
    ),
}


@pytest.mark.parametrize(("inner", "outer"), list(itertools.permutations(HOOKS, 2)))
def test_patch_and_unpatch_at_every_point_among_hooks(inner, outer):
    x = random(2, 16, dtype=torch.float32)
    hook_steps = [
        (HOOKS[inner][0], inner),
        (HOOKS[outer][0], outer),
        (HOOKS[outer][1], -outer),
        (HOOKS[inner][1], -inner),
    ]
    for patch_at, unpatch_at in itertools.combinations(range(6), 2):
        steps = hook_steps.copy()
        steps.insert(patch_at, (patch, 0))
        steps.insert(unpatch_at, (unpatch, 0))
        norm = nn.RMSNorm(16, device=DEVICE)
        expected = norm(x)
        for index, (step, change) in enumerate(steps):
            result = step(norm)
            expected += change
            torch.testing.assert_close(norm(x), expected)
            if index == patch_at:
                report = result
        assert report.kernel_calls == unpatch_at - patch_at
        assert norm.forward.__func__ is nn.RMSNorm.forward
