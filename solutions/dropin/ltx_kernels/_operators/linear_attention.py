"""Sana's linear attention. It has no gradient, and only our forward for Sana calls it."""

import torch
from torch import Tensor

from .devices import check_devices
from .library import operators

HEAD_SIZE = 32
#: Takes a query, a key and a value of `[B, S, H, HEAD_SIZE]`, and what the denominator gets added.
linear_attention = operators.linear_attention.default


def _fake_linear_attention(query: Tensor, *others: object) -> Tensor:
    check_devices(query, *others)
    return query.new_empty(query.shape)


torch.library.register_fake(linear_attention, _fake_linear_attention)
