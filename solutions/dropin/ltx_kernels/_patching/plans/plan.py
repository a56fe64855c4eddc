"""Turns a recording into stages, and replays them.

Most steps go into programs that C++ runs. One whose arguments the stable ABI cannot pass is a stage
of its own, in Python. Every stage checks that the tensors it takes are laid out as they were.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd

from ..._operators.library import NAMESPACE
from ..._operators.program import Layout, Operand, ProgramWriter, can_call, layout_of, run_program
from ..operator_calls import written_names
from . import NoPlanError
from .recording import Recording, Step

Registers = list[Any]


class Plan:
    def __init__(self, recording: Recording, returned: Sequence[Tensor]) -> None:
        """Raises NoPlanError if the steps are not all that the forward did."""
        steps, results = recording.steps, recording.finish(returned)
        others = range(recording.input_count, len(recording.layouts))
        self._spare = list(map(recording.constants.get, others))
        # By register: the last step that reads or makes it. Returning counts as one more step.
        last = {x: at for at, step in enumerate(steps) for x in (*_read_by(step), *step.results)}
        last |= {operand.register: len(steps) for operand in results}

        self._stages: list[_Program | _PythonStep] = []
        memory, start = _Memory(recording, last), 0
        for at, step in enumerate(steps):
            in_python = step.operator is not None and not can_call(step.operator, step.arguments)
            if in_python or memory.passes_peak(start, at):
                if start < at or (at == 0 and recording.aliases):
                    self._stages.append(_Program(recording, range(start, at), last, None))
                start = at + in_python
            if in_python:
                self._stages.append(_PythonStep(recording, at, last))
        self._last = _Program(recording, range(start, len(steps)), last, results)

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Raises NoPlanError if an input is not like the recording's, or if a step fails.

        It has then changed nothing, so the forward can run. If the fault is real, that shows it.
        """
        registers = [*inputs, *self._spare]
        try:
            with _AutoDispatchBelowAutograd():
                for stage in self._stages:
                    stage.run(registers)
                return self._last.run(registers)
        except (RuntimeError, ValueError) as error:
            raise NoPlanError(str(error)) from error


class _Memory:
    """Python holds a program's inputs until it returns, so a long one would keep dead tensors."""

    def __init__(self, recording: Recording, last: dict[int, int]) -> None:
        #: Of each new tensor: the first and the last step that need it, and its bytes.
        self._lives = [
            (at, last[x], math.prod(layout.shape) * layout.dtype.itemsize)
            for at, step in enumerate(recording.steps)
            if step.operator is None or not written_names(step.operator)
            for x in step.results
            for layout in (recording.layouts[x],)
        ]
        changes = [0] * (len(recording.steps) + 2)
        for first, end, size in self._lives:
            changes[first] += size
            changes[end + 1] -= size
        self._needed = list(itertools.accumulate(changes))
        self._peak = max(self._needed)
        #: By a program's first step: the last step that needs each of its inputs, and the bytes.
        self._held: dict[int, list[tuple[int, int]]] = {}

    def passes_peak(self, start: int, at: int) -> bool:
        """Whether a program from `start` would hold more at this step than any step needs."""
        if start == 0:  # The first program's inputs are the caller's.
            return False
        if start not in self._held:
            self._held[start] = [(end, n) for first, end, n in self._lives if first < start <= end]
        dead = sum(size for end, size in self._held[start] if end < at)
        return self._needed[at] + dead > self._peak


class _Program:
    """The steps in `span`. It returns `results`, or if those are None what later stages need."""

    def __init__(
        self,
        recording: Recording,
        span: range,
        last: dict[int, int],
        results: Sequence[Operand] | None,
    ) -> None:
        steps, layouts = [recording.steps[at] for at in span], recording.layouts
        made = [register for step in steps for register in step.results]
        aliases = recording.aliases if span.start == 0 else ()  # Before any view relies on them.
        read = {
            *itertools.chain.from_iterable(map(_read_by, steps)),
            *(operand.register for operand in results or ()),
            *(register for alias in aliases for register in (alias.first, alias.second)),
        }
        self._inputs = sorted(read.difference(made))
        self._outputs = [x for x in made if last[x] >= span.stop] if results is None else []
        self._ending = _ending(recording, self._inputs, last, span.stop)

        writer = ProgramWriter(self._inputs)
        for register in self._inputs:
            writer.expect(register, layouts[register])
        for first, second, distance in aliases:
            writer.expect_alias(first, second, layouts[first].dtype, distance)
        for at, step in zip(span, steps, strict=True):
            if step.operator is None:
                writer.allocate(step.results[0], layouts[step.results[0]])
            else:
                writer.call(step.operator, step.arguments, step.results)
                # torch's settings choose its kernels, and with them the layout of their results.
                for register in step.results if step.operator.namespace != NAMESPACE else ():
                    writer.expect(register, layouts[register])
            for register in _ending(recording, {*_read_by(step), *step.results}, last, at + 1):
                writer.free(register)
        self._words = writer.finish([*map(Operand, self._outputs)] if results is None else results)

    def run(self, registers: Registers) -> Sequence[Tensor]:
        results: list[Tensor] = run_program(self._words, [registers[x] for x in self._inputs])
        for register, tensor in zip(self._outputs, results, strict=False):
            registers[register] = tensor
        for register in self._ending:
            registers[register] = None
        return results


class _PythonStep:
    def __init__(self, recording: Recording, at: int, last: dict[int, int]) -> None:
        step = self._step = recording.steps[at]
        self._taken = [(x, recording.layouts[x]) for x in set(_read_by(step))]
        self._made = [(x, recording.layouts[x]) for x in step.results]
        self._ending = _ending(recording, {*_read_by(step), *step.results}, last, at + 1)
        self._keywords = [x.name for x in step.operator._schema.arguments if x.kwarg_only]

    def run(self, registers: Registers) -> None:
        _expect(registers, self._taken)
        values = [_value(each, registers) for each in self._step.arguments]
        positional = len(values) - len(self._keywords)
        keywords = dict(zip(self._keywords, values[positional:], strict=True))
        result = self._step.operator(*values[:positional], **keywords)
        results = (result,) if isinstance(result, Tensor) else result or ()
        for register, tensor in zip(self._step.results, results, strict=True):
            registers[register] = tensor
        _expect(registers, self._made)  # The forward may have used a size that depends on values.
        for register in self._ending:
            registers[register] = None


def _expect(registers: Registers, layouts: list[tuple[int, Layout]]) -> None:
    for register, layout in layouts:
        if layout_of(registers[register]) != layout:
            raise NoPlanError("a tensor is not laid out as it was recorded")


def _value(argument: Any, registers: Registers) -> Any:
    if type(argument) is list:
        return [_value(each, registers) for each in argument]
    if type(argument) is not Operand:
        return argument
    tensor, view = registers[argument.register], argument.view
    if view is None:
        return tensor
    return tensor.as_strided(view.shape, view.strides, tensor.storage_offset() + view.offset)


def _read_by(step: Step) -> Iterator[int]:
    for argument in step.arguments:
        for value in argument if type(argument) is list else (argument,):
            if type(value) is Operand:
                yield value.register


def _ending(
    recording: Recording, registers: Iterable[int], last: dict[int, int], stop: int
) -> list[int]:
    """Those of `registers` that the plan has made, and that no step from `stop` on needs."""
    return [x for x in registers if x >= recording.input_count and last[x] < stop]
