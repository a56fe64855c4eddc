"""The gradients of apply_rope, qk_norm_rope and joint_qk_norm_rope."""

from random import Random

import pytest
import torch

from autograd_checks import (
    assert_right_gradients,
    assert_right_higher_orders,
    gradients_of,
    saved_by,
)
from ltx_kernels import QKStream, apply_rope, joint_qk_norm_rope, qk_norm_rope
from reference import DTYPES, random
from target import DEVICE
from test_qk_norm_rope import norm64
from test_rope import OPERATORS, as_complex, doubled, random_angles, table_of

ATOL = 4e-5  # For fp32 sums of some dozen terms that are below 16 and may cancel.


def rotate64(x, cos, sin, pairing="adjacent", first_token=0):
    """Rotates `[B, S, H, d]` by an entry for each channel, as diffusers does."""
    tokens, _, width = cos.shape[-3:]
    part = x[:, first_token : first_token + tokens, :, :width]
    if pairing == "halves":
        partners = torch.cat((-part[..., width // 2 :], part[..., : width // 2]), -1)
    else:
        partners = torch.stack((-part[..., 1::2], part[..., ::2]), -1).flatten(-2)
    result = x.clone()
    result[:, first_token : first_token + tokens, :, :width] = part * cos + partners * sin
    return result


class RandomCall:
    """Queries, perhaps keys, their incoming gradients and a table, in a layout drawn by `seed`."""

    def __init__(self, seed):
        self.pick = pick = Random(seed).choice
        torch.manual_seed(seed)
        self.dtype, self.is_aligned = pick(DTYPES), pick([True, True, False])
        self.sequence_dim, pairing = pick([1, 1, 2]), pick(["adjacent", "halves"])
        batch, tokens, self.size = pick([1, 2]), pick([2, 5]), pick([6, 16, 48, 64])
        heads, per_head = pick([1, 2, 5]), pick([False, False, True])
        self.heads = [heads, pick([None, *[heads if per_head else pick([1, 3])] * 3])]
        self.inputs, self.incoming = (
            [h and self.arranged(self.view(batch, tokens, h, self.size)) for h in self.heads]
            for _ in range(2)
        )

        first, width = pick([0, 1]), pick([self.size, self.size, 4 if self.size == 6 else 8])
        shape = (pick([1, batch]), tokens - 1, heads if per_head else 1)
        form = pick(["pair", "complex", "channel"])
        # Unrelated entries, so that a table's two halves differ.
        table = random(2, *shape, width if form == "channel" else width // 2, dtype=torch.float32)
        table = table.clamp(-1, 1).to(pick([self.dtype, torch.float32]))
        self.entries = table.double()
        if form != "channel":
            twice = [self.entries] * 2
            self.entries = torch.stack(twice, -2 if pairing == "halves" else -1).flatten(-2)
        table = [self.arranged(part) for part in table]
        self.options = {
            "table": torch.complex(*(x.float() for x in table)) if form == "complex" else table,
            "pairing": pairing,
            "first_token": first,
            "rotary_dim": width,
        }

    def view(self, *shape, dtype=None):
        start, step = self.pick([(0, 1), (8, 1)] if self.is_aligned else [(0, 1), (1, 1), (0, 2)])
        whole = random(*shape[:-1], start + shape[-1] * step, dtype=dtype or self.dtype)
        return whole[..., start::step]

    def arranged(self, x):
        return x.transpose(1, self.sequence_dim)

    def rotate(self, x):
        return rotate64(x, *self.entries, self.options["pairing"], self.options["first_token"])

    def check(self, ours, exact_side, weights=()):
        """Of a random subset of the gradients, perhaps with one result unused."""
        inputs, incoming = [*self.inputs, *weights], list(self.incoming)
        given = [position for position, x in enumerate(inputs) if x is not None]
        wanted = [x for x in given if self.pick([True, True, False])] or given
        if len({x % 2 for x in wanted}) == 2 and self.pick([True, False, False]):
            incoming[self.pick([0, 1])] = None

        def exact(*inputs):
            return tuple(
                x if x is None else self.arranged(exact_side(self.arranged(x), *inputs[2 + i :: 2]))
                for i, x in enumerate(inputs[:2])
            )

        assert_right_gradients(ours, exact, inputs, wanted, incoming, ATOL)


@pytest.mark.parametrize("seed", range(40))
def test_random_rotations(seed):
    call = RandomCall(seed)
    options = call.options | {"sequence_dim": call.sequence_dim}
    call.check(lambda q, k: apply_rope(q, k, **options), call.rotate)


@pytest.mark.parametrize("seed", range(80))
def test_random_norms(seed):
    call = RandomCall(seed)
    across, rotates = call.pick([False, True]), call.pick([True, True, True, False])
    dtype = call.pick([call.dtype, torch.float32])
    weights = [
        heads and call.pick([None, *[call.view(call.size * heads**across, dtype=dtype)] * 4])
        for heads in call.heads
    ]
    options = (call.options if rotates else {}) | {"sequence_dim": call.sequence_dim}

    def exact(x, weight):
        normalised = norm64(x, weight, across, 0.25)
        return call.rotate(normalised) if rotates else normalised

    call.check(
        lambda *inputs: qk_norm_rope(*inputs, eps=0.25, across_heads=across, **options),
        exact,
        weights,
    )


@pytest.mark.parametrize(
    ("tokens", "heads", "across"),
    [
        (2, 40, True),  # Wan 14B, whose threads take two heads.
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [(4608, 24, False), (3000, 12, True), (3000, 40, True)]
        ),
    ],
)
def test_real_widths(tokens, heads, across):
    table = doubled(random_angles(1, tokens, 1, 64))
    q, k, *incoming = random(4, 1, tokens, heads, 128)
    assert_right_gradients(
        lambda *inputs: qk_norm_rope(*inputs, table, across_heads=across),
        lambda q, k, v, w: tuple(rotate64(norm64(*x, across), *table) for x in ((q, v), (k, w))),
        [q, k, *random(2, 128 * heads**across)],
        range(4),
        incoming,
        ATOL * tokens**0.5,
    )


def test_flat_queries_and_an_expanded_gradient():
    table = doubled(random_angles(2, 3, 24))
    assert_right_gradients(
        lambda q, w: qk_norm_rope(q, None, w, None, table)[0],
        lambda q, w: rotate64(norm64(q, w)[:, :, None], *(x[:, :, None] for x in table))[:, :, 0],
        [random(2, 3, 48), random(48)],
        [0, 1],
        [random(1).expand(2, 3, 48)],
        ATOL,
    )


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)])
def test_empty_tensors_give_the_weights_zeros(shape):
    inputs = [*random(2, *shape), *random(2, 8)]
    gradients = gradients_of(qk_norm_rope, inputs, range(4), inputs[:2])
    assert [x.shape for x in gradients] == [x.shape for x in inputs]
    assert not any(x.any() for x in gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("across", [False, True])
def test_offsets_past_two_to_the_31(across):
    def gradients(q, k, incoming):
        def function(q, k):
            return qk_norm_rope(q, k, None, None, across_heads=across)

        return gradients_of(function, [q, k], [0, 1], [incoming, incoming])

    packed = torch.empty(1, 240_000, 3, 24, 128, dtype=torch.bfloat16, device=DEVICE).normal_()
    last = [x[:, -3:] for x in gradients(*packed.unbind(2))]
    assert all(map(torch.equal, last, gradients(*packed[:, -3:].unbind(2))))


def two_streams(tokens=5):
    """Packed q and k of the text and of the image, their four weights, and the image's table."""
    text, image = random(2, 3, 3, 2, 16).unbind(2), random(2, tokens, 3, 2, 16).unbind(2)
    inputs = [*text[:2], *random(2, 16), *image[:2], *random(2, 16)]
    return inputs, doubled(random_angles(tokens, 8))


def joint(table):
    return lambda *x: joint_qk_norm_rope(QKStream(*x[:4], eps=0.5), QKStream(*x[4:], table))


@pytest.mark.parametrize("wanted", [range(8), [0, 1, 4, 5], [5], [2, 4]])
def test_a_join_has_the_results_and_the_gradients_of_a_cat(wanted):
    inputs, table = two_streams()

    def with_cat(*x):
        parts = qk_norm_rope(*x[:4], eps=0.5), qk_norm_rope(*x[4:], table)
        return tuple(torch.cat(pair, 1) for pair in zip(*parts, strict=True))

    incoming = random(2, 2, 2, 8, 16).transpose(2, 3)  # As attention's backward pass leaves them.
    ours, expected = (
        (*function(*inputs), *gradients_of(function, inputs, wanted, incoming))
        for function in (joint(table), with_cat)
    )
    assert all(map(torch.equal, ours, expected))


def test_streams_that_cannot_be_joined_are_refused():
    inputs, table = two_streams()
    inputs[5] = inputs[5][:, :, :1]
    with pytest.raises(ValueError, match=r"the key of each stream .* only S may differ"):
        joint(table)(*inputs)


def test_nothing_but_arguments_is_saved():
    (q, k, *weights), table = two_streams()[0][4:], doubled(random_angles(5, 8))
    q = q.detach().requires_grad_()
    assert saved_by(apply_rope, q, k, table) == {x.data_ptr() for x in table}
    everything = {x.data_ptr() for x in (q, k, *weights, *table)}
    assert saved_by(qk_norm_rope, q, k, *weights, table) == everything


@pytest.mark.parametrize("kind", [table_of, as_complex])
def test_a_table_that_requires_a_gradient_is_an_error(kind):
    inputs, _ = two_streams()
    with torch.enable_grad():
        table = kind(random_angles(5, 8).requires_grad_())
        for call in (
            lambda: apply_rope(inputs[4], None, table),
            lambda: qk_norm_rope(*inputs[4:], table),
            lambda: joint(table)(*inputs),
        ):
            with pytest.raises(RuntimeError, match="no gradient for a rotary table"):
                call()


def test_opcheck():
    q, k = random(2, 3, 6, 16).transpose(1, 2), random(2, 6, 2, 16)
    table, options = table_of(random_angles(4, 4)), (True, 1, 8, 1)
    norm = (q, k, random(16), random(32)[::2], *table, 1e-6, False, *options)
    stream = (q, k, random(16), None, None, None)
    calls = {
        "apply_rope_backward": (q, *table, *options),
        "apply_rope_qk_backward": (q, k, *table, *options),
        "qk_norm_rope_backward": (q.contiguous(), k, *norm, True, False, False, True),
        "joint_qk_norm_rope": (*stream, *stream, 1e-6, 1e-6, False),
    }
    checks = ("test_schema", "test_faketensor")
    for name, arguments in calls.items():
        torch.library.opcheck(getattr(OPERATORS, name), arguments, test_utils=checks)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_gradients_are_the_same(backend):
    inputs, table = two_streams()
    first = {"table": table, "first_token": 0}

    def chain(*inputs):
        q, k = qk_norm_rope(*joint(table)(*inputs), None, None, across_heads=True, **first)
        return apply_rope(qk_norm_rope(q, None, None, None)[0], k, **first)

    torch.compiler.reset()
    compiled = torch.compile(chain, fullgraph=True, backend=backend, dynamic=True)
    arguments = (inputs, range(8), random(2, 2, 8, 2, 16))
    assert all(
        map(torch.equal, gradients_of(compiled, *arguments), gradients_of(chain, *arguments))
    )


@pytest.mark.parametrize("shape", [(2, 3, 2, 8), (2, 3, 16)], ids=["heads", "cut by the table"])
def test_second_derivatives_and_batches(shape):
    query, weight = random(*shape, dtype=torch.float32), random(shape[-1], dtype=torch.float32)
    entries = random(2, 2, 3, 2, 8, dtype=torch.float32)
    table = tuple(entries if len(shape) == 4 else entries.transpose(2, 3))

    def exact(x, weight):
        normed = torch.nn.functional.rms_norm(x, shape[-1:], weight, 1e-6)
        return rotate64(normed.view(2, 3, 2, 8), *entries.double()).view(shape)

    assert_right_higher_orders(
        lambda x, weight: qk_norm_rope(x, None, weight, None, table)[0], exact, query, weight
    )
