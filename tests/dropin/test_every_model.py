"""Every model class of the installed diffusers, tiny, patched against stock.

The simulator takes minutes over all of them, so it runs a fixed sample unless
WORKBOOK_WHOLE_MODELS=1. WORKBOOK_RECORD_MODELS=1 runs all, and rewrites docs/results/models.json.
"""

import os
import zlib

import diffusers
import pytest
import torch

from accuracy import relative_error
from every_model import record
from every_model.special_cases import LEFT_OUT, SPECIAL
from every_model.specimen import UnbuildableError, build, class_names
from families.family import FP32_BOUND
from ltx_kernels import patch
from ltx_kernels._forwards.mirroring import SUPPORTED_DIFFUSERS
from ltx_kernels._forwards.thresholds import TOO_SMALL
from ltx_kernels.verify.comparison import ALLOWED_ERROR_RATIO, MAX_CONCLUSIVE_ERROR
from target import IS_WHOLE

IS_RECORDING = os.environ.get("WORKBOOK_RECORD_MODELS") == "1"
RECORD = record.load()
NAMES = class_names()
STALE = "docs/results/models.json is out of date: see 'Supported models' in docs/authoring.md"
#: On one tiny input, the ratio of two equally good models' errors is anywhere from 0.7 to 1.5.
MAX_DRAWS = 24


def release(version):
    return tuple(int(part) for part in version.split(".")[:2])


def is_chosen(name):
    """By a hash, so that a new class displaces no other. One that has no record is always run."""
    is_wanted = IS_WHOLE or IS_RECORDING or name not in RECORD["classes"]
    return is_wanted or zlib.crc32(name.encode()) % 30 == 0


@pytest.fixture(scope="module")
def check_or_record():
    classes = {name: x for name, x in RECORD["classes"].items() if name in NAMES}

    def take(name, entry):
        if IS_RECORDING:
            classes[name] = entry
        elif name in classes and release(diffusers.__version__) == release(RECORD["diffusers"]):
            assert entry == classes[name], STALE

    yield take
    if IS_RECORDING:
        record.save(classes)


def joined(results):
    return torch.cat([x.flatten().double() for result in results for x in result])


def forms_of(result):
    """Tokens may be contiguous where stock's are a slice. Images must lie as stock's do."""

    def strides(x):
        return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]

    return [(x.dtype, x.shape, x.dim() > 3 and strides(x)) for x in result]


def assert_as_accurate_as_stock(specimen, first_result):
    """Pools more inputs for as long as the rule is missed: chance evens out, and a fault stays."""
    ours, stock, exact = [first_result], [], []
    for seed in range(MAX_DRAWS):
        if seed:
            ours.append(specimen.run(specimen.model, seed))
        stock.append(specimen.run(specimen.stock, seed))
        exact.append(specimen.run(specimen.reference, seed))
        error, stock_error = (relative_error(joined(x), joined(exact)) for x in (ours, stock))
        # A model that keeps all its weights in fp32 has no error in stock.
        allowed = max(ALLOWED_ERROR_RATIO * stock_error, FP32_BOUND)
        if error <= allowed:
            break
    assert error <= allowed
    assert stock_error < MAX_CONCLUSIVE_ERROR, "so noisy a model would hide a mistake"
    assert forms_of(ours[0]) == forms_of(stock[0])


def assert_matches_stock_in_fp32(specimen):
    """This sees mistakes below bf16's rounding, outside our GEMM and attention.

    It takes the other of the batch sizes 1 and 2, since torch lays out a single image differently.
    """
    batch = 3 - specimen.sizes["B"] if specimen.special.takes_any_batch else specimen.sizes["B"]
    expected = specimen.run(specimen.reference, B=batch)
    patch(specimen.reference)
    first = specimen.run(specimen.reference, B=batch)
    for seed in (1, 2):  # Plans are recorded on other values than those that they then get.
        specimen.run(specimen.reference, seed, B=batch)
    bound = 2**-9 if specimen.special.always_rounds else FP32_BOUND
    for actual in (first, specimen.run(specimen.reference, B=batch)):
        assert forms_of(actual) == forms_of(expected)
        for ours, stock in zip(actual, expected, strict=True):
            assert (ours - stock).norm() <= bound * stock.norm()


@torch.enable_grad()
def assert_tapes_change_nothing(specimen):
    """The reference has been patched by now."""
    try:
        specimen.run(specimen.stock)
    except Exception:  # A few stock models run only without gradients.
        return
    first = specimen.run(specimen.reference.requires_grad_())
    for seed in (1, 2):
        specimen.run(specimen.reference, seed)
    for ours, expected in zip(specimen.run(specimen.reference), first, strict=True):
        assert (ours - expected).norm() <= FP32_BOUND * expected.norm()
        assert (ours.requires_grad, ours.stride()) == (expected.requires_grad, expected.stride())


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
@pytest.mark.filterwarnings("ignore:ltx_kernels.*replace")
@pytest.mark.parametrize("name", [name for name in NAMES if is_chosen(name)])
def test_patched_model_matches_stock(name, check_or_record):
    try:
        specimen = build(name)
    except UnbuildableError as error:
        check_or_record(name, {"untested": str(error)})
        pytest.skip(f"{name}: {error}")
    report = patch(specimen.model)
    result = specimen.run(specimen.model)
    entry = record.entry_of(specimen.model, report)
    assert not any(TOO_SMALL in reasons for reasons in report.stock_flops.values())
    assert_as_accurate_as_stock(specimen, result)
    assert_matches_stock_in_fp32(specimen)
    assert_tapes_change_nothing(specimen)
    check_or_record(name, entry)


@pytest.mark.skipif(IS_RECORDING, reason="the record is being rewritten")
def test_the_record_is_of_the_newest_supported_release_and_has_all_its_classes():
    major, minor = release(SUPPORTED_DIFFUSERS.partition("<")[2])
    assert release(RECORD["diffusers"]) == (major, minor - 1), STALE
    assert {*SPECIAL, *LEFT_OUT} <= RECORD["classes"].keys()
    if diffusers.__version__ == RECORD["diffusers"]:
        assert list(RECORD["classes"]) == NAMES, STALE
