"""Decides for each call of a block whether to replay a plan, record one, or just run."""

import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..._forwards.layers.fused.sdpa import CHOSEN
from ..._forwards.replacement import Forward, with_own_code
from ..._forwards.thresholds import TOO_SMALL
from ..._forwards.usage import CALLS, REPLAYS, USAGE, count
from ..arguments import Arguments, UnknownArgumentError
from . import NoPlanError, context
from .block_state import BlockState
from .plan import Plan
from .recording import Recording
from .tape import Tape, TapeRecording

MAX_SIGNATURES = 16
#: A recording costs about as much time as this many replays save.
RECORDING_COST = 4
#: With more FLOPs in its average product, a block keeps the GPU busy while Python decides.
MAX_MEAN_FLOPS = 2**38
#: Deciding takes so many times as long in training.
_TRAINING_FACTOR = 4
_RETRY_FACTOR = 8


@functools.cache
def planned(ours: Forward) -> Forward:
    """A block's forward, which is replayed from a plan whenever that gives the same result."""

    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # With a callback, torch.compile has passed over this frame and would trace the next.
        if is_dynamo_compiling() or get_eval_frame_callback():
            return ours(block, *args, **kwargs)
        usage = block.__dict__.get(USAGE)
        if (
            usage is None
            or _nesting.is_settled
            or "_is_replica" in block.__dict__
            or not context.is_usual()
        ):
            return ours(block, *args, **kwargs)
        usage.planner = usage.planner or Planner()
        return usage.planner(ours, block, args, kwargs)

    return with_own_code(forward, ours)


@dataclasses.dataclass
class _Signature:
    """What is known of the calls with one key."""

    calls: int = 0
    #: After a refusal, the call that will try again.
    retry_at: int = 0
    is_busy: bool = False
    replay: "_Replay | None" = None


@dataclasses.dataclass(frozen=True)
class _Replay:
    plan: Plan | Tape
    state: BlockState
    structure: TreeSpec
    #: Where None stands among the results, as it does for the text of SD3's last block.
    gaps: tuple[int, ...]
    #: What the forward added to the counts of the block's modules.
    counts: dict[tuple[str, str], int]


class _Nesting(threading.local):
    #: Whether a block around this one may yet get a plan, which would make this one's useless.
    is_covered = False
    #: Whether that is certain, or no plan is needed there. Then this block need not even count.
    is_settled = False


_nesting = _Nesting()


