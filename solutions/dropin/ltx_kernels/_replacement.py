"""Describes a stock class whose forward we replace."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ._binding import Forward
from ._mirroring import locate, objection_to_function
from ._premises import Premises


def _no_objection(_module: Any) -> str:
    return ""


@dataclass(frozen=True)
class Replacement:
    """Our forward for one class, which is named and not imported: its library may be absent."""

    module_name: str
    class_name: str
    #: Takes the module, then the stock forward's parameters under their own names.
    forward: Forward
    #: Why a module, as it is configured, could never use the kernels; or "".
    objection_to_settings: Callable[[Any], str] = _no_objection
    #: Functions besides the class's forward whose work ours does itself: `qualified.name` in the
    #: class's module, or `module:qualified.name`.
    also_mirrors: tuple[str, ...] = ()
    #: For an attention module, the processor classes whose work ours does, named likewise. The
    #: stock processor stays in place, where diffusers looks it up and keeps the attention backend.
    processors: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.module_name.partition('.')[0]} {self.class_name}"

    @property
    def mirrored(self) -> list[str]:
        """Every function that needs a known fingerprint. torch's are fixed by its documentation."""
        own = [] if self.module_name.startswith("torch.") else [f"{self.class_name}.forward"]
        calls = [f"{processor}.__call__" for processor in self.processors]
        return [self._in_full(name) for name in (*own, *calls, *self.also_mirrors)]

    @property
    def processor_classes(self) -> tuple[type, ...]:
        names = (self._in_full(name).split(":") for name in self.processors)
        found = (getattr(sys.modules.get(module), name, None) for module, name in names)
        return tuple(each for each in found if each is not None)

    def covers(self, module: nn.Module) -> bool:
        """Whether `module` is an instance of the class, or of a subclass."""
        stock_class = getattr(sys.modules.get(self.module_name), self.class_name, None)
        return stock_class is not None and isinstance(module, stock_class)

    def suits_processor_of(self, module: nn.Module) -> bool:
        """Whether a module that this covers has one of `processors`, if it needs one."""
        return not self.processors or type(module.processor) in self.processor_classes

    def objection_to(self, module: nn.Module) -> str:
        """Why a module that this covers must be left alone, or ""."""
        namespace = vars(sys.modules[self.module_name])
        if type(module) is not namespace[self.class_name]:
            return f"{type(module).__name__} is a subclass of {self.label}, and may differ from it"
        if self.module_name.startswith("torch.") and (
            getattr(type(module).forward, "__globals__", None) is not namespace
        ):
            return f"other code has replaced the forward of the class {self.label}"
        if not self.suits_processor_of(module):
            return f"its processor, {type(module.processor).__name__}, is not one that we mirror"
        for name in self.mirrored:
            if objection := objection_to_function(name):
                return objection
        return self.premises(type(module)).objection_to(module)

    def premises(self, stock_class: type[nn.Module]) -> Premises:
        """The functions that ours mirrors, as they are now."""
        places = [locate(self._in_full(name)) for name in self.also_mirrors]
        # A subclass of one of torch's convolutions does its work in this method.
        places.append((stock_class, "_conv_forward"))
        found = [(*place, getattr(*place)) for place in places if hasattr(*place)]
        classes = self.processor_classes
        return Premises(
            stock_class.forward,
            classes,
            tuple(each.__call__ for each in classes),
            tuple((name, function) for owner, name, function in found if owner is stock_class),
            tuple(each for each in found if each[0] is not stock_class),
            self.objection_to_settings,
        )

    def _in_full(self, name: str) -> str:
        return name if ":" in name else f"{self.module_name}:{name}"
