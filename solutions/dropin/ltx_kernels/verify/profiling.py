"""Where the GPU spends the time of one forward pass."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator

import torch

# The first that matches. Attention kernels have the names of matmul libraries in theirs.
_PATTERNS = {
    "ours": r"workbook|ltx_kernels",
    "attention": r"flash|fmha|sdpa|attention|attn",
    "matmul and convolution": r"nvjet|gemm|gemv|xmma|cutlass|cublas|splitk|fprop|conv(?!ert)",
    "the rest": r"",
}
KINDS = ("matmul and convolution", "attention", "ours", "the rest")


@dataclasses.dataclass
class Kernel:
    name: str
    kind: str
    time_us: float = 0.0
    calls: int = 0


def profile(run: Callable[[], object]) -> list[Kernel]:
    """Every kernel that `run` launches, the costliest first."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = (event for event in profiler.events() if event.device_type.name == "CUDA")
    return by_name(without_overlap((x.name, x.time_range.start, x.time_range.end) for x in events))


def without_overlap(spans: Iterable[tuple[str, float, float]]) -> Iterator[tuple[str, float]]:
    """Each launch's name and time, from its start and end, less what an earlier one covers.

    With programmatic dependent launch, a kernel starts early and waits for the one before it.
    """
    busy_until = -math.inf
    for name, start, end in sorted(spans, key=lambda span: span[2]):
        yield name, end - max(start, busy_until)
        busy_until = end


def by_name(launches: Iterable[tuple[str, float]]) -> list[Kernel]:
    """Adds up launches, each of which is a kernel's name and its microseconds."""
    kernels: dict[str, Kernel] = {}
    for name, time_us in launches:
        if name not in kernels:
            kind = next(kind for kind, x in _PATTERNS.items() if re.search(x, name, re.IGNORECASE))
            kernels[name] = Kernel(name, kind)
        kernels[name].time_us += time_us
        kernels[name].calls += 1
    return sorted(kernels.values(), key=lambda kernel: -kernel.time_us)
