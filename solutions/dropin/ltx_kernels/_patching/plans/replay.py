"""Records one call of a block, and stands in for later ones."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..._forwards.layers.fused.sdpa import CHOSEN
from ..._forwards.replacement import Forward
from ..._forwards.usage import REPLAYS, USAGE
from ..arguments import Arguments
from . import NoPlanError, checkpoints, context
from .namespaces import Namespaces
from .plan import Plan
from .recording import Recording
from .tape import Tape, TapeRecording


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Unlike the NoPlanError, it has no traceback that would keep tensors alive."""

    reason: str


@dataclasses.dataclass(frozen=True)
class Replay:
    plan: Plan | Tape
    structure: TreeSpec
    #: Where None stands among the results, as it does for the text of SD3's last block.
    gaps: tuple[int, ...]
    #: What the forward added to the counts of the block's modules.
    counts: dict[tuple[str, str], int]
    #: All the stock code that ran. A block that shares the plan may have a newer state.
    code: Namespaces

    def run(self, block: nn.Module, inputs: list[Tensor]) -> Any:
        """The block's result, or None if its forward must run."""
        if not self.code.are_unchanged():
            return None
        try:
            results: list[Any] = list(self.plan.replay(inputs))
        except NoPlanError:
            return None
        for place in self.gaps:
            results.insert(place, None)
        counts = block.__dict__[USAGE].counts
        for what, amount in self.counts.items():
            counts[what] += amount
        return tree_unflatten(results, self.structure)


def record(
    forward: Forward,
    block: nn.Module,
    arguments: Arguments,
    weights: Iterable[Tensor],
    code: Namespaces,
) -> tuple[Any, Replay | Refusal]:
    """Runs the forward. Returns its result, and what later calls can make of the recording."""
    before, inputs = _counts_within(block), [*arguments.tensors, *weights]
    try:
        recording = TapeRecording(inputs) if context.needs_tape() else Recording(inputs)
    except NoPlanError as error:
        return forward(block, *arguments.args, **arguments.kwargs), Refusal(str(error))
    with ExitStack() as contexts:
        if isinstance(recording, TapeRecording):
            contexts.enter_context(checkpoints.shown_to(recording, block))
        contexts.enter_context(recording)
        result = forward(block, *arguments.args, **arguments.kwargs)
    counts = _counts_within(block) - before
    leaves, structure = tree_flatten(result)
    results = [x for x in leaves if x is not None]
    gaps = tuple(place for place, x in enumerate(leaves) if x is None)
    if not results or not all(type(x) is Tensor for x in results):
        return result, Refusal("it returns something else than tensors")
    if _has_other_attention(block, counts):
        return result, Refusal("its attention has another backend, or is shared among ranks")
    try:
        plan = (
            recording.plan(results)
            if isinstance(recording, TapeRecording)
            else Plan(recording, results)
        )
    except NoPlanError as error:
        return result, Refusal(str(error))
    return result, Replay(plan, structure, gaps, {**counts, (REPLAYS, ""): 1}, code)


def _counts_within(block: nn.Module) -> Counter[tuple[str, str]]:
    total: Counter[tuple[str, str]] = Counter()
    for module in block.modules():
        if usage := vars(module).get(USAGE):
            total.update(usage.counts.copy())  # Another thread may add a key.
    return total


def _has_other_attention(block: nn.Module, counts: Counter[tuple[str, str]]) -> bool:
    """Another backend or rank may do anything."""
    processors = (vars(module).get("processor") for module in block.modules())
    is_parallel = any(getattr(x, "_parallel_config", None) is not None for x in processors)
    return is_parallel or any(reason == CHOSEN for _, reason in counts)
