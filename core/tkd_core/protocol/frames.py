"""Messages as frames: the protocol's version, a frame of JSON, and for some a frame of data."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from typing import Any, Dict, List, NamedTuple, Sequence, Tuple, Union

import msgspec

from tkd_core.errors import InputError, TkdError
from tkd_core.protocol import VERSION
from tkd_core.protocol import messages as m
from tkd_core.system.limits import NESTING, is_too_deep

FRAME_BYTES = 1 << 20  # the most in one frame of a request, and the size of a chunk

_WITH_DATA = m.Put, m.Batch, m.Chunk, m.Page
_UNREADABLE = msgspec.DecodeError, RecursionError, UnicodeError
_requests, _replies = msgspec.json.Decoder(m.Request), msgspec.json.Decoder(m.Reply)


class Refused(TkdError):
    """A request is refused. The host sends this as an `error` reply, and the asker raises it again."""

    def __init__(self, code: m.Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class _RefusedInput(Refused, InputError): ...


def refusal(code: m.Code, message: str) -> Refused:
    """Return the error to raise for an `error` reply. It is an InputError too if the fault is the asker's."""
    return (_RefusedInput if code in ("forbidden", "invalid", "unknown", "too_large") else Refused)(code, message)


class Letter(NamedTuple):
    """A letter is a decoded message with its frame of data, if it has one."""

    message: Any
    data: bytes = b""


def encode(message: m.Message, data: bytes = b"") -> List[bytes]:
    """Return a message's frames. `data` is sent only with the messages that have a frame for it."""
    frames = [b"tkd/%d" % VERSION, msgspec.json.encode(message)]
    if isinstance(message, _WITH_DATA):
        frames.append(data)
    return frames


def decode_request(frames: Sequence[bytes]) -> Letter:
    """Return the request in these frames. It raises Refused, and nothing else, if they are not one."""
    if any(len(frame) > FRAME_BYTES for frame in frames):
        raise Refused("too_large", f"a frame has over {FRAME_BYTES} bytes; send large files in chunks")
    if len(frames) > 1 and is_too_deep(frames[1].decode("latin-1")):
        raise Refused("malformed", f"a message is malformed (nested over {NESTING} deep); see docs/protocol.md")
    return _decode(frames, _requests)


def decode_reply(frames: Sequence[bytes]) -> Letter:
    """Return the reply in these frames, or raise Refused."""
    return _decode(frames, _replies)


def _decode(frames: Sequence[bytes], decoder: msgspec.json.Decoder) -> Letter:
    version = re.fullmatch(rb"tkd/(\d{1,6})", frames[0]) if len(frames) >= 2 else None
    if not version:
        raise Refused("malformed", "the other end does not speak TKD's protocol; check the address")
    if int(version[1]) != VERSION:
        raise Refused("malformed", f"a message has protocol version {int(version[1])}, not {VERSION}; upgrade TKD")
    try:
        message = decoder.decode(frames[1])
    except InputError as error:
        raise Refused("invalid", str(error)) from None
    except _UNREADABLE as error:
        raise Refused("malformed", f"a message is malformed ({str(error)[:200]}); see docs/protocol.md") from None
    expected = 3 if isinstance(message, _WITH_DATA) else 2
    if len(frames) != expected:
        raise Refused("malformed", f"a message has {len(frames)} frames, not {expected}; see docs/protocol.md")
    return Letter(message, *frames[2:])


class _Numbered(msgspec.Struct):
    id: m.Count = 0


def request_id(frames: Sequence[bytes]) -> int:
    """Return the id of a request that was refused, or 0 if even that cannot be read."""
    with suppress(IndexError, *_UNREADABLE):
        return msgspec.json.decode(frames[1], type=_Numbered).id
    return 0


def digest(chunk: bytes) -> str:
    """Return a chunk's name, which is its SHA-256 in hexadecimal."""
    return hashlib.sha256(chunk).hexdigest()


def split(content: Union[bytes, memoryview]) -> Tuple[m.File, Dict[str, memoryview]]:
    """Cut content into chunks, and return their names in order, and each chunk by its name."""
    chunks = [memoryview(content)[start : start + FRAME_BYTES] for start in range(0, len(content), FRAME_BYTES)]
    file = [hashlib.sha256(chunk).hexdigest() for chunk in chunks]
    return file, dict(zip(file, chunks))
