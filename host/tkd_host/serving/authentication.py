"""The host's socket: who may connect, who sent a request, and how often they may."""

from __future__ import annotations

import logging
import re
import time
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

import zmq
from msgspec.structs import replace

from tkd_core.errors import InputError
from tkd_core.protocol import DEFAULT_ADDRESS, frames, full_address
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_host.serving import keyring
from tkd_host.serving.keyring import Holder, Keyring

RATE, BURST = 500, 1000  # requests a second, and at once, of one key; without keys, of one connection
LARGEST_FRAME = 4 * frames.FRAME_BYTES  # beyond it, ZeroMQ drops the connection unread
_DOMAIN = b"tkd"
_AT_ONCE = 512
_THIS_MACHINE = r"ipc://.+|tcp://127(\.\d{1,3}){3}:(\d+|\*)"

_log = logging.getLogger(__name__)


class Call(NamedTuple):
    """A call is a request that has been let in, with who sent it and where the reply goes."""

    peer: bytes
    key: Optional[str]  # the sender's public key; None on a host without keys, as is the next
    holder: Optional[Holder]
    request: m.Request
    data: bytes


class Authenticator:
    """The authenticator owns the host's socket, and passes on only well-formed requests of allowed keys.

    A host that has no keys as it starts lets anyone in, and so listens only on its own machine.
    """

    def __init__(self, address: str, state: Path) -> None:
        self._state, self._stamp, endpoint = state, _stamp(state), full_address(address)
        self._keyring: Optional[Keyring] = keyring.read_keyring(state)
        self._locked = self._keyring is not None
        if not self._locked and not re.fullmatch(_THIS_MACHINE, endpoint):
            raise InputError(
                f"the host has no keys, so it will not listen on {address}; "
                f"make some with `tkd keys create`, or use {DEFAULT_ADDRESS}"
            )
        self._credit: Dict[bytes, Tuple[float, float]] = {}  # requests, and when they were counted
        self._context = zmq.Context()
        self._zap, self._socket = self._context.socket(zmq.REP), self._context.socket(zmq.ROUTER)
        self._zap.bind("inproc://zeromq.zap.01")
        options = {zmq.MAXMSGSIZE: LARGEST_FRAME, zmq.RCVHWM: 16, zmq.SNDHWM: 16, zmq.BACKLOG: 1024}
        options.update({zmq.TCP_KEEPALIVE: 1, zmq.TCP_KEEPALIVE_IDLE: 60, zmq.IPV6: "[" in address})
        for option, value in options.items():
            self._socket.setsockopt(option, value)
        if self._keyring:
            self._socket.curve_secretkey = bytes.fromhex(self._keyring.secret)
            self._socket.curve_server = True
            self._socket.zap_domain = _DOMAIN
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            cause = zmq.strerror(error.errno or 0)
            taken = error.errno == zmq.EADDRINUSE
            remedy = "stop what listens there, or choose another port" if taken else f"give one like {DEFAULT_ADDRESS}"
            raise InputError(f"cannot use the address {address}: {cause}; {remedy}") from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._poller = zmq.Poller()
        for socket in (self._zap, self._socket):
            self._poller.register(socket, zmq.POLLIN)

    def close(self) -> None:
        """Close the socket, after a moment for the last replies to leave."""
        self._context.destroy(200)

    def calls(self, seconds: float) -> Iterator[Call]:
        """Yield the calls that have come, or come within `seconds`. A request that is refused is answered here."""
        ready = dict(self._poller.poll(int(seconds * 1000)))
        while self._zap in ready and self._zap.poll(0):
            self._authenticate(self._zap.recv_multipart())
        for _ in range(_AT_ONCE):
            try:
                peer, *parts = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return
            content = [part.bytes for part in parts]
            try:
                # The routing id and the message are the peer's own word. User-Id is what `_authenticate` said.
                key = str(parts[0].get("User-Id")) if self._locked else None
                call = Call(peer.bytes, key, self._admit(key, peer.bytes), *frames.decode_request(content))
            except Refused as refusal:
                error = m.Error(refusal.code, str(refusal), id=frames.request_id(content))
                self._socket.send_multipart([peer.bytes, *frames.encode(error)])
            else:
                yield call

    def answer(self, call: Call, reply: m.Message, data: bytes = b"") -> None:
        """Send a call's reply. One to a peer that is gone, or reads none, is dropped: it will ask again."""
        self._socket.send_multipart([call.peer, *frames.encode(replace(reply, id=call.request.id), data)])

    def allowed_keys(self) -> Optional[Dict[str, str]]:
        """Return the public keys by name, or None if the host has no keys or cannot read them just now."""
        self._notice_new_keys()
        return self._keyring.by_name if self._keyring else None

    def _holder(self, public: Optional[str]) -> Optional[Holder]:
        """The keys are looked at for each message, so that none slips in just after a revocation."""
        self._notice_new_keys()
        return self._keyring.holder(public) if self._keyring and public else None

    def _authenticate(self, request: List[bytes]) -> None:
        """Give ZeroMQ the verdict on a handshake, in the form of its RFC 27."""
        version, number, _, _, _, mechanism, *credentials = request
        public = credentials[0].hex() if mechanism == b"CURVE" else ""
        verdict = [b"200", b"OK", public.encode()] if self._holder(public) else [b"400", b"unknown key", b""]
        self._zap.send_multipart([version, number, *verdict, b""])

    def _admit(self, public: Optional[str], peer: bytes) -> Optional[Holder]:
        holder = self._holder(public)
        if self._locked and holder is None:
            raise Refused("forbidden", "the host has revoked this key; ask for another, from `tkd keys create`")
        who, now = public.encode() if public else peer, time.monotonic()
        credit, counted = self._credit.pop(who, (BURST, now))
        credit = min(credit + RATE * (now - counted), BURST)
        while self._credit and next(iter(self._credit.values()))[1] < now - BURST / RATE:
            del self._credit[next(iter(self._credit))]  # it is full again
        if credit < 1:
            self._credit[who] = credit, now
            raise Refused("busy", f"that is over {RATE} requests a second; wait, and send it again")
        self._credit[who] = credit - 1, now
        return holder

    def _notice_new_keys(self) -> None:
        stamp = _stamp(self._state)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        if not self._locked:
            _log.warning("the host now has keys, and asks for them once it is restarted")
            return
        try:
            self._keyring = keyring.read_keyring(self._state)
        except InputError as error:
            self._keyring = None
            _log.error("nobody gets in: %s", error)


def _stamp(state: Path) -> Optional[Tuple[int, ...]]:
    try:
        status = (state / keyring.FILE).stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
