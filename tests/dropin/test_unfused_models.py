"""The built-in models that have no fused blocks, under `patch` and then torch.compile."""

import dataclasses

import pytest
import torch

from accuracy import relative_error
from ltx_kernels import patch
from ltx_kernels.verify import peers
from ltx_kernels.verify.built_in import BUILT_IN
from ltx_kernels.verify.comparison import ALLOWED_ERROR_RATIO
from ltx_kernels.verify.inputs import Size
from ltx_kernels.verify.loading import load
from ltx_kernels.verify.reference import run_in_fp32
from target import DEVICE
from tiny_configs import TINY


def run_compiled(subject):
    """Returns the result, and for each graph the names of the operators that it calls."""
    graphs = []

    def backend(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph.forward

    torch.compiler.reset()
    regions = peers.regions_of(subject)
    assert subject.model not in regions
    for region in regions:
        region.compile(backend=backend, dynamic=False, fullgraph=True)
    return subject.run(), graphs


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
@pytest.mark.parametrize("name", ["cosmos", "kandinsky5", "lumina2"])
@pytest.mark.sampled(3)
def test_patched_blocks_compile_to_as_few_graphs_as_stock(name, monkeypatch):
    full = BUILT_IN[name]
    config = full.config | TINY[full.class_name]
    tiny = dataclasses.replace(full, config=config, size=Size(2, 8, 8, 6))
    monkeypatch.setitem(BUILT_IN, name, tiny)
    subject = load(name, DEVICE)
    reference, patched = run_in_fp32(subject), subject.clone()
    stock, stock_graphs = run_compiled(subject)
    patch(patched.model)
    ours, graphs = run_compiled(patched)
    assert len(graphs) <= len(stock_graphs)
    for graph in graphs:
        assert any(x.startswith("ltx_kernels.linear") for x in graph)
        assert any(x.startswith("ltx_kernels.attention") for x in graph)
    assert relative_error(ours, reference) <= ALLOWED_ERROR_RATIO * relative_error(stock, reference)
