"""Decides for each call of a model whether to replay a graph, capture one, or just run."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import nn

from ..._forwards.replacement import Forward
from ..._forwards.usage import USAGE
from . import NotCapturableError, timestep
from .call import Call
from .capture_checks import (
    unsupported_context_reason,
    unsupported_forward_reason,
    unsupported_model_reason,
)
from .counts import GraphCounts
from .graph import Graph
from .recorder import Recorder
from .snapshot import Snapshot
from .warm_up import WarmUpTracer

MAX_GRAPHS = 4
MAX_FAILURES = 64
WARMING_UP = "warming up, for new arguments or a changed model"
CHANGES_ITSELF = "the forward changes the model's attributes"

Value = TypeVar("Value")


def inner_forward(model: nn.Module) -> Forward:
    """What would run without graphs. A step cache may replace the class's forward at any time."""
    usage = getattr(model, USAGE, None)
    forward: Forward = type(model).forward if usage is None else usage.forward
    return forward


class Replayer:
    """Kept on a model for as long as it is replayed."""

    def __init__(self, forward: Forward, timestep_position: int | None, recorder: Recorder) -> None:
        #: The forward that is installed on the model, and calls this.
        self.forward = forward
        self.counts = GraphCounts()
        self.recorder = recorder
        #: Whether the latest call gets no graph, and would get none if it came again.
        self.has_refused = False
        self._timestep_position = timestep_position
        self._snapshot: Snapshot | None = None  # Of the model that all graphs and failures had.
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._failures: OrderedDict[Hashable, str] = OrderedDict()
        # As short as the list of graphs, so that a longer cycle of shapes causes no captures.
        self._warm_up_counts: OrderedDict[Hashable, int] = OrderedDict()
        self._warm_up_calls = 1
        self._has_wasted_capture = False  # Whether nothing was replayed since the last capture.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Replayer":
        """A copied model is replayed too, from graphs of its own."""
        return Replayer(self.forward, self._timestep_position, type(self.recorder)())

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.recorder.lock:
            self.has_refused = False
            try:
                return self._serve(model, args, kwargs)
            except NotCapturableError as error:
                self.has_refused = str(error) != WARMING_UP
                self._count_uncaptured(str(error))
        return inner_forward(model)(model, *args, **kwargs)

    def forget(self) -> None:
        """Frees the graphs, and gives failed captures another chance."""
        with self.recorder.lock:
            if self._graphs:
                self.recorder.wait()
            self._snapshot = None
            for table in (self._graphs, self._failures, self._warm_up_counts):
                table.clear()

    def _serve(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _raise_if(unsupported_context_reason())
        call = Call(*timestep.moved_to_device(model, self._timestep_position, args, kwargs))
        if reason := self.recorder.unsupported_reason(call.device):
            if not all(graph.is_safe_to_replay() for graph in self._graphs.values()):
                self._invalidate()  # The model has left the card, and its graphs should too.
            raise NotCapturableError(reason)

        if call.key in self._graphs:
            is_valid, output = self._replay(self._graphs[call.key], call)
            if is_valid:
                self._graphs.move_to_end(call.key)
                self.counts.replays += 1
                self._warm_up_calls, self._has_wasted_capture = 1, False
                return output
            del output
            self._invalidate()
        elif self._snapshot is not None and not self._snapshot.is_current():
            self._invalidate()

        _raise_if(self._failures.get(call.key, "") or unsupported_model_reason(model, call.device))
        _raise_if(unsupported_forward_reason(model, self.forward))
        # A first call loads kernels and fills caches, and its shape may never come again.
        calls = self._warm_up_counts.pop(call.key, 0)
        if calls < self._warm_up_calls:
            _remember(self._warm_up_counts, call.key, calls + 1, MAX_GRAPHS)
            raise NotCapturableError(WARMING_UP)
        return self._run_and_capture(model, call)

    def _replay(self, graph: Graph, call: Call) -> tuple[bool, Any]:
        if not graph.is_safe_to_replay():
            return False, None
        with self.recorder.serialized(call.device):
            output = graph.replay(call)
        # The long check runs while the GPU works. A graph writes only to its own memory, so
        # replaying an outdated one does no harm.
        assert self._snapshot is not None
        return self._snapshot.is_current() and graph.caches_are_current(), output

    def _run_and_capture(self, model: nn.Module, call: Call) -> Any:
        snapshot = self._snapshot = self._snapshot or Snapshot(model, self.forget)
        try:
            with WarmUpTracer(call.device) as tracer:
                output = inner_forward(model)(model, *call.args, **call.kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # If the fault is the model's own, the plain run shows it.
            reason = f"the forward raised {type(error).__name__} while its warm-up was traced"
            _remember(self._failures, call.key, reason, MAX_FAILURES)
            raise NotCapturableError(reason) from None

        try:
            _raise_if("" if snapshot.is_current() else CHANGES_ITSELF)
            persistent = tracer.persistent_memory(call.tensors, output)
            graph = Graph(self.recorder, model, inner_forward(model), call, persistent)
            _raise_if("" if snapshot.is_current() else CHANGES_ITSELF)
        except NotCapturableError as error:
            if not snapshot.is_current():
                self.forget()  # With no snapshot to outdate, the failure is not tried again.
            _remember(self._failures, call.key, str(error), MAX_FAILURES)
            self._count_uncaptured(str(error))
        else:
            self.recorder.wait()
            _remember(self._graphs, call.key, graph, MAX_GRAPHS)
            self.counts.captures += 1
            self._has_wasted_capture = True
        return output

    def _invalidate(self) -> None:
        if self._graphs:
            self.counts.invalidations += 1
            # A model that changes on every step would otherwise be captured over and over.
            if self._has_wasted_capture:
                self._warm_up_calls *= 2
        self.forget()

    def _count_uncaptured(self, reason: str) -> None:
        self.counts.uncaptured[reason] = self.counts.uncaptured.get(reason, 0) + 1


def _raise_if(reason: str) -> None:
    if reason:
        raise NotCapturableError(reason)


def _remember(table: OrderedDict[Hashable, Value], key: Hashable, value: Value, most: int) -> None:
    table[key] = value
    if len(table) > most:
        table.popitem(last=False)
