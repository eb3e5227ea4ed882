"""A job's workers when its host lends the builders. The board keeps the student, the search and the runner."""

from __future__ import annotations

import os
import platform
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, List, Optional, TypeVar, get_type_hints

import msgspec
from msgspec.structs import replace
from typing_extensions import Self

from tkd_agent.engines.installed import tvm_version
from tkd_agent.engines.protocol import Compiler
from tkd_agent.graph.assembly import build_untuned, list_orders
from tkd_agent.graph.executable import CPU
from tkd_agent.hardware.board import read_board
from tkd_agent.hardware.cpu import cache_sizes, processor_name
from tkd_agent.jobs.profiler import Profiler
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.measure.worker import Builder, CallFailed, CallTimedOut, Worker
from tkd_agent.remote.calls import LENT, Answer, Call, JobFolder, moved, moved_arguments
from tkd_agent.remote.search import BoardSearch
from tkd_agent.remote.session import Away, Session
from tkd_agent.runtime.binding import Limits
from tkd_agent.runtime.gpus import ask_gpu, link_empty
from tkd_agent.runtime.systems import System
from tkd_core.errors import InputError, TkdError, error_for, gist
from tkd_core.hardware.device import Device, options_of
from tkd_core.system import lock

T = TypeVar("T")
Item = TypeVar("Item")
OnStep = Callable[[str], None]

_MOST_AT_ONCE = 128  # calls, of which most only wait for a timing to end before they download their kernels
_MOST_SLOTS = 16  # that one board can keep busy
_SLOWER = 10  # than a builder, is a board that builds for itself
_LOADING_SECONDS = 5.0  # more for each kernel that is timed, since a builder's speed says nothing of the board's
_DEFAULT_CACHES = {name: getattr(Device("", "cpu", ""), name) for name in ("l1_bytes", "l2_bytes")}


def worker_pool(
    session: Optional[Session],
    folder: Path,
    target: str,
    threads: Optional[int],
    stop: threading.Event,
    profiler: Optional[Profiler] = None,
    weight_bytes: int = 0,
) -> WorkerPool:
    """Returns a job's workers: with the session's builders, or else with this machine's own."""
    kind = partial(LentPool, session) if session else WorkerPool
    return kind(folder, target, threads, stop, profiler, weight_bytes)


