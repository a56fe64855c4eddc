"""The two ways of timing: a kernel by graph replays, and a Python call by the wall clock."""

import math
import statistics
import time

import torch

from benchmarks.cases import Case
from benchmarks.device import DEVICE, DRY_RUN, synchronize
from benchmarks.peers import Compiled
from benchmarks.replay import GraphReplay, PlainReplay
from benchmarks.verification import OUR_LARGEST_FLOOR, is_ours, tensors, verify

CACHE_MULTIPLE = 4  # The input sets together are this many L2 caches, within these two limits:
MOST_SETS = 128
LARGEST_REPEATED_BYTES = 2 * 10**9  # A larger set flushes the cache by itself.

FEWEST_ROUNDS, MOST_ROUNDS = 7, 21
SETTLED = 0.0025  # The standard error of a median, over that median, at which the rounds stop.
# What takes this many times as long as ours decides nothing, and gets only a few rounds.
SLOW, SLOW_ROUNDS = 2, 3
# At the power limit the clock swings by a tenth, with a period of about a second. What is too slow
# to reach that limit is timed only briefly.
SETTLING_SECONDS, SUSTAINED_SECONDS, BRIEF_SECONDS = 0.1, 1.0, 0.12
PEERS_WITHOUT_GPU = ("eager", "cublas", "cublaslt", "unfused", "cute")


def runnable(implementations):
    """Those that this run can call. A dry run leaves out the peers that need a GPU."""
    return {
        name: function
        for name, function in implementations.items()
        if not DRY_RUN or is_ours(name) or name in PEERS_WITHOUT_GPU
    }


def compiled(function):
    """`function` under torch.compile. The run compiles it ahead, beside the other cases'."""
    return Compiled(function)


def bf16_normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def time_kernels(
    case,
    make_inputs,
    reference,
    implementations,
    floor=0.0,
    round_twice=(),
    split_axis=None,
    in_place=None,
    our_floor=OUR_LARGEST_FLOOR,
    flops=0,
):
    """Yields one case: a row for each implementation, and one for a copy of the bytes they move.

    `reference` takes float64 inputs. It and the implementations return a tensor or several.
    An element's error is measured against its size plus `floor`, which allows for cancellation.
    Ours get no more of it than `our_floor`.
    The steps named in `round_twice` get the tolerance of the peers.

    `split_axis` is an axis of the first input along which the work is independent, so that a large
    case can be verified in pieces. Every tensor is cut along its first axis of that length, if any.

    `in_place` has further peers, which overwrite their inputs. They are verified before the timing.

    `flops` is the work of a case that arithmetic limits. Its rows record that, and it has no copy.
    """
    implementations, in_place = runnable(implementations), runnable(in_place or {})
    if implementations["ours"] is None:
        return

    def check(outputs, inputs):
        verify(outputs, inputs, reference, floor, round_twice, split_axis, our_floor)

    def measure():
        return _measure(case, make_inputs, implementations, in_place, check, flops)

    def precompile():
        inputs = make_inputs()
        for name, function in (implementations | in_place).items():
            if isinstance(function, Compiled):
                function.precompile(*inputs)
            elif name == "liger":
                function(*inputs)

    yield Case(case, measure, precompile)


def time_with_errors(case, make_inputs, implementations, errors_of, flops=0):
    """Like `time_kernels`, for results too costly to check in full. Rows get a `relative_error`.

    `errors_of(outputs, inputs)` gives each implementation's, and raises if one is too large.
    """
    implementations = runnable(implementations)
    if implementations["ours"] is None:
        return

    def measure():
        errors = []  # Of each set of inputs. Only the first is checked for everyone.

        def check(outputs, inputs):
            errors.append(errors_of(outputs, inputs))

        rows = _measure(case, make_inputs, implementations, {}, check, flops)
        found = {name: {"relative_error": float(f"{x:.4g}")} for name, x in errors[0].items()}
        return [row | found.get(row["impl"], {}) for row in rows]

    yield Case(case, measure)


def time_calls(case, implementations, calls, rounds):
    """Yields a row for each function: the wall time of one call, Python included."""
    if DRY_RUN:
        calls = rounds = 1

    def microseconds(function):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    for function in implementations.values():
        microseconds(function)
    samples = [
        {name: microseconds(f) for name, f in implementations.items()} for _ in range(rounds)
    ]
    for name in implementations:
        yield _row(case, name, statistics.median(sample[name] for sample in samples))


