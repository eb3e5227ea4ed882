"""A compiling job from end to end: plan, choose with no measuring, link, check and write."""

from __future__ import annotations

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable, List, Mapping, Optional, Sequence, Tuple

import msgspec
from msgspec.structs import replace

from tkd_agent.compile.checking import Checker
from tkd_agent.compile.pool import CompilingPool
from tkd_agent.compile.reuse import Earlier
from tkd_agent.engines.protocol import Decision, Extraction
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.jobs.compiling import NetworkCompiler
from tkd_agent.jobs.preparing import (
    GRAPH_SECONDS,
    compile_untuned,
    extract,
    require_precision,
    store_to_tune,
    write_given,
)
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.measure.worker import CallFailed
from tkd_agent.predictor import Predictor
from tkd_agent.search.tuner import Tuner
from tkd_agent.verify.compare import try_reference, weak_check
from tkd_agent.verify.emulated import Assessment
from tkd_core.cli.console import stop_on_signals
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError, Interrupted, TkdError
from tkd_core.hardware.device import kind_of
from tkd_core.hardware.known_boards import known_board
from tkd_core.jobs.graphs import Fixed
from tkd_core.jobs.native import DEFAULT_NAME
from tkd_core.jobs.networks import tuning_files
from tkd_core.jobs.results import RECORDS, RESULT, Check, CompileResult, with_library
from tkd_core.jobs.specs import Progress, Shapes, TuneJob, tuning_job
from tkd_core.jobs.workspace import write_library
from tkd_core.system.files import PathLike, Paths, make_writable_folder, path_list, read_file, sole_use
from tkd_core.system.folders import scratch_folder
from tkd_core.system.replacement import Replacement

_Checked = Tuple[bytes, Check, Optional[Assessment]]  # a library, how it was checked, and what that found


