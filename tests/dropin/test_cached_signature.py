"""An attention module calls a processor as in stock, without asking its signature on every call."""

import functools
import inspect

import pytest
import torch
from diffusers.models import attention_processor
from diffusers.models.transformers.transformer_flux import FluxAttention

from families.family import drawing, randomised
from ltx_kernels import patch

MODULES = {
    "Attention": lambda: attention_processor.Attention(8),
    "FluxAttention": lambda: FluxAttention(8),
}


class Scaling:
    def __call__(self, attn, hidden_states, *_args, scale=1, **_kwargs):
        return scale * hidden_states


class Shifting:
    def __call__(self, attn, hidden_states, *_args, shift=0, **_kwargs):
        return shift + hidden_states


class Decorated:
    __call__ = functools.wraps(Scaling.__call__)(lambda *x, **y: Scaling.__call__(*x, **y))


@pytest.mark.parametrize("name", MODULES)
def test_each_processor_gets_the_keywords_that_it_names(name):
    attn, x = randomised(MODULES[name]()), drawing()(1, 2, 8)
    patch(attn)
    for processor, expected in 2 * [(Scaling, 2 * x), (Shifting, 3 + x), (Decorated, 2 * x)]:
        attn.set_processor(processor())
        assert torch.equal(attn(x, scale=2, shift=3), expected)


@pytest.mark.parametrize("name", MODULES)
def test_the_signature_is_asked_once(name, monkeypatch):
    attn, x, asked = randomised(MODULES[name]()), drawing()(1, 2, 8), []
    attn.set_processor(Scaling())
    patch(attn)
    attn(x)
    monkeypatch.setattr(inspect, "signature", asked.append)
    assert torch.equal(attn(x, scale=2), 2 * x)
    assert not asked


def test_a_processor_that_is_reloaded_in_place_gets_its_new_keyword():
    class Edited:
        def __call__(self, attn, hidden_states, *_args, scale=1, **_kwargs):
            return scale * hidden_states

    attn, x = randomised(MODULES["Attention"]()), drawing()(1, 2, 8)
    attn.set_processor(Edited())
    patch(attn)
    attn(x, scale=2)
    Edited.__call__.__code__ = Shifting.__call__.__code__
    assert torch.equal(attn(x, shift=3), 3 + x)
