"""Code that intercepts torch's functions, or records them, sees a patched model as a stock one."""

import functools
import io
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import BasicTransformerBlock
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import ltx_kernels
from accuracy import relative_error
from families import FAMILIES, MAIN_FAMILIES
from families.family import FP32_BOUND, randomised
from families.sdxl import SDXL
from ltx_kernels import patch
from ltx_kernels._forwards import interception
from reference import random
from target import DEVICE, PACKAGE_ROOT
from test_customised import halved


def small_model():
    return randomised(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.SiLU(), nn.RMSNorm(16)))


class Halving(TorchFunctionMode):
    def __init__(self, function=None):
        super().__init__()
        self.function, self.calls = function, Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls[function] += 1
        result = function(*args, **(kwargs or {}))
        return result / 2 if function is self.function else result


@pytest.mark.parametrize("how", ["before patch", "after patch", "mode"])
@pytest.mark.parametrize("name", ["layer_norm", "silu", "linear", "conv2d", "group_norm"])
def test_an_intercepted_function_takes_effect(name, how, monkeypatch):
    stock, model = SDXL.build(), SDXL.build()
    unchanged, function = SDXL.run(stock), getattr(F, name)
    if how == "before patch":
        monkeypatch.setattr(F, name, halved(function))
    report = patch(model)
    if how == "after patch":
        monkeypatch.setattr(F, name, halved(function))
    with Halving(function) if how == "mode" else torch.no_grad():
        actual, expected = SDXL.run(model), SDXL.run(stock)
    assert relative_error(expected, unchanged) > 10 * FP32_BOUND
    assert relative_error(actual, expected) < FP32_BOUND
    [reason] = report.fallbacks
    assert ("TorchFunctionMode" if how == "mode" else f"torch.nn.functional.{name}") in reason


@pytest.mark.parametrize("name", MAIN_FAMILIES)
def test_every_function_whose_calls_we_skip_is_watched(name, monkeypatch):
    family, calls = FAMILIES[name], []
    model = family.build()
    family.run(model)  # It may fill a cache of tables.
    monkeypatch.setattr(interception, "has_function_mode", bool)
    for _ in range(2):
        with Halving() as mode:
            family.run(model)
        calls.append(mode.calls)
        patch(model)
    public = {id(x) for space in (torch, F) for x in vars(space).values()}
    watched = {getattr(*place) for place in interception.WATCHED}
    skipped = {function for function in calls[0] - calls[1] if id(function) in public}
    assert skipped
    # These compute nothing from a tensor's values, and attention is watched where it is chosen.
    others = (
        "promote_types",
        "arange",
        "ones",
        "empty_like",
        "zeros_like",
        "scaled_dot_product_attention",
    )
    assert {function.__name__ for function in skipped - watched} <= set(others)


def test_a_function_that_was_replaced_before_the_import():
    program = f"""
import sys, torch, torch.nn.functional as F
sys.path.insert(0, {str(PACKAGE_ROOT)!r})
silu, F.silu = F.silu, F.relu
import ltx_kernels
ltx_kernels._forwards.thresholds.MIN_LONE_ELEMENTS = 0
layer, x = torch.nn.SiLU(), torch.ones(4, device="{DEVICE}")
report = ltx_kernels.patch(layer)
assert layer(x).equal(x) and report.kernel_calls == 0
F.silu = silu
assert not layer(x).equal(x) and report.kernel_calls == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_compiled_model_notices_a_replaced_function(monkeypatch):
    torch.compiler.reset()
    stock, model = (randomised(BasicTransformerBlock(16, 1, 16)) for _ in range(2))
    report, x = patch(model), random(1, 4, 16, dtype=torch.float32)
    model.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(x), stock(x))
    monkeypatch.setattr(F, "layer_norm", lambda x, *_: 3 * x)
    torch.testing.assert_close(model(x), stock(x))
    assert list(report.traced) == [
        "kernel",
        "other code has replaced torch.nn.functional.layer_norm",
    ]


@pytest.mark.parametrize("name", ["flux", "sdxl"])
def test_the_flop_counter_gives_the_stock_count(name):
    family, counts = FAMILIES[name], []
    model = family.build()
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            family.run(model)
        counts.append(counter.get_total_flops())
        patch(model)
    assert counts[1] == counts[0] > 0


@pytest.mark.wgmma
def test_the_flop_counter_counts_our_matmuls():
    x, tail, weight = random(2, 5, 16), random(2, 5, 8), random(32, 24)
    query, key = random(2, 9, 3, 64), random(2, 7, 3, 64)
    with FlopCounterMode(display=False) as ours:
        ltx_kernels.linear(x, weight, tail=tail, activation="swiglu")
        ltx_kernels.linear(x, weight, tail=tail, out=random(2, 5, 32))
        ltx_kernels.attention(query, key, key)
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    with FlopCounterMode(display=False) as stock:
        for _ in range(2):
            F.linear(torch.cat([x, tail], -1), weight)
        query @ key.mT @ key
    assert ours.get_total_flops() == stock.get_total_flops()


def _export(model, x, strict):
    shapes = {"input": {0: torch.export.Dim("rows")}}
    program = torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict)
    return program.module(), str(program.graph)


def _saved(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue())), str(script.inlined_graph)


EXPORTERS = {
    "export": functools.partial(_export, strict=False),
    "strict export": functools.partial(_export, strict=True),
    "trace": lambda model, x: _saved(torch.jit.trace(model, x)),
    "script": lambda model, _x: _saved(torch.jit.script(model)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_what_is_exported_is_the_stock_model(exporter):
    if "export" not in exporter and not hasattr(torch.jit, exporter):
        pytest.skip("this torch no longer has TorchScript")
    model, x = small_model(), random(7, 16, dtype=torch.float32)
    expected, report = model(x), patch(model)
    exported, text = EXPORTERS[exporter](model, x[:4])
    assert "ltx_kernels::" not in text
    assert "ops.ltx_kernels" not in text
    assert torch.equal(exported(x), expected)
    model(x)
    assert report.kernel_calls >= 3, "the model is still patched"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "exported"])
def test_onnx(dynamo, tmp_path):
    from onnx.reference import ReferenceEvaluator

    model, x = small_model()[:3], random(4, 16, dtype=torch.float32)
    expected = model(x).cpu()
    patch(model)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    [actual] = ReferenceEvaluator(str(tmp_path / "model.onnx")).run(None, {"x": x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), expected)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor(layout):
    rows = [random(count, 16, dtype=torch.float32) for count in (2, 3)]
    model, x = small_model()[:3], torch.nested.nested_tensor(rows, layout=layout)
    expected = model(x)
    report = patch(model)
    assert all(map(torch.equal, model(x).unbind(), expected.unbind()))
    assert sum(report.fallbacks.values()) == 2
