"""Checks and times TKD's kernels on this machine's GPU. It needs Python 3.8, NumPy, a C compiler and the CUDA toolkit.

It runs from the folder that pack.py wrote, and leaves table.md and records.json, an Ansor log, in --out.
The exit code is 1 if any numbers are wrong or a network fails, and 2 if there is no device.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

import numpy as np

from answers import digest, error_of, seeded
from tkd_agent.graph.emit import write_library, write_trial
from tkd_agent.graph.executable import CUDA, OPENCL, Argument, Code, Executable, Launch, Operand, Platform, Step
from tkd_agent.runtime.binding import Library, Limits, LoadedTrial
from tkd_agent.runtime.cuda_text import compile_for_cuda
from tkd_agent.runtime.gpus import find_gpu
from tkd_agent.verify.tolerance import Expected, Finding, assess
from tkd_core.errors import InputError, gist

HERE = Path(__file__).resolve().parent
_BUILD_FAILED, _RUN_FAILED, _WRONG_ANSWER, _RUN_TIMEOUT = 2, 4, 5, 7  # Ansor's error numbers
_KERNEL_SECONDS = 25
_CORES = len(os.sched_getaffinity(0))


@lru_cache(maxsize=1)
def _arrays() -> Any:
    return np.load(HERE / "arrays.npz")


def _arguments(stored: List[Any]) -> List[Argument]:
    return [Argument(dtype, tuple(shape), constant) for dtype, shape, constant in stored]


def run_network(path: Path, network: Dict[str, Any]) -> Tuple[Finding, List[float]]:
    """Returns the verdict on its outputs, and the seconds of whole calls, copies included."""
    inputs = {name: _arrays()[stored] for name, stored in network["given"].items()}
    with closing(Library(path)) as library:
        expected = [Expected(_arrays()[values], _arrays()[allowed]) for values, allowed in network["expected"]]
        finding = assess([name for name, _ in network["outputs"]], library(inputs), expected)
        ends = [time.perf_counter()]
        while len(ends) < 3 or (len(ends) < 200 and ends[-1] < ends[0] + 1):
            library(inputs)
            ends.append(time.perf_counter())
    return finding, list(np.diff(ends))


def run_kernel(path: Path, program: Dict[str, Any], expected: str) -> Tuple[float, List[float]]:
    """The error, and the seconds of a call by the device's clock."""
    given = seeded(_arguments(program["arguments"]), program["positions"])
    with closing(LoadedTrial(path)) as trial:
        (result,) = trial({str(number): array for number, array in enumerate(given)})
        launches = int(min(max(0.005 / max(trial.time(None), 1e-9), 1), 200))
        return error_of(digest(result), _arrays()[expected]), [trial.time(None, launches) for _ in range(3)]


def _serve(pipe: Any) -> None:
    with suppress(EOFError):
        while True:
            function, *arguments = pipe.recv()
            try:
                pipe.send(function(*arguments))
            except Exception as error:
                pipe.send(gist(error))


