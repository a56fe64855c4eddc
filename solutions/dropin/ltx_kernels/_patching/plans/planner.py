"""Decides for each call of a block whether to replay a plan, record one, or just run."""

import dataclasses
import functools
import threading
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

from ..._forwards.replacement import Forward, with_own_code
from ..._forwards.thresholds import TOO_SMALL
from ..._forwards.usage import CALLS, REPLAYS, USAGE, count
from ..arguments import Arguments, UnknownArgumentError
from . import NoPlanError, context
from .block_state import BlockState
from .namespaces import Namespaces
from .replay import Refusal, Replay, record

MAX_SIGNATURES = 16
#: A recording costs about as much time as this many replays save.
RECORDING_COST = 4
#: With more FLOPs in its average product, a block keeps the GPU busy while Python decides.
MAX_MEAN_FLOPS = 2**38
#: Deciding takes so many times as long in training.
_TRAINING_FACTOR = 4
_RETRY_FACTOR = 8


@functools.cache
def planned(ours: Forward, planner_class: type["Planner"]) -> Forward:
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
        usage.planner = usage.planner or planner_class()
        return usage.planner(ours, block, args, kwargs)

    return with_own_code(forward, ours)


@dataclasses.dataclass
class Signature:
    """What is known of the calls with one key."""

    key: Hashable
    calls: int = 0
    #: After a refusal, the call that will try again.
    retry_at: int = 0
    is_busy: bool = False
    #: What the last recording gave, and the state that the block had then.
    outcome: Replay | Refusal | None = None
    state: BlockState | None = None
    #: Of a stock block: the trace that waits for a recording.
    trace: object = None


class _Nesting(threading.local):
    #: Whether a block around this one may yet get a plan, which would make this one's useless.
    is_covered = False
    #: Whether that is certain, or no plan is needed there. Then this block need not even count.
    is_settled = False


_nesting = _Nesting()


def run_nested(
    forward: Forward, block: nn.Module, arguments: Arguments, *, covers: bool, settles: bool
) -> Any:
    """Runs the forward, and tells the blocks within it what _Nesting holds."""
    was_covered = _nesting.is_covered
    _nesting.is_covered, _nesting.is_settled = was_covered or covers, settles
    try:
        return forward(block, *arguments.args, **arguments.kwargs)
    finally:
        _nesting.is_covered, _nesting.is_settled = was_covered, False


class Planner:
    """Kept on a block for as long as it is patched."""

    _state_class = BlockState
    _allows_lists = False  # Some of our forwards change a list.

    def __init__(self) -> None:
        self._signatures: dict[Hashable, Signature] = {}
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
            arguments = Arguments(args, kwargs, allow_lists=self._allows_lists)
        except UnknownArgumentError:
            arguments = None
        if arguments is None or not arguments.tensors:
            return forward(block, *args, **kwargs)
        key = arguments.key, *context.key_of(arguments.tensors)

        signature = self._signatures.get(key)
        if signature is not None and signature.state and type(signature.outcome) is Replay:
            weights = signature.state.weights(block)
            if weights is not None:
                result = signature.outcome.run(block, [*arguments.tensors, *weights])
                if result is not None:
                    self._debt = max(self._debt - 1, 0)
                    return result
            self.forget()
            signature = None
        if signature is None:
            signature = Signature(key)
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
        is_settled = signature.is_busy or (self._has_planned and not signature.retry_at)
        return run_nested(
            forward, block, arguments, covers=not signature.retry_at, settles=is_settled
        )

    def _plannable_state(self, block: nn.Module) -> BlockState | None:
        if self._state is None or self._state.weights(block) is None:
            try:
                self._state = self._state_class(block, self.forget)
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
        signature: Signature,
    ) -> Any:
        """Returns the block's result."""
        weights = state.weights(block) or ()
        result, outcome = record(forward, block, arguments, weights, Namespaces())
        if isinstance(outcome, Replay) and any(
            what == CALLS and reason not in ("", TOO_SMALL) for what, reason in outcome.counts
        ):
            outcome = Refusal("a layer ran its stock code, which may log a warning")
        self._keep(outcome, block, state, signature)
        return result

    def _keep(
        self, outcome: Replay | Refusal, block: nn.Module, state: BlockState, signature: Signature
    ) -> None:
        self._debt = 2 * self._debt + RECORDING_COST
        signature.outcome, signature.state, signature.trace = outcome, state, None
        if isinstance(outcome, Refusal):
            count(block, REPLAYS, outcome.reason)
        else:
            self._has_planned = True


def _keeps_gpu_busy(block: nn.Module, input: Tensor) -> bool:
    """An estimate, for an input of tokens `[..., D]` or of images `[N, C, ...]`."""
    sizes = [weight.numel() for weight in block.parameters() if weight.dim() > 1]
    channels = input.shape[1 if input.dim() > 3 else -1] if input.dim() else 1
    most = MAX_MEAN_FLOPS * (_TRAINING_FACTOR if context.needs_tape() else 1)
    return 2 * input.numel() * sum(sizes) > most * channels * max(len(sizes), 1)
