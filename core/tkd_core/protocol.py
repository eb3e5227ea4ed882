"""The messages between client, host and agent, and their frames. Nothing else touches a frame.

A message is a frame with the protocol's version, a frame of JSON, and then its files, a raw frame each.
"""

from __future__ import annotations

import re
import time
from typing import List, NamedTuple, Optional, Sequence, Union

import msgspec
import zmq
from msgspec import Struct

from tkd_core.device import Device
from tkd_core.errors import InputError, check_version
from tkd_core.jobs import AdaptResult, AnyJob, Progress, TuneResult

VERSION = 1
DEFAULT_ADDRESS = "tcp://127.0.0.1:7470"
HEARTBEAT_SECONDS, SILENCE_SECONDS = 1.0, 30.0
_POLL_MS, _LINGER_MS = 50, 1000


class _Message(Struct, frozen=True, tag=str.lower): ...


class Hello(_Message, frozen=True):
    """An agent's heartbeat."""

    name: str
    job: Optional[str] = None  # that it is running


class Ping(_Message, frozen=True):
    """A client's heartbeat, and the host's answer to it."""


class Submit(_Message, frozen=True):
    """From a client. Files: earlier records, a cost model or nothing, then the ONNX models or a log to replay."""

    job: str
    spec: AnyJob
    agent: Optional[str] = None  # None: the only one


class Assign(_Message, frozen=True):
    """To an agent. Files: earlier records, then the ONNX models or a log to replay."""

    job: str
    spec: AnyJob


class Cancel(_Message, frozen=True):
    job: str


class Started(_Message, frozen=True):
    job: str
    device: Device


class Report(_Message, frozen=True):
    job: str
    progress: Progress


class Pool(_Message, frozen=True):
    """File: the unmeasured programs that an adapting job picks from, as a log."""

    job: str


class Borrow(_Message, frozen=True):
    """The agent asks for what the host's library has for its device."""

    job: str
    tasks: List[str]


class Lend(_Message, frozen=True):
    """File: the records of those tasks, and the best of each other task, as a log."""

    job: str
    settled: List[str]  # the tasks that an earlier job tuned, with as large a budget


class Batch(_Message, frozen=True):
    """File: the measured records, as a log."""

    job: str


class Want(_Message, frozen=True):
    """The agent waits for a student that has seen all of its batches."""

    job: str
    number: int


class Student(_Message, frozen=True):
    """File: a bundle."""

    job: str
    answers: int  # the number of the last Want that it satisfies


class Tuned(_Message, frozen=True):
    """File: the library."""

    job: str
    result: TuneResult


class Adapted(_Message, frozen=True):
    """File: the bundle."""

    job: str
    result: AdaptResult


class Failed(_Message, frozen=True):
    job: Optional[str]  # None: the host could not read a message
    exit_code: int
    message: str


Message = Union[
    Hello, Ping, Submit, Assign, Cancel, Started, Report, Pool, Borrow, Lend, Batch, Want, Student, Tuned, Adapted,
    Failed,
]  # fmt: skip

_decode = msgspec.json.Decoder(Message).decode


class Letter(NamedTuple):
    message: Message
    files: Sequence[bytes] = ()


def _file_count(message: Message) -> int:
    if isinstance(message, (Submit, Assign)):
        return len(message.spec.names) + (2 if isinstance(message, Submit) else 1)
    return int(isinstance(message, (Pool, Lend, Batch, Student, Tuned, Adapted)))


def encode(letter: Letter) -> List[bytes]:
    return [b"tkd/%d" % VERSION, msgspec.json.encode(letter.message), *letter.files]


def decode(frames: Sequence[bytes]) -> Letter:
    """Raises InputError, and nothing else, for frames that are not a message."""
    version = re.fullmatch(rb"tkd/(\d{1,6})", frames[0]) if len(frames) >= 2 else None
    if not version:
        raise InputError("the other end does not speak TKD's protocol; check the address")
    check_version("a message", int(version[1]), VERSION)
    try:
        message = _decode(frames[1])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"a message is malformed ({error}); run the same TKD at both ends") from None
    if len(frames) - 2 != _file_count(message):
        raise InputError(f"a message has {len(frames) - 2} files, not {_file_count(message)}; send each as one frame")
    return Letter(message, frames[2:])


def full_address(address: str) -> str:
    return address if "://" in address else f"tcp://{address}"


class Socket:
    """A host's ROUTER or another end's DEALER. It belongs to one thread."""

    def __init__(self, address: str, *, listen: bool = False) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER if listen else zmq.DEALER)
        self._socket.setsockopt(zmq.LINGER, _LINGER_MS)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # at the mark, a ROUTER would drop a batch and a DEALER would hang
        try:
            (self._socket.bind if listen else self._socket.connect)(full_address(address))
        except zmq.ZMQError as error:
            self.close()
            cause = zmq.strerror(error.errno or 0)
            raise InputError(f"cannot use the address {address}: {cause}; give one like {DEFAULT_ADDRESS}") from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.peer = b""  # who sent the last letter to a host
        self.clock = 0.0  # seconds spent listening: a process that was suspended must not blame its peers
        self._listening, self._polled = listen, time.monotonic()

    def send(self, letter: Letter, peer: Optional[bytes] = None) -> None:
        self._socket.send_multipart(encode(letter) if peer is None else [peer, *encode(letter)])

    def receive(self) -> Optional[Letter]:
        """None if nothing comes in a moment."""
        ready, now = self._socket.poll(_POLL_MS), time.monotonic()
        self.clock, self._polled = self.clock + min(now - self._polled, 1.0), now
        if not ready:
            return None
        frames = self._socket.recv_multipart()
        if self._listening:
            self.peer = frames.pop(0)
        return decode(frames)

    def close(self) -> None:
        self._socket.close()
        self._context.term()
