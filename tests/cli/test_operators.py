"""The commands on chapter 13, whose steps belong to several operators."""

import re

import pytest

from workbook_cli import WorkbookError, main
from workbook_cli.building import build, gpu
from workbook_cli.commands import exercises
from workbook_cli.course import blocks, manifest
from workbook_cli.grading import grader


@pytest.fixture
def graded(monkeypatch):
    """Stands in for an H100, on which step N takes 1 / N of a millisecond. Lists who was run."""
    numbers = []

    def run(step, device, *_):
        numbers.extend([step.number] * (device == "gpu"))
        timing = {"case": "all alike", "time_us": 1000 / step.number, "copy_us": 1, "bytes": 1}
        budgets = {"flops": 0, "min_copy_share": 0, "min_tflops": 0}
        return grader.Grade(step, device, events=[{"event": "timing", **timing, **budgets}])

    monkeypatch.setattr(gpu, "find", lambda: gpu.Gpu("H100", gpu.HOPPER))
    monkeypatch.setattr(grader, "run", run)
    monkeypatch.setattr(build, "build", lambda *_, **__: None)
    return numbers


def test_each_ladder_ends_in_its_only_production_step():
    rungs = [step for step in manifest.all_steps() if step.is_in_ladder]
    for ladder in {step.ladder for step in rungs}:
        steps = [step for step in rungs if step.ladder == ladder]
        last = steps[-1:] if steps[0].has_launcher and not steps[0].levels else []
        assert [step for step in steps if step.is_production] == last
        assert [manifest.step_before(step) for step in steps] == [None, *steps[:-1]]


@pytest.mark.parametrize(("step", "timed"), [("9", [9]), ("10", [10, 9])])
def test_one_step_is_compared_only_with_its_own_operator(graded, capsys, step, timed):
    main.main(["check", "13", step, "--solution"])
    assert graded == timed
    assert re.findall(r"[\d.]+x", capsys.readouterr().out) == ["1.11x"] * (len(timed) - 1)


@pytest.mark.parametrize("chapter", ["13_backward", "15_int8_gemm"])  # The second alternates.
def test_each_operator_gets_a_table_and_no_gain_over_another(graded, capsys, chapter):
    main.main(["check", chapter, "--solution"])
    steps = manifest.select(chapter)
    operators = list(dict.fromkeys(step.operator for step in steps))
    output = capsys.readouterr().out
    assert graded == [step.number for step in steps]
    assert re.findall(rf"{chapter}, (\w+): the solutions", output) == operators
    assert len(re.findall(r"[\d.]+x", output)) == sum(
        manifest.step_before(step) is not None for step in steps
    )


@pytest.mark.parametrize("numbers", [(), ("8", "9")])
def test_a_lesson_cannot_compare_two_operators(numbers):
    with pytest.raises(WorkbookError, match="softmax_backward with 13_backward, cross_entropy"):
        blocks.measure("13", *numbers)


def test_list_names_operators_only_where_there_are_several(capsys):
    exercises.list_steps(as_json=False)
    output = capsys.readouterr().out
    assert re.search(r"8_softmax .* softmax_backward", output)
    assert len(re.findall(r"status +operator", output)) == 5


def test_check_grades_an_exercise_with_its_operators_suite(checkout):
    checkout.hand_in(13, 9, ("column + i == target", "column == target"))
    assert re.search(r"wrong value: grad_input", checkout.check(13, 9, status=1))
