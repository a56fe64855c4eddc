"""The benchmarks' dry run, and the parts of their method that need no GPU."""

import contextlib
import itertools
import json
import re
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch

import ltx_kernels
import target

HAS_PYTHON_H = Path(sysconfig.get_path("include"), "Python.h").exists()
pytestmark = [
    pytest.mark.skipif(target.ON_GPU, reason="a dry run is for the simulator"),
    pytest.mark.skipif(not HAS_PYTHON_H, reason="the benchmarks' binding needs Python.h"),
]

RECORDED = json.loads((target.REPOSITORY / "docs/results/h100.json").read_text())["rows"]
MANIFEST = json.loads((target.REPOSITORY / "chapters/manifest.json").read_text())
# The first two chapters have no function in ltx_kernels, and one of another kind has no kernel.
GROUPS = [x["name"].partition("_")[2] for x in MANIFEST["chapters"][3:] if "kind" not in x]
GROUPS.remove("practice")  # Nor has this one.
WITH_WGMMA = {"gemm", "attention", "int8_gemm", "int8_attention", "convolution"}
ONLY_WITH_STEPS = {"32760x12x128 bf16 from positions", "1x24x4608x4608x128 bf16 to codes"}


@pytest.fixture(autouse=True)
def _dry(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBOOK_DEVICE", "sim")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # Or a run would set it for good.
    monkeypatch.syspath_prepend(target.REPOSITORY / "tests")


@pytest.fixture
def dry_run(monkeypatch, tmp_path):
    """Runs `python -m benchmarks` in this process. Gives its exit message, and its file."""

    def run(*arguments):
        output = tmp_path / "rows.json"
        build = target.PACKAGE_ROOT.parents[1]
        monkeypatch.setattr(sys, "argv", ["", str(build), str(output), *arguments, "--dry-run"])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("benchmarks")
        return stop.value.code, json.loads(output.read_text())

    return run


def cases_in(rows, group):
    return {row["case"] for row in rows if row["group"] == group}


@pytest.mark.parametrize(
    "group", [pytest.param(x, marks=pytest.mark.wgmma) if x in WITH_WGMMA else x for x in GROUPS]
)
def test_every_case_agrees_with_float64_and_keeps_its_recorded_name(dry_run, group):
    message, measured = dry_run(group)
    assert (message, measured["whole_groups"]) == (None, [group])
    assert cases_in(measured["rows"], group) >= cases_in(RECORDED, group) - ONLY_WITH_STEPS


@pytest.mark.wgmma
def test_the_examples_give_the_right_result(tmp_path):
    build, output = target.PACKAGE_ROOT.parents[1], tmp_path / "rows.json"
    if not (build / "steps" / "cute_gemm.so").exists():
        pytest.skip("`./workbook test` fetches CUTLASS and builds the example")
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        build,
        output,
        "examples",
        "--dry-run",
        "--steps",
    ]
    subprocess.run(command, cwd=target.REPOSITORY / "tests", check=True)
    assert "cute" in {row["impl"] for row in json.loads(output.read_text())["rows"]}


@pytest.mark.wgmma
def test_every_recorded_step_gets_arguments_that_give_the_right_result(tmp_path):
    def steps_in(rows):
        return {(x["group"], x["case"], x["impl"]) for x in rows if x["impl"].startswith("step:")}

    groups, cases, _ = map(set, zip(*steps_in(RECORDED), strict=True))
    pattern = "|".join(f"^{re.escape(case)}$" for case in cases | ONLY_WITH_STEPS)
    output = tmp_path / "rows.json"
    # In a new process, because the steps must find the simulator before torch's CUDA runtime.
    command = [sys.executable, "-m", "benchmarks", target.PACKAGE_ROOT.parents[1], output, *groups]
    command += ["--dry-run", "--steps", "--select", pattern]
    subprocess.run(command, cwd=target.REPOSITORY / "tests", check=True)
    rows = json.loads(output.read_text())["rows"]
    assert steps_in(rows) >= steps_in(RECORDED)
    assert {row["case"] for row in rows} >= ONLY_WITH_STEPS


def test_a_wrong_last_element_fails_its_case_and_no_other(dry_run, monkeypatch):
    silu = ltx_kernels.silu

    def wrong(x):
        result = silu(x)
        result[-1, -1] += 1
        return result

    monkeypatch.setattr(ltx_kernels, "silu", wrong)
    message, measured = dry_run("activations", "rms_norm")
    assert measured["failures"] == ["activations: 640x16384 bf16 SiLU"]
    assert "640x16384 bf16 SiLU" in message
    assert measured["whole_groups"] == ["rms_norm"]
    assert "4x256 bf16 SwiGLU wall clock" in cases_in(measured["rows"], "activations")


def test_a_selection_makes_no_group_whole(dry_run):
    message, measured = dry_run("rms_norm", "--select", "^252x")
    assert (message, measured["whole_groups"]) == (None, [])
    assert cases_in(measured["rows"], "rms_norm") == {"252x2048 bf16"}
    assert dry_run("rms_norm", "--select", "nothing")[0] == "No case was selected."


@pytest.mark.parametrize(("noise", "rounds"), [(0.001, 7), (0.05, 21)])
def test_noise_earns_more_rounds_and_a_slow_peer_gets_few(monkeypatch, noise, rounds):
    from benchmarks import timing

    monkeypatch.setattr(timing, "DRY_RUN", False)
    calls = []

    def timer(name, *times):
        sequence = itertools.cycle(times)
        return lambda: calls.append(name) or next(sequence)

    timers = {
        "ours": timer("ours", 10),
        "fast": timer("fast", 11 * (1 - noise), 11, 11 * (1 + noise)),
        "slow": timer("slow", 40, 50, 60),
    }
    assert timing.medians(timers) == {"ours": 10, "fast": 11, "slow": 50}
    assert [calls.count(name) for name in timers] == [rounds, rounds, 3]


def test_compiling_ahead_runs_nothing(monkeypatch):
    from benchmarks.peers import Compiled

    graphs = []
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda _: lambda x, _: graphs.append(x))
    x = torch.zeros(3)
    Compiled(lambda x: x.add_(1)).precompile(x)
    assert len(graphs) == 1
    assert not x.any()


def test_a_graph_is_long_enough_to_time_and_gives_the_time_of_one_call(monkeypatch):
    """A dry run takes another path. The mocks have only the attributes of torch's classes."""
    from benchmarks import replay

    for name in ("CUDAGraph", "graph", "Event"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    calls = []
    torch.cuda.graph.side_effect = lambda *_, **__: calls.clear() or contextlib.nullcontext()
    torch.cuda.Event.return_value.elapsed_time.side_effect = lambda _: len(calls) * 0.05
    timer = replay.GraphReplay(lambda x: calls.append(x) or x, [(torch.ones(1),)] * 4)
    assert timer.microseconds() == pytest.approx(50)
    assert len(calls) * 50 == replay.REPLAY_US
