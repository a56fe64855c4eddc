"""Decides for each call of a block whether to replay a plan, record one, or just run."""

import functools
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
from .nesting import nesting, run_nested
from .replay import Refusal, Replay, record
from .signature import Signature
from .stock_recording import trace_or_record
from .stock_state import StockState
from .stock_trace import StockTrace

MAX_SIGNATURES = 16
#: A recording costs about as much time as this many replays save.
RECORDING_COST = 4
#: With more FLOPs in its average product, a block keeps the GPU busy while Python decides.
MAX_MEAN_FLOPS = 2**38
#: Deciding takes so many times as long in training.
_TRAINING_FACTOR = 4
_RETRY_FACTOR = 8
_LONGEST_PAUSE = 256


@functools.cache
def planned(ours: Forward, *, is_fused: bool) -> Forward:
    """A block's forward, which is replayed from a plan whenever that gives the same result."""

    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # With a callback, torch.compile has passed over this frame and would trace the next.
        if is_dynamo_compiling() or get_eval_frame_callback():
            return ours(block, *args, **kwargs)
        usage = block.__dict__.get(USAGE)
        if (
            usage is None
            or nesting.is_settled
            or (usage.planner and usage.planner.passes())
            or "_is_replica" in block.__dict__
            or not context.is_usual()
        ):
            return ours(block, *args, **kwargs)
        usage.planner = usage.planner or Planner(is_fused=is_fused)
        return usage.planner(ours, block, args, kwargs)

    return with_own_code(forward, ours)


class Planner:
    """Kept on a block for as long as it is patched."""

    def __init__(self, *, is_fused: bool) -> None:
        self._is_fused = is_fused
        self._signatures: dict[Hashable, Signature] = {}
        self._states: dict[type, BlockState] = {}
        # Calls to wait before the next recording. It grows unless replays have paid for the last,
        # so that ever new shapes or LoRA scales cannot make a model slower than without plans.
        self._debt = 0
        self._has_planned = False
        #: Calls that need no key, since something in the block has ruled out every plan.
        self._pause = 0
        #: Whether the latest call has no plan because one has been ruled out.
        self.is_refused = False

    def forget(self) -> None:
        self._states, self._signatures = {}, {}

    def resume(self) -> None:
        """Ends any pause."""
        self._pause = 0

    def passes(self) -> bool:
        """Whether this call falls in a pause."""
        self._pause -= 1
        return self._pause >= 0

    def __call__(
        self, forward: Forward, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.is_refused = False
        try:
            arguments = Arguments(args, kwargs)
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
            # In training and under autocast, our forwards leave many a layer to its stock code.
            is_all_ours = self._is_fused and not (arguments.has_list or context.needs_tape())
            signature = Signature(key, needs_trace=not is_all_ours)
            recent = list(self._signatures.items())[1 - MAX_SIGNATURES :]
            self._signatures = dict([*recent, (key, signature)])

        # A first call loads kernels, and its shape may never come again.
        signature.calls += 1
        is_due = signature.calls > 1 + self._debt and signature.calls >= signature.retry_at
        if is_due and not nesting.is_covered and context.may_record_now(arguments.tensors):
            signature.retry_at = _RETRY_FACTOR * signature.calls
            signature.is_busy = _keeps_gpu_busy(block, arguments.tensors[0])
            if not signature.is_busy and (state := self._plannable_state(block, signature)):
                return self._record(forward, block, arguments, state, signature)
        self.is_refused = self._pause > 0 or type(signature.outcome) is Refusal
        # Not on a first call: a timestep that is a Python number makes every call a first one.
        covers = signature.calls > 1 and not signature.retry_at
        # Images shrink within a UNet, so the blocks there must judge for themselves.
        is_all_busy = signature.is_busy and arguments.tensors[0].dim() <= 3
        settles = is_all_busy or (covers and self._has_planned)
        return run_nested(forward, block, arguments, covers=covers, settles=settles)

    def _plannable_state(self, block: nn.Module, signature: Signature) -> BlockState | None:
        kind = StockState if signature.needs_trace else BlockState
        state = self._states.pop(kind, None)
        try:
            if state is None or state.weights(block) is None:
                state = kind(block, self.forget)
        except NoPlanError as error:
            if signature.needs_trace:
                count(block, REPLAYS, str(error))
                self._pause = min(signature.retry_at - signature.calls, _LONGEST_PAUSE)
                signature.calls += self._pause
                signature.retry_at = signature.calls
                return None
            signature.needs_trace = True  # That may vouch for a module that we do not know.
            return self._plannable_state(block, signature)
        self._states[kind] = state
        return state

    def _record(
        self,
        forward: Forward,
        block: nn.Module,
        arguments: Arguments,
        state: BlockState,
        signature: Signature,
    ) -> Any:
        """Returns the block's result."""
        found: StockTrace | Replay | Refusal | None
        if isinstance(state, StockState):
            result, found = trace_or_record(forward, block, arguments, state, signature)
        else:
            weights = state.weights(block) or ()
            result, found = record(forward, block, arguments, weights, Namespaces())
            if isinstance(found, Replay) and _has_fallen_back(found):
                signature.needs_trace, found = True, None
        if isinstance(found, Replay | Refusal):
            self._keep(found, block, state, signature)
        else:  # The next call is still due, but another shape must now come once more.
            signature.trace, signature.retry_at, self._debt = found, 0, self._debt + 1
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


def _has_fallen_back(replay: Replay) -> bool:
    """Whether a module ran its stock code, which may do more than call operators."""
    return any(what == CALLS and reason not in ("", TOO_SMALL) for what, reason in replay.counts)


def _keeps_gpu_busy(block: nn.Module, input: Tensor) -> bool:
    """An estimate, for an input of tokens `[..., D]` or of images `[N, C, ...]`."""
    sizes = [weight.numel() for weight in block.parameters() if weight.dim() > 1]
    channels = input.shape[1 if input.dim() > 3 else -1] if input.dim() else 1
    most = MAX_MEAN_FLOPS * (_TRAINING_FACTOR if context.needs_tape() else 1)
    return 2 * input.numel() * sum(sizes) > most * channels * max(len(sizes), 1)
