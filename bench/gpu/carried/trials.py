"""Checks and times the kernels' candidates one by one. What it finds is kept, so that a later run goes on from it."""

from __future__ import annotations

import json
import math
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from apart import Runner
from packed import Gpu, Stored, arguments_of, candidates_of
from tkd_agent.graph.emit import write_trial
from tkd_agent.runtime.binding import LoadedTrial
from tkd_core.errors import gist

RIGHT, BUILD_FAILED, RUN_FAILED, WRONG, RUN_TIMEOUT = 0, 2, 4, 5, 7  # Ansor's error numbers
CORES = len(os.sched_getaffinity(0))

_KERNEL_SECONDS = 25
_SUMS = 256
_TOLERANCE = {"float16": 0.05}  # of the largest sum; any other type has the next
_USUAL_TOLERANCE = 1e-3


class Trial(NamedTuple):
    """What one candidate did."""

    kernel: str
    number: int
    outcome: int
    costs: List[float]
    digest: List[float]  # of its result, if it is the first of its kernel's that ran


def run_kernel(path: Path, arguments: List[Any], positions: List[int]) -> Tuple[List[float], List[float]]:
    """Returns signed sums that cover every element of its result, and a call's seconds by the device's clock."""
    given = {}
    for number, ((dtype, shape, _), position) in enumerate(zip(arguments, positions)):
        given[str(number)] = _seeded(position, math.prod(shape)).reshape(shape).astype(dtype)
    with closing(LoadedTrial(path)) as trial:
        (result,) = trial(given)
        launches = int(min(max(0.003 / max(trial.time(None), 1e-9), 1), 200))
        costs = [trial.time(None, launches) for _ in range(3)]
    signed = result.ravel() * np.sign(_seeded(0, result.size))
    return list(map(float, np.bincount(np.arange(result.size) % _SUMS, signed))), costs


def _seeded(seed: int, count: int) -> np.ndarray:
    """A run of prime length is repeated, since drawing a large weight would take longer than its trial."""
    return np.resize(np.random.RandomState(seed).uniform(-0.4, 0.4, min(count, 4099)).astype("f4"), count)


class Trials:
    """A candidate must agree with its kernel's first one. The check of a whole network vouches for those."""

    def __init__(self, gpu: Gpu, kernels: Dict[str, Stored], log: Path, runner: Runner) -> None:
        self._gpu, self._kernels, self._log, self._runner = gpu, kernels, log, runner
        self.done: Dict[str, Dict[int, Trial]] = {kernel: {} for kernel in kernels}
        for line in log.read_text().split("\n")[:-1] if log.exists() else ():
            trial = Trial(*json.loads(line))
            if trial.kernel in self.done:
                self.done[trial.kernel][trial.number] = trial

    def measure(self, kernels: Sequence[str], count: int, end: float) -> bool:
        """Tries the first `count` candidates of each, and says whether it got through them by the monotonic `end`."""
        wanted = ((kernel, n) for kernel in kernels for n in range(min(count, self._kernels[kernel]["candidates"])))
        queue = [(kernel, number) for kernel, number in wanted if number not in self.done[kernel]]
        for first in range(0, len(queue), 4 * CORES):
            if time.monotonic() > end:
                return False
            if sys.stderr.isatty():
                print(f"{len(queue) - first} kernels to go ", end="\r", file=sys.stderr)
            batch = queue[first : first + 4 * CORES]
            with ThreadPoolExecutor(CORES) as pool:  # nothing compiles during a timing
                paths = list(pool.map(self._link, *zip(*batch)))
            for path, (kernel, number) in zip(paths, batch):
                self.done[kernel][number] = trial = self._try(kernel, number, path)
                with self._log.open("a") as file:
                    file.write(json.dumps(trial) + "\n")
        return True

    def best(self, kernel: str, count: int) -> Tuple[float, int]:
        """Returns the seconds and the number of the fastest right one among a kernel's first candidates."""
        right = (each for each in self.done[kernel].values() if each.outcome == RIGHT and each.number < count)
        return min(((statistics.median(each.costs), each.number) for each in right), default=(math.inf, 0))

    def _arguments(self, kernel: str, number: int) -> Tuple[List[Any], List[int]]:
        positions = candidates_of(kernel)[number]["positions"]
        return [self._kernels[kernel]["arguments"][position] for position in positions], positions

    def _link(self, kernel: str, number: int) -> Optional[Path]:
        path = self._gpu.work / f"{kernel}.{number}.so"
        try:
            code = self._gpu.code(kernel, number)
            write_trial(code, arguments_of(self._arguments(kernel, number)[0]), self._gpu.platform, path, results=1)
        except RuntimeError as failure:
            self._complain(kernel, number, gist(failure))
            return None
        return path

    def _try(self, kernel: str, number: int, path: Optional[Path]) -> Trial:
        if path is None:
            return Trial(kernel, number, BUILD_FAILED, [], [])
        try:
            digest, costs = self._runner.call(_KERNEL_SECONDS, run_kernel, path, *self._arguments(kernel, number))
        except (RuntimeError, TimeoutError) as failure:
            self._complain(kernel, number, str(failure))
            return Trial(kernel, number, RUN_TIMEOUT if isinstance(failure, TimeoutError) else RUN_FAILED, [], [])
        finally:
            path.unlink()
        first = next((each.digest for each in self.done[kernel].values() if each.digest), None)
        if first is None:
            return Trial(kernel, number, RIGHT, costs, digest)
        dtypes = [dtype for dtype, _, _ in self._kernels[kernel]["arguments"]]
        allowed = max(_TOLERANCE.get(dtype, _USUAL_TOLERANCE) for dtype in dtypes) * max(map(abs, first))
        if np.allclose(digest, first, rtol=0, atol=allowed):
            return Trial(kernel, number, RIGHT, costs, [])
        self._complain(kernel, number, "WRONG: it differs from the first")
        return Trial(kernel, number, WRONG, [], [])

    def _complain(self, kernel: str, number: int, cause: str) -> None:
        print(f"{self._kernels[kernel]['name']} ({kernel}), candidate {number}: {cause}", file=sys.stderr)

    def records(self) -> Iterator[str]:
        """Yields an Ansor log, with the notes that TKD adds: the device, and what each task computes."""
        gpu, unrecorded = self._gpu, ("name", "architecture", "has_half")
        limits = {name: value for name, value in gpu.limits._asdict().items() if value and name not in unrecorded}
        yield _note(device={"name": gpu.limits.model, "kind": "gpu", "target": gpu.target, **limits})
        for kernel, trials in self.done.items():
            task = self._kernels[kernel]["task"]
            if task and trials:
                yield _note(**task)
                for trial in trials.values():
                    built = json.loads(candidates_of(kernel)[trial.number]["program"])
                    built[0][1] = gpu.target
                    yield json.dumps({"i": built, "r": [trial.costs or [1e10], trial.outcome, 0, 0], "v": "v0.6"})


def _note(**fields: object) -> str:
    return f"# tkd {json.dumps({'version': 1, **fields})}"