def compile_model(
    network: PathLike,
    out: PathLike,
    *,
    board: Optional[str] = None,
    records: Paths = (),
    qemu: bool = True,
    shapes: Optional[Shapes] = None,
    target: str = "cpu",
    threads: Optional[int] = None,
    model: Optional[PathLike] = None,
    seed: int = 0,
    dtype: Optional[str] = None,
    inputs: Optional[Mapping[str, PathLike]] = None,
    name: str = DEFAULT_NAME,
    tolerance: Optional[float] = None,
    outputs: Sequence[str] = (),
    fix: Optional[Fixed] = None,
    progress: Callable[[Progress], None] = lambda _: None,
) -> CompileResult:
    """Does what `tkd compile` does, and returns the `result.json` that it wrote in the folder `out`."""
    job = tuning_job(
        network, minutes=None, trials=0, shapes=shapes, target=target, threads=threads, seed=seed, dtype=dtype,
        inputs=inputs, name=name, tolerance=tolerance,
    )  # fmt: skip
    folder, student = Path(out), model or SHIPPED_STUDENTS[kind_of(target)]
    if os.path.exists(folder / RECORDS):
        raise InputError(f"{folder} holds a tuning job, whose library would be lost; choose another --out")
    if model:
        Predictor(model).info.require_kind(kind_of(target))
    with stop_on_signals() as stop, scratch_folder() as scratch:
        run = _Compiling(job, board, Earlier(path_list(records)), read_file(student), progress, stop)
        files = write_given(tuning_files(network, inputs, outputs, fix), scratch)
        try:
            result, library = run.compile(files, scratch, lambda: make_writable_folder(folder), qemu)
        except Interrupted:
            raise Interrupted("interrupted, with nothing written") from None
    with sole_use(folder / ".tkd.lock", 60, "wait for it, or choose another --out"), Replacement() as written:
        result = write_library(written, folder, library, with_library(result, library))
        written.write(folder / RESULT, msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    return result


class _Compiling:
    """The stages of one run."""

    _workers: CompilingPool
    _network: Network
    _artifacts: Artifacts
    _checker: Checker

    def __init__(
        self,
        job: TuneJob,
        board: Optional[str],
        earlier: Earlier,
        student: bytes,
        progress: Callable[[Progress], None],
        stop: threading.Event,
    ) -> None:
        self._job, self._earlier, self._link = job, earlier, StandaloneLink(student, lambda _: None, progress, stop)
        self._board_name, self._board = board, known_board(board) if board else None

    def _step(self, step: str) -> None:
        self._link.progress(Progress(step))

    def _tell(self, notice: str) -> None:
        self._link.progress(Progress("", notice=notice))

    def compile(
        self, files: Sequence[Path], folder: Path, on_accepted: Callable[[], None], may_emulate: bool
    ) -> Tuple[CompileResult, bytes]:
        """`on_accepted` is called before the slow work, once the model and the options have been found sound."""
        job = self._job
        self._step("checking the model")
        self._network = network = store_to_tune(job, files, folder)
        self._step("starting TVM")
        pool = CompilingPool(folder, job.target, job.threads, self._link.stop, network.weight_bytes, self._board)
        with pool as self._workers:
            self._adopt_device()
            require_precision(pool, network, self._tell)
            on_accepted()
            device = pool.device
            self._artifacts = Artifacts.beside(network, device)
            self._checker = Checker(pool, network, self._board, job.seed, may_emulate, self._step)
            with ThreadPoolExecutor(1) as beside:
                weak_outputs = beside.submit(self._weak_outputs)
                extraction = self._extract()
            if weak := weak_outputs.result():
                self._tell(weak_check(weak, network.samples is not None))
            decision = self._decide(extraction)
            decision, (library, check, found) = self._build(extraction, decision)
        used, ignored = self._earlier.usage(extraction, device, decision)
        result = CompileResult(
            engine=pool.engine, target=device.target, threads=device.cores, inputs=network.inputs,
            outputs=found.outputs if found else {}, dtype=job.dtype, board=self._board_name,
            glibc=self._board.glibc if self._board else None, tasks=extraction.count_tasks(decision),
            tasks_tuned=len(decision.programs), records_used=used, records_ignored=ignored, check=check,
            max_abs_error=found.max_abs_error if found else None, weakly_checked=tuple(weak),
        )  # fmt: skip
        return result, library

    def _adopt_device(self) -> None:
        """A job on the same processor knows its threads and caches better than a table, or than another machine."""
        workers = self._workers
        if workers.device.kind == "cpu" and (theirs := self._earlier.device_like(workers.device, self._job.threads)):
            workers.use(replace(workers.describe(theirs.cores), l1_bytes=theirs.l1_bytes, l2_bytes=theirs.l2_bytes))

    def _weak_outputs(self) -> List[str]:
        with self._workers.runner(alone=False) as runner, must(f"run {self._network.name} in ONNX Runtime"):
            return runner.call(try_reference, self._network, self._job.seed, timeout=GRAPH_SECONDS)

    def _extract(self) -> Extraction:
        facts = self._network, self._workers.device, self._artifacts
        try:
            return self._workers.build(lambda one: extract(one, *facts, lambda step: self._step(f"importing, {step}")))
        except CallFailed as failure:
            self._tell(f"no task could be extracted ({failure}), so the untuned library is shipped")
            return Extraction([], [], {}, 0, 0)

    def _decide(self, extraction: Extraction) -> Decision:
        """A saved decision comes first, then the fastest records, and then the student's first picks."""
        self._step("choosing schedules")
        device = self._workers.device
        saved, rest = self._earlier.decided(extraction, device)
        picked = Tuner(self._workers, rest, self._link, self._earlier.history(device), self._job.seed).decide(-math.inf)
        algorithms, programs = {**picked.algorithms, **saved.algorithms}, {**picked.programs, **saved.programs}
        return replace(saved, algorithms=algorithms, programs=programs)

    def _build(self, extraction: Extraction, decision: Decision) -> Tuple[Decision, _Checked]:
        """Returns the tuned library, or the untuned one if that fails, with the decision that it really holds."""
        if extraction.kernels:
            try:
                self._step(f"compiling {extraction.kernels} kernels")
                built = NetworkCompiler(self._workers, self._network, self._artifacts, self._tell).compile(decision)
                checked = self._check(built.path, lambda workers: self._tuned(workers, built.decision))
                if not (fault := _fault(checked)):
                    return built.decision, checked
            except CallFailed as failure:
                fault = str(failure)
            self._tell(f"the tuned library failed ({fault}), so the untuned one is shipped")
        self._step("compiling the untuned library")
        checked = self._check(self._untuned(self._workers), self._untuned)
        if fault := _fault(checked):
            _, how, found = checked
            remedy = "leave out --dtype" if self._job.dtype else "if that is close enough, give a larger --tolerance"
            if found and not found.outputs:  # it did not run at all
                remedy = "check QEMU_LD_PREFIX, or add --no-qemu" if how == "qemu" else "run `tkd-agent doctor`"
            raise TkdError(
                f"{self._network.name} fails the check, even untuned ({fault}); nothing is shipped; {remedy}"
            )
        return replace(decision, programs={}), checked

    def _check(self, library: Path, rebuild: Callable[[WorkerPool], Path]) -> _Checked:
        return library.read_bytes(), *self._checker.check(library, rebuild)

    def _tuned(self, workers: WorkerPool, decision: Decision) -> Path:
        def tell(notice: str) -> None:
            self._tell(f"in the stand-in, {notice}")

        return NetworkCompiler(workers, self._network, self._artifacts, tell).compile(decision).path

    def _untuned(self, workers: WorkerPool) -> Path:
        facts = self._network, workers.device, Artifacts.beside(self._network, workers.device)
        return workers.build(lambda builder: compile_untuned(builder, *facts))


def _fault(checked: _Checked) -> Optional[str]:
    _, _, found = checked
    return found.fault if found else None
