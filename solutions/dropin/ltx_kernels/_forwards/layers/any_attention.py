"""Our forward for an attention module whose code we do not know, or may not skip.

The stock forward runs, and its calls of `scaled_dot_product_attention` go to our kernel.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _get_tracing_state, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from .. import thresholds
from ..attention_choice import choice_of
from ..dispatch import is_training, stock_forward
from ..interception import unsupported_context_reason
from ..replacement import Recognised
from ..usage import ATTENTION, ATTENTION_CALLS, USAGE, count, count_call
from .fused.backends import OUR_BACKEND, chosen_backend
from .fused.cached_signature import with_cached_signature
from .fused.sdpa import CHOSEN, is_default_in_torch
from .fused.sdpa_mode import SdpaMode

_FUNCTIONS = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_UNSEEN = "it does not call scaled_dot_product_attention"


def is_attention(module: nn.Module) -> bool:
    """A name counts only for the innermost module that has one. A block would gain nothing."""
    forward = inspect.unwrap(type(module).forward)
    if forward is nn.Module.forward or type(module).__module__.startswith("torch."):
        return False
    if hasattr(module, "processor") or _FUNCTIONS & set(_names_used_by(forward)):
        return True
    name = type(module).__name__
    return ("Attention" in name or "Attn" in name) and not any(
        each is not module and is_attention(each) for each in module.modules()
    )


def is_attention_block(module: nn.Module) -> bool:
    """Whether one of its own children is attention, as in a transformer block."""
    return any(map(is_attention, module.children()))


def _names_used_by(function: Any) -> tuple[str, ...]:
    return function.__code__.co_names if inspect.isfunction(function) else ()


def _attention(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = stock_forward(module)
    if USAGE not in module.__dict__:
        return stock(module, *args, **kwargs)
    processor = module.processor if "processor" in module.__dict__ else None
    backend, signature = chosen_backend(processor), None
    # The mode slows every call of torch, so it is left out where it was seen to gain nothing.
    if not is_dynamo_compiling() and _get_tracing_state() is None:
        stock = with_cached_signature(stock)
        tensors = [x for x in (*args, *kwargs.values()) if type(x) is Tensor and not x.is_nested]
        signature = type(processor), backend, *[x.shape for x in tensors]
        usage = module.__dict__[USAGE]
        known = usage.decisions
        if outcomes := known.get(signature) or known.get((signature, _context(module, tensors))):
            for reason, flops in outcomes:
                usage.counts[ATTENTION_CALLS, reason] += 1
                usage.counts[ATTENTION, reason] += flops
            return stock(module, *args, **kwargs)

    reason = unsupported_context_reason()
    if not reason and (backend not in (None, OUR_BACKEND) or not is_default_in_torch()):
        reason = CHOSEN
    if reason:
        count(module, ATTENTION_CALLS, reason)
        return stock(module, *args, **kwargs)
    # Our backend takes attention of any size, and must do so whether or not it runs in this mode.
    owner = None if signature is None else module
    mode = SdpaMode(owner, choice_of(module), takes_any_size=backend is not None)
    with mode:
        result = stock(module, *args, **kwargs)
    if signature is not None and not mode.outcomes:
        mode.count(_UNSEEN, 0)
    if any(not reason for reason, _ in mode.outcomes):
        count_call(module)
    elif signature is not None:
        is_small = all(reason == thresholds.TOO_SMALL for reason, _ in mode.outcomes)
        key = signature if is_small else (signature, _context(module, tensors))
        usage.remember(key, mode.outcomes)
    return result


def _context(module: Any, tensors: list[Tensor]) -> tuple[object, ...]:
    """What any reason but the size may depend on."""
    attributes = module.__dict__
    # transformers keeps its choice of attention in the configuration.
    implementation = getattr(attributes.get("config"), "_attn_implementation_internal", None)
    modes = torch.is_grad_enabled(), is_training(), _is_any_autocast_enabled(), module.training
    return str(implementation), *modes, *[(x.dtype, x.device) for x in tensors]


RECOGNISED = (Recognised("attention", is_attention, _attention, is_pure=False),)
