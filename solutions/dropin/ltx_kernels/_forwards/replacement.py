"""Describes the stock modules whose forwards we replace."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def with_own_code(wrapper: Forward, wrapped: Forward) -> Forward:
    """Like `functools.update_wrapper`. torch.compile allows each code object only a few graphs, so
    the wrapper of each class's forward gets a copy of its code."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=wrapped.__name__)
    return functools.update_wrapper(wrapper, wrapped)


def _always_supported(_module: Any) -> str:
    return ""


@dataclass(frozen=True)
class Replacement:
    """Our forward for one class, which is named and not imported: its library may be absent."""

    module_name: str
    class_name: str
    #: Takes the module, then the stock forward's parameters under their own names.
    forward: Forward
    #: Why a module, as it is configured, could never use the kernels; or "".
    unsupported_settings_reason: Callable[[Any], str] = _always_supported
    #: Functions besides the class's forward whose work ours does itself: `qualified.name` in the
    #: class's module, or `module:qualified.name`.
    also_mirrors: tuple[str, ...] = ()
    #: For an attention module, the processor classes whose work ours does, named likewise. The
    #: stock processor stays in place, where diffusers looks it up and keeps the attention backend.
    processors: tuple[str, ...] = ()
    #: For a block whose stock code launches so few kernels that ours needs a plan to beat it.
    falls_back_if_small: bool = False

    @property
    def label(self) -> str:
        return f"{self.module_name.partition('.')[0]} {self.class_name}"

    @property
    def mirrored(self) -> list[str]:
        """Every function that needs a known fingerprint. torch's are fixed by its documentation."""
        own = [] if self.module_name.startswith("torch.") else [f"{self.class_name}.forward"]
        calls = [f"{processor}.__call__" for processor in self.processors]
        return [self.full_name(name) for name in (*own, *calls, *self.also_mirrors)]

    @property
    def processor_classes(self) -> tuple[type, ...]:
        names = (self.full_name(name).split(":") for name in self.processors)
        found = (getattr(sys.modules.get(module), name, None) for module, name in names)
        return tuple(each for each in found if each is not None)

    def covers(self, module: nn.Module) -> bool:
        """Whether `module` is an instance of the class, or of a subclass."""
        stock_class = getattr(sys.modules.get(self.module_name), self.class_name, None)
        return stock_class is not None and isinstance(module, stock_class)

    def suits_processor_of(self, module: nn.Module) -> bool:
        """Whether a module that this covers has one of `processors`, if it needs one."""
        return not self.processors or type(module.processor) in self.processor_classes

    def full_name(self, name: str) -> str:
        """An entry of `also_mirrors` or `processors`, as `module:qualified.name`."""
        return name if ":" in name else f"{self.module_name}:{name}"


@dataclass(frozen=True)
class Recognised:
    """Our forward for modules of any class or release that pass a test: the layer tier."""

    #: What the report calls them. None if our forward only counts the stock one's FLOPs.
    label: str | None
    recognises: Callable[[Any], bool]
    forward: Forward
    #: Whether it runs no code that we do not know, so that a plan may stand in for it.
    is_pure: bool = True
    #: What runs within a block that has fallen back, if not `forward`, which counts the FLOPs.
    in_fallback: Forward | None = None
