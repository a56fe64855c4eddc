"""What `bench` records, and the tables that are made from it. No kernel runs."""

import json
import re

import pytest

from workbook_cli import WorkbookError, main
from workbook_cli.building import gpu
from workbook_cli.commands import bench
from workbook_cli.course import blocks, manifest, model_tables, results
from workbook_cli.grading import grade_tables
from workbook_cli.grading.grader import Grade


def rows_of(group, case, times, moved=None, **fields):
    rows = [
        {"group": group, "case": case, "impl": impl, "time_us": time, **fields}
        for impl, time in times.items()
    ]
    return [row | {"bytes": moved} if moved and row["impl"] == "copy" else row for row in rows]


def test_a_failed_group_keeps_its_old_rows_and_a_whole_one_is_recorded(monkeypatch, tmp_path):
    recorded = tmp_path / "h100.json"
    old = {"ours": 9, "copy": 9}
    results.save(rows_of("rope", "old", old) + rows_of("adaln", "old", old), recorded)

    def run_benchmarks(command, **_):
        assert command[-2:] == ["rope", "adaln"]
        rows = rows_of("rope", "new", {"ours": 1}) + rows_of("adaln", "new", {"ours": 1})
        measured = {"rows": rows, "versions": "", "whole_groups": ["adaln"]}
        bench.MEASUREMENTS.write_text(json.dumps(measured))

    monkeypatch.setenv("WORKBOOK_COMMIT", "abc")
    monkeypatch.setattr(gpu, "find", lambda: gpu.Gpu("H100", gpu.HOPPER))
    monkeypatch.setattr(bench, "RESULTS", {"H100": recorded})
    monkeypatch.setattr(bench, "MEASUREMENTS", tmp_path / "measurements.json")
    monkeypatch.setattr(bench, "relative", str)
    monkeypatch.setattr(bench.subprocess, "run", run_benchmarks)
    for skipped in (
        "building.environment.require_modules",
        "building.build.build",
        "building.toolchain.why_no_binding",
        "commands.generate.refresh_documents",
    ):
        monkeypatch.setattr(f"workbook_cli.{skipped}", lambda *_, **__: None)

    with pytest.raises(WorkbookError, match=r"Nothing was recorded for rope\."):
        main.main(["bench", "5", "adaln", "6"])
    cases = {(row["group"], row["case"]) for row in results.read(recorded)}
    assert cases == {("rope", "old"), ("adaln", "new")}


def test_a_group_comes_from_the_first_card_that_has_it(monkeypatch, tmp_path):
    files = {"H100": tmp_path / "h100.json", "H200": tmp_path / "h200.json"}
    monkeypatch.setattr(results, "RESULTS", files)
    results.save(rows_of("rope", "first", {"ours": 1}), files["H100"])
    later = rows_of("rope", "second", {"ours": 2}) + rows_of("adaln", "only", {"ours": 3})
    results.save(later, files["H200"])
    assert [row["case"] for row in results.load()] == ["first", "only"]


@pytest.fixture
def _three_cases(monkeypatch):
    rows = [
        *rows_of("rope", "large", {"ours": 10, "copy": 10, "eager": 20, "step:1": 1}, 50_000_000),
        *rows_of("rope", "swept", {"ours": 100, "copy": 64, "liger": 95}, 10**9, sweep=True),
        *rows_of("rope", "small", {"ours": 5, "copy": 1, "eager": 9, "compile": 4}, 49_999_999),
    ]
    monkeypatch.setattr(results, "load", lambda: rows)


@pytest.mark.usefixtures("_three_cases")
def test_the_summary_takes_shares_from_large_cases_and_the_worst_from_all():
    assert blocks.summary().endswith(" | 3 | 80.0% | 64.0% | 1.25x | small |")


@pytest.mark.usefixtures("_three_cases")
def test_only_the_full_table_has_the_sweep():
    assert "swept" in blocks.all_cases("rope")
    assert "swept" not in blocks.cases("rope")
    assert "large" in blocks.cases("rope")


def test_the_tables_of_models(monkeypatch):
    def row(case, impl, time_ms, error, **more):
        measured = {"time_us": time_ms * 1e3, "relative_error": error}
        return {"group": "model", "case": case, "impl": impl, **measured, **more}

    rows = [
        row("sdxl", "eager", 90, 0.02, peak_bytes=2**32),
        row("sdxl", "ours", 60, 0.01, peak_bytes=2**31, patch_seconds=0.25, description="UNet"),
        row("sdxl", "compile", 75, 0.01),
        row("sdxl", "graphs", 30, 0.01, peak_bytes=3 * 2**30, description="UNet"),
        row("sdxl", "compile+graphs", 45, 0.01),
        row("sdxl", "compile tuned", 36, 0.01),
        row("bare", "eager", 200, 0.01),
        row("bare", "ours", 100, 0.01),
    ]
    monkeypatch.setattr(results, "load", lambda: rows)
    assert model_tables.model_speed().splitlines()[2:] == [
        "| `sdxl` UNet | 90 | 75 | 60 | 1.50x | 1.25x |",
        "| `sdxl graphs` UNet | 90 | 36 | 30 | 3.00x | 1.20x |",
        "| `bare` | 200 |  | 100 | 2.00x |  |",
    ]
    assert model_tables.model_accuracy().splitlines()[2:] == [
        "| `sdxl` UNet | 0.02000 | 0.01000 | 0.50 | 4.00 | 2.00 | 0.25 |",
        "| `sdxl graphs` UNet | 0.02000 | 0.01000 | 0.50 | 4.00 | 3.00 |  |",
        "| `bare` | 0.01000 | 0.01000 | 1.00 |  |  |  |",
    ]
    rows += [row("bare", "fp8+compile", 75, 0.04, ready_seconds=31.26), row("bare", "int8", 60, 0)]
    assert model_tables.headline("sdxl", "bare").splitlines()[2:] == [
        "| `sdxl` UNet | 90 | 75 | 60 | 1.25x |  |  |  |",
        "| `bare` | 200 |  | 100 |  | 75 (31.3 s) | 60 | 1.25x |",
    ]
    assert "sdxl" not in model_tables.model_speed("bare")
    assert model_tables.model_accuracy("flux") == blocks.NOT_MEASURED


