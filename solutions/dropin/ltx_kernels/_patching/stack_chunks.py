"""Keeps the calls within a function away from the end of a chunk of CPython's stack.

A call that crosses that end maps a new chunk, and unmaps it as it returns. If a thousand calls do,
a small model's step takes a sixth longer. Whether they do depends on the depth of the caller.
"""

from .._forwards.replacement import Forward

CHUNK_SLOTS = 2048


def with_own_chunk(function: Forward) -> Forward:
    """Enlarges its frame until it cannot fit. CPython then maps a chunk that has room to spare."""
    code = function.__code__
    function.__code__ = code.replace(co_stacksize=code.co_stacksize + CHUNK_SLOTS)
    return function
