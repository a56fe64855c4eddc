"""The recorded measurements, from which every published figure is made."""

import json
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from pathlib import Path
from typing import TypedDict

from workbook_cli.base.paths import RESULTS
from workbook_cli.course.manifest import Step

STEP = "step:"
#: The group of the whole models. Nearly every other group is a chapter's.
MODEL_GROUP = "model"
#: The implementations that replay CUDA graphs, and what each stands for in a table of models.
WITH_GRAPHS = {"graphs": "ours", "compile+graphs": "compile", "compile tuned": "compile tuned"}
#: Our own kernels in other forms, which a case may show beside `ours`. They are no peers.
OUR_OTHERS = ("bf16", "fp8", "dense", "dense int8")


class _Optional(TypedDict, total=False):
    relative_error: float  # A model's, against the stock one in fp32, or attention's.
    peak_bytes: int  # Of a model's forward pass, its weights included.
    description: str  # These two are in a patched model's row.
    patch_seconds: float
    ready_seconds: float  # From the stock model to the end of this implementation's first pass.
    model: str  # Whose layer a convolution is,
    patch_uses: bool  # and whether `patch` runs our kernel on it.
    bytes: int  # In a copy's row: how many it reads and writes together.
    flops: int  # In the rows of a case that arithmetic limits, which has no copy.
    sweep: bool  # The case is one of many shapes, which only the full tables show.


class Row(_Optional):
    """The time of one implementation on one case."""

    group: str
    case: str
    impl: str
    time_us: float
    device: str
    commit: str
    versions: str


def load() -> list[Row]:
    """Each group's rows, from the first card that has it. So no table mixes cards."""
    rows: list[Row] = []
    for path in RESULTS.values():
        groups = {row["group"] for row in rows}
        rows += [row for row in read(path) if row["group"] not in groups]
    return rows


def read(path: Path) -> list[Row]:
    """Every row of a results file, or none if it does not exist."""
    return list(json.loads(path.read_text(encoding="utf-8"))["rows"]) if path.exists() else []


def save(measured: list[Row], path: Path) -> None:
    """Replaces the groups that were measured, and keeps the others."""
    groups = {row["group"] for row in measured}
    rows = [row for row in read(path) if row["group"] not in groups] + measured
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"rows": [\n{lines}\n]}}\n', encoding="utf-8")


def times_by_case(rows: Iterable[Row], group: str) -> dict[str, dict[str, float]]:
    """For each case of `group`, each implementation's time in microseconds."""
    cases: dict[str, dict[str, float]] = {}
    for row in rows:
        if row["group"] == group:
            cases.setdefault(row["case"], {})[row["impl"]] = row["time_us"]
    return cases


def by_model(rows: Iterable[Row]) -> dict[str, dict[str, Row]]:
    """Each model's rows by implementation. Those with CUDA graphs stand apart, as `NAME graphs`."""
    models: dict[str, dict[str, Row]] = {}
    for row in (row for row in rows if row["group"] == MODEL_GROUP):
        case, impl = row["case"], row["impl"]
        if impl not in WITH_GRAPHS:
            models.setdefault(case, {})[impl] = row
        if impl in WITH_GRAPHS or impl == "eager":
            models.setdefault(f"{case} graphs", {})[WITH_GRAPHS.get(impl, impl)] = row
    return {case: impls for case, impls in models.items() if "ours" in impls}


def copy_shares(rows: Sequence[Row], group: str, least_bytes: int) -> list[float]:
    """Our speed over the copy's, in each case of `group` that moves `least_bytes` or more."""
    times = times_by_case(rows, group)
    return [
        row["time_us"] / times[row["case"]]["ours"]
        for row in rows
        if row["group"] == group and row.get("bytes", 0) >= least_bytes
    ]


def flops_of(rows: Iterable[Row], case: str) -> int:
    """The operations of `case`, or 0 if memory is what limits it."""
    return next((row["flops"] for row in rows if row["case"] == case and "flops" in row), 0)


def against_best_peer(times: Mapping[str, float]) -> float:
    """Our time in a case over that of the fastest peer, or 0 if it has none."""
    others = (impl for impl in times if impl not in ("ours", "copy", *OUR_OTHERS))
    return times["ours"] / min((times[x] for x in others if not x.startswith(STEP)), default=inf)


def impl_of(step: Step) -> str:
    """The name under which a step's solution is recorded."""
    return f"{STEP}{step.name}"


def card_of(rows: Iterable[Row], step: Step) -> str:
    """The short name of the card on which the chapter of `step` was recorded."""
    device = next(row["device"] for row in rows if row["group"] == step.chapter.partition("_")[2])
    return next(card for card in RESULTS if card in device)


def ladder(rows: Iterable[Row], *steps: Step) -> tuple[str, dict[str, float]]:
    """The first case on which all of `steps`, of one chapter, were measured, and its times."""
    for case, times in times_by_case(rows, steps[0].chapter.partition("_")[2]).items():
        if all(impl_of(step) in times for step in steps):
            return case, times
    return "", {}
