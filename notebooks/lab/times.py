"""Times, each of which says where it came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from workbook_cli.course import results, tables
from workbook_cli.course.manifest import Chapter, Step
from workbook_cli.grading.grader import Event

PEERS = {
    impl: tables.NAMES[impl].strip("`")
    for impl in ("copy", "eager", "compile", "cublas", "cublas_fp8", "cudnn", "liger")
}

Role = Literal["solution", "yours", "peer", "copy"]


@dataclass(frozen=True)
class Time:
    """How long one implementation takes on one case. Unknown amounts of work are 0."""

    label: str
    role: Role
    case: str
    origin: str
    time_us: float
    bytes: float
    flops: float


def label_of(step: Step, is_yours: bool = False) -> str:
    """What plots call a step."""
    return f"{'your ' if is_yours else ''}{step.name.replace('_', ' ')}"


def recorded_on(row: results.Row) -> str:
    """The label that every recorded figure carries."""
    return f"recorded on an {row['device']}, not measured here"


def recorded(chapter: Chapter, steps: Sequence[Step]) -> list[Time]:
    """The solutions and their peers, on each case that shows a step that no earlier case has."""
    labels = {results.impl_of(step): label_of(step) for step in steps}
    cases: dict[str, list[results.Row]] = {}
    for row in results.load():
        if row["group"] == chapter.group:
            cases.setdefault(row["case"], []).append(row)
    times, unseen = [], set(labels)
    for case, rows in cases.items():
        if unseen.isdisjoint(row["impl"] for row in rows):
            continue
        unseen -= {row["impl"] for row in rows}
        moved = max(row.get("bytes", 0) for row in rows)
        flops = max(row.get("flops", 0) for row in rows)
        for row in rows:
            impl = row["impl"]
            if label := (labels | PEERS).get(impl):
                role: Role = "solution" if impl in labels else "copy" if impl == "copy" else "peer"
                times.append(
                    Time(label, role, case, recorded_on(row), row["time_us"], moved, flops)
                )
    return times


def measured(step: Step, is_yours: bool, timing: Event, card: str) -> list[Time]:
    """A grader's timing of a step, and of the copy beside it if memory is the limit."""
    where = timing["case"], f"measured here, on the {card}"
    work = timing["bytes"], timing["flops"]
    role: Role = "yours" if is_yours else "solution"
    times = [Time(label_of(step, is_yours), role, *where, timing["time_us"], *work)]
    if not timing["flops"]:
        times.append(Time(PEERS["copy"], "copy", *where, timing["copy_us"], *work))
    return times
