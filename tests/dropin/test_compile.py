"""The operators and patched models under torch.compile."""

import pytest
import torch
from diffusers.models.activations import GELU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.normalization import RMSNorm

from accuracy import relative_error
from families.family import drawing, randomised
from families.ltx import LTX
from ltx_kernels import patch, rmsnorm, rmsnorm_residual, unpatch
from ltx_kernels._forwards import thresholds
from reference import assert_rounded_once, random, rmsnorm64
from target import DEVICE

OPERATORS = torch.ops.ltx_kernels


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Recorder:
    """A backend that runs graphs as traced, and notes how many of our calls each one holds."""

    def __init__(self):
        self.kernel_calls_by_graph = []

    def __call__(self, graph, example_inputs):
        targets = [str(node.target) for node in graph.graph.nodes]
        self.kernel_calls_by_graph.append(sum(x.startswith("ltx_kernels.") for x in targets))
        return graph.forward


@pytest.mark.parametrize(
    "name", ["rmsnorm", "rmsnorm_out", "rmsnorm_residual", "rmsnorm_residual_out"]
)
@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous", "transposed, no weight"])
def test_opcheck(name, transposed):
    def tensors():
        made = [random(2, 3, 4, 16) for _ in range(2 if "residual" in name else 1)]
        return [tensor.transpose(1, 2) if transposed else tensor for tensor in made]

    weight = None if transposed else random(16)
    arguments = (*tensors(), weight, 1e-6, *(tensors() if name.endswith("out") else ()))
    results = torch.library.opcheck(getattr(OPERATORS, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_functions_honour_out(backend):
    @torch.compile(fullgraph=True, backend=backend)
    def step(x, weight, out, qkv, hidden, residual):
        rmsnorm(x, weight, out=out)
        q = qkv[:, 0]
        rmsnorm(q, weight, out=q)
        normalised, _ = rmsnorm_residual(hidden, residual, weight, residual_out=residual)
        return rmsnorm(x.transpose(0, 1), None), normalised

    x, out, hidden, residual = (random(5, 4, 16) for _ in range(4))
    weight, qkv = random(16), random(5, 3, 4, 16)
    old_qkv, total = qkv.clone(), hidden.double() + residual.double()
    transposed, normalised = step(x, weight, out, qkv, hidden, residual)
    assert_rounded_once(out, rmsnorm64(x, weight))
    assert_rounded_once(qkv[:, 0], rmsnorm64(old_qkv[:, 0], weight))
    assert torch.equal(qkv[:, 1:], old_qkv[:, 1:])
    assert_rounded_once(residual, total)
    assert_rounded_once(normalised, rmsnorm64(total, weight))
    assert_rounded_once(transposed, rmsnorm64(x.transpose(0, 1), None))


def test_a_needed_gradient_with_out_is_an_error_when_compiled():
    compiled = torch.compile(rmsnorm, backend="aot_eager")
    with torch.enable_grad(), pytest.raises(RuntimeError, match="computes no gradient"):
        compiled(random(2, 8).requires_grad_(), None, out=random(2, 8))


def test_repeated_blocks_share_their_graph_between_blocks_calls_and_lengths():
    stock, model, recorder = LTX.build(), LTX.build(), Recorder()
    report = patch(model)
    model.compile_repeated_blocks(fullgraph=True, backend=recorder)

    def graphs_after(frames):
        expected = LTX.run(stock, frames=frames)
        assert relative_error(LTX.run(model, frames=frames), expected) < 1e-4
        return len(recorder.kernel_calls_by_graph)

    assert graphs_after(frames=2) == graphs_after(frames=2) == 1
    # The second length makes torch compile for dynamic shapes, as it does for stock blocks.
    assert graphs_after(frames=3) == graphs_after(frames=4)
    assert set(recorder.kernel_calls_by_graph) == {6}
    assert list(report.traced) == ["kernel"]


@pytest.mark.wgmma
def test_sizes_on_either_side_of_our_thresholds_need_no_more_graphs_than_stock(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_M", 20)
    monkeypatch.setattr(thresholds, "MIN_MACS", 50 * 64 * 64)
    monkeypatch.setattr(thresholds, "MIN_QUERIES", 16)
    graphs, results = [], []
    for is_patched in (False, True):
        torch.compiler.reset()
        block, recorder = BasicTransformerBlock(64, 1, 64, cross_attention_dim=16), Recorder()
        block, draw = randomised(block).bfloat16(), drawing(torch.bfloat16)
        if is_patched:
            patch(block)
        block.compile(fullgraph=True, dynamic=True, backend=recorder)
        sizes = [(1, 24), (1, 6), (2, 24), (4, 24), (4, 6), (2, 3)]
        outputs = [block(draw(n, s, 64), None, draw(n, 5, 16)).flatten() for n, s in sizes]
        results.append(torch.cat(outputs))
        graphs.append(recorder.kernel_calls_by_graph)
    assert len(graphs[1]) == len(graphs[0]) == 2
    assert min(graphs[1]) > 10
    assert relative_error(*results) < 0.02


@pytest.mark.gpu
def test_inductor_compiles_a_patched_block_at_256_and_then_1024_tokens():
    stock, model = LTX.build(), LTX.build()
    report = patch(model)
    model.transformer_blocks[1].compile(fullgraph=True, dynamic=True)
    for frames in (16, 64):
        expected = LTX.run(stock, frames=frames)
        assert relative_error(LTX.run(model, frames=frames), expected) < 1e-4
    assert list(report.traced) == ["kernel"]


def test_a_compiled_model_follows_patch_and_unpatch():
    model, recorder = torch.nn.Sequential(torch.nn.GroupNorm(1, 16)).to(DEVICE), Recorder()
    compiled = torch.compile(model, fullgraph=True, backend=recorder)
    x = random(4, 16, 3, dtype=torch.float32)
    for change in (patch, unpatch, patch):
        change(compiled)
        torch.testing.assert_close(compiled(x), torch.nn.functional.group_norm(x, 1))
    assert recorder.kernel_calls_by_graph == [1, 0]


def test_lone_norms_and_activations_are_left_for_the_compiler_to_fuse():
    layers = RMSNorm(16, 1e-6), torch.nn.LayerNorm(16), torch.nn.SiLU()
    model, recorder = torch.nn.Sequential(*layers).to(DEVICE), Recorder()
    x = random(4, 16, dtype=torch.float32)
    expected = model(x)
    patch(model)
    assert torch.equal(torch.compile(model, fullgraph=True, backend=recorder)(x), expected)
    assert recorder.kernel_calls_by_graph == [0]


def test_compiled_training_runs_our_kernels():
    stock, model = (randomised(GELU(16, 16)) for _ in range(2))
    report = patch(model)
    x = random(4, 16, dtype=torch.float32)
    with torch.enable_grad():
        torch.compile(model, fullgraph=True, backend="aot_eager")(x).sum().backward()
        stock(x).sum().backward()
    torch.testing.assert_close(model.proj.weight.grad, stock.proj.weight.grad)
    assert list(report.traced) == ["kernel"]
    assert "1 x kernel" in str(report)
