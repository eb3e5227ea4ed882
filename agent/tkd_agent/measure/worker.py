"""The agent's side of one worker process."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Optional, Protocol, TypeVar, get_type_hints

import msgspec

from tkd_agent.engines.protocol import Compiler
from tkd_agent.measure.serve import Reply, Request, is_ready
from tkd_core.errors import Interrupted, error_for

T = TypeVar("T")

SERVE = ["-m", "tkd_agent.measure.serve"]
LEAK_BYTES = 400 << 20  # growth over a fresh worker's memory
_CONTEXT_BYTES = 1200 << 20  # on a Jetson, CUDA's own memory counts as the process's
_START_SECONDS = 300
_READ_BACK, _LAST_LINES, _LONGEST_QUOTE = 1 << 16, 3, 300  # bytes, lines and characters of a dead worker's log
_STACK_FRAME = re.compile(r'\d+: |at \S+:\d+|File "|Stack trace')  # such lines would crowd out the message


class CallFailed(Exception):
    """The call raised, or took its process with it."""


class CallTimedOut(CallFailed):
    """The call gave no answer within its limit, so its process was killed."""


class Builder(Protocol):
    """Whatever answers a job's calls to the compiler: a worker on this machine, or a builder that the host lends."""

    last_seconds: float  # for which it worked on the last call, with no waiting counted

    def call(
        self, function: Callable[..., T], *arguments: Any, timeout: float, on_step: Callable[[str], None] = ...
    ) -> T:
        """Does what `Worker.call` does."""


class Worker:
    """Starts on first use, and again after a hang, a crash or a leak. One that `compiles` loads TVM as it starts."""

    def __init__(
        self,
        environment: Mapping[str, str],
        log: Path,
        stop: threading.Event,
        gpu: bool = False,
        compiles: bool = False,
    ) -> None:
        self._compiles = compiles
        self._leak_bytes = LEAK_BYTES + (_CONTEXT_BYTES if gpu else 0)
        self._environment = {**os.environ, **environment}
        self._log = log
        self._stop = stop
        self._process: Optional[subprocess.Popen[bytes]] = None
        self._fresh_bytes = 0
        self.last_seconds = 0.0

    @property
    def pid(self) -> Optional[int]:
        return self._process.pid if self._process else None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        timeout: float,
        on_step: Callable[[str], None] = lambda _: None,
    ) -> T:
        """Runs one of the functions that `serve` lists, or a method of `Compiler`, in the worker.

        It raises CallFailed if that fails, or the TkdError that it raised for the user. `on_step` hears its progress.
        """
        self.start()
        start = time.monotonic()
        try:
            return self._exchange(function, arguments, timeout, on_step)
        finally:
            self.last_seconds = time.monotonic() - start
            if self._process and self._resident_bytes() > self._fresh_bytes + self._leak_bytes:
                self.close()

    def start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.close()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, *SERVE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
                cwd=self._log.parent,  # `-m` imports from the current folder, which may hold anything
                start_new_session=True,  # Ctrl-C is for the agent, and killing the group gets the linker too
            )
        # Importing TVM is not part of the first call's time.
        self._exchange(Compiler.name if self._compiles else is_ready, (), _START_SECONDS)
        self._fresh_bytes = self._resident_bytes()

    def kill(self) -> None:
        """Any thread may call this. A call that is waiting then fails."""
        process = self._process
        if process and process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                pass  # closes the pipes and waits

    def _exchange(
        self,
        function: Callable[..., T],
        arguments: Any,
        timeout: float,
        on_step: Callable[[str], None] = lambda _: None,
    ) -> T:
        process = self._process
        assert process and process.stdin
        logged = self._log.stat().st_size if self._log.exists() else 0
        with suppress(BrokenPipeError):  # shows below, as the end of its output
            process.stdin.write(msgspec.json.encode(Request(function.__name__, list(arguments))) + b"\n")
            process.stdin.flush()
        try:
            for reply in self._replies(process, timeout):
                if reply.step is None:
                    break
                on_step(reply.step)
            else:
                code = process.wait()
                cause = signal.Signals(-code).name if code < 0 else f"status {code}"
                raise CallFailed(f"the worker died with {cause}{_last_words(self._log, logged)}")
        except BaseException:
            self.close()
            raise
        if reply.spent:
            self.close()
        if reply.error is not None:
            raise error_for(reply.exit_code, reply.error) if reply.exit_code else CallFailed(reply.error)
        return msgspec.convert(reply.value, get_type_hints(function)["return"], str_keys=True)

    def _replies(self, process: subprocess.Popen[bytes], timeout: float) -> Iterator[Reply]:
        """Yields the replies to one request as they come, and ends if the worker does."""
        assert process.stdout
        deadline, unfinished = time.monotonic() + timeout, bytearray()
        while not self._stop.is_set():
            if time.monotonic() > deadline:
                raise CallTimedOut(f"no answer in {timeout:.0f} s")
            if select.select([process.stdout], [], [], 0.1)[0]:
                chunk = os.read(process.stdout.fileno(), 1 << 20)
                if not chunk:
                    return
                unfinished += chunk
                if b"\n" in chunk:
                    *lines, unfinished = unfinished.split(b"\n")
                    yield from (msgspec.json.decode(line, type=Reply) for line in lines)
        raise Interrupted

    def _resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _last_words(log: Path, start: int) -> str:
    """Quotes the end of what was logged since `start`. The log stays on the board, where a later job deletes it."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _READ_BACK))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines()]
        said = " | ".join([line for line in lines if line and not _STACK_FRAME.match(line)][-_LAST_LINES:])
        if said:
            return f", after it wrote: {said[-_LONGEST_QUOTE:]}"
    return ""
