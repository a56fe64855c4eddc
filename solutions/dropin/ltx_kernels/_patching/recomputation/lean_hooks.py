"""Hooks that do what a checkpoint's do for each saved tensor, with less Python.

torch's take a tenth of a small model's step. So they are shown one empty tensor in place of all
that a call saves. torch still keeps the inputs, the random state and autocast, and still starts and
ends the second pass. The gradients have the same bits.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

#: We rely on how torch's hooks behave, which a later release may change.
IS_KNOWN_TORCH = torch.__version__ < "2.17.0.dev0"
_STAND_IN = torch.empty(0, device="cpu")
_OUTSIDE_BACKWARD = -1


class _Saved(dict[object, Tensor]):
    """What autograd keeps in place of a tensor. Each backward pass finds its own value in it."""

    __slots__ = ("__weakref__", "layout")
    layout: tuple[object, ...]


class LeanHooks:
    """For one call. Each context must be entered while torch's hooks for that pass are active."""

    def __init__(self) -> None:
        #: In the order of saving. A part of the graph that dies takes its entries with it.
        self._saved: list[weakref.ref[_Saved]] = []

    def first_pass(self) -> saved_tensors_hooks:
        torchs_pack, torchs_unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)
        saved, stand_in = self._saved, None

        def pack(tensor: Tensor) -> _Saved:
            nonlocal stand_in
            if not saved:
                stand_in = torchs_pack(_STAND_IN)
            entry = _Saved()
            entry.layout = tensor.shape, tensor.dtype, tensor.device
            saved.append(weakref.ref(entry))
            return entry

        def unpack(entry: _Saved) -> Tensor:
            backward_pass = torch._C._get_graph_exec_group() or torch._C._current_graph_task_id()
            if backward_pass not in entry or backward_pass == _OUTSIDE_BACKWARD:
                torchs_unpack(stand_in)  # This runs the second pass.
            return entry.pop(backward_pass)

        return _in_place_of(torchs_pack, pack, unpack)

    @contextlib.contextmanager
    def second_pass(self) -> Iterator[None]:
        torchs_pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False)
        backward_pass = torch._C._get_graph_exec_group() or torch._C._current_graph_task_id()
        awaited = self._saved[::-1]

        def pack(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                tensor = tensor.detach()
            if awaited and (entry := awaited.pop()()) is not None:
                if (layout := (tensor.shape, tensor.dtype, tensor.device)) != entry.layout:
                    raise CheckpointError(
                        f"a gradient checkpoint saved a tensor of {entry.layout} in its first "
                        f"pass, but one of {layout} in its second"
                    )
                entry[backward_pass] = tensor
            if not awaited:
                torchs_pack(_STAND_IN)  # If torch waits for nothing else, it breaks the pass off.
            return tensor

        with _in_place_of(torchs_pack, pack, lambda tensor: tensor):
            yield
        if awaited:
            raise CheckpointError(
                f"a module in a gradient checkpoint saved {len(self._saved)} tensors in its first "
                f"pass, but only {len(self._saved) - len(awaited)} in its second"
            )


def _in_place_of(
    torchs_pack: Callable[..., Any], pack: Callable[..., Any], unpack: Callable[..., Any]
) -> saved_tensors_hooks:
    """With the attributes of torch's hook, a checkpoint within does not take ours for a user's."""
    pack.__dict__ = torchs_pack.__dict__
    return saved_tensors_hooks(pack, unpack)


def _keep_from_compiler(function: Callable[..., Any]) -> None:
    """For the hooks that it defines, which run between graphs if a compiled module has a break."""
    for constant in inspect.unwrap(function).__code__.co_consts:
        if inspect.iscode(constant):
            torch._dynamo.eval_frame.skip_code(constant)


if IS_KNOWN_TORCH:
    _keep_from_compiler(LeanHooks.first_pass)
    _keep_from_compiler(LeanHooks.second_pass)
