"""Real workers, with real TVM."""

import os
import signal
import subprocess
import threading

import psutil
import pytest

from samples import broken, is_gone, tiny_network
from tkd_agent.engines.protocol import Compiler, TrialLibrary
from tkd_agent.jobs.preparing import distinct_tasks, store_networks
from tkd_agent.measure import worker as worker_module
from tkd_agent.measure.best import BestPrograms
from tkd_agent.measure.measurer import FINALISTS, Measurer
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.serve import is_ready
from tkd_agent.measure.stopwatch import time_kernels
from tkd_agent.measure.worker import CallFailed, CallTimedOut
from tkd_core.records.logs import Outcome, make_record

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with WorkerPool(tmp_path_factory.mktemp("work"), "cpu", None, threading.Event()) as opened:
        yield opened


@pytest.fixture
def runner(workers):
    with workers.runner() as worker:
        worker.start()
        yield worker


def misbehaving_kernel(folder, name, body):
    """A library that does `body` as it is loaded."""
    headers = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "string"))
    source = f"{headers}char *p; __attribute__((constructor)) void f() {{ {body} }}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name], input=source.encode(), check=True)
    return TrialLibrary(str(folder / name), ())


@pytest.mark.parametrize(
    ("body", "error", "words", "timeout"),
    [
        ("for (;;);", CallTimedOut, "no answer", 1),
        (
            'fputs("no such lane\\n  0: frame\\n", stderr); abort();',
            CallFailed,
            "SIGABRT, after it wrote: no such lane$",
            60,
        ),
        (f"p = malloc({(size := worker_module.LEAK_BYTES + (50 << 20))}); memset(p, 1, {size});", CallFailed, None, 60),
    ],
    ids=["hang", "crash", "leak"],
)
def test_a_bad_worker_is_replaced(runner, tmp_path, body, error, words, timeout):
    old = psutil.Process(runner.pid)
    with pytest.raises(error, match=words):
        runner.call(time_kernels, [misbehaving_kernel(tmp_path, "bad.so", body)], 0, True, timeout=timeout)
    assert is_gone(old)
    assert runner.call(is_ready, timeout=60)


def test_a_worker_outlives_an_error_and_is_replaced_if_killed_while_idle(runner):
    pid = runner.pid
    with pytest.raises(CallFailed):
        runner.call(time_kernels, [TrialLibrary("absent.so", ())], 0, True, timeout=60)
    assert runner.pid == pid
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert runner.call(is_ready, timeout=60)


def test_the_device_is_this_cpu_with_all_its_cores(workers):
    assert workers.device.cores == len(os.sched_getaffinity(0))
    assert "-mcpu=" in workers.device.target
    with open("/proc/cpuinfo") as cpu:
        assert workers.device.vector_bytes >= (32 if " avx2 " in cpu.read() else 16)


@pytest.fixture(scope="module")
def trials(workers):
    tasks = distinct_tasks(workers, store_networks(["tiny"], [tiny_network()], {}, workers.folder))
    samples = workers.share_out(lambda w, task: w.call(Compiler.sample, task, workers.device, 6, 0, timeout=60), tasks)
    return [[(task, program) for program in programs] for task, programs in zip(tasks, samples)]


def measured(measurer, trials):
    records = []
    measurer.measure(trials, records.append)
    return records


def test_every_task_measures_and_a_broken_program_is_a_failed_record(workers, trials):
    task, program = trials[-1][0]
    some = [trial for each in trials for trial in each[:2]]
    *good, bad = measured(Measurer(workers, BestPrograms()), [*some, (task, broken(program))])
    assert len(good) == 2 * len(trials) >= 8
    assert all(record.latency for record in good)
    assert bad.latency is None


def test_new_costs_are_scaled_by_the_fastest_programs_and_only_finalists_stay_built(workers, trials):
    (task, program), *others = trials[0]
    from_a_slow_day = make_record(workers.device, task.computation, program, [1000.0], Outcome.OK)
    before, best = set(workers.folder.glob("kernel-*")), BestPrograms([from_a_slow_day])
    assert all(record.latency > 1 for record in measured(Measurer(workers, best), others))
    assert best.seconds(task.key) < 1
    assert len(set(workers.folder.glob("kernel-*")) - before) == FINALISTS


def test_a_kernel_that_crashes_fails_alone(workers, trials, monkeypatch):
    measurer, (first, second, *_) = Measurer(workers, BestPrograms()), trials[0]
    monkeypatch.setitem(measurer._libraries, first[1], misbehaving_kernel(workers.folder, "crash.so", "abort();"))
    assert [record.failed for record in measured(measurer, [first, second])] == [True, False]
