"""Shows a trace or a recording where diffusers' gradient checkpoints begin and end.

A checkpoint is no function of torch that a mode would see, and its own code has effects that a
tape must repeat. So a tape calls it again, with a function that lists the calls of the module.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from ..._forwards.mirroring import locate, unsupported_function_reason
from ..components import is_unet
from ..recomputation.passes import call_with_linked_passes

#: It defines the checkpoint that serves unless the user gives another, which may do anything.
MIRRORED = "diffusers.models.modeling_utils:ModelMixin.enable_gradient_checkpointing"
_ATTRIBUTE = "_gradient_checkpointing_func"

#: Takes a module or a function, and then its arguments.
Checkpoint = Callable[..., Any]


class Listener(Protocol):
    def unobserved(self) -> contextlib.AbstractContextManager[None]:
        """A context for the checkpoint's own code."""

    def first_pass(self, checkpoint: Checkpoint, module: nn.Module, args: tuple[Any, ...]) -> Any:
        """Calls the module, within that context."""


@contextlib.contextmanager
def shown_to(listener: Listener, block: nn.Module) -> Iterator[None]:
    """For the checkpoints that the modules of a UNet take on this thread.

    The trace of a part would not see what the UNet changes for its forward pass alone.
    """
    states = map(vars, block.modules()) if torch.is_grad_enabled() and is_unet(block) else ()
    swaps = [
        (state, stock, functools.partial(_shown, listener, threading.get_ident(), stock))
        for state in states
        if (stock := state.get(_ATTRIBUTE)) and _is_default(stock)
    ]
    for state, _, ours in swaps:
        state[_ATTRIBUTE] = ours
    try:
        yield
    finally:
        for state, stock, ours in swaps:
            if state.get(_ATTRIBUTE) is ours:
                state[_ATTRIBUTE] = stock


def _is_default(checkpoint: Any) -> bool:
    if unsupported_function_reason(MIRRORED):
        return False
    return getattr(checkpoint, "__code__", ...) in getattr(*locate(MIRRORED)).__code__.co_consts


def _shown(
    listener: Listener, thread: int, checkpoint: Checkpoint, module: nn.Module, *args: Any
) -> Any:
    if threading.get_ident() != thread:
        return checkpoint(module, *args)
    linked = functools.partial(_linked, checkpoint)
    waiting = [listener]  # The second pass runs as usual, and must not keep a recording alive.

    def run(*args: Any) -> Any:
        return waiting.pop().first_pass(linked, module, args) if waiting else module(*args)

    with listener.unobserved():
        return checkpoint(run, *args)


def _linked(checkpoint: Checkpoint, function: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(functools.partial(call_with_linked_passes, function), *args)
