"""`Lab`: builds, runs and times the steps of one chapter."""

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lab import process
from lab.program import Program
from lab.runs import Array, Run
from lab.times import Time, label_of, measured, recorded
from workbook_cli import WorkbookError
from workbook_cli.base import display
from workbook_cli.base.paths import relative
from workbook_cli.building import build, gpu, programs
from workbook_cli.building.gpu import Device
from workbook_cli.building.toolchain import DROPIN_MODULES
from workbook_cli.commands import notebook
from workbook_cli.course import manifest, progress
from workbook_cli.course.manifest import Step
from workbook_cli.grading import grader

#: New values for an input, or a function that makes them from the suite's.
Input = ArrayLike | Callable[[Array], ArrayLike]

# The float64 references rely on how the suites made these inputs, and all those of these ladders.
FIXED_INPUTS = ("cos", "sin", "targets", "saved_inverse_rms")
FIXED_LADDERS = (
    "11_gemm",
    "12_attention",
    "16_int8_attention, int8_attention",
    "16_int8_attention, choose_blocks",
    "17_convolution, convolution",
)

# A notebook has no line on which progress could be redrawn.
display.status_console.quiet = True
display.status_console.is_jupyter = False


class Lab:
    """The steps of one chapter, which is named as on the command line.

    `device` is "sim", "gpu", or None for the GPU wherever it can run a step. A launch that takes
    more than `timeout_s` seconds is stopped.
    """

    def __init__(self, chapter: int | str, device: Device | None = None, timeout_s: int = 20):
        # The tests have built what they need, and pass whatever state the exercises are in.
        self._is_tested = "WORKBOOK_TESTING_NOTEBOOKS" in os.environ
        if device not in (None, "gpu", "sim"):
            raise ValueError(f"device is 'gpu', 'sim' or None, and not {device!r}")
        self.chapter = manifest.find_chapter(str(chapter))
        self.device: Device | None = device or ("sim" if self._is_tested else None)
        self.timeout_s = timeout_s
        self._built: set[str] = set()
        self._timings: dict[tuple[str, str], grader.Grade] = {}

    def __repr__(self) -> str:
        where = dict.fromkeys(gpu.choose_device(x, self.device)[1] for x in self.chapter.steps)
        steps = (f"  {x.number:2}  {x.title} ({progress.status(x)})" for x in self.chapter.steps)
        return "\n".join((self.chapter.title, *steps, *where))

    def solution(self, step: int | str, **options: Any) -> Run:
        """Runs a step's solution. `run` lists the options."""
        return self.run(step, solution=True, **options)

    def solutions(self, *steps: int | str, **options: Any) -> list[Run]:
        """Runs several solutions on the same inputs."""
        return [self.solution(step, **options) for step in steps]

    def yours(self, step: int | str, **options: Any) -> Run:
        """Compiles and runs your file as it is now, or the solution until you have changed it."""
        run = self.run(step, solution=not self._take_yours(self._step(step)), **options)
        if not run.failure:
            print(run)
        return run

    def run(
        self,
        step: int | str,
        *,
        solution: bool,
        seed: int = 1,
        limits: Mapping[str, int] | None = None,
        **inputs: Input,
    ) -> Run:
        """Runs a step once, on the case on which `check` counts.

        `limits` changes numbers of the step's entry in the manifest, such as `counted_rows`. Any
        other keyword names an input, and gives its new values or a function of its old ones. The
        float64 reference follows them.
        """
        (found,) = manifest.kernel_steps([self._step(step)], "`run`")
        device = gpu.choose_device(found, self.device)[0]
        edit = self._editor(found, inputs)
        run = Run(label_of(found, not solution), "GPU" if device == "gpu" else "simulator")
        devices: list[Device] = ["sim", "gpu"] if device == "gpu" else ["sim"]
        self._build([grader.cases_target(found), *(f"workbook_steps_{x}" for x in devices)])
        run.failure = self._compile(found, solution, device)
        if not run.failure:
            flags = [
                *grader.step_flags(found, grader.module_target(found, solution)),
                f"--seed={seed:d}",
                f"--timeout={self.timeout_s:d}",
                *self._limit_flags(limits or {}),
            ]
            outcomes = [process.run(found, x, flags, inputs, edit) for x in devices]
            simulated, computed = outcomes[0], outcomes[-1]
            run.case, run.printed = simulated.get("case", ""), computed["printed"]
            run.failure = simulated.get("failure") or computed.get("failure")
            run.counts = simulated.get("counts", {})
            run.take_traces(simulated.get("launches", []))
            run.take_values(computed.get("tensors", []))
        if run.tensors and (unknown := inputs.keys() - edit.made.keys()):
            known = [name for name, tensor in run.tensors.items() if tensor.reference is None]
            raise ValueError(f"{run.label} has no input called {min(unknown)}. Try one of {known}")
        print(run.printed, end="")
        if run.failure:
            print(run, file=sys.stderr)
        return run

    def times(self, *steps: int | str) -> list[Time]:
        """The recorded times of `steps`, or of all. With a GPU, also the solutions' and yours."""
        chosen = [self._step(step) for step in steps]
        chosen = chosen or [step for step in self.chapter.steps if step.is_in_ladder]
        found = recorded(self.chapter, chosen)
        for step in manifest.kernel_steps(chosen, "`times`"):
            if gpu.choose_device(step, self.device)[0] == "gpu":
                found += self._time(step, solution=True)
                if self._is_started(step):
                    found += self._time(step, solution=False)
        return found

    def check(self, step: int | str) -> grader.Grade:
        """Grades your file, or the solution until you have changed it, on all of its cases."""
        found = self._step(step)
        if found.uses_torch and not all(map(importlib.util.find_spec, DROPIN_MODULES)):
            raise WorkbookError(
                "this needs torch and diffusers. `./workbook notebook 14` installs them."
            )
        solution = not self._take_yours(found)
        grade = self._grade(found, solution, gpu.choose_device(found, self.device)[0], [])
        label = label_of(found, not solution)
        print(
            f"{label}: {grade.failure or grade.level or 'pass'}",
            file=sys.stderr if grade.failure else None,
        )
        return grade

    def program(self, text: str) -> Program:
        """Compiles CUDA source that has a `main`, for the simulator."""
        self._build([programs.SIMULATOR])
        return Program(text, self.timeout_s)

    def _step(self, name: int | str) -> Step:
        return manifest.select(self.chapter.name, str(name))[0]

    def _is_started(self, step: Step) -> bool:
        return not self._is_tested and progress.status(step) != "to do"

    def _take_yours(self, step: Step) -> bool:
        if not (is_started := self._is_started(step)):
            print(f"You have not changed {relative(step.exercise)} yet, so this is the solution.")
        return is_started

    def _editor(self, step: Step, inputs: Mapping[str, Input]) -> "_Editor":
        for name in inputs:
            if name in FIXED_INPUTS or step.ladder in FIXED_LADDERS:
                raise ValueError(
                    f"`{name}` cannot be changed in {step.ladder}, because the float64 "
                    "reference relies on how the suite made it. `seed` gives other inputs."
                )
        return _Editor(inputs)

    def _limit_flags(self, limits: Mapping[str, int]) -> list[str]:
        known = {name for step in self.chapter.steps for name in step.limits}
        for name, value in limits.items():
            if name not in known:
                raise ValueError(f"{self.chapter.name} has no limit {name}. It has {sorted(known)}")
            if value < 1:
                raise ValueError(f"{name} must be at least 1, and is {value}")
        return [f"--limit={name}={value:d}" for name, value in limits.items()]

    def _build(self, targets: Sequence[str]) -> None:
        if self._is_tested or self._built.issuperset(targets):
            return
        notebook.require_binding_tools()
        build.build(targets, dropin=self.chapter.uses_torch)
        self._built.update(targets)

    def _compile(self, step: Step, solution: bool, device: Device) -> str | None:
        if not solution:
            messages = build.build_exercise(step, device)
            return None if messages is None else f"does not compile:\n{messages}"
        if step.has_launcher:  # Other graders bring the solutions with them.
            self._build([grader.module_target(step, solution)])
        return None

    def _grade(self, step: Step, solution: bool, device: Device, flags: list[str]) -> grader.Grade:
        self._build([grader.grader_target(step, device)])
        if failure := self._compile(step, solution, device):
            return grader.Grade(step, device, failure)
        return grader.run(step, device, grader.module_target(step, solution), flags)

    def _time(self, step: Step, solution: bool) -> list[Time]:
        key = step.name, "" if solution else progress.fingerprint(step)
        if key not in self._timings:
            flags = ["--time", "--gtest_filter=Measured.Speed"]
            self._timings[key] = self._grade(step, solution, "gpu", flags)
        grade = self._timings[key]
        if timing := grade.last("timing"):  # Also of a step that is right, but over its budget.
            return measured(step, not solution, timing, gpu.require("timing").name)
        del self._timings[key]
        print(f"{label_of(step, not solution)}: {grade.failure}", file=sys.stderr)
        return []


class _Editor:
    """Makes each new input once, so that both devices get the same."""

    def __init__(self, inputs: Mapping[str, Input]):
        self.inputs = inputs
        self.made: dict[str, Array] = {}

    def __call__(self, name: str, old: Array) -> Array:
        if name not in self.made:
            given = self.inputs[name]
            new = np.asarray(given(old) if callable(given) else given, np.float32)
            try:
                self.made[name] = np.broadcast_to(new, old.shape)
            except ValueError:
                raise ValueError(f"`{name}` has the shape {old.shape}, not {new.shape}") from None
        return self.made[name]