def test_the_tables_of_matrix_products(monkeypatch):
    origin = {"device": "H100", "versions": ""}
    square = {"ours": 10, "cublas": 20, "step:10_multicast": 40}
    rows = [
        *rows_of("gemm", "square bias", square, flops=8 * 10**9, **origin),
        *rows_of("gemm", "wide bias", {"ours": 8, "cublas": 1}, flops=10**9),
        *rows_of("gemm", "modulation", {"ours": 10, "cublas": 12, "copy": 9}, 10**8),
    ]
    monkeypatch.setattr(results, "load", lambda: rows)
    assert blocks.against("gemm", "cublas", "bias").splitlines()[2:] == [
        "| square bias | 800 | 400 | 2.000x |",
        "| wide bias | 125 | 1,000 | 0.125x |",
        "| Geometric mean |  |  | 0.500x |",
    ]
    assert "| modulation | 10 | 9 | 0.900x |" in blocks.against("gemm", "copy")
    assert blocks.against("gemm", "cublaslt") == blocks.NOT_MEASURED
    assert f"multicast | 40 | 200 | {'█' * 10} 50% |" in blocks.measure("11", "10")
    assert blocks.measure("11", "1") == blocks.NOT_MEASURED


def test_the_tables_of_attention(monkeypatch):
    def case(name, times, our_error=0.002):
        rows = rows_of("attention", name, times, flops=10**9, device="H100", versions="")
        return [x | {"relative_error": our_error if x["impl"] == "ours" else 0.004} for x in rows]

    rows = [
        *case("long", {"step:7_persistent": 4, "ours": 1, "cudnn": 2, "eager": 8}),
        *case("few", {"step:7_persistent": 8, "step:9_split_kv": 2, "ours": 1, "cudnn": 2}, 0.006),
        *case("wide", {"step:8_wide_heads": 5, "ours": 2, "eager": 10}),
    ]
    monkeypatch.setattr(results, "load", lambda: rows)
    assert f"blocks | 4 | 250 | {'█' * 10} 50% |" in blocks.measure("12", "7")
    assert "blocks | 8 | 125 |" in blocks.measure("12", "7", "9")
    assert "blocks | 8 | 125 |" in blocks.measure_on("few", "12", "7")
    assert blocks.measure_on("wide", "12", "7") == blocks.NOT_MEASURED
    assert "| wide | µs | TFLOP/s | Speed against PyTorch |" in blocks.measure("12", "8")
    monkeypatch.setattr(results, "load", lambda: case("wide", {"step:8_wide_heads": 1, "eager": 8}))
    assert f"| {'█' * 40} 800% |" in blocks.measure("12", "8")  # And not 160, wider than the page.
    monkeypatch.setattr(results, "load", lambda: rows)
    assert blocks.errors("attention", "cudnn").splitlines()[2:] == [
        "| long | 0.00200 | 0.00400 | 0.50 |",
        "| few | 0.00600 | 0.00400 | 1.50 |",
    ]
    assert blocks.errors("attention", "cudnn", "wide") == blocks.NOT_MEASURED
    assert model_tables.model_accuracy() == blocks.NOT_MEASURED


def test_steps_are_compared_on_the_first_case_that_has_them_all():
    online, on_chip = (manifest.select("10", number)[0] for number in "34")
    rows = rows_of("softmax", "wide", {"step:3_online": 2})
    rows += rows_of("softmax", "narrow", {"step:3_online": 2, "step:4_row_on_chip": 1})
    assert results.ladder(rows, online)[0] == "wide"
    assert results.ladder(rows, online, on_chip)[0] == "narrow"


def test_a_ladder_shows_each_step_against_its_own_limit(capsys):
    def grade(number, case, time, **fields):
        timing = {"case": case, "time_us": time, "copy_us": 9, "bytes": 10**6, "flops": 0}
        budgets = {"min_copy_share": 0, "min_tflops": 0}
        (step,) = manifest.select("11", number)
        return Grade(step, "gpu", events=[{"event": "timing", **timing, **budgets, **fields}])

    grades = [
        grade("1", "thin", 10, min_copy_share=0.7),
        grade("2", "square", 400, flops=10**9, min_tflops=0.5),
        grade("5", "square", 4, flops=10**9, min_tflops=100),
    ]
    grade_tables.show_ladder("Ladder", grades)
    lines = [re.findall(r"[\w.%]+", line) for line in capsys.readouterr().out.splitlines()]
    assert ["1_gemv", "10", "90%", "70%", "pass"] in lines
    assert ["2_naive", "400", "2.50", "0.5", "pass"] in lines  # No gain over another case.
    assert ["5_wmma", "4", "250", "100.00x", "100", "pass"] in lines
