"""The builder's service: it offers its slots to a host, and each slot answers one board's call at a time."""

from __future__ import annotations

import logging
import os
import platform
import shutil
import threading
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple, get_args

import msgspec

from tkd_agent.engines.installed import installed_engine, tvm_version
from tkd_agent.graph.artifacts import source_digest
from tkd_agent.hardware.cpu import tvm_environment
from tkd_agent.hardware.memory import builders_that_fit
from tkd_agent.measure.worker import CallFailed, CallTimedOut, Worker
from tkd_agent.remote.calls import LENT, Answer, Call, Chunks, JobFolder, moved, moved_arguments, typed_arguments
from tkd_agent.runtime.systems import System, environment_for
from tkd_agent.runtime.toolchain import compiler_for
from tkd_core.errors import InputError, Interrupted, TkdError, gist
from tkd_core.hardware.known_boards import Machine
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection, Unreachable
from tkd_core.protocol.frames import Refused
from tkd_core.protocol.keys import Key
from tkd_core.system import lock
from tkd_core.system.files import lack_of_room, make_writable_folder, sole_use
from tkd_core.system.systemd import Notifier

_OFFER_SECONDS, _RETRY_SECONDS, _PARTING_SECONDS = 1.0, 1.0, 1.0
_IDLE_SECONDS = 120.0  # after which a session's worker and files go
_SESSIONS = 2  # for which a slot keeps a worker
_LONGEST_CALL = 3600.0
_KEPT = ".onnx", ".weights", ".json"  # a session's later calls read these again

_log = logging.getLogger(__name__)


def machines_built_for() -> Tuple[List[str], List[str]]:
    """Returns the kinds of machine for which there is a C compiler, and a remedy for each that a board may be."""
    machines, remedies = [], []
    for machine in get_args(Machine):
        try:
            compiler_for(machine)
            machines.append(machine)
        except InputError as error:
            if machine in (platform.machine(), "aarch64"):
                remedies.append(str(error))
    return machines, remedies


class BuilderService:
    """The service builds for one host under the name `name`, by default with a slot for each core."""

    def __init__(self, host: str, name: str, state: Path, key: Optional[Key], slots: Optional[int] = None) -> None:
        installed_engine()
        self._machines, remedies = machines_built_for()
        if not self._machines:
            raise InputError(remedies[0])
        for remedy in remedies:
            _log.warning("%s", remedy)
        make_writable_folder(state)
        self._address, self._name, self._state, self._key = host, name, state.resolve(), key
        self._count, self._run = slots or builders_that_fit(len(os.sched_getaffinity(0)), 0), uuid.uuid4().hex

    def run(self, stop: threading.Event, notifier: Optional[Notifier] = None) -> None:
        """Work until `stop` is set. The host then gives the unfinished builds to others."""
        self._stop, self._notifier, self._parting = stop, notifier, 0.0
        with sole_use(self._state / "builder.lock", 10, "stop that builder, or give this one its own --state"):
            folder = self._state / "builds"
            shutil.rmtree(folder, ignore_errors=True)
            with closing(Connection(self._address, self._key, self._waiting)) as host:
                slots = [
                    _Slot(self._address, self._key, m.Fetch(builder=self._name, run=self._run, slot=n), folder, stop)
                    for n in range(self._count)
                ]
                _log.info("builder %r offers %d slots to the host at %s", self._name, self._count, self._address)
                if notifier:
                    notifier.ready()
                try:
                    with suppress(Interrupted):
                        self._keep_offering(host, slots)
                finally:
                    self._part(host, slots)
            shutil.rmtree(folder, ignore_errors=True)

    def _waiting(self) -> None:
        if self._notifier:
            self._notifier.alive()
        if self._stop.is_set() and time.monotonic() > self._parting:
            raise Interrupted

    def _offer(self, slots: int, leases: Dict[str, str]) -> m.Offer:
        facts = {"source": source_digest(), "machines": self._machines, "tvm": tvm_version()}
        return m.Offer(builder=self._name, run=self._run, slots=slots, leases=leases, **facts)  # type: ignore[arg-type]

    def _keep_offering(self, host: Connection, slots: List[_Slot]) -> None:
        trouble = ""
        while True:
            self._waiting()
            held = {lease: slot for slot in slots if (lease := slot.lease)}
            try:
                if full := lack_of_room(self._state, "builder"):
                    raise TkdError(full)
                wanted = host.ask(self._offer(len(slots), {key: slot.step for key, slot in held.items()}), m.Wanted)
                for lease in held.keys() - set(wanted.leases):
                    held[lease].abandon(lease)
                now = ""
            except Interrupted:
                raise
            except TkdError as error:
                now = str(error)
            if now != trouble:
                _log.warning("%s", f"{now}; the builder carries on" if now else "the host answers again")
            trouble = now
            if self._notifier:
                self._notifier.status(trouble or f"{len(held)} of {len(slots)} slots are busy")
            self._stop.wait(_OFFER_SECONDS)

    def _part(self, host: Connection, slots: List[_Slot]) -> None:
        if self._notifier:
            self._notifier.stopping()
        self._stop.set()
        for slot in slots:
            slot.join()
        self._parting = time.monotonic() + _PARTING_SECONDS
        with suppress(TkdError):
            host.ask(self._offer(0, {}), m.Wanted)


