"""In a block that has fallen back, a LoRA layer runs peft's products with fewer launches."""

import copy

import peft
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from torch.utils._python_dispatch import TorchDispatchMode

from families.family import drawing, randomised
from ltx_kernels import patch
from ltx_kernels._forwards import thresholds
from ltx_kernels._patching.block_fallback import SMALL_IN_TRAINING
from target import DEVICE
from test_stock_plans import CALLS_TO_REPLAY

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = pytest.mark.usefixtures("repeatable_gradients")


@pytest.fixture(autouse=True)
def _as_on_a_card(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", 2**20)
    monkeypatch.setattr(thresholds, "MIN_LONE_ELEMENTS", 2**20)


class Pair:
    def __init__(self, dtype=FP32, adapter_dtype=FP32, autocast=False, names="a", **options):
        self.stock = randomised(BasicTransformerBlock(32, 2, 16)).to(dtype)
        options = {"r": 4, "lora_alpha": 4, "init_lora_weights": False} | options
        torch.manual_seed(0)
        for name in names:
            config = peft.LoraConfig(target_modules=["to_q", "to_out.0", "net.2"], **options)
            peft.inject_adapter_in_model(config, self.stock, name)
        for layer in layers_of(self.stock):
            layer.set_adapter(list(names))
        for weight in trained(self.stock):
            weight.data = weight.data.to(adapter_dtype)
        self.block, self.dtype, self.autocast = copy.deepcopy(self.stock), dtype, autocast
        self.report = patch(self.block)

    @torch.enable_grad()
    def step(self, block):
        """The result, and then the gradients."""
        torch.manual_seed(0)
        tokens = drawing(self.dtype)(2, 12, 32).requires_grad_()
        with torch.autocast(DEVICE.type, self.dtype, enabled=self.autocast):
            output = block(tokens)
        inputs, loss = [tokens, *trained(block)], output.float().square().mean()
        return output, *torch.autograd.grad(loss, inputs, materialize_grads=True)

    def check(self, tolerance=0.0):
        expected = self.step(self.stock)
        for _ in range(CALLS_TO_REPLAY + 1):
            torch.testing.assert_close(
                self.step(self.block), expected, rtol=tolerance, atol=tolerance
            )
        assert SMALL_IN_TRAINING in self.report.fallbacks


def layers_of(block):
    return [x for x in block.modules() if isinstance(x, peft.tuners.lora.Linear)]


def trained(block):
    return [x for x in block.parameters() if x.requires_grad]


@pytest.mark.parametrize(
    ("dtype", "adapter_dtype", "autocast"),
    [(FP32, FP32, False), (BF16, BF16, False), (BF16, BF16, True)]
    + [(x, FP32, autocast) for x in (BF16, FP16) for autocast in (False, True)],
)
def test_with_a_scaling_of_one_it_gives_the_stock_bits(dtype, adapter_dtype, autocast):
    pair = Pair(dtype, adapter_dtype, autocast)
    pair.check()
    assert pair.report.plan_replays > 0


def rescale(layer):
    layer.scale_layer(-0.3)


def hook(name):
    return lambda layer: layer.get_submodule(name).register_forward_hook(lambda _, __, y: 2 * y)


def rescale_in_a_hook(layer):
    layer.base_layer.register_forward_hook(lambda *_: layer.scaling.update(a=3.0))


@pytest.mark.parametrize(
    "change",
    [
        rescale,
        *map(hook, ("base_layer", "lora_A.a", "lora_B.b", "lora_dropout.a")),
        rescale_in_a_hook,
        lambda layer: layer.merge(),
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.set_adapter("b"),
    ],
)
def test_a_change_acts_at_once(change):
    pair = Pair(names="ab", lora_alpha=6)
    pair.check(1e-5)
    for layer in (*layers_of(pair.stock), *layers_of(pair.block)):
        change(layer)
    pair.check(1e-5)


@pytest.mark.parametrize("option", [{"use_dora": True}, {"lora_dropout": 0.5}])
def test_peft_computes_any_other_kind(option):
    pair = Pair(lora_alpha=6, **option)
    pair.stock.train(), pair.block.train()
    pair.check()


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += func.overloadpacket in (torch.ops.aten.mul, torch.ops.aten._to_copy)
        return func(*args, **(kwargs or {}))


def test_it_saves_the_scaling_and_the_casts_that_autocast_would_undo():
    pair, counts = Pair(BF16, FP32, autocast=True), []
    for block in (pair.stock, pair.block):
        with Counter() as counter:
            pair.step(block)
        counts.append(counter.calls)
    # In each pass: a product for all three layers, and two casts for the two with a bf16 input.
    assert counts[0] - counts[1] >= 2 * (3 + 2 * 2)
