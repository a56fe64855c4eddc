"""Grading many steps at once. A stand-in for the grader records how each step was run."""

import os
import signal
import threading
import time
from collections import namedtuple
from pathlib import Path

import pytest

from workbook_cli.building import build, gpu
from workbook_cli.course import manifest
from workbook_cli.grading import grader, schedule, supervision

KERNELS = manifest.select("3")
H100 = gpu.Gpu("H100", gpu.HOPPER, memory_bytes=80 << 30)

# `together` has the kind of each run that was in progress when this one started, its own included.
Run = namedtuple("Run", "step kind together locks")


@pytest.fixture
def grade(monkeypatch):
    """Grades steps on a made-up card. `outcome(step, kind)` gives a failure and more events."""

    def run_all(steps, outcome=lambda *_: (None, []), card=H100):
        runs, running = [], set()

        def run(step, device, module, flags):
            locks = [flag for flag in flags if flag.startswith("--gpu-lock=")]
            kind = "locked" if locks else "timed" if "--time" in flags else "plain"
            running.add((step, kind))
            runs.append(Run(step, kind, [other for _, other in running.copy()], locks))
            try:
                failure, events = outcome(step, kind)
            finally:
                running.remove((step, kind))
            assert "--seed=7" in flags
            return grader.Grade(step, device, failure, [{"event": kind}, *events])

        monkeypatch.setattr(gpu, "find", lambda: card)
        monkeypatch.setattr(build, "cores", lambda: 16)
        monkeypatch.setattr(grader, "run", run)
        return schedule.grade_all([schedule.Job(x, "gpu", "", ["--seed=7"]) for x in steps]), runs

    return run_all


def kinds_of(grade):
    return [event["event"] for event in grade.events]


def test_all_steps_are_checked_together_and_then_timed_under_one_lock(grade):
    everyone = threading.Barrier(len(KERNELS), timeout=60)

    def outcome(*_):
        everyone.wait()
        return None, []

    grades, runs = grade(KERNELS, outcome)
    assert [kinds_of(grades[step]) for step in KERNELS] == [["plain", "locked"]] * len(KERNELS)
    assert all(set(run.together) == {run.kind} for run in runs)
    assert len({lock for run in runs for lock in run.locks}) == 1


def test_a_failure_of_either_stage_is_the_verdict_and_a_wrong_step_is_not_timed(grade):
    failures = {(KERNELS[0], "plain"): "wrong value", (KERNELS[1], "locked"): "wrong when timed"}
    grades, _ = grade(KERNELS[:3], lambda *run: (failures.get(run), []))
    assert [grades[x].verdict for x in KERNELS[:3]] == ["wrong value", "wrong when timed", "pass"]
    assert kinds_of(grades[KERNELS[0]]) == ["plain"]


def test_a_missed_speed_budget_and_a_models_times_come_from_a_run_alone(grade):
    slow, disturbed, *_ = KERNELS
    measuring, other, *_ = manifest.select("14")

    def outcome(step, kind):
        is_slow = (step, kind) in {(slow, "locked"), (slow, "timed"), (disturbed, "locked")}
        return "over budget" if is_slow else None, [{"event": "table"}] * (step == measuring)

    grades, runs = grade([*KERNELS, measuring, other], outcome)
    assert (grades[slow].verdict, grades[disturbed].verdict) == ("over budget", "pass")
    last = [(run.step, run.together) for run in runs[-3:]]
    assert last == [(slow, ["timed"]), (disturbed, ["timed"]), (measuring, ["plain"])]
    assert [run.step for run in runs].count(other) == 1


@pytest.mark.parametrize(
    ("card", "most"),
    [
        (gpu.Gpu("small", 86, memory_bytes=4 << 30), 1),
        (gpu.Gpu("medium", 89, memory_bytes=16 << 30), 2),
        (gpu.Gpu("exclusive", 90, memory_bytes=80 << 30, is_exclusive=True), 1),
    ],
)
def test_the_card_limits_how_many_graders_run_at_once(grade, card, most):
    grades, runs = grade(KERNELS, lambda *_: time.sleep(0.02) or (None, []), card)
    assert max(len(run.together) for run in runs) <= most
    assert all(kinds_of(grades[step])[-1] in ("timed", "locked") for step in KERNELS)


def test_ctrl_c_stops_the_running_graders_and_starts_no_more(tmp_path):
    def job(number):
        script = f'echo $$ >"$0/{number}"; exec sleep 600'
        return supervision.run(["sh", "-c", script, tmp_path], os.environ)

    def interrupt_when_both_run():
        while sum(bool(path.read_text()) for path in tmp_path.iterdir()) < 2:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(target=interrupt_when_both_run, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            supervision.in_parallel(job, range(50), workers=2)
    finally:
        signal.signal(signal.SIGINT, usual)
    processes = [path.read_text().strip() for path in tmp_path.iterdir()]
    assert len(processes) == 2
    assert not any(Path("/proc", process).exists() for process in processes)
    assert supervision.run(["true"], os.environ).status == 0


def test_ctrl_c_while_a_worker_starts_leaves_no_job_running(monkeypatch):
    start, workers, started = threading.Thread.start, [], []

    def start_and_interrupt(worker):
        start(worker)
        workers.append(worker)
        time.sleep(0.05)  # Enough for it to take its job.
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        supervision.in_parallel(started.append, range(5), workers=2)
    workers[0].join(10)
    assert not workers[0].is_alive()
    assert started == []
