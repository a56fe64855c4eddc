"""Runs the stock model, the patched one and any peers on one set of weights, interleaved."""

import contextlib
import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor

from .._patching.patch import patch
from .._patching.report import PatchReport
from . import VerifyError, memory
from .peers import Run
from .reference import relative_error, run_in_fp32
from .subject import Subject

# The card lowers its clock some 50 ms after it passes its power limit. So a variant's first pass is
# faster after a variant that draws little power, and tells little of a whole pipeline.
_SETTLING_SECONDS = 0.1
# At that limit the clock then swings, with a period of about a second. A shorter window would
# favour a variant by several percent, depending on its place in the order.
_TIMED_SECONDS = 1.0
_WARM_UP_PASSES, _WARM_UP_SECONDS = 10, 2.0
#: A traced pass and a recorded one lie between the first and the first that a plan serves.
_PASSES_BEFORE_PLANS = 2
#: A patched model may be this many times as far from the fp32 model as the stock one is.
ALLOWED_ERROR_RATIO = 1.1
#: Beyond this stock error, the model amplifies roundings so much that a fault could hide in them.
MAX_CONCLUSIVE_ERROR = 0.2
#: The third call is the first that a CUDA graph serves.
CALLS_BEFORE_REPLAY = 2

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclasses.dataclass
class Measurement:
    relative_error: float
    #: These two are None on the simulator.
    peak_bytes: int | None = None
    time_us: float | None = None
    #: From the loaded stock model to the end of this variant's first pass.
    ready_seconds: float = 0.0


@dataclasses.dataclass
class Comparison:
    report: PatchReport
    patch_seconds: float
    #: Under "eager", "ours" and the name of each peer that ran.
    measurements: dict[str, Measurement]
    #: Why each of the other peers did not.
    failed_peers: dict[str, str]

    def judge(self) -> tuple[Verdict, str]:
        """The verdict on the patched model's accuracy, and its reason."""
        ours, stock = (self.measurements[name].relative_error for name in ("ours", "eager"))
        if not stock <= MAX_CONCLUSIVE_ERROR:
            return "inconclusive", f"the stock model's own error is {stock:.3g}; try --layers"
        if not self.report.kernel_calls:
            return "inconclusive", "none of our kernels ran"
        errors = {name: each.relative_error for name, each in self.measurements.items()}
        if "int8" in errors and not errors["int8"] <= errors.get("fp8+compile", math.inf):
            return "fail", f"the error in int8 is {errors['int8']:.3g}, which is not below FP8's"
        reason = f"the error is {ours:.3g}, and {ALLOWED_ERROR_RATIO} times stock's is allowed: "
        limit = ALLOWED_ERROR_RATIO * stock
        return "pass" if ours <= limit else "fail", f"{reason}{limit:.3g}"


@torch.no_grad()
def compare(
    subject: Subject,
    peers: Mapping[str, Callable[[Subject], Run]],
    *,
    cuda_graphs: bool = False,
    rounds: int = 3,
) -> Comparison:
    """Leaves `subject` as it is. Each peer is given a clone of it, and returns what to time."""
    device = subject.device
    run_stock(subject)  # cuBLAS takes its workspace now, and not on some variant's account.
    torch.manual_seed(0)  # Some decoders add noise.
    reference = run_in_fp32(subject)
    runs: dict[str, Run] = {}
    measurements: dict[str, Measurement] = {}
    patched: list[tuple[PatchReport, float]] = []

    def ours(clone: Subject) -> Run:
        start = time.perf_counter()
        report = patch(clone.model, cuda_graphs=cuda_graphs)
        patched.append((report, time.perf_counter() - start))
        for _ in range(CALLS_BEFORE_REPLAY if cuda_graphs else 0):
            clone.run()
        return clone.run

    runs["eager"], measurements["eager"] = _prepare(subject, lambda clone: clone.run, reference)
    runs["ours"], measurements["ours"] = _prepare(subject, ours, reference)
    failed_peers = {}
    for name, peer in peers.items():
        try:
            runs[name], measurements[name] = _prepare(subject, peer, reference)
        except Exception as error:  # A compiler can fail in any way, and the rest still counts.
            failed_peers[name] = f"{type(error).__name__}: {error}"
    if device.type == "cuda":
        for run in runs.values():
            _warm_up(run)
        for name, time_us in median_times(runs, rounds, torch.cuda.synchronize).items():
            measurements[name].time_us = time_us
    return Comparison(*patched[0], measurements, failed_peers)


def run_stock(subject: Subject) -> None:
    """Makes sure that the inputs fit the model, before the patch could be blamed."""
    try:
        subject.run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise VerifyError(
            f"the stock model does not take the inputs made for it ({subject.description}): {error}"
        ) from error


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """One takes tenths of a second, walks every variant's objects, and comes every so many passes.

    So it can fall on the same variant in each round. Young garbage is collected as usual.
    """
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_without_full_collections()
def median_times(
    runs: Mapping[str, Run],
    rounds: int,
    synchronize: Callable[[], None],
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Microseconds by the wall clock. Interleaving the runs spreads a drift in clocks evenly."""

    def mean_over(seconds: float, run: Run) -> float:
        synchronize()
        start, passes = clock(), 0
        while passes == 0 or clock() - start < seconds:
            run()
            synchronize()
            passes += 1
        return (clock() - start) * 1e6 / passes

    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            mean_over(_SETTLING_SECONDS, run)
            samples[name].append(mean_over(_TIMED_SECONDS, run))
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


def _warm_up(run: Run) -> None:
    """Preparing a later variant may have outdated this one's plans. They return after a few calls.

    A model whose passes take so long that this ends early keeps the GPU busy without plans.
    """
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    for _ in range(_WARM_UP_PASSES):
        if time.perf_counter() < deadline:
            run()
            torch.cuda.synchronize()


def _prepare(
    subject: Subject, make_run: Callable[[Subject], Run], reference: Tensor
) -> tuple[Run, Measurement]:
    device = subject.device
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    before = memory.held_bytes(device)
    clone = subject.clone()
    start = time.perf_counter()
    run = make_run(clone)
    run().cpu()  # Compiles, tunes, and fills caches.
    ready_seconds = time.perf_counter() - start
    for _ in range(_PASSES_BEFORE_PLANS if device.type == "cuda" else 0):
        run()
    kept = memory.held_bytes(device) - before
    torch.manual_seed(0)
    output, passing = memory.passing_bytes(run, device)
    measurement = Measurement(relative_error(output, reference), ready_seconds=ready_seconds)
    if device.type == "cuda":
        measurement.peak_bytes = memory.shared_bytes(clone.model, subject.model) + kept + passing
    return run, measurement
