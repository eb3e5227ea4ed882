"""Checks a board, and says how to mend what is wrong with it."""

from __future__ import annotations

import os
import platform
import shutil
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Callable, Iterator, List, NamedTuple, Optional, Tuple

from tkd_agent.engines.installed import ANSOR, TESTED, installed_engine
from tkd_agent.hardware import board
from tkd_agent.measure import cooling
from tkd_agent.remote.session import Session, TooOld
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError, Interrupted, TkdError, gist
from tkd_core.hardware.device import backend_of, kind_of
from tkd_core.jobs.specs import Progress, TuneJob
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection, Unreachable
from tkd_core.protocol.keys import Key, read_key
from tkd_core.system import lock, offline_cores
from tkd_core.system.files import expand_home, lack_of_room, make_writable_folder, read_file
from tkd_core.system.folders import scratch_folder

OK, WARNING, FAILED = "ok", "warning", "FAILED"
_FULL_TRIALS = 24
_GPU_FILES = "nvmap", "nvhost-ctrl", "nvhost-ctrl-gpu", "nvhost-gpu", "nvhost-as-gpu", "nvidiactl"


class Finding(NamedTuple):
    """A finding is one line of the doctor's report. Its verdict is OK, WARNING or FAILED."""

    verdict: str
    subject: str
    text: str


class _Warning(Exception):
    """The agent works in spite of it."""


