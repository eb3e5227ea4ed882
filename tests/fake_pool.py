"""A worker pool with no processes and no TVM. Its programs are real tilings, and their latencies are made up."""

import math
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from samples import product
from tkd_agent.engines.protocol import Algorithm, Compiler, Extraction, FixedKernel, Task, TrialLibrary
from tkd_agent.jobs.profiler import Profiler
from tkd_agent.measure.stopwatch import time_kernels
from tkd_agent.measure.worker import CallFailed
from tkd_agent.search.roofline import Peak
from tkd_agent.search.spaces import space_of
from tkd_agent.search.spaces.cpu.steps import read_tiling
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program

DEVICE = Device("fake", "cpu", "llvm -mcpu=fake", cores=2, vector_bytes=32)
PEAK = Peak(operations=1e11, weight_bytes=1e12, activation_bytes=1e12)


def product_task(key, rows, columns, inner):
    return Task(key, key, product(rows, columns, inner), (), True, 1.0, "")


def extraction_of(tasks, groups=None, fixed=()):
    """With no `groups`, each task is a layer of its own."""
    groups = groups or {task.key: [Algorithm("direct", {task.key: 1}, {})] for task in tasks}
    return Extraction(list(tasks), [FixedKernel(key, (), "") for key in fixed], groups, len(tasks), 0)


def register_tile(task, program):
    return tuple(factors[-1] for factors in read_tiling(program.steps, task.computation).factors[:2])


class FakePool:
    """`latency(task, program)` gives seconds, and `fixed` has those of the fixed kernels. The student knows nothing."""

    device, peak, builders, build_limit, probe_seconds = DEVICE, PEAK, 2, 60.0, 0.1
    builds_elsewhere, last_seconds = False, 0.0

    def __init__(self, folder, latency, fixed=()):
        self.folder, self.profiler, self.stop = folder, Profiler(), threading.Event()
        self._latency, self._fixed, self._seconds = latency, dict(fixed), {}
        self.disturb = lambda seconds: seconds  # from the true times of one timing's kernels to what the clock shows

    def call(self, function, *arguments, timeout):
        handlers = {Compiler.search: self.search, Compiler.build: self._build, Compiler.build_fixed: self._build_fixed}
        return {**handlers, time_kernels: self._time}[function](*arguments)

    def search(self, task, device, student, request):
        rng = np.random.default_rng(request.seed)
        space = space_of(task.computation, device, task.tiled)
        return space.propose(NoEvolution(task), lambda programs: rng.random(len(programs)) / 10, request)

    def _build(self, task, device, program, path):
        return self._library(path, self._latency(task, program))

    def _build_fixed(self, fixed, device, path):
        return self._library(path, self._fixed[fixed.key])

    def _library(self, path, seconds):
        Path(path).touch()
        self._seconds[path] = seconds
        return TrialLibrary(path, ())

    def _time(self, libraries, footprint, interleave):
        shown = self.disturb([self._seconds[library.path] for library in libraries])
        if math.inf in shown:
            raise CallFailed("the kernel crashed")
        return [[seconds] * 3 for seconds in shown]

    def share_out(self, work, items):
        return [work(self, item) for item in items]

    @contextmanager
    def runner(self):
        yield self

    def new_kernel_path(self):
        return str(self.folder / f"kernel-{len(self._seconds)}")

    def compiling_seconds(self, kernels):
        return 0.0

    def measure_peak(self, footprint):
        pass


class NoEvolution:
    def __init__(self, task):
        self.task, self.device = task, DEVICE

    def program(self, steps):
        return Program.of([self.task.key, DEVICE.target], steps)

    def breed(self, cost_model, seeds, effort, seed):
        return [], []
