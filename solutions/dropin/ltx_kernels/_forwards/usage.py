"""Counts a patched module's calls and FLOPs that ran our kernels, and why others did not."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._operators.autograd import needs_gradient
from .replacement import Forward

#: The attribute in which a patched module keeps its Usage.
USAGE = "_ltx_kernels"
KERNEL = "kernel"
_MAX_DECISIONS = 64

# What is counted: calls, and then FLOPs.
CALLS, TRAINING_CALLS, ATTENTION_CALLS, REPLAYS = "calls", "training", "attention calls", "replays"
INT8_CALLS, SPARSE_CALLS = "8-bit attention", "sparse attention"
LINEAR, ATTENTION, CONVOLUTION = "Linear", "attention", "convolution"
#: By what is counted, and by why it ran the stock code, or "".
Counts = defaultdict[tuple[str, str], int]

#: How often torch.compile traced each outcome, in any model. A graph is shared by all the modules
#: that fit it, so it cannot count for one of them without being compiled again for each.
traced_outcomes: Counter[str] = Counter()


class Guard(Protocol):
    """Checks that what `patch` found true of a module is still true."""

    @property
    def stock_forward(self) -> Forward:
        """The forward that the module's class had then."""

    def unsupported_reason(self, module: Any) -> str:
        """Why our forward may no longer give the result of the stock one, or ""."""


@dataclass
class Usage:
    """Kept on a module, under USAGE, for as long as it is patched."""

    #: Our forward, as it is installed.
    forward: Forward
    guards: Guard
    #: Whether our forward does nothing but compute what we know the stock one to compute.
    is_pure: bool
    #: What runs in place of the stock forward, where `forward` cannot serve or is bypassed.
    fallback: Forward | None
    counts: Counts = field(default_factory=partial(defaultdict, int))
    #: A block's Planner, from its first call on.
    planner: Any = None
    #: What a lone layer has decided, by the shapes of its arguments.
    decisions: dict[object, Any] = field(default_factory=dict)

    def remember(self, signature: object, decision: object) -> None:
        if len(self.decisions) == _MAX_DECISIONS:
            self.decisions.clear()
        self.decisions[signature] = decision

    def __deepcopy__(self, memo: object) -> "Usage":
        """A copied module is patched too, and counts from zero."""
        return Usage(self.forward, self.guards, self.is_pure, self.fallback)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def count_while_tracing(outcome: str) -> bool:
    """The decorator makes torch.compile run this as it traces, and leave it out of the graph."""
    traced_outcomes[outcome] += 1
    return True


def count(module: nn.Module | None, what: str, reason: str = "", amount: int = 1) -> None:
    """Counts for `module` if it is patched. While a model is exported, `amount` may be a symbol."""
    if is_dynamo_compiling() or module is None or type(amount) is not int:
        return
    if (usage := module.__dict__.get(USAGE)) is not None:
        usage.counts[what, reason] += amount


def count_call(module: nn.Module | None, reason: str = "") -> None:
    """Counts a call that runs our forward, or for `reason` the stock one."""
    if is_dynamo_compiling():
        count_while_tracing(reason or KERNEL)
    else:
        count(module, CALLS, reason)


def count_training(module: nn.Module, result: Any) -> None:
    """Counts a call of our forward as one of training, if its `result` needs a gradient."""
    results = result if type(result) is tuple else (result,)
    if not is_dynamo_compiling() and needs_gradient(*results):
        count(module, TRAINING_CALLS)
