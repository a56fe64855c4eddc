"""Notices any change to a block that would make our forward decide otherwise.

Hooks, adapters, their scalings, processors and settings are all attributes of the block's modules,
or entries of containers that those hold. So the attributes are compared with copies, in loops that
run in C. Those of their classes and files are compared only after their dict has been written to.
Weights are not compared: each replay is given the present ones, so they may be trained or swapped.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from itertools import chain, compress
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..._forwards.dispatch import PLAIN_TYPES
from ..._forwards.layers.fused.lora import is_plain_lora
from ..._forwards.layers.fused.plain import is_ours, is_plain
from ..._forwards.usage import USAGE
from ..binding import is_bound_by_us
from . import NoPlanError
from .containers import Containers
from .namespaces import CALLING, Namespaces

#: torch's modules that we may leave unpatched, and that keep no state.
_STATELESS = frozenset(
    (
        *(nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Sequential, nn.Identity, nn.Dropout),
        *(nn.Linear, nn.Conv2d, nn.Conv3d, nn.ZeroPad2d, nn.Upsample, nn.SiLU, nn.GELU, nn.Mish),
    )
)
MEMBERS = ("_modules", "_parameters", "_buffers")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The other containers of every module go with those, or serve state_dict.
UNWATCHED = frozenset(vars(nn.Module())).difference(HOOKS)
WRAPPERS = ("forward", "_old_forward")
OURS = __name__.partition(".")[0]
LIBRARIES = {OURS, "torch", "diffusers", "peft", "huggingface_hub", *sys.stdlib_module_names}


class BlockState:
    def __init__(self, block: nn.Module, on_death: Callable[[], None]) -> None:
        """It holds the attributes of the block's modules, so it must go `on_death` of any of them.

        Raises NoPlanError if the block may run code that we do not know.
        """
        modules = list(block.modules())
        for module in modules[1:]:  # The block's own hooks have run by the time its forward does.
            self._check_module(module)
        if reason := vars(block)[USAGE].guards.unsupported_reason(block):
            raise NoPlanError(reason)
        self._deaths = [weakref.ref(module, lambda _: on_death()) for module in modules]
        self._class = type(block)
        self._containers = Containers()
        self._members: list[dict[str, Any]] = []
        processors = [vars(x)["processor"] for x in modules if "processor" in vars(x)]
        self._processors, self._processor_classes = processors, list(map(type, processors))
        guards = [vars(x)[USAGE].guards for x in modules if USAGE in vars(x)]
        #: The classes and files whose code a call may run.
        self.code_owners = {
            *_code_owners({*map(type, modules), *self._processor_classes}),
            *(owner for each in guards for owner, _, _ in each.helpers),
        }
        self._code = Namespaces(self.code_owners)
        # Last, since it takes longest, and a block with a user's processor is tried now and again.
        for holder in (*modules, *processors):
            self._watch_attributes(holder, WRAPPERS if holder is block else ())

        members = self._read_members()
        self._names = list(chain.from_iterable(self._members))
        self._types = list(map(type, members))
        self._is_weight = [isinstance(each, Tensor) for each in members]
        self._is_module = [isinstance(each, nn.Module) for each in members]
        self._module_ids = list(map(id, compress(members, self._is_module)))
        if any(type(x) not in PLAIN_TYPES for x in compress(members, self._is_weight)):
            raise NoPlanError("a weight is a tensor subclass")

    def weights(self, block: nn.Module) -> Iterable[Tensor] | None:
        """The block's parameters and buffers, or None if anything else about it has changed."""
        members = self._read_members()
        is_same = (
            self._containers.are_unchanged()
            and self._code.are_unchanged()
            and type(block) is self._class
            and list(map(type, members)) == self._types
            and list(map(id, compress(members, self._is_module))) == self._module_ids
            and list(chain.from_iterable(self._members)) == self._names
            and list(map(type, self._processors)) == self._processor_classes
        )
        return compress(members, self._is_weight) if is_same else None

    def _read_members(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._members)))

    def _watch_attributes(self, holder: object, allowed: tuple[str, ...]) -> None:
        self._containers.watch(vars(holder))
        for name, value in vars(holder).copy().items():
            if name in MEMBERS:
                # A copy would keep a module or a weight alive after it has been replaced.
                (self._members.append if value else self._containers.watch)(value)
                if type(value) is not dict:
                    raise NoPlanError("a module's weights are managed by other code")
            elif isinstance(value, Tensor | nn.Module) or (
                name not in allowed and _is_foreign_code(value)
            ):
                raise NoPlanError(f"a module has its own {name}")
            elif isinstance(value, dict | list | set) and name not in UNWATCHED:
                self._containers.watch(value)

    def _is_known(self, module: nn.Module) -> bool:
        """Whether a call of this module within the block does nothing but call operators."""
        if USAGE in vars(module):
            return is_ours(module)
        return is_plain_lora(module) or (
            type(module) in _STATELESS and is_plain(module, type(module))
        )

    def _check_module(self, module: Any) -> None:
        if module._compiled_call_impl is not None:
            raise NoPlanError("a module is compiled by torch.compile")
        if vars(module).get("lora_variant"):
            raise NoPlanError("a LoRA is a variant, such as DoRA")
        if not (self._is_known(module) or _is_bare_container(module)):
            raise NoPlanError(f"a {type(module).__name__} has a hook, or code that we do not know")


def _code_owners(classes: set[type]) -> set[object]:
    bases = {base for kind in classes for base in kind.__mro__} - {object}
    for base in bases:
        names = CALLING if base is nn.Module else vars(base)
        if any(_is_foreign_code(vars(base).get(name)) for name in names):
            raise NoPlanError(f"other code has replaced a method of {base.__name__}")
    return {*bases, *(sys.modules[kind.__module__] for kind in classes)}


def _is_bare_container(module: nn.Module) -> bool:
    """Such as peft's BufferDict. It has no forward, so it is never called."""
    return type(module).forward is nn.Module.forward


def _is_foreign_code(value: object) -> bool:
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__", "").partition(".")[0]
        return home not in LIBRARIES or _is_foreign_code(getattr(value, "__wrapped__", None))
    return isinstance(value, MethodType | functools.partial) and not is_bound_by_us(value)
