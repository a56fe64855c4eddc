"""The speed budgets against the recorded times, and how budgets and errors reach the learner."""

import json
import math
import re

import pytest

from workbook_cli.base.paths import MANIFEST, RESULTS
from workbook_cli.building import build, gpu
from workbook_cli.commands import check
from workbook_cli.course import manifest, results
from workbook_cli.grading import grade_tables, grader
from workbook_cli.grading.grader import Grade

# The other steps were recorded as `ours`, or at several sizes. These are the cases that are timed.
CASES = {
    "10_softmax_1_naive": "16384x4096 bf16",
    "10_softmax_2_safe": "16384x4096 bf16",
    "10_softmax_3_online": "16384x4096 bf16",
    "13_backward_1_activation": "8192x5120 bf16 GEGLU erf",
    "13_backward_6_adaln": "4096x3072 bf16 AdaLN, all gradients",
    "13_backward_7_qk_norm_rope": "4608x24x128 bf16 QK-norm, FLUX.1",
    "17_convolution_2_im2col": "1x256x256x256 im2col alone",
}
# The benchmarks time more than these graders do, such as the quantising. measure_budgets.py shows
# that their budgets leave room.
NOT_COMPARABLE = ["16 4", "16 5", "16 6", "16 7", "17 5", "18 4"]
# Each of these is faster than the step before by enough for a time to tell them apart.
GAINS = ["1 2", "1 3", "1 4", "2 2", "3 2", "3 4", "3 6", "4 2", "4 3", "5 2", "6 2", "7 2", "8 2"]
GAINS += ["8 3", "11 3", "11 4", "11 5", "11 6", "11 7", "12 3", "12 4", "13 3"]


def budget_of(step):
    chapters = json.loads(MANIFEST.read_text())["chapters"]
    [steps] = [chapter["steps"] for chapter in chapters if chapter["name"] == step.chapter]
    [entry] = [entry for entry in steps if entry["name"] == step.name]
    return entry.get("min_tflops") or entry.get("min_copy_share")


def is_recorded(rows, step):
    return any(row["group"] == step.chapter.partition("_")[2] for row in rows)


def recorded_speed(rows, step):
    if step.arguments in NOT_COMPARABLE:
        return math.inf
    case, times = results.ladder(rows, step)
    if step.id in CASES:
        case = CASES[step.id]
        times = results.times_by_case(rows, step.chapter.partition("_")[2])[case]
    time = times.get(results.impl_of(step)) or times["ours"]
    flops = results.flops_of(rows, case)
    return flops / time / 1e6 if flops else times["copy"] / time


def test_each_speed_budget_leaves_the_solution_room_and_fails_a_slower_step():
    rows = results.read(RESULTS["H100"])
    for step in manifest.kernel_steps(manifest.all_steps(), "this test"):
        if not step.is_in_ladder or step.levels:
            continue
        if not is_recorded(rows, step):
            assert budget_of(step) is None, "a budget without a measurement"
            continue
        assert budget_of(step) <= 0.9 * recorded_speed(rows, step), step.id
        if step.arguments in GAINS:
            assert budget_of(step) > recorded_speed(rows, manifest.step_before(step)), step.id


@pytest.mark.parametrize("step", [x for x in manifest.all_steps() if x.levels], ids=lambda x: x.id)
def test_the_counts_give_no_example_a_level_that_its_recorded_speed_would_not(step):
    rows = results.read(RESULTS["H100"])
    speeds = [level.min_tflops or level.min_copy_share for level in step.levels]
    if not is_recorded(rows, step):
        assert not any(speeds), "a budget without a measurement"
        return
    assert 0 == speeds[0] < speeds[1] < speeds[2]
    for level, speed in zip(step.levels[1:], speeds[1:], strict=True):
        if level.like or level is step.levels[-1]:
            (example,) = manifest.select(step.chapter, level.like or step.name)
            assert speed <= 0.9 * recorded_speed(rows, example), level.name


@pytest.mark.parametrize(
    ("on_simulator", "failure"),
    [
        ("over budget: the first wave", "over budget: the first wave"),
        ("unsupported at 9_persistent.cu:5: an instruction", None),
        (None, None),
    ],
)
def test_a_step_that_is_fast_enough_on_a_gpu_must_also_meet_its_counts(
    monkeypatch, on_simulator, failure
):
    def run(step, device, module, flags):
        return Grade(step, device, on_simulator if device == "sim" else None)

    monkeypatch.setattr(gpu, "find", lambda: gpu.Gpu("H100", gpu.HOPPER))
    monkeypatch.setattr(build, "build", lambda *_, **__: None)
    monkeypatch.setattr(build, "build_exercise", lambda *_: None)
    monkeypatch.setattr(grader, "run", run)
    (step,) = manifest.select("11", "9")
    assert check.grade_quietly(step, None).failure == failure


def test_the_error_column_is_the_largest_share_of_a_tolerance(capsys):
    (step,) = manifest.select("13", "9")
    errors = [{"event": "error", "share": share} for share in (0.25, 0.625, 0.0)]
    grade_tables.show_ladder("Ladder", [Grade(step, "sim", events=errors)])
    output = capsys.readouterr().out
    assert "tolerance used" in output
    assert re.search(r"9_cross_entropy +62\.5% ", output)


@pytest.mark.parametrize("device", ["sim", "gpu"])
@pytest.mark.parametrize("failure", [None, "wrong result: output[0]"])
def test_a_share_of_the_tolerance_is_explained_wherever_it_is_shown(capsys, device, failure):
    (step,) = manifest.select("1", "1")
    errors = [{"event": "error", "share": 0.99997}]
    grade_tables.show_ladder("Ladder", [Grade(step, device, failure, events=errors)])
    output = capsys.readouterr().out
    is_shown = failure is None
    assert ("100.0%" in output) == is_shown
    assert output.count("up to 100% is correct") == is_shown
