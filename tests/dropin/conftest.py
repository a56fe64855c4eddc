"""Makes the chosen build of ltx_kernels importable, and gives every test the same start."""

import gc
import sys
import weakref
from collections import Counter

import pytest
import torch

import target

if str(target.PACKAGE_ROOT) not in sys.path:
    sys.path.insert(0, str(target.PACKAGE_ROOT))


def pytest_report_header():
    return f"ltx_kernels: {target.NAME} build from {target.PACKAGE_ROOT}, torch {torch.__version__}"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the libraries create at import lives for good, so the garbage collector may skip it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)  # At the usual 700, collecting takes a tenth of the suite's time.
        gc.enable()


def pytest_sessionfinish():
    gc.freeze()  # Or pytest and Python would spend seconds collecting what the compiler has left.


def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not target.ON_GPU:
        pytest.skip("needs an H100, and this run uses the simulator")
    if item.get_closest_marker("slow") and not target.IS_WHOLE:
        pytest.skip("it is slow on the simulator, which runs it with WORKBOOK_WHOLE_MODELS=1")
    if item.get_closest_marker("wgmma"):
        from ltx_kernels._operators.library import unsupported_wgmma_reason

        if reason := unsupported_wgmma_reason(target.DEVICE):
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def _inference(monkeypatch):
    monkeypatch.delenv("LTX_KERNELS_DISABLE", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # fp32 models are references.
    # The models are tiny.
    for name in ("LONE_ELEMENTS", "UNPLANNED_ELEMENTS", "UNPLANNED_LATENTS_PER_BLOCK"):
        monkeypatch.setattr(f"ltx_kernels._forwards.thresholds.MIN_{name}", 0)
    # A model of an earlier test, with other thresholds, may not have been collected yet.
    plans = "ltx_kernels._patching.plans.stock_recording.SHARED"
    monkeypatch.setattr(plans, weakref.WeakValueDictionary())
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def kernels_at_any_size(monkeypatch):
    """Sends a tiny model's Linears and attention to our kernels, which are slower at that size."""
    from ltx_kernels._forwards import thresholds

    for name in vars(thresholds):
        # A head of a few channels would cost the simulator as much as one of 64.
        if name.startswith("MIN_") and name != "MIN_HEAD_SIZE":
            monkeypatch.setattr(thresholds, name, 0)


@pytest.fixture
def repeatable_gradients(monkeypatch):
    from ltx_kernels.verify.gradient_layout import one_gradient_layout

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with one_gradient_layout(target.DEVICE):
        yield
