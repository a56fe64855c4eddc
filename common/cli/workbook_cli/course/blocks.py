"""The generated parts of the lessons and the manual: quoted source, and tables of results."""

import difflib
import itertools
import re
import statistics
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

from workbook_cli import WorkbookError
from workbook_cli.base.display import figure
from workbook_cli.base.paths import RESULTS, ROOT
from workbook_cli.course import manifest, model_tables, results, skeleton, supported_models
from workbook_cli.course.tables import NAMES, NOT_MEASURED, markdown, origin

BAR_LENGTH = 20
LARGE_BYTES = 50 * 10**6  # Below this, starting a kernel is much of its time.
COPY_MEGABYTES = (2, 10, 30, 100, 300, 10_000)  # A smaller copy may stay in the L2 cache.


def quote(path: str, first: str, last: str) -> str:
    """A file's lines from the first that contains `first` to the next that starts with `last`."""
    lines = skeleton.solved((ROOT / path).read_text(encoding="utf-8")).splitlines()
    try:
        begin = next(i for i, line in enumerate(lines) if first in line)
        end = next(i for i in range(begin, len(lines)) if lines[i].startswith(last))
    except StopIteration:
        raise WorkbookError(f"{path} has no lines from {first!r} to {last!r}.") from None
    return _code("\n".join(lines[begin : end + 1]), Path(path).suffix)


def solution(chapter: str, number: str) -> str:
    """The answers to a step's gaps, or the fix of its bug, folded away."""
    (step,) = manifest.select(chapter, number)
    text = step.solution.read_text(encoding="utf-8")
    answers = [_code(gap, step.suffix) for gap in skeleton.answers(text)]
    if step.is_debug:
        broken, fixed = step.skeleton().splitlines(), skeleton.solved(text).splitlines()
        _, _, *changes = difflib.unified_diff(broken, fixed, n=2, lineterm="")
        answers = ["\n".join(["```diff", *(x.rstrip() for x in changes), "```"])]
    return "\n\n".join(["<details>\n<summary>The solution</summary>", *answers, "</details>"])


def levels(chapter: str, number: str) -> str:
    """What each level of a step asks for, on the simulator and on an H100."""
    (step,) = manifest.select(chapter, number)
    table = []
    for level in step.levels[1:]:
        counts = ", ".join(f"`{count}`" for count in level.counts)
        speed = f"{level.min_copy_share:.0%} of a copy's speed" if level.min_copy_share else ""
        speed = f"{level.min_tflops:g} TFLOP/s" if level.min_tflops else speed
        table.append((level.name.capitalize(), counts, speed or "The same counts"))
    return markdown(("Level", "On the simulator", "On an H100"), table)


def measure(chapter: str, *numbers: str) -> str:
    """The recorded times of some steps (all, if none is named) beside the peers and the limit."""
    return measure_on("", chapter, *numbers)


def measure_on(pattern: str, chapter: str, *numbers: str) -> str:
    """The same in the first case that has all those steps, and matches `pattern`."""
    steps = [manifest.select(chapter, number)[0] for number in numbers]
    steps = steps or [step for step in manifest.select(chapter) if step.is_in_ladder]
    if len(ladders := dict.fromkeys(step.ladder for step in steps)) > 1:
        raise WorkbookError(f"one table cannot compare the steps of {' with '.join(ladders)}.")
    rows = results.load()
    case, times = results.ladder((x for x in rows if re.search(pattern, x["case"])), *steps)
    if not times:
        return NOT_MEASURED
    named = {f"step {step.number}: {step.title}": times[results.impl_of(step)] for step in steps}
    peers = ("bf16", "eager", "compile", "cublas", "cublas_fp8", "cudnn", "cudnn unfused", "copy")
    named |= {NAMES[impl]: times[impl] for impl in peers if impl in times}
    flops = results.flops_of(rows, case)
    limits = ("cublas", "cublas_fp8", "cudnn", "cudnn unfused", "eager") if flops else ("copy",)
    limit = next(x for x in limits if x in times)
    # A step may beat the peer many times over, and its bar must still fit the page.
    full_bar = BAR_LENGTH * min(1, 2 * min(named.values()) / times[limit])
    table = []
    for name, time in named.items():
        share = times[limit] / time
        bar = "█" * round(full_bar * share)
        rate = [figure(flops / time / 1e6)] if flops else []
        table.append((name, figure(time), *rate, f"{bar} {figure(100 * share)}%".strip()))
    speed = (">TFLOP/s", f"Speed against {NAMES[limit]}") if flops else ("Speed against the copy",)
    group = manifest.find_chapter(chapter).group
    return f"{markdown((case, '>µs', *speed), table)}\n\n{provenance(group)}"


def against(group: str, peer: str, pattern: str = "") -> str:
    """Our speed over one peer's in the cases that have it and match `pattern`, and the mean."""
    rows = results.load()
    measured = results.times_by_case(rows, group)
    chosen = [case for case in measured if peer in measured[case] and re.search(pattern, case)]
    if not chosen:
        return NOT_MEASURED
    in_flops = all(results.flops_of(rows, case) for case in chosen)
    ratios = [measured[case][peer] / measured[case]["ours"] for case in chosen]
    table = []
    for case, ratio in zip(chosen, ratios, strict=True):
        times = (measured[case]["ours"], measured[case][peer])
        cells = (results.flops_of(rows, case) / time / 1e6 if in_flops else time for time in times)
        table.append((case, *map(figure, cells), f"{ratio:.3f}x"))
    table.append(("Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.3f}x"))
    unit = "TFLOP/s" if in_flops else "Time in µs"
    return markdown((unit, ">ours", f">{NAMES[peer]}", ">Our speed"), table)


