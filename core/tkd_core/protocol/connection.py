"""A client's or an agent's end of the wire: one request at a time."""

from __future__ import annotations

import io
import struct
import time
import uuid
from contextlib import suppress
from typing import Callable, Dict, Iterator, List, Optional, Tuple, Type, TypeVar

import zmq
from msgspec.structs import replace

from tkd_core.errors import InputError, TkdError
from tkd_core.protocol import DEFAULT_ADDRESS, frames, full_address
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_core.protocol.keys import Key

Answer = TypeVar("Answer", bound=m.Message)

CONNECT_SECONDS, REPLY_SECONDS = 5.0, 30.0
_TICK = 0.05
_NAMES_AT_ONCE = 1024  # of chunks, in one `have`
_EVENT = struct.Struct("=HI")  # a monitor's event: its kind, and a value
_UPLOADS = 3  # the host may sweep a chunk away just after it said that it has it


class Unreachable(TkdError):
    """The host has not answered. The request may have arrived, or not."""


class Connection:
    """A connection sends requests to a host and waits for each reply. It belongs to one thread.

    `waiting` is called while it waits, and may raise to give up. With `persist`, a request is sent again until the host
    answers it. `away` says whether the last attempt went unanswered.
    """

    def __init__(
        self, address: str, key: Optional[Key], waiting: Callable[[], None] = lambda: None, persist: bool = False
    ) -> None:
        self.address, self.persist, self.away = full_address(address), persist, False
        self._key, self._waiting = key, waiting
        self._requests = 0
        try:
            self._open()
        except zmq.ZMQError as error:
            self.close()
            cause = zmq.strerror(error.errno or 0)
            raise InputError(f"cannot use the address {address}: {cause}; give one like {DEFAULT_ADDRESS}") from None

    def _open(self) -> None:
        # The shared context: one of its own, if nobody closed it, would hang the garbage collector.
        self._socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
        self._connected = False
        if self._key:
            self._socket.setsockopt(zmq.CURVE_PUBLICKEY, bytes.fromhex(self._key.public))
            self._socket.setsockopt(zmq.CURVE_SECRETKEY, bytes.fromhex(self._key.secret))
            self._socket.setsockopt(zmq.CURVE_SERVERKEY, bytes.fromhex(self._key.host))
        self._socket.setsockopt(zmq.IPV6, "[" in self.address)
        self._socket.setsockopt(zmq.LINGER, 0)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        events |= zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        self._monitor: zmq.Socket = self._socket.get_monitor_socket(events, f"inproc://monitor-{uuid.uuid4().hex}")
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._socket.connect(self.address)

    def _reopen(self) -> None:
        """Drop what is still queued. A socket that was refused would never connect again."""
        self.close()
        self._open()

    def close(self) -> None:
        """Close the socket, and drop what it has not sent."""
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close()

    def ask(self, request: m.Message, kind: Type[Answer], data: bytes = b"") -> Answer:
        """Do as `exchange` does, for a reply that has no data."""
        return self.exchange(request, kind, data)[0]

    def exchange(self, request: m.Message, kind: Type[Answer], data: bytes = b"") -> Tuple[Answer, bytes]:
        """Send a request, and return its reply, which must be of this kind, with the reply's data.

        A host that is busy is asked again. Any other error reply raises Refused, and silence raises Unreachable unless
        the connection persists.
        """
        while True:
            try:
                reply, content = self._attempt(request, data)
            except Unreachable:
                self.away = True
                if not self.persist:
                    raise
            else:
                self.away = False
                if isinstance(reply, kind):
                    return reply, content
                if not isinstance(reply, m.Error):
                    raise Refused("malformed", "the host's reply does not fit the request; upgrade TKD")
                if reply.code != "busy":
                    raise frames.refusal(reply.code, reply.message)
            self._waiting()
            time.sleep(2 * _TICK)

    def _attempt(self, request: m.Message, data: bytes) -> frames.Letter:
        self._requests += 1
        with suppress(zmq.Again):  # a socket that has been refused would wait for ever, and its monitor says why
            self._socket.send_multipart(frames.encode(replace(request, id=self._requests), data), zmq.NOBLOCK)
        try:
            return self._reply()
        except BaseException:
            self._reopen()
            raise

    def _reply(self) -> frames.Letter:
        waited, dropped = 0.0, False  # counted in ticks, so that a process that was suspended does not blame the host
        while waited < (REPLY_SECONDS if self._connected else CONNECT_SECONDS):
            ready = dict(self._poller.poll(int(_TICK * 1000)))
            if self._socket in ready:
                letter = frames.decode_reply(self._socket.recv_multipart())
                if letter.message.id in (0, self._requests):
                    return letter
            elif self._monitor in ready:
                # pyzmq's own reader imports asyncio, which `tkd status` would wait for.
                event, _ = _EVENT.unpack(self._monitor.recv_multipart()[0])
                if event == zmq.EVENT_DISCONNECTED and self._connected:
                    raise Unreachable(f"the host at {self.address} hung up")
                self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
                dropped = not self._connected
                if event in (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL):
                    raise frames.refusal("forbidden", self._why_refused(event == zmq.EVENT_HANDSHAKE_FAILED_AUTH))
            else:
                waited += _TICK
                self._waiting()
        raise Unreachable(self._why_refused(False) if dropped else f"no host answers at {self.address}")

    def _why_refused(self, by_name: bool) -> str:
        host = f"the host at {self.address}"
        if self._key is None:
            return f"{host} lets nobody in without a key; give --key a file from `tkd keys create`"
        if by_name:
            return f"{host} does not allow the key of {self._key.name!r}; see `tkd keys allow`"
        return f"{host} is not the one that the key of {self._key.name!r} was made for, or has no keys; check --key"

    def ask_with_files(
        self,
        request: m.Message,
        kind: Type[Answer],
        chunks: Dict[str, memoryview],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Answer:
        """Upload those of the `chunks` that the host lacks, and then send the request that names them.

        `meanwhile` is called after each chunk, and may send requests of its own.
        """
        for tries_left in reversed(range(_UPLOADS)):
            names = list(chunks)
            for start in range(0, len(names), _NAMES_AT_ONCE):
                for name in self.ask(m.Have(names[start : start + _NAMES_AT_ONCE]), m.Missing).chunks:
                    self.ask(m.Put(name), m.Ok, bytes(chunks[name]))
                    meanwhile()
                    self._waiting()
            try:
                return self.ask(request, kind)
            except Refused as refusal:
                if refusal.code != "missing" or not tries_left:
                    raise
        raise AssertionError

    def chunks(self, file: m.File) -> Iterator[bytes]:
        """Yield a file's chunks, after checking each one's hash."""
        for name in file:
            _, chunk = self.exchange(m.Get(name), m.Chunk)
            if frames.digest(chunk) != name:
                raise TkdError(f"the host at {self.address} sent a damaged file; check its disk")
            self._waiting()
            yield chunk

    def download(self, file: m.File) -> bytes:
        """Return a file's content. Joining a list of its chunks would hold it twice."""
        content = io.BytesIO()
        content.writelines(self.chunks(file))
        return content.getvalue()

    def records(self, job: str, after: int = 0) -> Tuple[bytes, int]:
        """Return a log of a job's measurements but the first `after`, and how many the job now has."""
        pages: List[bytes] = []
        while True:
            page, log = self.exchange(m.Records(job, after), m.Page)
            if page.until <= after:
                return b"".join(pages), after
            pages.append(log)
            after = page.until
