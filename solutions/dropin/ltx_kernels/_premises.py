"""What `patch` found true of a module. Other code may change it, so each call checks it again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._binding import Forward


@dataclass(frozen=True)
class Premises:
    """The stock code whose work our forward does, and the settings under which it does."""

    stock_forward: Forward
    processor_classes: tuple[type, ...]
    processor_calls: tuple[object, ...]
    #: The name and the function of each of the module's other methods that ours stands in for.
    methods: tuple[tuple[str, object], ...]
    #: Likewise for other functions, each after the class or the Python module that holds it.
    helpers: tuple[tuple[object, str, object], ...]
    objection_to_settings: Callable[[Any], str]

    def objection_to(self, module: Any) -> str:
        """Why our forward may no longer give the result of the stock one, or ""."""
        if type(module).forward is not self.stock_forward:
            return "other code has replaced the forward of its class"
        if self.processor_classes:
            processor_class = type(module.processor)
            if processor_class not in self.processor_classes:
                return f"its processor, {processor_class.__name__}, is not one that we mirror"
            if processor_class.__call__ not in self.processor_calls:
                return "other code has replaced the __call__ of its processor"
        for name, function in self.methods:
            if not has_method(module, name, function):
                return f"other code has replaced its {name}"
        for owner, name, function in self.helpers:
            if getattr(owner, name) is not function:
                return f"other code has replaced {name}"
        return self.objection_to_settings(module)


def has_method(module: Any, name: str, function: object) -> bool:
    """Whether `module.name` is `function`, and neither a subclass's nor the module's own."""
    return name not in module.__dict__ and getattr(type(module), name) is function
