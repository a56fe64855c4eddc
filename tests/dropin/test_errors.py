"""Bad arguments and missing gradients raise clear errors, before anything is written."""

import functools

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch.autograd import forward_ad

from ltx_kernels import rmsnorm, rmsnorm_residual
from reference import assert_rounded_once, random, rmsnorm64
from target import ON_GPU

# Each case turns good arguments, `input` [4, 16] and `weight` [16], into bad ones.
BAD_ARGUMENTS = {
    "dtype of input must be bf16, fp16 or fp32, but it is Double": lambda x, w: {
        "input": x.double()
    },
    "dtype of weight must be .* Int": lambda x, w: {"weight": w.int()},
    "weight has dtype fp16, but it must be fp32 or match input": lambda x, w: {"weight": w.half()},
    r"weight has shape \[15\], .* needs \[16\]": lambda x, w: {"weight": w[:15]},
    r"weight has shape \[1, 16\]": lambda x, w: {"weight": w[None]},
    "an argument is on meta": lambda x, w: {"weight": w.to("meta")},
    "input must have 1 to 64 dimensions, but it has 0": lambda x, w: {"input": x[0, 0]},
    "last dimension of input must be at most": lambda x, w: {"input": w[:1].expand(2**32 + 16)},
    "eps must be finite and not negative, but it is -1": lambda x, w: {"eps": -1.0},
    "eps must be finite and not negative, but it is nan": lambda x, w: {"eps": torch.nan},
    r"out has shape \[3, 16\], but input has shape \[4, 16\]": lambda x, w: {"out": random(3, 16)},
    "out has dtype fp32, but input has dtype bf16": lambda x, w: {"out": x.float()},
    "elements of out overlap each other": lambda x, w: {"out": random(16).expand(4, 16)},
    "out overlaps input": lambda x, w: {"out": x.view(16, 4).t()},
    "out overlaps weight": lambda x, w: {"out": x, "weight": x[3]},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
@pytest.mark.parametrize("has_residual", [False, True], ids=["plain", "residual"])
def test_bad_argument_is_named(message, has_residual):
    x, weight = random(4, 16), random(16)
    before = x.clone()
    arguments = {"input": x, "weight": weight, **BAD_ARGUMENTS[message](x, weight)}
    if has_residual:
        arguments["residual"] = random(4, 16)
    with pytest.raises(ValueError, match=message):
        (rmsnorm_residual if has_residual else rmsnorm)(**arguments)
    assert torch.equal(x, before)
    assert_rounded_once(rmsnorm(x, weight), rmsnorm64(x, weight))


def test_bad_residual_is_named():
    x, rows = random(4, 16), random(5, 16)
    with pytest.raises(ValueError, match=r"residual has shape \[16\]"):
        rmsnorm_residual(x, x[0], None)
    with pytest.raises(ValueError, match="residual has dtype fp32"):
        rmsnorm_residual(x, x.float(), None)
    with pytest.raises(ValueError, match="residual_out overlaps residual"):
        rmsnorm_residual(x, rows[:4], None, residual_out=rows[1:])


def test_arguments_that_are_not_tensors():
    with pytest.raises(RuntimeError, match="argument 'input'"):
        rmsnorm([1.0, 2.0], None)
    with pytest.raises(RuntimeError, match="argument 'weight'"):
        rmsnorm(random(2, 8), "ones")
    with pytest.raises(ValueError, match="residual must be a tensor"):
        rmsnorm_residual(random(2, 8), None, None)


@pytest.mark.gpu
def test_cpu_tensors_are_refused():
    x, weight = random(4, 16), random(16)
    with pytest.raises(ValueError, match="weight is on cpu, but input is on cuda:0"):
        rmsnorm(x, weight.cpu())
    with pytest.raises(ValueError, match="out is on cpu, but input is on cuda:0"):
        rmsnorm(x, weight, out=x.cpu())
    with pytest.raises(ValueError, match="input is on cpu, but the kernels run only on CUDA"):
        rmsnorm(x.cpu(), weight.cpu())
    assert_rounded_once(rmsnorm(x, weight), rmsnorm64(x, weight))


@pytest.mark.parametrize("name", ["input", "residual", "weight", "out", "residual_out"])
def test_a_needed_gradient_is_an_error_with_out(name):
    arguments = {key: random(2, 8) for key in ("input", "residual", "out", "residual_out")}
    arguments["weight"] = random(8)
    arguments[name].requires_grad_()
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="rmsnorm_residual computes no gradient"):
            rmsnorm_residual(**arguments)
        if "residual" not in name:
            with pytest.raises(RuntimeError, match="rmsnorm computes no gradient"):
                rmsnorm(arguments["input"], arguments["weight"], out=arguments["out"])


def test_no_error_where_no_gradient_is_needed():
    x, weight = random(2, 8), random(8)
    expected = rmsnorm64(x, weight)
    with torch.enable_grad():
        assert_rounded_once(rmsnorm(x, weight), expected)
    with torch.inference_mode():
        out = torch.empty_like(x)
        assert_rounded_once(rmsnorm(x, torch.nn.Parameter(weight), out=out), expected)


def test_gradients_that_requires_grad_does_not_show():
    x = random(2, 8)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="computes no gradient"):
        rmsnorm(forward_ad.make_dual(x, torch.ones_like(x)), None)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="computes no gradient"):
        torch.vmap(lambda row: rmsnorm(row, None))(x.requires_grad_())


@pytest.mark.parametrize(
    "overwrite",
    [lambda x: rmsnorm(x, None, out=x), lambda x: rmsnorm_residual(x, x, None, residual_out=x)],
    ids=["out", "residual_out"],
)
def test_autograd_notices_that_a_saved_tensor_was_overwritten(overwrite):
    x, factor = random(2, 8), random(8).requires_grad_()
    with torch.enable_grad():
        loss = (x * factor).sum()
    overwrite(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.skipif(ON_GPU, reason="needs the simulator: on a GPU a fault ruins the context")
def test_a_fault_on_the_simulator_is_an_exception():
    odd_address = torch.frombuffer(bytearray(64), dtype=torch.bfloat16, count=8, offset=1)
    with pytest.raises(RuntimeError, match=r"(?i)misaligned"):
        rmsnorm(odd_address, None)
    x = random(2, 8)
    assert_rounded_once(rmsnorm(x, None), rmsnorm64(x, None))


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, functools.partial(torch.compile, backend="aot_eager")],
    ids=["eager", "compiled"],
)
def test_out_of_memory_is_the_error_that_torch_raises(wrap):
    huge = random(1, 1).expand(2**25, 2**20)
    with pytest.raises(RuntimeError) as stock:
        huge.contiguous()
    with pytest.raises(stock.type) as ours:
        wrap(rmsnorm)(huge, None)
    assert should_reduce_batch_size(ours.value)
    assert str(ours.value)[:40] == str(stock.value)[:40]
    assert stock.type is torch.OutOfMemoryError or not ON_GPU
