"""The gradients of silu, gelu, geglu and swiglu."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autograd_checks import (
    assert_right_gradients,
    assert_right_higher_orders,
    gradients_of,
    saved_by,
)
from ltx_kernels import geglu, gelu, silu, swiglu
from reference import DTYPES, random
from target import DEVICE
from test_activation import GATED, OPERATORS, PLAIN, exact
from test_properties import draw_view, seeded, shapes

# A slope is a sum that passes through zero, of terms that are good to 4e-6 and below 1.
ATOL = 5e-5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", PLAIN)
def test_the_slope_from_the_tail_to_the_largest_numbers(kind, dtype):
    def slope(function, x):
        return gradients_of(function, [x], [0], [torch.ones_like(x)])[0]

    x = torch.linspace(-9, -2, 256, device=DEVICE).to(dtype)
    limits = torch.finfo(dtype)
    torch.testing.assert_close(
        slope(PLAIN[kind], x).double(),
        slope(lambda x: exact(kind, x), x.double()),
        rtol=limits.eps / 2 + 4e-5,
        atol=limits.smallest_normal * limits.eps,
    )
    ends = torch.tensor([-limits.max, -300, 0, 300, limits.max, torch.nan], device=DEVICE).to(dtype)
    slopes = slope(PLAIN[kind], ends)
    assert slopes[:5].tolist() == [0, 0, 0.5, 1, 1]
    assert slopes[5].isnan()


@settings(seeded, max_examples=100)
@given(st.data(), shapes, st.sampled_from(DTYPES), st.sampled_from(list(PLAIN)))
def test_any_form_on_any_layout(data, shape, dtype, kind):
    def view(*shape):
        return draw_view(data.draw, shape, dtype, may_broadcast=True)

    def check(ours, reference, inputs, wanted):
        assert_right_gradients(ours, reference, inputs, wanted, [view(*shape)], ATOL)

    form = data.draw(st.sampled_from(["plain", "first", "second", [0], [1], [0, 1]]))
    if form == "plain":
        check(PLAIN[kind], lambda x: exact(kind, x), [view(*shape)], [0])
    elif isinstance(form, str):
        check(
            lambda x: GATED[kind](x, gate_half=form),
            lambda x: exact(kind, *x.chunk(2, -1)[:: 1 if form == "first" else -1]),
            [view(*shape[:-1], 2 * shape[-1])],
            [0],
        )
    else:
        check(
            lambda gate, value: GATED[kind](gate, value=value),
            lambda gate, value: exact(kind, gate, value),
            [view(*shape), view(*shape)],
            form,
        )


@pytest.mark.parametrize("shape", [(2, 16, 3, 3), (2, 0, 3, 3)])
def test_a_sum_of_channels_last_images(shape):
    x = random(*shape).contiguous(memory_format=torch.channels_last)
    ones = x.new_ones(()).expand(shape)
    assert_right_gradients(silu, lambda x: exact("silu", x), [x], [0], [ones], ATOL)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x = torch.empty(90_000, 24_576, dtype=torch.bfloat16, device=DEVICE).normal_()
    incoming = x[:, :12_288]
    (whole,) = gradients_of(swiglu, [x], [0], [incoming])
    assert torch.equal(whole[-2:], gradients_of(swiglu, [x[-2:]], [0], [incoming[-2:]])[0])


def test_only_needed_inputs_are_saved():
    gate, value = random(2, 8), random(2, 8).requires_grad_()
    assert saved_by(lambda: swiglu(gate, value=value)) == {gate.data_ptr()}
    assert saved_by(lambda: geglu(value)) == {value.data_ptr()}


def test_second_derivatives_and_batches():
    x, value = random(2, 2, 8, dtype=torch.float32)
    exact = torch.nn.functional
    assert_right_higher_orders(gelu, exact.gelu, x)
    assert_right_higher_orders(
        lambda x, value: swiglu(x, value=value), lambda x, value: exact.silu(x) * value, x, value
    )
    assert_right_higher_orders(
        lambda x: geglu(x, gate_half="second"),
        lambda x: x[:, :4] * exact.gelu(x[:, 4:], approximate="tanh"),
        x,
    )


def test_an_incoming_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="grad_output has shape"):
        OPERATORS.packed_activation_backward(random(2, 8), random(2, 8), False, 0)


@pytest.mark.parametrize("name", ["activation", "gated_activation", "packed_activation"])
def test_opcheck(name):
    x, is_packed = random(2, 3, 4, 16).transpose(1, 2), name.startswith("packed")
    arguments = (random(2, 4, 3, 8 if is_packed else 16), x, is_packed or random(*x.shape), 1)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(getattr(OPERATORS, f"{name}_backward"), arguments, test_utils=checks)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_gradients_are_the_same(backend):
    def chain(x, value):
        return gelu(swiglu(geglu(x, gate_half="second"), value=value))

    torch.compiler.reset()
    compiled = torch.compile(chain, fullgraph=True, backend=backend, dynamic=True)
    arguments = ([random(3, 32), random(3, 16)], [0, 1], [random(3, 16)])
    assert all(
        map(torch.equal, gradients_of(compiled, *arguments), gradients_of(chain, *arguments))
    )