class LentPool(WorkerPool):
    """While the builders are away, a board with a TVM builds for itself, and one with none waits.

    The machine's lock is held only for the work that is done here, so that builds go on while kernels are timed.
    """

    _system: System

    def __init__(self, session: Session, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._session, self._files, self._search = session, JobFolder(self.folder), BoardSearch(self.stop)
        self._has_tvm, self._opened = bool(tvm_version()), ExitStack()
        self._turns = threading.Semaphore(2 * self.builders)  # calls at the host, so that no builder runs dry
        self._pending: List[Future[Any]] = []

    @property
    def builds_elsewhere(self) -> bool:  # type: ignore[override]
        return self._session.slots > 0

    @property
    def builders(self) -> int:
        return min(self._session.slots, _MOST_SLOTS) or super().builders

    def __enter__(self) -> Self:
        self._opened.enter_context(self._session)
        try:
            with must("describe the board's system"):
                self._system = self._read_system()
        except BaseException:
            self.__exit__()
            raise
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        self._opened.close()  # which interrupts the calls that wait
        for builder in self._builders:
            builder.kill()
        for future in self._pending:
            future.exception()
        super().__exit__()

    def compiling_seconds(self, kernels: int) -> float:
        return super().compiling_seconds(kernels) + _LOADING_SECONDS * kernels

    def share_out(self, work: Callable[[Builder, Item], T], items: Iterable[Item]) -> List[T]:
        def with_builder(item: Item) -> T:
            with closing(_Turn(self._answer, self._turns)) as turn:
                return work(turn, item)

        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            return list(pool.map(with_builder, items))

    def meanwhile(self, work: Callable[[Builder], T]) -> Future[T]:
        pool = ThreadPoolExecutor(1)
        self._pending.append(pool.submit(self.build, work))
        pool.shutdown(wait=False)
        return self._pending[-1]

    def catch_up(self) -> None:
        for future in self._pending:
            future.result()

    def _read_system(self) -> System:
        """A board's own TVM names its processor, so that its records are of one device wherever they were built."""
        board, glibc = read_board(), ""
        with suppress(OSError, ValueError):
            glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2]
        fields = {"machine": platform.machine(), "processor": processor_name(), "glibc": ".".join(glibc.split(".")[:2])}
        known = {"gpu": board.gpu and board.gpu.name, "cuda": board.cuda or None, **_DEFAULT_CACHES, **cache_sizes()}
        if self._has_tvm:
            with self._own_builder() as own:
                cpu = own.call(Compiler.describe_device, CPU, 1, timeout=60)
                known["instructions"] = own.call(Compiler.platform, cpu, timeout=60).instructions
                fields["processor"] = options_of(cpu.target)["mcpu"]
        try:
            return msgspec.convert({**fields, **known}, System)
        except msgspec.ValidationError as error:
            raise InputError(f"builders serve only x86-64 and 64-bit Arm with glibc ({error}); install TVM") from None

    def _find_gpu(self) -> Optional[Limits]:
        path = str(self.folder / f"{self._backend}.so")
        self.build(lambda builder: builder.call(link_empty, self._backend, path, timeout=120))
        return self._runner.call(ask_gpu, self._backend, path, timeout=120)

    def _start(self) -> None:
        with ThreadPoolExecutor(1) as pool:
            engine = pool.submit(self.build, lambda builder: builder.call(Compiler.name, timeout=60))
            with lock.working(self.stop):
                self._runner.start()
        self.engine = engine.result()

    def _describe(self, builder: Builder) -> Device:
        if not self._has_tvm:
            return replace(super()._describe(builder), platform=replace(read_board(), tvm=self._session.needs.tvm).kind)
        with self._own_builder() as own, closing(own):
            return super()._describe(own)

    @contextmanager
    def _own_builder(self) -> Iterator[Worker]:
        builder = self._idle.get()
        try:
            with lock.working(self.stop):
                yield builder
        finally:
            self._idle.put(builder)

    def _answer(self, turn: _Turn, function: Callable[..., T], arguments: Any, timeout: float, on_step: OnStep) -> T:
        if function is Compiler.search:
            return self._search.search(turn, *arguments)  # type: ignore[return-value]
        if function is list_orders:  # which is not worth a process
            return function(*arguments)
        while function.__name__ in LENT:
            try:
                return self._lend(turn, function, arguments, timeout, on_step)
            except Away as away:
                if self._has_tvm:
                    break
                self._session.pause(str(away))
            except CallFailed:
                if not self._has_tvm or function is not build_untuned:  # which may need the board's own TVM
                    raise
                break
        with self._own_builder() as own:
            try:
                return own.call(function, *arguments, timeout=_SLOWER * timeout, on_step=on_step)
            finally:
                turn.last_seconds = own.last_seconds

    def _lend(self, turn: _Turn, function: Callable[..., T], arguments: Any, timeout: float, on_step: OnStep) -> T:
        files, chunks = self._files.offer(self._files.files_of(function, arguments))
        named = moved_arguments(function, arguments, self._files.name_of)
        call = msgspec.json.encode(Call(function.__name__, named, self._system, timeout, files))
        status = self._session.ask(call, chunks, on_step)
        turn.close()
        if not status.answer:
            raise CallFailed(status.failure)
        try:
            with lock.working(self.stop), self._session.connected() as host:
                answer = msgspec.json.decode(host.download(status.answer), type=Answer)
                self._files.fetch(host, answer.files)
            turn.last_seconds = answer.seconds
            if answer.error is not None:
                failure = CallTimedOut if answer.timed_out else CallFailed
                raise error_for(answer.exit_code, answer.error) if answer.exit_code else failure(answer.error)
            value = msgspec.convert(answer.value, get_type_hints(function)["return"], str_keys=True)
            return moved(value, self._files.path_of)
        except (ValueError, msgspec.DecodeError) as error:
            raise TkdError(
                f"a builder's answer is malformed ({gist(error)}); revoke its key, or reinstall it"
            ) from None


class _Turn:
    """The Builder of one piece of work. It keeps others from starting only until its first call has been answered."""

    def __init__(self, answer: Callable[..., Any], turns: threading.Semaphore) -> None:
        turns.acquire()
        self._answer, self.last_seconds = answer, 0.0
        self._turns: Optional[threading.Semaphore] = turns

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float, on_step: OnStep = lambda _: None) -> T:
        return self._answer(self, function, arguments, timeout, on_step)

    def close(self) -> None:
        turns, self._turns = self._turns, None
        if turns:
            turns.release()
