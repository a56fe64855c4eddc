"""However deep the caller's stack is, the calls within a model or a long tape map no memory."""

import resource

import torch
import torch.nn.functional as F

from ltx_kernels._patching.model_fallback import with_model_fallback
from ltx_kernels._patching.plans.tape import TapeRecording

CALLS = 1200


def most_page_faults(function):
    """At any depth, over more than the length of a chunk."""

    def at(depth):
        if depth:
            return at(depth - 1)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        function()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    at(0)
    return max(map(at, range(200)))


def many_calls(values):
    for _ in range(CALLS):
        values = F.relu(values)
    return values


def test_a_long_tape():
    values = torch.ones(1)
    with TapeRecording([values]) as recording:
        result = many_calls(values)
    tape = recording.plan([result])
    assert most_page_faults(lambda: tape.replay([values])) < CALLS / 2


def test_a_model():
    forward = with_model_fallback(lambda _, values: many_calls(values))
    assert most_page_faults(lambda: forward(torch.nn.Identity(), torch.ones(1))) < CALLS / 2
