"""scikit-build-core's build backend, plus NVIDIA's compiler on a machine that has none."""

import os
import re
import subprocess

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None

_COMPILER_PACKAGES = (
    "nvidia-cuda-cccl",
    "nvidia-cuda-crt",
    "nvidia-cuda-nvcc",
    "nvidia-cuda-runtime",
    "nvidia-nvvm",
)
# Each torch pins a CUDA runtime, and this one pins the compiler's. Left to find such a release, pip
# downloads every newer one first. The library runs on all of them, whichever it was built with.
_TORCH_FOR_COMPILER = 'torch==2.11.0; python_version < "3.15"'


def _is_recent_nvcc(command: str) -> bool:
    """The test that common/cmake/find_nvcc.cmake applies."""
    try:
        banner = subprocess.run([command, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return False
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return release is not None and (int(release[1]), int(release[2])) >= (12, 8)


def _compile_requirements() -> list[str]:
    """What compiling needs. torch is named here because making an sdist does without it."""
    installed = ("nvcc", "/usr/local/cuda/bin/nvcc")
    has_nvcc = "CUDACXX" in os.environ or any(map(_is_recent_nvcc, installed))
    compiler = [_TORCH_FOR_COMPILER, *(f"{name}==13.0.*" for name in _COMPILER_PACKAGES)]
    return ["torch>=2.10", *([] if has_nvcc else compiler)]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compile_requirements()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compile_requirements()
