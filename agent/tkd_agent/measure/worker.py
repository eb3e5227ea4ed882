"""The agent's side of one worker process."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping, Optional, TypeVar, get_type_hints

import msgspec

from tkd_agent.engines.protocol import Compiler
from tkd_agent.measure.serve import Reply, Request, is_ready
from tkd_core.errors import Interrupted, error_for

T = TypeVar("T")

SERVE = ["-m", "tkd_agent.measure.serve"]
LEAK_BYTES = 400 << 20  # growth over a fresh worker's memory
_CONTEXT_BYTES = 1200 << 20  # on a Jetson, CUDA's own memory counts as the process's
_START_SECONDS = 300


class CallFailed(Exception):
    """The call raised, or took its process with it."""

    def __init__(self, cause: str, log: Optional[Path] = None) -> None:
        super().__init__(f"{cause}; see {log}" if log else cause)
        self.cause = cause  # for callers whose log will be gone


class CallTimedOut(CallFailed):
    pass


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
        self._leak_bytes = LEAK_BYTES + gpu * _CONTEXT_BYTES
        self._environment = {**os.environ, **environment}
        self._log = log
        self._stop = stop
        self._process: Optional[subprocess.Popen[bytes]] = None
        self._fresh_bytes = 0

    @property
    def pid(self) -> Optional[int]:
        return self._process.pid if self._process else None

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float) -> T:
        self.start()
        try:
            return self._exchange(function, arguments, timeout)
        finally:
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
        """From any thread. A call that is waiting then fails."""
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

    def _exchange(self, function: Callable[..., T], arguments: Any, timeout: float) -> T:
        process = self._process
        assert process and process.stdin and process.stdout
        with suppress(BrokenPipeError):  # shows below, as the end of its output
            process.stdin.write(msgspec.json.encode(Request(function.__name__, list(arguments))) + b"\n")
            process.stdin.flush()
        deadline, line = time.monotonic() + timeout, b""
        try:
            while not line.endswith(b"\n"):
                if self._stop.is_set():
                    raise Interrupted
                if time.monotonic() > deadline:
                    raise CallTimedOut(f"no answer in {timeout:.0f} s")
                if select.select([process.stdout], [], [], 0.1)[0]:
                    chunk = os.read(process.stdout.fileno(), 1 << 20)
                    if not chunk:
                        code = process.wait()
                        cause = signal.Signals(-code).name if code < 0 else f"status {code}"
                        raise CallFailed(f"the worker died with {cause}", self._log)
                    line += chunk
        except BaseException:
            self.close()
            raise
        reply = msgspec.json.decode(line, type=Reply)
        if reply.spent:
            self.close()
        if reply.error is not None:
            raise error_for(reply.exit_code, reply.error) if reply.exit_code else CallFailed(reply.error)
        return msgspec.convert(reply.value, get_type_hints(function)["return"], str_keys=True)

    def _resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
