"""What a block's planner knows of the calls that have one key."""

import dataclasses
from collections.abc import Hashable

from .block_state import BlockState
from .replay import Refusal, Replay
from .stock_trace import StockTrace


@dataclasses.dataclass
class Signature:
    key: Hashable
    #: Whether a traced call must first show that the Python does nothing but call operators.
    needs_trace: bool
    calls: int = 0
    #: After a refusal, the call that will try again.
    retry_at: int = 0
    is_busy: bool = False
    #: What the last recording gave, and the state that the block had then.
    outcome: Replay | Refusal | None = None
    state: BlockState | None = None
    #: The trace that waits for a recording.
    trace: StockTrace | None = None
