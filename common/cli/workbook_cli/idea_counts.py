"""Judges a step's counts after it has passed on a GPU, where a time cannot show every idea."""

from workbook_cli import build, grader
from workbook_cli.manifest import Step


def missed_budget(step: Step, module: str) -> str | None:
    """The message with which `module` misses a count budget on the simulator, if it does.

    Any other trouble there is no verdict: a GPU runs instructions that the simulator does not know.
    """
    build.build([grader.grader_target(step, "sim")])
    grade = grader.run(step, "sim", module, ["--gtest_filter=Measured.Counts"])
    return grade.failure if grade.verdict == "over budget" else None
