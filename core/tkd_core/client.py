"""Submits one job to a host, and follows it to its end."""

from __future__ import annotations

import math
import threading
import uuid
from contextlib import closing
from typing import Callable, Optional, Sequence, Tuple, Union

from tkd_core import protocol
from tkd_core.errors import InputError, Interrupted, TkdError, error_for
from tkd_core.jobs import AdaptResult, AnyJob, Progress, TuneResult
from tkd_core.protocol import Adapted, Batch, Cancel, Failed, Letter, Ping, Report, Socket, Submit, Tuned
from tkd_core.records import Record, decode_records, encode_records

_ANSWER_SECONDS = 5  # for a host's first word, and for a cancelled job's last batch


def run_job(
    address: str,
    spec: AnyJob,
    models: Sequence[bytes],
    *,
    agent: Optional[str] = None,
    cost_model: bytes = b"",
    history: Sequence[Record] = (),
    report: Callable[[Sequence[Record]], None] = lambda _: None,
    progress: Callable[[Progress], None] = lambda _: None,
    stop: Optional[threading.Event] = None,
) -> Tuple[Union[TuneResult, AdaptResult], bytes]:
    """The result, and the library or the bundle. A job whose client falls silent is cancelled."""
    job = uuid.uuid4().hex
    with closing(Socket(address)) as socket:
        socket.send(Letter(Ping()))
        heard: Optional[float] = None
        pinged, cancelled = 0.0, math.inf
        while socket.clock < cancelled + _ANSWER_SECONDS:
            if stop and stop.is_set() and cancelled == math.inf:
                if heard is None:
                    break
                socket.send(Letter(Cancel(job)))
                cancelled = socket.clock
            if socket.clock > pinged + protocol.HEARTBEAT_SECONDS:
                socket.send(Letter(Ping()))
                pinged = socket.clock

            letter = socket.receive()
            if letter is None:
                if heard is None and socket.clock > _ANSWER_SECONDS:
                    raise InputError(f"no host answers at {address}; start one with `tkd serve`, or leave out --host")
                if heard is not None and socket.clock > heard + protocol.SILENCE_SECONDS:
                    raise TkdError(f"the host at {address} fell silent; start it again, and the same command resumes")
                continue
            if heard is None:
                socket.send(Letter(Submit(job, spec, agent), [encode_records(history), cost_model, *models]))
            heard = socket.clock

            message, files = letter
            if isinstance(message, Report):
                progress(message.progress)
            elif isinstance(message, Batch):
                report(decode_records(files[0]))
            elif isinstance(message, Failed):
                if message.exit_code == Interrupted.exit_code and cancelled == math.inf:
                    raise TkdError("the agent was stopped; start it again, and the same command resumes")
                raise error_for(message.exit_code, message.message)
            elif isinstance(message, (Tuned, Adapted)):
                return message.result, files[0]
    raise Interrupted