class Runner:
    """A process for the GPU's work. It is replaced after any failure, which may have killed its context."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises TimeoutError or RuntimeError."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send((function, *arguments))
        try:
            reply = self._pipe.recv() if self._pipe.poll(seconds) else None
        except EOFError:
            reply = "the process died"
        if isinstance(reply, tuple):
            return reply
        self._process.kill()
        self._process = None
        raise RuntimeError(reply) if reply else TimeoutError(f"no answer in {seconds:.0f} s")


class Check:
    def __init__(self, backend: str, work: Path, end: float) -> None:
        self._platform, self._work, self._end, self._runner = Platform(backend), work, end, Runner()
        self.gpu: Limits = find_gpu(backend, str(work))
        self.name = self.gpu.model
        self.target = f"cuda -arch=sm_{self.gpu.architecture}" if backend == CUDA else f"opencl -model={self.name}"
        self.records: List[str] = []
        self.faults = 0

    def _left(self) -> float:
        return self._end - time.monotonic()

    def _code(self, stored: List[Any]) -> Code:
        path, function, launches, temporaries, *_ = stored
        launches = [Launch(name, grid, block, tuple(Operand(*o) for o in some)) for name, grid, block, some in launches]
        module = HERE / path
        if self._platform.backend == CUDA:
            compiled = self._work / module.name
            if not compiled.exists():
                compiled.write_bytes(compile_for_cuda(module.read_text(), launches, self.gpu.architecture))
            module = compiled
        return Code(str(module), function, tuple(launches), tuple(temporaries))

    def _link_network(self, network: Dict[str, Any], path: Path) -> None:
        def weight(tensor: int) -> np.ndarray:
            values, *places = (_arrays()[name] for name in network["weights"][str(tensor)])
            return np.asarray(values[places[0]] if places else values)

        distinct = {code[0]: code for code, _, _ in network["steps"] if code}
        with ThreadPoolExecutor(_CORES) as pool:
            list(pool.map(self._code, distinct.values()))
        steps = [Step(code and self._code(code), inputs, outputs) for code, inputs, outputs in network["steps"]]
        executable = Executable(_arguments(network["tensors"]), network["inputs"], network["outputs"], steps, weight)
        write_library(executable, self._platform, path)

    def network(self, network: Dict[str, Any]) -> str:
        """The cells for its time, its error and its verdict."""
        if network["dtype"] == "float16" and not self.gpu.has_half:
            return " | | skipped: the device has no half precision"
        if self._left() <= 0:
            return " | | not reached in time"
        path = self._work / "network.so"
        try:
            self._link_network(network, path)
            finding, costs = self._runner.call(max(self._left() / 2, _KERNEL_SECONDS), run_network, path, network)
        except (RuntimeError, TimeoutError) as failure:
            self.faults += 1
            return f" | | FAILED: {gist(failure)}"
        finally:
            path.unlink(missing_ok=True)
        self.faults += finding.fault is not None
        error = math.inf if finding.largest_error is None else finding.largest_error
        verdict = f"WRONG: {finding.fault}" if finding.fault else "right"
        return f"{statistics.median(costs) * 1e3:.3f} | {error:.1e} | {verdict}"

    def _link_kernel(self, numbered: Tuple[int, Dict[str, Any]]) -> Optional[Path]:
        number, program = numbered
        path = self._work / f"{number}.so"
        try:
            write_trial(self._code(program["code"]), _arguments(program["arguments"]), self._platform, path, results=1)
        except RuntimeError as failure:
            print(f"{program['code'][0]}: {gist(failure)}", file=sys.stderr)
            return None
        return path

    def _measure(self, path: Optional[Path], task: Dict[str, Any], program: Dict[str, Any]) -> Tuple[int, List[float]]:
        if path is None:
            return _BUILD_FAILED, []
        try:
            error, costs = self._runner.call(_KERNEL_SECONDS, run_kernel, path, program, task["expected"])
        except (RuntimeError, TimeoutError) as failure:
            print(f"{program['code'][0]}: {failure}", file=sys.stderr)
            return _RUN_TIMEOUT if isinstance(failure, TimeoutError) else _RUN_FAILED, []
        if error <= task["tolerance"]:
            return 0, costs
        print(f"{program['code'][0]}: WRONG by {error:.1e}", file=sys.stderr)
        self.faults += 1
        return _WRONG_ANSWER, []

    def kernels(self, tasks: List[Dict[str, Any]]) -> Iterator[Tuple[Dict[str, Any], int, List[float]]]:
        """Every task's first program comes first, in case time runs out. Nothing compiles during a timing."""
        turns = itertools.zip_longest(*([(task, each) for each in task["programs"]] for task in tasks))
        queue = [pair for turn in turns for pair in turn if pair]
        for first in range(0, len(queue), _CORES):
            batch = queue[first : first + _CORES]
            if self._left() <= 0:
                return
            with ThreadPoolExecutor(_CORES) as pool:
                paths = list(pool.map(self._link_kernel, enumerate((each for _, each in batch), first)))
            for path, (task, program) in zip(paths, batch):
                outcome, costs = self._measure(path, task, program)
                built = json.loads(program["program"])
                built[0][1] = self.target
                result = [costs or [1e10], outcome, sum(costs), int(time.time())]
                self.records.append(json.dumps({"i": built, "r": result, "v": "v0.6"}))
                yield task, outcome, costs

    def notes(self, tasks: List[Dict[str, Any]]) -> List[str]:
        """What TKD adds to an Ansor log: the device, and what each task computes."""
        limits = {k: v for k, v in self.gpu._asdict().items() if v and k not in ("name", "architecture", "has_half")}
        notes: List[Dict[str, Any]] = [{"device": {"name": self.name, "kind": "gpu", "target": self.target, **limits}}]
        notes += [{"task": task["key"], "computation": task["computation"]} for task in tasks]
        return [f"# tkd {json.dumps({'version': 1, **note})}" for note in notes]


def table(check: Check, pack: Dict[str, Any]) -> Iterator[str]:
    yield from (f"{check.gpu.name}, as `{check.target}`", "")
    yield from ("| Network | Precision | ms | Largest difference | Verdict |", "|---|---|---|---|---|")
    for network in pack["networks"]:
        yield f"| {network['name']} | {network['dtype']} | {check.network(network)} |"
    outcomes: Counter[int] = Counter()
    seconds: Dict[str, List[float]] = {}
    for task, outcome, costs in check.kernels(pack["tasks"]):
        outcomes[outcome] += 1
        if costs:
            seconds.setdefault(task["key"], []).append(statistics.median(costs))
    yield from ("", "| Task | Right programs | The first's ms | The best's ms | Its GFLOP/s |", "|---|---|---|---|---|")
    for task in pack["tasks"]:
        if found := seconds.get(task["key"]):
            rate = task["operations"] / min(found) / 1e9
            yield f"| {task['name']} | {len(found)} | {found[0] * 1e3:.4f} | {min(found) * 1e3:.4f} | {rate:.1f} |"
    total, reached = sum(len(task["programs"]) for task in pack["tasks"]), sum(outcomes.values())
    failed = reached - outcomes[0] - outcomes[_WRONG_ANSWER]
    yield ""
    yield (
        f"Of {total} sampled kernels, {outcomes[0]} are right, {outcomes[_WRONG_ANSWER]} are wrong, "
        f"{failed} failed to build or run, and {total - reached} were not reached in time."
    )
    check.faults += failed > outcomes[0]  # a few may be too large for a device, but not most


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=[CUDA, OPENCL], default=CUDA)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--minutes", type=float, default=4.5, help="after which no more work starts")
    given = parser.parse_args()
    pack, lines = json.loads((HERE / "pack.json").read_text()), []
    with tempfile.TemporaryDirectory() as work:
        try:
            check = Check(given.target, Path(work), time.monotonic() + 60 * given.minutes)
        except InputError as error:
            print(error, file=sys.stderr)
            return error.exit_code
        given.out.mkdir(parents=True, exist_ok=True)
        try:
            for line in table(check, pack):
                print(line, flush=True)
                lines.append(line)
        finally:
            (given.out / "table.md").write_text("\n".join([*lines, ""]))
            (given.out / "records.json").write_text("\n".join([*check.notes(pack["tasks"]), *check.records, ""]))
    return int(check.faults > 0)


if __name__ == "__main__":
    sys.exit(main())
