"""Finds the modules of a model or a pipeline, and those that it has gained since."""

import weakref
from collections.abc import Iterable, Iterator

from torch import nn

from .._forwards.layers.fused.lora import is_known_lora
from .._forwards.usage import USAGE

DENOISERS = ("transformer", "transformer_2", "unet", "controlnet")


def _components(pipe_or_model: object) -> dict[str, nn.Module]:
    if isinstance(pipe_or_model, nn.Module):
        return {"": pipe_or_model}
    attributes = getattr(pipe_or_model, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, nn.Module)}


def is_unet(module: nn.Module) -> bool:
    """Or a model that is built like one, as a ControlNet is."""
    return "down_blocks" in module._modules and "time_embedding" in module._modules


def is_transformer(module: nn.Module) -> bool:
    """A model of diffusers with blocks, after which a Linear makes its result."""
    has_blocks = any(isinstance(x, nn.ModuleList) for x in module.children())
    return has_blocks and "proj_out" in module._modules and "_internal_dict" in vars(module)


def denoisers_of(pipe_or_model: object) -> dict[str, nn.Module]:
    """The models that run at every step, by name. A model that is given alone is one."""
    return {name: x for name, x in _components(pipe_or_model).items() if name in ("", *DENOISERS)}


def named_modules(pipe_or_model: object) -> Iterator[tuple[str, nn.Module]]:
    """Yields each module once, even if several components share it."""
    components = _components(pipe_or_model)
    if not components:
        raise TypeError(
            "ltx_kernels needs a torch.nn.Module, or a pipeline that holds some, "
            f"but this {type(pipe_or_model).__name__} is neither"
        )
    seen: set[nn.Module] = set()
    for name, component in components.items():
        yield from component.named_modules(memo=seen, prefix=name)


class Census:
    """The modules that `patch` has seen. It keeps none of them alive."""

    def __init__(self, pipe_or_model: object, modules: Iterable[nn.Module]) -> None:
        can_be_watched = type(pipe_or_model).__weakrefoffset__ != 0  # A SimpleNamespace cannot.
        self._holder = weakref.ref(pipe_or_model) if can_be_watched else lambda: None
        self._seen = weakref.WeakSet(modules)

    def added(self) -> list[str]:
        """The paths of the outermost new modules that have weights, and that we do not serve."""
        components = _components(self._holder()).items()
        return [path for name, x in components for path in self._added_in(name, x, False)]

    def _added_in(self, path: str, module: nn.Module, is_in_block: bool) -> Iterator[str]:
        usage = vars(module).get(USAGE)
        if module in self._seen:
            is_block = is_in_block or (usage is not None and usage.is_pure)
            for name, child in module.named_children():
                yield from self._added_in(f"{path}.{name}".lstrip("."), child, is_block)
        elif is_known_lora(module):
            if usage is None and not is_in_block:  # A block's forward computes it either way.
                yield path
        elif list(module.parameters()) and not any(USAGE in vars(x) for x in module.modules()):
            yield path
