"""A process for the GPU's work, so that a kernel which hangs or kills its context costs only itself."""

from __future__ import annotations

import multiprocessing
from contextlib import suppress
from typing import Any, Callable

from tkd_core.errors import gist


def _serve(pipe: Any) -> None:
    with suppress(EOFError):
        while True:
            function, *arguments = pipe.recv()
            try:
                pipe.send((function(*arguments),))
            except Exception as error:
                pipe.send(gist(error))


class Runner:
    """It is replaced after any failure."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises TimeoutError or RuntimeError."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send((function, *arguments))
        try:
            reply = self._pipe.recv() if self._pipe.poll(seconds) else None
        except EOFError:
            reply = "the process died"
        if isinstance(reply, tuple):
            return reply[0]
        self.close()
        raise RuntimeError(reply) if reply else TimeoutError(f"no answer in {seconds:.0f} s")

    def close(self) -> None:
        if self._process:
            self._process.kill()
        self._process = None
