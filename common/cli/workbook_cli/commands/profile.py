"""`profile`: the few counters that explain a memory-bound kernel."""

import math
from dataclasses import dataclass

from workbook_cli import WorkbookError
from workbook_cli.base import display
from workbook_cli.base.paths import relative
from workbook_cli.building import build, gpu
from workbook_cli.building.gpu import Device
from workbook_cli.commands import check
from workbook_cli.course import manifest
from workbook_cli.course.manifest import Step
from workbook_cli.grading import grader, ncu


@dataclass(frozen=True)
class Counter:
    """A counter of Nsight Compute, and how to read it."""

    name: str
    label: str
    meaning: str  # A format string, which may use `card`.
    scale: float = 1.0


COUNTERS = (
    Counter(
        "gpu__time_duration.sum",
        "time (µs)",
        "One launch with cold caches. `check` gives the steadier figure.",
        1e-3,
    ),
    Counter(
        "dram__throughput.avg.pct_of_peak_sustained_elapsed",
        "memory busy (%)",
        "Share of the memory's peak rate. From about 80 there is little left to gain.",
    ),
    Counter(
        "dram__bytes_read.sum",
        "read from memory (MB)",
        "More than the inputs hold means that something is fetched twice.",
        1e-6,
    ),
    Counter(
        "l1tex__average_t_sectors_per_request_pipe_lsu_mem_global_op_ld.ratio",
        "sectors per load",
        "When coalesced, this equals the bytes that each lane loads: 2 for bf16, 16 for vectors.",
    ),
    Counter(
        "sm__warps_active.avg.pct_of_peak_sustained_active",
        "occupancy (%)",
        "Resident warps, as a share of what an SM can hold. More warps hide more latency.",
    ),
    Counter("launch__grid_size", "blocks", "With fewer than {card.sm_count}, some SMs are idle."),
    Counter(
        "launch__registers_per_thread",
        "registers per thread",
        "Above 32, fewer warps fit in an SM.",
    ),
    Counter(
        "smsp__average_warps_issue_stalled_long_scoreboard_per_issue_active.ratio",
        "cycles waiting for memory",
        "Per instruction. If it is high while the memory is idle, too few bytes are in flight.",
    ),
    Counter(
        "smsp__average_warps_issue_stalled_barrier_per_issue_active.ratio",
        "cycles waiting at barriers",
        "Per instruction. Shuffles can replace most barriers.",
    ),
)


def profile(step: Step, solution: bool, requested: Device | None) -> bool:
    """Shows a GPU's counters for one full-size launch, or else the simulator's counts."""
    (step,) = manifest.kernel_steps([step], "profile")
    device, sentence = gpu.choose_device(step, requested)
    if device == "sim":
        display.say("Nsight Compute did not run: it needs a GPU. These are the simulator's counts.")
        if step.is_slow:
            report = step.solution if solution else step.exercise
            path = relative(report.with_suffix(manifest.REPORT_SUFFIX))
            kernel = "the solution" if solution else "the kernel as it is handed out"
            display.say(f"Its report on {kernel} is in {path}.")
        return check.check([step], check.Request(solution, requested))
    display.say(sentence)
    module = grader.module_target(step, solution)
    build.build([grader.grader_target(step, device), *([module] if solution else [])])
    if not solution and (messages := build.build_exercise(step, device)) is not None:
        raise WorkbookError(f"{step.name} does not compile:\n{messages}")
    launches = ncu.measure(step, module, [counter.name for counter in COUNTERS], ["--profile"])
    card = gpu.require("profile")
    for number, values in enumerate(launches, start=1):
        rows = []
        for counter in COUNTERS:
            value = values.get(counter.name, math.nan) * counter.scale
            shown = "unknown" if math.isnan(value) else display.figure(value)
            rows.append((counter.label, shown, counter.meaning.format(card=card)))
        title = f"{step.name}, kernel {number} of {len(launches)}"
        display.table(title, ("counter", ">value", "how to read it"), rows)
    return True