class Planner:
    """Kept on a block for as long as it is patched."""

    def __init__(self) -> None:
        self._signatures: dict[Hashable, _Signature] = {}
        self._state: BlockState | None = None
        # Calls to wait before the next recording. It grows unless replays have paid for the last,
        # so that ever new shapes or LoRA scales cannot make a model slower than without plans.
        self._debt = 0
        self._has_planned = False

    def forget(self) -> None:
        self._state, self._signatures = None, {}

    def __call__(
        self, forward: Forward, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            arguments = Arguments(args, kwargs, allow_lists=False)  # A forward may change a list.
        except UnknownArgumentError:
            arguments = None
        if arguments is None or not arguments.tensors:
            return forward(block, *args, **kwargs)
        key = arguments.key, *context.key_of(arguments.tensors)

        signature = self._signatures.get(key)
        if signature is not None and signature.replay is not None:
            results = _try_replay(signature.replay, block, arguments.tensors)
            if results is not None:
                self._debt = max(self._debt - 1, 0)
                return tree_unflatten(results, signature.replay.structure)
            self.forget()
            signature = None
        if signature is None:
            signature = _Signature()
            recent = list(self._signatures.items())[1 - MAX_SIGNATURES :]
            self._signatures = dict([*recent, (key, signature)])

        # A first call loads kernels, and its shape may never come again.
        signature.calls += 1
        is_due = signature.calls > 1 + self._debt and signature.calls >= signature.retry_at
        if is_due and not _nesting.is_covered and context.may_record_now(arguments.tensors):
            signature.retry_at = _RETRY_FACTOR * signature.calls
            signature.is_busy = _keeps_gpu_busy(block, arguments.tensors[0])
            if not signature.is_busy and (state := self._plannable_state(block)):
                return self._record(forward, block, arguments, state, signature)
        was_covered = _nesting.is_covered
        _nesting.is_covered = was_covered or not signature.retry_at
        _nesting.is_settled = signature.is_busy or (self._has_planned and not signature.retry_at)
        try:
            return forward(block, *args, **kwargs)
        finally:
            _nesting.is_covered, _nesting.is_settled = was_covered, False

    def _plannable_state(self, block: nn.Module) -> BlockState | None:
        if self._state is None or self._state.weights(block) is None:
            try:
                self._state = BlockState(block, self.forget)
            except NoPlanError as error:
                self._state = None
                count(block, REPLAYS, str(error))
        return self._state

    def _record(
        self,
        forward: Forward,
        block: nn.Module,
        arguments: Arguments,
        state: BlockState,
        signature: _Signature,
    ) -> Any:
        self._debt = 2 * self._debt + RECORDING_COST
        before = _counts_within(block)
        inputs = [*arguments.tensors, *(state.weights(block) or ())]
        recording = TapeRecording(inputs) if context.needs_tape() else Recording(inputs)
        with recording:
            result = forward(block, *arguments.args, **arguments.kwargs)
        counts = _counts_within(block) - before
        leaves, structure = tree_flatten(result)
        results = [x for x in leaves if x is not None]
        gaps = tuple(place for place, x in enumerate(leaves) if x is None)
        try:
            if not all(type(x) is Tensor for x in results) or _ran_other_code(block, counts):
                raise NoPlanError("it ran stock code, or returns more than tensors")
            plan = (
                recording.plan(results)
                if isinstance(recording, TapeRecording)
                else Plan(recording, results)
            )
        except NoPlanError as error:
            count(block, REPLAYS, str(error))
            return result
        signature.replay = _Replay(plan, state, structure, gaps, {**counts, (REPLAYS, ""): 1})
        self._has_planned = True
        return result


def _try_replay(replay: _Replay, block: nn.Module, tensors: list[Tensor]) -> Any:
    """The results, or None if the forward must run."""
    weights = replay.state.weights(block)
    if weights is None:
        return None
    try:
        results: list[Any] = list(replay.plan.replay([*tensors, *weights]))
    except NoPlanError:
        return None
    for place in replay.gaps:
        results.insert(place, None)
    counts = block.__dict__[USAGE].counts
    for what, amount in replay.counts.items():
        counts[what] += amount
    return results


def _keeps_gpu_busy(block: nn.Module, input: Tensor) -> bool:
    """An estimate, for an input of tokens `[..., D]` or of images `[N, C, ...]`."""
    sizes = [weight.numel() for weight in block.parameters() if weight.dim() > 1]
    channels = input.shape[1 if input.dim() > 3 else -1] if input.dim() else 1
    most = MAX_MEAN_FLOPS * (_TRAINING_FACTOR if context.needs_tape() else 1)
    return 2 * input.numel() * sum(sizes) > most * channels * max(len(sizes), 1)


def _counts_within(block: nn.Module) -> Counter[tuple[str, str]]:
    total: Counter[tuple[str, str]] = Counter()
    for module in block.modules():
        if usage := vars(module).get(USAGE):
            total.update(usage.counts)
    return total


def _ran_other_code(block: nn.Module, counts: Counter[tuple[str, str]]) -> bool:
    """A stock forward may log a warning, and another backend or rank may do anything."""
    processors = (vars(module).get("processor") for module in block.modules())
    return any(getattr(x, "_parallel_config", None) is not None for x in processors) or any(
        reason == CHOSEN or (what == CALLS and reason not in ("", TOO_SMALL))
        for what, reason in counts
    )
