"""What a running block tells the blocks within it about plans."""

import threading
from typing import Any

from torch import nn

from ..._forwards.replacement import Forward
from ..arguments import Arguments


class _Nesting(threading.local):
    #: Whether a block around this one may yet get a plan, which would make this one's useless.
    is_covered = False
    #: Whether that is certain, or no plan is needed there. Then this block need not even count.
    is_settled = False


nesting = _Nesting()


def run_nested(
    forward: Forward, block: nn.Module, arguments: Arguments, *, covers: bool, settles: bool
) -> Any:
    """Runs the forward, and tells the blocks within it what `nesting` holds."""
    was_covered = nesting.is_covered
    nesting.is_covered, nesting.is_settled = was_covered or covers, settles
    try:
        return forward(block, *arguments.args, **arguments.kwargs)
    finally:
        nesting.is_covered, nesting.is_settled = was_covered, False
