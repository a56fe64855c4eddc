"""Tells torch's FlopCounterMode what our matmuls cost. It counts no other kind of operator."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from .library import operators

Shape = Sequence[int]


def _of_linear(place_of_up: int) -> Callable[..., int]:
    """For an operator that has a LoRA's `up` at this place among its arguments."""

    def flops(*shapes: Shape, **_kwargs: Any) -> int:
        input, weight, up = shapes[0], shapes[1], shapes[place_of_up] or (0,)
        return 2 * math.prod(input[:-1]) * (math.prod(weight) + math.prod(up))

    return flops


def _of_attention(query: Shape, key: Shape, *_args: Any, **_kwargs: Any) -> int:
    """Two matmuls, Q @ K.T and P @ V, of the same size."""
    return 2 * 2 * math.prod(query) * key[1]


def _of_linear_attention(query: Shape, key: Shape, *_args: Any, **_kwargs: Any) -> int:
    """Two matmuls, each with one more column for the denominator."""
    return 2 * (math.prod(query) + math.prod(key)) * (key[-1] + 1)


def _of_convolution(_input: Shape, weight: Shape, *others: Any, **_kwargs: Any) -> int:
    """As torch counts it, with the taps that upsampling or a missing frame saves."""
    out: Shape = others[-2]
    return 2 * math.prod(out) * math.prod(weight[1:])


register_flop_formula(operators.convolution_out)(_of_convolution)
register_flop_formula([operators.linear, operators.linear_out])(_of_linear(9))
register_flop_formula(operators.scaled_linear_out)(_of_linear(10))
register_flop_formula(operators.linear_attention)(_of_linear_attention)
register_flop_formula(operators.attention)(_of_attention)
