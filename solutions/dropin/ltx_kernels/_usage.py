"""Counts which calls of a patched module ran our kernel, and why the others did not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ._autograd import needs_gradient
from ._binding import USAGE, Forward
from ._premises import Premises

KERNEL = "kernel"

#: How often torch.compile traced each outcome, in any model. A graph is shared by all the modules
#: that fit it, so it cannot count for one of them without being compiled again for each.
traced: Counter[str] = Counter()


@dataclass
class Usage:
    """Kept on a module, under USAGE, for as long as it is patched."""

    #: Our forward, as it is installed.
    forward: Forward
    premises: Premises
    kernel_calls: int = 0
    training_calls: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)
    stock_attention: Counter[str] = field(default_factory=Counter)

    def __deepcopy__(self, memo: object) -> "Usage":
        """A copied module is patched too, and counts from zero."""
        return Usage(self.forward, self.premises)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count_while_tracing(outcome: str) -> bool:
    """The decorator makes torch.compile run this as it traces, and leave it out of the graph."""
    traced[outcome] += 1
    return True


def admit(module: nn.Module, objection: str) -> bool:
    """Whether this call may use the kernel, given why not (or ""). Records the outcome."""
    usage = getattr(module, USAGE, None)
    if usage is None:  # Unpatched, but a wrapper that we do not know still holds our forward.
        return False
    objection = usage.premises.objection_to(module) or objection
    if is_dynamo_compiling():
        _count_while_tracing(objection or KERNEL)
    elif objection:
        usage.fallbacks[objection] += 1
    else:
        usage.kernel_calls += 1
    return not objection


def count_training(module: nn.Module, result: Any) -> None:
    """Records whether an admitted call, which returned `result`, is part of a backward pass."""
    results = result if type(result) is tuple else (result,)
    if not is_dynamo_compiling() and needs_gradient(*results):
        getattr(module, USAGE).training_calls += 1


def admit_step(module: nn.Module, objection: str) -> bool:
    """Like `admit`, for one step of a call that has already been counted as ours."""
    return not objection or admit(module, objection)


def admit_attention(module: nn.Module, objection: str) -> bool:
    """Whether attention itself may use our kernel. The rest of the call is ours either way."""
    if objection and not is_dynamo_compiling():
        getattr(module, USAGE).stock_attention[objection] += 1
    return not objection