class Doctor:
    """The doctor checks a board with a service's options. Each check returns what it found, or raises the remedy."""

    def __init__(
        self,
        host: Optional[str],
        key: Optional[str],
        name: Optional[str],
        state: Path,
        target: Optional[str],
        may_borrow: bool = True,
    ) -> None:
        self._may_borrow, self._stop = may_borrow and host is not None, threading.Event()
        self._has_builders = False
        self._address, self._key_path, self._name, self._state = host, key, name, state
        self._board = board.read_board()
        self._target = target or ("cuda" if self._board.gpu else "cpu")
        self._key: Optional[Key] = None

    def examine(self, full: bool, progress: Callable[[Progress], None]) -> Iterator[Finding]:
        """Run the checks, and yield each one's finding. With `full`, the last tunes a tiny network."""
        on_cuda = backend_of(self._target) == "cuda"
        gpu = [("CUDA", self._cuda), ("GPU access", self._gpu_access)] if on_cuda else []
        builders = [("builders", self._builders)] if self._may_borrow else []
        checks: List[Tuple[str, Callable[[], str]]] = [
            ("board", self._describe), ("Python", self._python), ("TVM", self._tvm), ("predictor", self._predictor),
            *gpu, ("clocks", self._clocks), ("heat", self._heat), ("state", self._folder), ("key", self._read_key),
            ("host", self._host), *builders, ("compiler", self._compiler), ("lock", self._lock),
            ("kernel", self._kernel),
        ]  # fmt: skip
        if full:
            checks.append(("network", lambda: self._network(progress)))
        for subject, check in checks:
            try:
                yield Finding(OK, subject, check())
            except _Warning as warning:
                yield Finding(WARNING, subject, str(warning))
            except Interrupted:
                raise
            except TkdError as error:
                yield Finding(FAILED, subject, str(error))

    def _describe(self) -> str:
        facts = [self._board.kind, f"{self._board.memory_bytes / 2**30:.1f} GiB"]
        if release := board.jetpack_release():
            facts.append(f"L4T {release}")
        return ", ".join(facts)

    def _python(self) -> str:
        try:
            import onnx
        except ImportError as error:
            raise InputError(f"onnx does not load ({gist(error)}); run: pip install 'onnx<1.18'") from None
        if self._board.tvm.startswith(TESTED[ANSOR]) and not hasattr(onnx, "mapping"):
            raise InputError(
                f"TVM 0.19 cannot import models with onnx {onnx.__version__}; run: pip install 'onnx<1.18'"
            )
        return f"{platform.python_version()}, with onnx {onnx.__version__}"

    @property
    def _is_light(self) -> bool:
        return self._may_borrow and not self._board.tvm

    def _tvm(self) -> str:
        if self._is_light:
            return "none, so the host's builders build"
        engine, version = installed_engine(), self._board.tvm
        if not version.startswith(TESTED[engine]):
            raise _Warning(f"this is {version}, and TKD is tested with {TESTED[engine]}; see docs/engines.md")
        return f"{version}, for the {engine} engine"

    def _predictor(self) -> str:
        from tkd_agent.predictor import Predictor, wants_cuda

        predictor = Predictor(SHIPPED_STUDENTS[kind_of(self._target)], cuda=wants_cuda())
        if hazard := offline_cores.hazard():
            raise _Warning(hazard)
        return f"the shipped student gives its check scores, on the {predictor.provider}"

    def _cuda(self) -> str:
        from tkd_agent.runtime import nvrtc

        if self._is_light:
            return "the builders' NVRTC compiles the kernels"
        return f"NVRTC {nvrtc.version()}"

    def _gpu_access(self) -> str:
        needed, wanted = _device_files(*_GPU_FILES), _device_files("dri/renderD*")
        if not needed:
            raise InputError("/dev has no NVIDIA device; load the driver, and keep PrivateDevices out of the unit")
        # An Orin's driver is said to need the render node, and other boards' do not.
        for nodes, group, fault in ((needed, "video", InputError), (wanted, "render", _Warning)):
            for node in nodes:
                if not os.access(node, os.R_OK | os.W_OK):
                    path = Path("/", node.relative_to(board.system_path("")))
                    raise fault(f"this user may not open {path}; add it to the group {group}, and log in again")
        return ", ".join(node.name for node in needed + wanted)

    def _clocks(self) -> str:
        clocks = board.read_clocks()
        if loose := [name for name, clock in clocks.items() if clock.lowest != clock.highest]:
            remedy = "sudo jetson_clocks" if self._board.gpu else "a fixed frequency"
            raise _Warning(f"{', '.join(loose)} may change speed, which blurs timings; pin them with {remedy}")
        return ", ".join(f"{name} at {clock.now / 1e6:.0f} MHz" for name, clock in clocks.items()) or "none is shown"

    def _heat(self) -> str:
        celsius = board.read_celsius()
        if board.is_throttled() or (celsius or 0) >= cooling.HOT_CELSIUS:
            raise _Warning("the board is hot or throttled, so the agent will wait often; check its fan")
        return "no sensor is shown" if celsius is None else f"{celsius:.0f} C"

    def _folder(self) -> str:
        make_writable_folder(self._state)
        if full := lack_of_room(self._state, "agent"):
            raise TkdError(full)
        if refused := len(list(self._state.glob("spool/refused/*"))):
            raise _Warning(f"{refused} messages lie in {self._state}/spool/refused; the agent's log says why")
        return f"{self._state}, with {shutil.disk_usage(self._state).free / 2**30:.1f} GiB free"

    def _read_key(self) -> str:
        if self._key_path is None:
            return "none, which only a host on this machine accepts"
        self._key = read_key(self._key_path)
        if expand_home(self._key_path).stat().st_mode & 0o007:
            raise _Warning(f"every user can read {self._key_path}; run: chmod o= {self._key_path}")
        return f"of {self._key.name}"

    def _host(self) -> str:
        if self._address is None:
            raise _Warning("not checked; give --host, or the service's --config")
        with closing(Connection(self._address, self._key)) as host:
            try:
                welcome = host.ask(m.Ping(), m.Welcome)
            except Unreachable as error:
                raise InputError(f"{error}; start `tkd serve` there, and check its --listen and its firewall") from None
        if welcome.role not in (None, "board"):
            raise InputError(f"the key is a {welcome.role}'s; make one with `tkd keys create --role board`")
        if welcome.name not in (None, self._name or (self._key and self._key.name)):
            raise InputError(f"the host knows this key as {welcome.name!r}; give that as --name")
        return f"{self._address} lets this board in"

    def _session(self) -> Session:
        def refuse(cause: str) -> None:
            raise TkdError(cause)

        name = self._name or (self._key.name if self._key else platform.node())
        return Session(partial(Connection, str(self._address), self._key), name, self._stop, refuse)

    def _builders(self) -> str:
        session = self._session()
        with suppress(TooOld):
            self._has_builders = session.look()
        if self._has_builders:
            return f"{session.slots} slots, with TVM {session.needs.tvm}; this board runs the code that they send"
        raise InputError(session.lack) if self._is_light else _Warning(f"the board builds for itself: {session.lack}")

    def _compiler(self) -> str:
        from tkd_agent.runtime.toolchain import compiler_for

        return "none is needed" if self._is_light else " ".join(compiler_for(platform.machine()))

    def _lent(self) -> Optional[Session]:
        """Returns the builders that a job would use."""
        if self._is_light and not self._has_builders:
            raise InputError("not checked, since the board has neither TVM nor builders; see above")
        session = self._session() if self._has_builders else None
        return session if session and session.look() else None

    def _lock(self) -> str:
        if lock.is_taken():
            raise _Warning("another TKD process is at work on this machine, so the next checks wait for their turn")
        return "no other TKD process is at work"

    def _kernel(self) -> str:
        from tkd_agent.remote.pool import worker_pool

        with scratch_folder() as folder, worker_pool(self._lent(), folder, self._target, None, self._stop) as workers:
            return f"{workers.peak.operations / 1e9:.0f} GFLOP/s on {workers.device.target}"

    def _network(self, progress: Callable[[Progress], None]) -> str:
        from tkd_agent.jobs.standalone import StandaloneLink
        from tkd_agent.jobs.tune import tune
        from tkd_agent.jobs.workloads import acceptance_model

        notices: List[str] = []

        def show(news: Progress) -> None:
            if news.notice:
                notices.append(news.notice)
            progress(news)

        with scratch_folder() as folder:
            (model := folder / "tiny.onnx").write_bytes(acceptance_model())
            job = TuneJob(names=(model.name,), trials=_FULL_TRIALS, target=self._target)
            student = read_file(SHIPPED_STUDENTS[kind_of(self._target)])
            result, _, _ = tune(
                job, [model], [], StandaloneLink(student, lambda _: None, show, self._stop, self._lent()), folder
            )
        if not result.tasks_tuned and not any("is slower" in notice for notice in notices):
            raise TkdError(
                f"only the untuned library works ({notices[-1] if notices else 'no trial did'}); see docs/jetson.md"
            )
        return (
            f"{result.trials} trials; {result.latency_ms:.3g} ms, against {result.untuned_ms:.3g} ms untuned; "
            f"within {result.max_abs_error:.2g} of ONNX Runtime"
        )


def _device_files(*patterns: str) -> List[Path]:
    return [node for pattern in patterns for node in sorted(board.system_path("dev").glob(pattern))]
