"""Stays with a command's job. Ctrl-C cancels the job; a command that was killed finds it again."""

from __future__ import annotations

import math
import threading
import time
import uuid
from contextlib import suppress
from typing import Callable, Optional, Sequence, Tuple

import msgspec

from tkd_core.client import Client
from tkd_core.errors import Interrupted, TkdError
from tkd_core.jobs.specs import AnyJob, Progress
from tkd_core.jobs.workspace import FolderDeleted, Workspace, given_options
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_core.records.logs import encode_records
from tkd_core.system.files import PathLike, write_file

_CANCEL_SECONDS = 5  # for a cancelled job's last batch
# Any other field of a job counts only if it is given, so that a ticket outlasts the upgrade that adds the field.
_FIRST_FIELDS = (
    "kind", "names", "shapes", "target", "threads", "seconds", "seed",
    "trials", "without", "dtype", "samples", "ratio", "sampler", "transfer", "replay",
)  # fmt: skip


class _Ticket(msgspec.Struct):
    job: m.Token
    wish: str  # a digest of all that the command asked for


def wish_for(job: AnyJob, *rest: object) -> str:
    """Return a digest of all that a command asks for, by which the same command finds its job again."""
    wanted = {*_FIRST_FIELDS, *given_options(job)}
    fields = {name: value for name, value in msgspec.to_builtins(job).items() if name in wanted}
    return frames.digest(msgspec.json.encode([fields, *rest]))


class Attendant:
    """An attendant submits one command's job, or finds it again, and fills the workspace's log while it waits.

    It keeps the job's id in the workspace as a ticket. Setting `stop` cancels the job. The host is `private` if it
    lives only as long as the command.
    """

    def __init__(
        self,
        host: str,
        key: Optional[PathLike],
        workspace: Workspace,
        stop: threading.Event,
        progress: Callable[[Progress], None],
        private: bool,
    ) -> None:
        self._patient = not private  # a private host's job cannot go on without its command
        self._workspace, self._stop, self._progress = workspace, stop, progress
        self._ticket, self._job = workspace.state / "job.json", ""
        self._giving_up, self._away = math.inf, False
        self._client = Client(host, key, waiting=self._waiting)

    def __enter__(self) -> Attendant:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def _waiting(self, away: bool) -> None:
        if away and not self._away:
            self._progress(Progress("", notice="the host is away; the board carries on, and this command waits"))
        self._away = away
        is_leaving = self._giving_up < math.inf
        if not is_leaving:
            self._workspace.require_folder()
        if time.monotonic() > self._giving_up or (self._stop.is_set() and not is_leaving):
            raise Interrupted

    def rejoin(self, wish: str) -> bool:
        """Return whether an earlier run's job fits the `wish`, and so can be waited for. None fits an empty wish.

        A job that does not fit is cancelled, and its measurements are kept.
        """
        try:
            ticket = msgspec.json.decode(self._ticket.read_bytes(), type=_Ticket)
            state = self._client.job(ticket.job).state
        except (OSError, ValueError, msgspec.DecodeError, Refused):
            return False
        self._job = ticket.job
        if wish and ticket.wish == wish and state in ("queued", "running", "done"):
            return True
        self._cancel()
        return False

    def submit(
        self, wish: str, spec: AnyJob, models: Sequence[bytes], cost_model: bytes, device: Optional[str], alone: bool
    ) -> None:
        """Queue a new job with the workspace's records as its history, after writing its ticket."""
        self._job = uuid.uuid4().hex
        write_file(self._ticket, msgspec.json.encode(_Ticket(self._job, wish)))
        history = encode_records(self._workspace.history)
        self._client.submit(
            spec, models, job=self._job, cost_model=cost_model, history=history,
            device=device, alone=alone, patient=False,
        )  # fmt: skip

    def wait(self) -> Tuple[m.JobResult, bytes]:
        """Wait for the job's end, and return its result with its library or bundle, or raise its failure."""
        try:
            status = self._client.follow(self._job, self._progress, self._workspace.add, patient=self._patient)
        except Interrupted:
            self._giving_up = time.monotonic() + _CANCEL_SECONDS
            self._cancel()
            raise
        except FolderDeleted:  # with the ticket, so no command would find the job again
            self._giving_up = time.monotonic() + _CANCEL_SECONDS
            with suppress(TkdError):
                self._client.cancel(self._job)
            raise
        # The same command must submit a new job if this one has nothing to give.
        if status.state != "done" or not status.file:
            self._ticket.unlink(missing_ok=True)
        try:
            return status.outcome, self._client.download(status)
        except Refused as refusal:
            if refusal.code == "missing":
                self._ticket.unlink(missing_ok=True)
            raise

    def _cancel(self) -> None:
        self._client.cancel(self._job)
        self._client.follow(self._job, report=self._workspace.add, patient=self._patient)
        self.release()

    def release(self) -> None:
        """Delete the ticket, and let the host delete the job's file. It is called once that file has been written."""
        self._ticket.unlink(missing_ok=True)
        self._giving_up = time.monotonic() + _CANCEL_SECONDS
        with suppress(Interrupted, Refused):  # the host forgets it by itself, in time
            self._client.release(self._job)
        self._giving_up = math.inf
