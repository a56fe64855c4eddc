"""Chooses the device that the suite runs on, and the build of ltx_kernels that serves it.

WORKBOOK_DEVICE is `gpu` or `sim`; by default, the GPU if it has bf16. WORKBOOK_BUILD_DIR names a
build tree; by default, the installed package serves the GPU and `.build/default` the rest.
"""

import importlib.util
import os
from pathlib import Path

import pytest
import torch

REPOSITORY = Path(__file__).resolve().parents[2]


def _choose_device():
    has_card = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    choice = os.environ.get("WORKBOOK_DEVICE") or "auto"
    if choice not in ("auto", "gpu", "sim"):
        raise pytest.UsageError(f"WORKBOOK_DEVICE must be gpu or sim, but it is {choice!r}")
    if choice == "gpu" and not has_card:
        raise pytest.UsageError("WORKBOOK_DEVICE=gpu, but torch sees no card with bf16")
    return "gpu" if has_card and choice != "sim" else "sim"


def _find_package_root(name):
    build = os.environ.get("WORKBOOK_BUILD_DIR")
    if name == "gpu" and not build and (installed := importlib.util.find_spec("ltx_kernels")):
        return Path(installed.origin).parents[1]
    root = Path(build or REPOSITORY / ".build/default").resolve() / "dropin" / name
    if not (root / "ltx_kernels/liboperators.so").exists():
        raise pytest.UsageError(
            f"There is no ltx_kernels in {root}. Configure with -DWORKBOOK_DROPIN=ON and build the "
            "target dropin_tests, or name another build tree in WORKBOOK_BUILD_DIR."
        )
    return root


NAME = _choose_device()
ON_GPU = NAME == "gpu"
#: The simulator takes only a sample of the slower tests, so that CI ends in time.
IS_WHOLE = ON_GPU or os.environ.get("WORKBOOK_WHOLE_MODELS") == "1"
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
PACKAGE_ROOT = _find_package_root(NAME)
