"""Follows the Python that stock code runs, to tell whether it may be recorded.

A plan repeats operators and nothing else. So the code must be that of diffusers or of peft's
layers, and may call only what has no other effect: no logger, no random number, no context that
changes torch's settings. This takes a call of its own, since other code may even fail in a
recording, as flex_attention does.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, MappingProxyType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._forwards.replacement import Forward
from .block_state import LIBRARIES, OURS
from .checkpoints import Checkpoint
from .containers import Containers
from .namespaces import Namespaces

_STOCK, _HARMLESS, _LIBRARY, _FOREIGN = range(4)
#: The Python modules that diffusers may call, or be called by.
_HARMLESS_FILES = (
    *(OURS, "torch.nn.modules", "torch.nn.functional", "torch._tensor", "torch.functional"),
    # These answer questions.
    *("torch.compiler", "torch.jit", "torch.onnx", "torch._VF", "torch.overrides"),
    *("abc", "dataclasses", "enum", "importlib", "inspect", "types", "typing"),
    # Python and torch call these by themselves, for a default device or when an object dies.
    *("torch.utils._device", "torch._dynamo.utils", "weakref"),
)
#: Likewise for functions in C, by their module or by the class whose methods they are.
_HARMLESS_MODULES = ("builtins", "math", "torch", "torch._C._nn", "torch._C._linalg")
_HARMLESS_CLASSES = (Tensor, dict, MappingProxyType, list, set, str, tuple, int, float)
_IS_TENSOR = torch.is_tensor.__code__  # Its file holds much that has effects.
_EFFECTS = ("print", "open", "set_", "record_stream", "register_")
#: These can read a tensor without an operator that a recording would see.
_READERS = frozenset(("tolist", "numpy", "item"))


@functools.cache
def _kind_of(file: str) -> int:
    library = file.partition(".")[0]
    if library == "diffusers" or file.startswith("peft.tuners."):
        return _STOCK if file in sys.modules else _FOREIGN
    is_listed = any(file == name or file.startswith(f"{name}.") for name in _HARMLESS_FILES)
    if is_listed or file.startswith("namedtuple_"):  # Python makes up a file for each such class.
        return _HARMLESS
    return _LIBRARY if library in LIBRARIES else _FOREIGN


def _file_of(frame: FrameType | None) -> str:
    return "" if frame is None else frame.f_globals.get("__name__", "")


def _is_harmless(function: Any) -> bool:
    return not function.__name__.startswith(_EFFECTS) and (
        function.__module__ in _HARMLESS_MODULES or isinstance(function.__self__, _HARMLESS_CLASSES)
    )


def _pack_hook() -> object:
    """Autograd calls a checkpoint's hook in a replay too, so what that runs does not count."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and getattr(hooks[0], "__code__", None)


class StockTrace:
    def __init__(self, code_owners: set[object]) -> None:
        self._owners = {*code_owners, torch, nn.functional, Tensor}
        self._seen: set[tuple[CodeType, str]] = set()
        #: The classes and files that the code has used, each as it was before that.
        self.code = Namespaces(self._owners)
        #: Why a plan would not do all that the code did, or "".
        self.fault = ""
        self._pack_hook = _pack_hook()
        self._is_packing = self._is_in_checkpoint_code = False
        #: The attributes of the modules within checkpoints, as their first passes found them.
        self._checkpointed = Containers()

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if sys.getprofile() is not None:  # One in C could not be put back.
            self.fault = "a profiler of Python is running"
            return forward(*args, **kwargs)
        collects = gc.isenabled()
        if collects:  # Anyone's finalisers might run, and would be taken for the block's code.
            gc.disable()
        sys.setprofile(self._see)
        try:
            return forward(*args, **kwargs)
        finally:
            sys.setprofile(None)
            if collects:
                gc.enable()
            # diffusers undoes a LoRA's scale after the forward. A tape's second pass would keep it.
            if not self._checkpointed.are_unchanged():
                self.fault = self.fault or "a module changes between the passes of its checkpoint"
            self._checkpointed = Containers()

    @contextlib.contextmanager
    def unobserved(self, is_in_checkpoint_code: bool = True) -> Iterator[None]:
        before = self._is_in_checkpoint_code, self._pack_hook
        self._is_in_checkpoint_code, self._pack_hook = is_in_checkpoint_code, _pack_hook()
        try:
            yield
        finally:
            self._is_in_checkpoint_code, self._pack_hook = before

    def first_pass(self, _checkpoint: Checkpoint, module: nn.Module, args: tuple[Any, ...]) -> Any:
        for attributes in map(vars, module.modules()):
            for value in (attributes, *attributes.values()):
                if isinstance(value, dict | list | set):
                    self._checkpointed.watch(value)
        with self.unobserved(False):
            return module(*args)

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if frame.f_code is self._pack_hook:
            self._is_packing = event != "return"
        if self._is_packing or self._is_in_checkpoint_code:
            return
        if event == "call" and frame.f_code is not _IS_TENSOR:
            file, caller = _file_of(frame), _file_of(frame.f_back)
            kinds = _kind_of(file), _kind_of(caller)
            if kinds[0] == _FOREIGN or kinds == (_LIBRARY, _STOCK):
                self._refuse(f"{file}.{frame.f_code.co_name}")
            elif kinds == (_STOCK, _LIBRARY):  # A decorator, such as torch.autocast.
                self._refuse(caller)
            elif kinds[0] == _STOCK and (frame.f_code, file) not in self._seen:
                self._watch(frame.f_code, file)
        elif event == "c_call" and (
            function.__name__ in _READERS
            or (_kind_of(_file_of(frame)) == _STOCK and not _is_harmless(function))
        ):
            self._refuse(function.__name__)

    def _refuse(self, name: str) -> None:
        self.fault = self.fault or f"it runs {name}, which a plan would leave out"

    def _watch(self, code: CodeType, file: str) -> None:
        """A function depends on its file, and on the classes and Python modules that it names."""
        self._seen.add((code, file))
        if "tolist" in code.co_names:  # A call from C, as by `map`, would go unseen.
            self._refuse("tolist")
        owners: list[object] = [sys.modules[file]]
        for owner in owners:  # It grows, so that `torch.linalg.norm` is followed to its end.
            named = map(vars(owner).get, code.co_names)
            owners += [x for x in named if isinstance(x, type | ModuleType) and x not in owners]
            if owner not in self._owners:
                self._owners.add(owner)
                self.code.add(owner)
