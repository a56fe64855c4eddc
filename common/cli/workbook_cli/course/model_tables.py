"""The generated tables of whole models."""

from collections.abc import Iterable, Sequence

from workbook_cli.base.display import figure
from workbook_cli.base.paths import RESULTS
from workbook_cli.course import results
from workbook_cli.course.tables import NAMES, NOT_MEASURED, markdown, origin


def headline(*names: str) -> str:
    """bf16 and 8 bits side by side. In brackets are the seconds until the first pass has ended."""

    def cell(row: results.Row) -> str:
        ready = f" ({row['ready_seconds']:.1f} s)" if "ready_seconds" in row else ""
        return f"{figure(row['time_us'] / 1e3)}{ready}"

    table = []
    for label, rows in _models(names, results.load()).items():
        cells = [label, figure(rows["eager"]["time_us"] / 1e3)]
        for peer, ours in (("compile", "ours"), ("fp8+compile", "int8")):
            cells += [cell(rows[x]) if x in rows else "" for x in (peer, ours)]
            has_both = peer in rows and ours in rows
            cells.append(
                f"{rows[peer]['time_us'] / rows[ours]['time_us']:.2f}x" if has_both else ""
            )
        table.append(cells)
    in_bf16 = (">PyTorch", ">`torch.compile`", ">`patch`", ">Against compile")
    in_8_bits = (f">{NAMES['fp8+compile']}", ">`quantize`", ">Against FP8")
    return markdown(("Time in ms", *in_bf16, *in_8_bits), table) if table else NOT_MEASURED


def model_speed(*names: str) -> str:
    """The times of some models (all, if none is named), and our speed-ups."""
    table = []
    for label, rows in _models(names, results.load()).items():
        times = {impl: row["time_us"] for impl, row in rows.items()}
        # Where there are two compiled forms, the faster is the one to beat.
        compiled = min((times[impl] for impl in times if impl.startswith("compile")), default=None)
        peers = (times["eager"], compiled)
        milliseconds = (figure(time / 1e3) if time else "" for time in (*peers, times["ours"]))
        speed_ups = (f"{time / times['ours']:.2f}x" if time else "" for time in peers)
        table.append((label, *milliseconds, *speed_ups))
    headers = (">PyTorch, ms", ">`torch.compile`, ms", ">Ours, ms")
    headers_of_ratios = (">Against PyTorch", ">Against `torch.compile`")
    return markdown(("Model", *headers, *headers_of_ratios), table) if table else NOT_MEASURED


def model_accuracy(*names: str) -> str:
    """Their errors against the stock model in fp32, their peak memory, and the time to patch."""
    table = []
    for label, rows in _models(names, results.load()).items():
        eager, ours = rows["eager"], rows["ours"]
        errors = (f"{row['relative_error']:.5f}" for row in (eager, ours))
        ratio = f"{ours['relative_error'] / eager['relative_error']:.2f}"
        peaks = (
            f"{x['peak_bytes'] / 2**30:.2f}" if "peak_bytes" in x else "" for x in (eager, ours)
        )
        patching = f"{ours['patch_seconds']:.2f}" if "patch_seconds" in ours else ""
        table.append((label, *errors, ratio, *peaks, patching))
    headers = (">PyTorch's error", ">Ours", ">Ratio", ">PyTorch's peak, GiB", ">Ours, GiB")
    return markdown(("Model", *headers, ">`patch`, s"), table) if table else NOT_MEASURED


def model_choices(ours: str, peer: str) -> str:
    """The models that were recorded with an opt-in choice, such as `int8`, beside one peer.

    They come from the first card that has any, which is named below the table.
    """
    for path in RESULTS.values():
        models = _models((), results.read(path))
        if chosen := {label: x for label, x in models.items() if ours in x and peer in x}:
            break
    else:
        return NOT_MEASURED
    table = []
    for label, rows in chosen.items():
        both = (rows[peer], rows[ours])
        times = (figure(row["time_us"] / 1e3) for row in both)
        ratio = f"{rows[peer]['time_us'] / rows[ours]['time_us']:.2f}x"
        errors = (f"{row['relative_error']:.1%}" for row in both)
        peaks = (f"{row['peak_bytes'] / 2**30:.1f}" for row in both)
        table.append((label, *times, ratio, *errors, *peaks))
    name = "`patch`" if peer == "ours" else NAMES[peer]  # The next column is ours too.
    headers = (f">{name}, ms", ">Ours, ms", ">Our speed", ">Its error", ">Our error")
    headers_of_peaks = (">Its peak, GiB", ">Our peak, GiB")
    return f"{markdown(('Model', *headers, *headers_of_peaks), table)}\n\n{origin(rows[ours])}"


def _models(
    names: Sequence[str], recorded: Iterable[results.Row]
) -> dict[str, dict[str, results.Row]]:
    """The rows of each recorded model by implementation, under the model's label."""
    return {
        f"`{case}` {rows['ours'].get('description', '')}".strip(): rows
        for case, rows in results.by_model(recorded).items()
        if not names or case in names
    }
