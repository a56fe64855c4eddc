"""Runs a grader within limits of time and output, and collects what it prints and reports."""

import os
import selectors
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

# The grader times each launch itself. This is for a hang anywhere else.
LONGEST_RUN_S = 600
MOST_OUTPUT_BYTES = 64 << 20
#: The status of a process that has printed more than that.
PRINTED_TOO_MUCH = -signal.SIGXFSZ

POLL_INTERVAL_S = 0.02
READ_BYTES = 1 << 16

Item = TypeVar("Item")
Result = TypeVar("Result")

# Only the main thread sees Ctrl-C. This tells the others to stop their processes.
_cancelled = threading.Event()


@dataclass(frozen=True)
class Outcome:
    """How a process ended. A negative status is the signal that ended it."""

    status: int
    output: str
    report: str


def run(command: Sequence[str | Path], environment: Mapping[str, str]) -> Outcome:
    """Runs `command`, followed by a flag `--report` that tells it where to write its events."""
    with tempfile.TemporaryDirectory() as folder:
        # A pipe, because a full disk would cut a file short as if the step had ended the process.
        path = Path(folder, "report")
        os.mkfifo(path)
        with (
            # Open for writing too, so that it stays open however often the grader closes it.
            path.open("r+b", buffering=0) as report,
            subprocess.Popen(
                [*command, f"--report={path}"],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
            ) as process,
        ):
            assert process.stdout
            received = {process.stdout.fileno(): bytearray(), report.fileno(): bytearray()}
            try:
                status = _collect(process, received)
            finally:
                process.kill()
    return Outcome(status, *(data.decode(errors="replace") for data in received.values()))


def in_parallel(job: Callable[[Item], Result], items: Iterable[Item], workers: int) -> list[Result]:
    """The results of jobs that call `run`, in order. An error or Ctrl-C stops their processes."""
    pool = ThreadPoolExecutor(workers)
    # The pool loses track of a worker if Ctrl-C comes while it starts one. So no job begins sooner.
    all_workers: Future[None] = Future()

    def once_all_run(item: Item) -> Result:
        all_workers.result()
        return job(item)

    try:
        results = pool.map(once_all_run, items)
        all_workers.set_result(None)
        return list(results)
    finally:
        all_workers.cancel()
        pool.shutdown(wait=False, cancel_futures=True)
        _cancelled.set()
        pool.shutdown()
        _cancelled.clear()


def _collect(process: "subprocess.Popen[bytes]", received: Mapping[int, bytearray]) -> int:
    """Reads each pipe into its buffer until the process ends or passes a limit."""
    deadline = time.monotonic() + LONGEST_RUN_S
    with selectors.DefaultSelector() as pipes:
        for pipe in received:
            pipes.register(pipe, selectors.EVENT_READ)
        while time.monotonic() < deadline:
            if _cancelled.is_set():
                return -signal.SIGINT
            status = process.poll()  # Asked first, so that the last bytes are in the pipes by now.
            ready = pipes.select(POLL_INTERVAL_S if status is None else 0)
            if status is not None and not ready:
                return status
            for key, _ in ready:
                if not (data := os.read(key.fd, READ_BYTES)):
                    pipes.unregister(key.fd)
                received[key.fd].extend(data)
                if len(received[key.fd]) > MOST_OUTPUT_BYTES:
                    return PRINTED_TOO_MUCH
    return -signal.SIGALRM