class _Workplace(NamedTuple):
    """What a slot keeps for one session."""

    worker: Worker
    files: JobFolder
    used: float


class _Slot(threading.Thread):
    """A slot has a thread and a connection of its own, and starts as it is made."""

    def __init__(self, address: str, key: Optional[Key], fetch: m.Fetch, folder: Path, stop: threading.Event) -> None:
        super().__init__(daemon=True)
        self._address, self._key, self._fetch, self._folder, self._stopping = address, key, fetch, folder, stop
        self._workplaces: Dict[Tuple[Optional[str], System], _Workplace] = {}  # the most recent last
        self._working: Optional[Worker] = None
        self.lease: Optional[str] = None
        self.step = ""
        self.start()

    def abandon(self, lease: str) -> None:
        """Ends the work on a lease that nobody waits for. Any thread may call this."""
        worker = self._working
        if worker and self.lease == lease:
            worker.kill()

    def run(self) -> None:
        with closing(Connection(self._address, self._key, self._check)) as host, suppress(Interrupted):
            while True:
                try:
                    self._turn(host)
                except Interrupted:
                    raise
                except (TkdError, OSError) as error:  # the lease runs out, and another slot gets the build
                    if not isinstance(error, (Unreachable, Refused)):  # which the service's loop reports
                        _log.warning("%s", error)
                    self._stopping.wait(_RETRY_SECONDS)
                finally:
                    self.lease, self.step = None, ""
                self._check()
        self._clear(0)

    def _check(self) -> None:
        if self._stopping.is_set():
            raise Interrupted

    def _clear(self, keep: int) -> None:
        for number, (key, place) in enumerate(reversed(list(self._workplaces.items()))):
            if number >= keep or time.monotonic() > place.used + _IDLE_SECONDS:
                place.worker.close()
                shutil.rmtree(place.files.path, ignore_errors=True)
                del self._workplaces[key]

    def _turn(self, host: Connection) -> None:
        self._clear(_SESSIONS)
        lease = host.ask(self._fetch, m.Lease)
        if lease.lease is None:
            return
        self.lease = lease.lease
        deliver = m.Deliver(builder=self._fetch.builder, run=self._fetch.run, lease=lease.lease)
        try:
            answer, chunks = self._answer(host, lease)
        except Refused as refusal:
            if refusal.code != "missing":
                raise
            host.ask(deliver, m.Ok)
            return
        file, own_chunks = frames.split(msgspec.json.encode(answer))
        deliver = msgspec.structs.replace(deliver, answer=file, files=list(answer.files.values()))
        host.ask_with_files(deliver, m.Ok, {**chunks, **own_chunks})

    def _answer(self, host: Connection, lease: m.Lease) -> Tuple[Answer, Chunks]:
        try:
            call = msgspec.json.decode(host.download(lease.call), type=Call)
            function, place = LENT[call.function], self._workplace(lease.session, call.system)
            arguments = moved_arguments(function, typed_arguments(function, call.arguments), place.files.path_of)
            place.files.fetch(host, call.files)
        except (InputError, KeyError, RecursionError, ValueError, msgspec.DecodeError) as error:
            if isinstance(error, Refused):
                raise
            return Answer(error=f"the builder cannot read the call ({gist(error)})"), {}
        result, files = None, place.files
        try:
            self._working = place.worker
            with lock.working(self._stopping):
                timeout = min(call.timeout, _LONGEST_CALL)
                result = place.worker.call(function, *arguments, timeout=timeout, on_step=self._note_step)
            written = [path for path in files.files_of(function, arguments, result) if not files.is_unchanged(path)]
            named, chunks = files.offer(written)
            return Answer(moved(result, files.name_of), named, place.worker.last_seconds), chunks
        except Interrupted:
            raise
        except CallFailed as failure:
            return Answer(error=str(failure), timed_out=isinstance(failure, CallTimedOut)), {}
        except TkdError as error:
            return Answer(error=str(error), exit_code=error.exit_code), {}
        finally:
            self._working = None
            for path in files.files_of(function, arguments, result):
                if path.suffix not in _KEPT:  # its chunks are mapped, and outlast it
                    path.unlink()

    def _note_step(self, step: str) -> None:
        self.step = step[: m.LONGEST_TEXT]

    def _workplace(self, session: Optional[str], system: System) -> _Workplace:
        place = self._workplaces.pop((session, system), None)
        if place is None:
            folder = self._folder / uuid.uuid4().hex[:12]
            make_writable_folder(folder)
            environment = {**tvm_environment(1), "TMPDIR": str(folder), **environment_for(system)}
            place = _Workplace(
                Worker(environment, folder / "workers.log", self._stopping, compiles=True), JobFolder(folder), 0
            )
        self._workplaces[session, system] = place._replace(used=time.monotonic())
        return place
