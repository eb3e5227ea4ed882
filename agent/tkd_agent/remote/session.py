"""A board's session with its host's builders: it queues calls, and hears when each has been answered."""

from __future__ import annotations

import platform
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from typing import Callable, Dict, Iterator, List, Optional

from msgspec.structs import replace

from tkd_agent.engines.installed import tvm_version
from tkd_agent.graph.artifacts import source_digest
from tkd_core.errors import Interrupted
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection, Unreachable
from tkd_core.protocol.frames import Refused

Dial = Callable[[Callable[[], None]], Connection]  # given what to call while it waits

PAUSE_SECONDS = 0.5  # before the host is asked again


class Away(Exception):
    """The builders cannot answer just now. The same call may be made again."""


class TooOld(Away):
    """The host is of a release that has no builders."""


class _Ticket:
    def __init__(self, on_step: Callable[[str], None]) -> None:
        self.on_step, self.is_queued = on_step, False
        self.ended = threading.Event()
        self.status: Optional[m.BuildStatus] = None  # None at the end, if the host has lost it


class Session:
    """While it is entered, a thread follows the host. Any other thread may make calls, and ends with `stop`.

    `on_wait` hears again and again why a job has to wait.
    """

    def __init__(
        self, dial: Dial, board: str, stop: threading.Event, on_wait: Callable[[str], None] = lambda _: None
    ) -> None:
        self._dial, self._board, self._stop, self._on_wait = dial, board, stop, on_wait
        self._token, self.needs = uuid.uuid4().hex, m.Needs(source_digest(), platform.machine(), tvm_version())
        self.slots, self.lack = 0, ""  # how many calls the builders take at once, and why that is none
        self._tickets: Dict[str, _Ticket] = {}
        self._closed, self._turn = threading.Event(), threading.Lock()

    def look(self) -> bool:
        """Asks once whether there are builders, and keeps to their TVM from then on. It may raise TooOld."""
        with closing(self._dial(self._check)) as host:
            self._collect(host, [], None)
        return self.slots > 0

    def pause(self, cause: str) -> None:
        """Waits a moment, and says why."""
        self._on_wait(cause)
        self._stop.wait(PAUSE_SECONDS)
        self._check()

    def __enter__(self) -> Session:
        self._host = self._dial(self._check)
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._follower.join()
        with self._turn:
            self._host.close()

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Gives the connection to one thread at a time. Trouble with the host becomes Away."""
        with self._turn, _as_away():
            self._check()
            yield self._host

    def ask(self, call: bytes, chunks: Dict[str, memoryview], on_step: Callable[[str], None]) -> m.BuildStatus:
        """Queues a call whose files have these chunks, and waits for its end."""
        if not self.slots:
            raise Away(self.lack)
        token, ticket, (file, own_chunks) = uuid.uuid4().hex, _Ticket(on_step), frames.split(call)
        build = m.Build(board=self._board, session=self._token, needs=self.needs, token=token, call=file)
        self._tickets[token] = ticket
        try:
            with self.connected() as host:
                host.ask_with_files(build, m.Ok, {**chunks, **own_chunks})
            ticket.is_queued = True
            while not ticket.ended.wait(PAUSE_SECONDS):
                self._check()
        finally:
            del self._tickets[token]
        if ticket.status is None or ticket.status.answer == []:
            raise Away(self.lack or "the host has lost a build")
        return ticket.status

    def _check(self) -> None:
        if self._stop.is_set() or self._closed.is_set():
            raise Interrupted

    def _follow(self) -> None:
        done: List[str] = []
        with closing(self._dial(self._check)) as host, suppress(Interrupted):
            while True:
                with suppress(TooOld):  # it may be upgraded again
                    done = self._collect(host, done, self.slots)
                self._closed.wait(0 if self.slots else PAUSE_SECONDS)
                self._check()

    def _collect(self, host: Connection, done: List[str], slots: Optional[int]) -> List[str]:
        """Passes the host's news to the calls that wait, and returns the builds that the host may forget."""
        queued = {token: ticket for token, ticket in self._tickets.copy().items() if ticket.is_queued}
        request = m.Collect(board=self._board, session=self._token, needs=self.needs, done=done, slots=slots)
        try:
            with _as_away():
                news = host.ask(request, m.Builds)
        except Away as away:
            self.slots, self.lack = 0, str(away)
            for ticket in queued.values():
                ticket.ended.set()
            if isinstance(away, TooOld):
                raise
            return done
        self.needs = replace(self.needs, tvm=self.needs.tvm or news.tvm)
        self.slots, self.lack, done = news.slots, news.lack or "", []
        for status in news.builds:
            queued.pop(status.token, None)
            waiting, has_ended = self._tickets.get(status.token), status.answer is not None or status.failure
            if waiting and (has_ended or not news.slots):
                waiting.status = status if has_ended else None
                waiting.ended.set()
            elif waiting and status.step:
                waiting.on_step(status.step)
            if has_ended or not waiting or not news.slots:
                done.append(status.token)
        for ticket in queued.values():  # the host has been restarted
            ticket.ended.set()
        return done


@contextmanager
def _as_away() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Away(str(error)) from None
    except Refused as refusal:
        if refusal.code == "malformed":
            raise TooOld("the host has no builders; upgrade its TKD") from None
        raise Away(str(refusal)) from None