def medians(timers):
    """Interleaves the timers, so that a drift in clocks or temperature affects all alike."""
    samples = {name: [] for name in timers}
    running = list(timers)
    for rounds in range(1, 1 + (1 if DRY_RUN else MOST_ROUNDS)):
        for name in running:
            samples[name].append(timers[name]())
        if rounds == SLOW_ROUNDS:
            limit = SLOW * statistics.median(samples["ours"])
            running = [name for name in running if min(samples[name]) <= limit]
        if rounds >= FEWEST_ROUNDS and all(_is_settled(samples[name]) for name in running):
            break
    return {name: statistics.median(times) for name, times in samples.items()}


def sustained(timers):
    """For the tensor cores. The card lowers its clock to stay within its power limit, by an amount
    that depends on the kernel. So each runs alone until that has happened, and is timed then."""

    def samples(timer, seconds):
        deadline, times = time.perf_counter() + seconds, [timer()]
        while time.perf_counter() < deadline and not DRY_RUN:
            times.append(timer())
        return times

    times, limit = {}, 2 * SLOW * timers["ours"]()
    for name, timer in timers.items():
        is_fast = timer() <= limit
        if is_fast:
            samples(timer, SETTLING_SECONDS)
        seconds = SUSTAINED_SECONDS if is_fast else BRIEF_SECONDS
        times[name] = statistics.fmean(samples(timer, seconds))
    return times


def count_sets(moved, cache):
    if moved > LARGEST_REPEATED_BYTES:
        return 1
    return min(MOST_SETS, max(2, math.ceil(CACHE_MULTIPLE * cache / moved)))


def sets_for(moved):
    """How many sets of inputs a call that moves this many bytes needs, to miss the cache."""
    return 1 if DRY_RUN else count_sets(moved, torch.cuda.get_device_properties(0).L2_cache_size)


def copy_replays(moved, count):
    """The limit for a call that moves this many bytes, in `count` sets."""
    replay_of = PlainReplay if DRY_RUN else GraphReplay
    # A copy reads and writes each byte, and an element has two: hence a quarter.
    sources = [(bf16_normal(moved // 4),) for _ in range(count)]
    # Within a graph a memcpy may go to a slow copy engine, so a plain kernel competes with it.
    return {
        "copy": replay_of(torch.clone, sources),
        "copy by kernel": replay_of(torch.neg, sources),
    }


def rows_with_copy(case, times, moved):
    """The rows for `times`, in which the faster of `copy_replays` stands for both."""
    copy = min(times.pop("copy"), times.pop("copy by kernel"))
    rows = [_row(case, name, microseconds) for name, microseconds in times.items()]
    return [*rows, _row(case, "copy", copy) | {"bytes": moved}]


def _is_settled(times):
    low, median, high = statistics.quantiles(times, n=4)
    # For normal noise this is the median's standard error, and an outlier does not move it.
    return (high - low) / math.sqrt(len(times)) <= SETTLED * median


def _measure(case, make_inputs, implementations, in_place, check, flops):
    first = make_inputs()
    moved = sum(x.nbytes for x in (*first, *tensors(implementations["ours"](*first))))
    count = sets_for(moved)
    sets = [first, *(make_inputs() for _ in range(count - 1))]

    replay_of = PlainReplay if DRY_RUN else GraphReplay
    replays = {name: replay_of(function, sets) for name, function in implementations.items()}
    if not flops:
        replays |= copy_replays(moved, count)
    # After this, only a replay can make the outputs right.
    for name in implementations:
        for outputs in replays[name].outputs:
            for output in outputs:
                output.fill_(math.nan if output.is_floating_point() else -1)
    # With no outputs of their own, these need twice the sets to fill as much of the cache.
    overwritten = [make_inputs() for _ in range(2 * count if in_place else 0)]
    for name, function in in_place.items():
        check({name: tensors(function(*(x.clone() for x in first)))}, first)
        replays[name] = replay_of(function, overwritten)

    timers = {name: replay.microseconds for name, replay in replays.items()}
    times = sustained(timers) if flops else medians(timers)
    for index, inputs in enumerate(sets):
        names = (name for name in implementations if index == 0 or is_ours(name))
        check({name: replays[name].outputs[index] for name in names}, inputs)
    if flops:
        return [_row(case, name, time) | {"flops": flops} for name, time in times.items()]
    return rows_with_copy(case, times, moved)


def _row(case, name, microseconds):
    return {"case": case, "impl": name, "time_us": round(microseconds, 2)}