def left_to_cudnn() -> str:
    """The recorded convolutions on which `patch` does not run our kernel."""
    cases = dict.fromkeys(x["case"] for x in results.load() if x.get("patch_uses") is False)
    listed = "\n".join(f"- {case}" for case in cases)
    return f"`patch` does not use our kernel on these:\n\n{listed}" if cases else NOT_MEASURED


def errors(group: str, peer: str, pattern: str = "") -> str:
    """Our relative error beside one peer's, in the cases that have it and match `pattern`."""
    measured: dict[str, dict[str, float]] = {}
    for row in results.load():
        if row["group"] == group and "relative_error" in row and re.search(pattern, row["case"]):
            measured.setdefault(row["case"], {})[row["impl"]] = row["relative_error"]
    table = [
        (case, f"{x['ours']:.5f}", f"{x[peer]:.5f}", f"{x['ours'] / x[peer]:.2f}")
        for case, x in measured.items()
        if peer in x
    ]
    headers = ("Relative error", ">ours", f">{NAMES[peer]}", ">Ratio")
    return markdown(headers, table) if table else NOT_MEASURED


def summary() -> str:
    """For each chapter: how near its large cases come to the copy, and its worst against a peer."""
    rows = results.load()
    table = []
    for chapter in manifest.chapters():
        if not (measured := results.times_by_case(rows, chapter.group)):
            continue
        shares = results.copy_shares(rows, chapter.group, LARGE_BYTES)
        large = ["", ""]
        if shares:
            large = [f"{share:.1%}" for share in (statistics.geometric_mean(shares), min(shares))]
        ratio, worst = max((results.against_best_peer(x), case) for case, x in measured.items())
        table.append((chapter.title, str(len(measured)), *large, f"{ratio:.2f}x", worst))
    headers = ("Chapter", ">Cases", ">Mean share of the copy", ">Lowest share")
    headers_of_worst = (">Worst time against the best peer", "In the case")
    return markdown((*headers, *headers_of_worst), table) if table else NOT_MEASURED


def copy_rates() -> str:
    """The speed of the recorded copies on the H100, by their size."""
    copies = [row for row in results.read(RESULTS["H100"]) if "bytes" in row]
    table = []
    for low, high in itertools.pairwise(COPY_MEGABYTES):
        if rates := [
            x["bytes"] / x["time_us"] / 1e3 for x in copies if low < x["bytes"] / 1e6 <= high
        ]:
            table.append(
                (f"{low:,} to {high:,}", str(len(rates)), figure(statistics.median(rates)))
            )
    headers = ("Megabytes read and written", ">Cases", ">A copy's median GB/s")
    return markdown(headers, table) if table else NOT_MEASURED


def flop_rates(*groups_and_peers: str) -> str:
    """The median and the best TFLOP/s of ours and a peer, for each `GROUP:PEER`."""
    rows = results.load()
    table = []
    for group, peer in (text.split(":") for text in groups_and_peers):
        measured = results.times_by_case(rows, group)
        flops = {case: results.flops_of(rows, case) for case in measured if peer in measured[case]}
        for impl in ("ours", peer):
            if rates := [work / measured[x][impl] / 1e6 for x, work in flops.items() if work]:
                name = f"{manifest.find_chapter(group).title}, {NAMES[impl]}"
                table.append(
                    (name, str(len(rates)), *map(figure, (statistics.median(rates), max(rates))))
                )
    return markdown(("TFLOP/s", ">Cases", ">Median", ">Best"), table) if table else NOT_MEASURED


def cases(group: str, pattern: str = "") -> str:
    """A group's few chosen cases that match `pattern`, with a column for each implementation."""
    rows = (row for row in results.load() if re.search(pattern, row["case"]))
    return _cases([row for row in rows if not row.get("sweep")], group)


def all_cases(group: str, pattern: str = "") -> str:
    """The same with the sweep over the models' shapes."""
    return _cases([row for row in results.load() if re.search(pattern, row["case"])], group)


def _cases(rows: Iterable[results.Row], group: str) -> str:
    measured = results.times_by_case(rows, group)
    if not measured:
        return NOT_MEASURED
    impls = [impl for impl in NAMES if any(impl in times for times in measured.values())]
    table = [
        (case, *(figure(times[impl]) if impl in times else "" for impl in impls))
        for case, times in measured.items()
    ]
    return markdown(("Time in µs", *(f">{NAMES[impl]}" for impl in impls)), table)


def provenance(group: str) -> str:
    """The card and software that a group was measured with."""
    row = next((row for row in results.load() if row["group"] == group), None)
    return NOT_MEASURED if row is None else origin(row)


def _code(text: str, suffix: str) -> str:
    return f"```{manifest.LANGUAGES.get(suffix, 'cuda')}\n{textwrap.dedent(text).rstrip()}\n```"


KINDS: dict[str, Callable[..., str]] = {
    "quote": quote,
    "solution": solution,
    "levels": levels,
    "measure": measure,
    "measure_on": measure_on,
    "against": against,
    "left_to_cudnn": left_to_cudnn,
    "errors": errors,
    "summary": summary,
    "copy_rates": copy_rates,
    "flop_rates": flop_rates,
    "cases": cases,
    "all_cases": all_cases,
    "headline": model_tables.headline,
    "model_speed": model_tables.model_speed,
    "model_accuracy": model_tables.model_accuracy,
    "model_choices": model_tables.model_choices,
    "provenance": provenance,
    "supported_models": supported_models.describe,
}
