"""The kernel of Sana's linear attention, alone and in a model."""

import pytest
import torch

from accuracy import relative_error
from families import FAMILIES
from launches import launched_kernels
from ltx_kernels import patch
from ltx_kernels._operators.linear_attention import linear_attention
from target import DEVICE


@pytest.mark.parametrize(
    ("dtype", "queries", "keys"),
    [(torch.bfloat16, 1, 1), (torch.float16, 33, 7), (torch.bfloat16, 261, 290)],
)
def test_it_agrees_with_float64(dtype, queries, keys):
    query = torch.randn(2, queries, 2, 32).to(DEVICE, dtype)
    query[1, 0] = -1  # With no positive channel, the result is zero and not NaN.
    key, value = torch.randn(2, keys, 2, 2, 32).to(DEVICE, dtype).unbind(2)
    scores = torch.einsum("bqhc,bkhc->bqhk", query.double().relu(), key.double().relu())
    sums = torch.einsum("bqhk,bkhc->bqhc", scores, value.double())
    expected = sums / (scores.sum(-1, keepdim=True) + 1e-15)
    actual = linear_attention(query, key, value, 1e-15).double()
    torch.testing.assert_close(actual, expected, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-5)


def test_other_heads_are_refused():
    heads = torch.zeros(1, 4, 2, 16, device=DEVICE, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="linear attention takes"):
        linear_attention(heads, heads, heads, 0.0)


def test_sana_runs_it_with_heads_of_32():
    sana = FAMILIES["sana"]
    family = sana.variant(sana.make_inputs, num_attention_heads=2, attention_head_dim=32)
    reference, model = family.run(family.build()), family.build(torch.bfloat16)
    stock = family.run(model, torch.bfloat16)
    patch(model)
    ours, names = launched_kernels(lambda: family.run(model, torch.bfloat16))
    assert any("linear_attention_kernel" in name for name in names)
    assert relative_error(ours, reference) <= 1.1 * relative_error(stock, reference)
