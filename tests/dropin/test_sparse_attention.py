"""`attention` with a block mask, and `choose_blocks`."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import cbook, image

from accuracy import relative_error
from benchmarks.heads import dropped_mass, for_each_score, like_video
from ltx_kernels import attention, choose_blocks
from reference import random
from target import DEVICE, IS_WHOLE
from test_attention import HALVES, assert_as_exact, attention64, operands
from test_int8_attention import MAX_ERROR, assert_close
from test_properties import draw_view, seeded
from test_trained_models import download

pytestmark = pytest.mark.wgmma


def assert_right(heads, mask, blocks, precision):
    """Within the bound of the dense kernel."""
    output, lse = attention(*heads, mask, attention=precision, block_mask=blocks, return_lse=True)
    queries, keys = (x.shape[1] for x in heads[:2])
    whole = blocks.expand(*blocks.shape[:-2], math.ceil(queries / 128), -1)
    kept = for_each_score(whole, torch.arange(queries, device=DEVICE), keys)
    exact, exact_lse, size = attention64(*heads, kept if mask is None else kept & mask)
    if precision == "int8":
        return assert_close(output, lse, exact, exact_lse)
    return assert_as_exact(output, lse, exact, exact_lse, size)


@pytest.mark.parametrize("precision", ["16bit", "int8"])
@settings(seeded, max_examples=10)
@given(
    st.data(),
    st.tuples(st.integers(1, 2), st.sampled_from([3, 130]), st.integers(1, 520)),
    st.sampled_from(HALVES),
    st.booleans(),
)
def test_any_block_mask(precision, data, sizes, dtype, has_mask):
    (batch, queries, keys), heads = sizes, 3 - sizes[0]
    rows, columns = math.ceil(queries / 128), math.ceil(keys / 128)
    leading = data.draw(st.sampled_from([(1,), (rows,), (batch, 1, rows), (batch, heads, rows)]))
    blocks = draw_view(data.draw, (*leading, columns), torch.float32) > 0
    mask = torch.arange(keys, device=DEVICE) % 300 > 150 if has_mask else None
    assert_right(operands(batch, queries, keys, heads, 128, dtype), mask, blocks, precision)


@pytest.mark.parametrize("precision", ["16bit", "int8"])
@pytest.mark.parametrize("kept", [[], [0], [33, 34], [31, 32, 66]], ids=str)
def test_long_gaps_between_blocks(precision, kept):
    blocks = torch.zeros(1, 67, dtype=torch.bool, device=DEVICE)
    blocks[0, kept] = True
    assert_right(operands(1, 2, 66 * 128 + 5, 1, 128), None, blocks, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16bit", "int8"])
def test_more_rows_of_blocks_than_multiprocessors(precision):
    blocks = torch.rand(2, 3, 33, 65, device=DEVICE) < 0.3
    assert_right(operands(2, 4200, 8200, 3, 128), None, blocks, precision)


@pytest.mark.parametrize("sparsity", [0.02, 0.2])
def test_video_like_attention_loses_about_the_mass_that_is_allowed(sparsity):
    query, key, _ = like_video((6, 16, 17), 2, DEVICE)
    blocks = choose_blocks(query, key, sparsity)
    assert blocks.shape == (1, 2, 13, 13)
    assert blocks.diagonal(dim1=-2, dim2=-1).all()
    assert 0.4 * sparsity < dropped_mass(query, key, blocks) < 1.1 * sparsity


def test_even_attention_keeps_nearly_every_block():
    query, key, _ = operands(1, 130, 1280, 1, 128)
    assert choose_blocks(query, key, 0.05).all()
    assert choose_blocks(query, key, 0.15).sum(-1).flatten().tolist() == [9, 9]


def test_the_ends_stay_dense_and_masked_keys_have_no_mass():
    query, key, _ = like_video((8, 9, 10), 1, DEVICE)
    assert not choose_blocks(query, key, 0.5)[..., 0, :].all()
    blocks = choose_blocks(query, key, 0.5, dense_tokens=81)[0, 0]
    for whole in (blocks[[0, 4, 5]], blocks[:, [0, 4, 5]]):
        assert whole.all()
    assert not blocks.all()
    query, key, _ = operands(1, 100, 400, 1, 128)
    mask = torch.arange(400, device=DEVICE) // 128 != 2
    assert choose_blocks(query, key, 0.001, mask).flatten().tolist() == [True, True, False, True]


def test_no_sparsity_or_a_nan_keeps_every_block():
    query, key, _ = like_video((4, 10, 10), 1, DEVICE)
    assert choose_blocks(query, key, torch.zeros((), device=DEVICE)).all()
    key[0, 200] = math.nan
    assert choose_blocks(query, key, 0.5).all()


@pytest.mark.parametrize("size", [1000.0, 7000.0, 17408.0, 60000.0])
def test_a_block_with_huge_scores_is_kept(size):
    query = torch.full((1, 128, 1, 128), size, dtype=torch.float16, device=DEVICE)
    key = query.new_zeros(1, 384, 1, 128)
    key[0, 300] = size
    assert choose_blocks(query, key, 0.1)[0, 0, 0, 2]


def test_both_compile_to_one_graph():
    def sparse(query, key, value):
        blocks = choose_blocks(query, key, 0.3, layout="bhsd")
        return attention(query, key, value, layout="bhsd", attention="int8", block_mask=blocks)

    heads = [x.transpose(1, 2) for x in like_video((3, 9, 10), 1, DEVICE)]
    compiled = torch.compile(sparse, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*heads), sparse(*heads))


def test_they_name_a_bad_argument():
    heads = operands(1, 2, 130, 1, 128)
    for blocks, message in [
        (random(1, 1) > 0, r"block_mask has shape \[1, 1\].*\[1, 1, 1, 2\]"),
        (random(1, 2), "block_mask must be bool"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(*heads, block_mask=blocks)
    with pytest.raises(ValueError, match="block_mask needs heads of 128"):
        attention(*operands(1, 2, 5, 1, 64), block_mask=random(1, 1) > 0)
    for sparsity in (-0.1, 1, math.nan, True, random(2)):
        with pytest.raises(ValueError, match="sparsity"):
            choose_blocks(*heads[:2], sparsity)
    with pytest.raises(ValueError, match="dense_tokens must be at least 0"):
        choose_blocks(*heads[:2], 0.1, dense_tokens=-1)
    with pytest.raises(ValueError, match="at most 1048576 keys"):
        choose_blocks(heads[0], heads[0][:, :1].expand(1, 2**20 + 1, 1, 128), 0.1)


def _recorded_attention(monkeypatch):
    """The heads of DINOv2's layers on a photograph, padded from 64 channels to 128."""
    model = transformers.Dinov2Model.from_pretrained(download("facebook/dinov2-small"))
    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = (photograph.permute(2, 0, 1)[None] / 255 - 0.45) / 0.225
    side, recorded, stock = 14 * (56 if IS_WHOLE else 32), [], F.scaled_dot_product_attention

    def record(*heads, **options):
        some = (x.transpose(1, 2)[:, :, :: 3 if IS_WHOLE else 6] for x in heads)
        recorded.append([F.pad(x, (0, 64)).to(DEVICE, torch.bfloat16) for x in some])
        return stock(*heads, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    model(F.interpolate(pixels, (side, side), mode="bilinear"))
    return recorded[:: 2 if IS_WHOLE else 8]


@pytest.mark.trained
def test_on_the_attention_of_a_trained_model(monkeypatch):
    """With whole models, `pytest -s` prints the figures of docs/attention.md."""
    for query, key, value in _recorded_attention(monkeypatch):
        exact = attention64(query, key, value, scale=1 / 8)[0]
        error = relative_error(attention(query, key, value, scale=1 / 8, attention="int8"), exact)
        print(f"\nint8: error {error:.1%}", end="")
        assert error < MAX_ERROR
        for sparsity in (0.02, 0.1):
            blocks = choose_blocks(query, key, sparsity, scale=1 / 8)
            dropped = dropped_mass(query, key, blocks, scale=1 / 8)
            kept = for_each_score(blocks, torch.arange(key.shape[1], device=DEVICE), key.shape[1])
            error = relative_error(attention64(query, key, value, kept, 1 / 8)[0], exact)
            share = blocks.float().mean()
            print(
                f"; {sparsity}: kept {share:.0%}, dropped {dropped:.1%}, error {error:.1%}", end=""
            )
            assert dropped < 1.2 * sparsity
        assert not blocks.all()
