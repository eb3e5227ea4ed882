"""A private host and agent on this machine, for the length of one job."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator

from tkd_core.errors import InputError, Interrupted, TkdError
from tkd_core.system.folders import scratch_folder
from tkd_host.serving.server import Host

_EXIT_SECONDS = 10
_LONGEST_TMPDIR = 70  # a socket's path may have 107 bytes


@contextmanager
def local_host(state: Path, stop: threading.Event) -> Iterator[str]:
    """Run a host in a thread and an agent as a process, and yield the host's address. Only this user can reach it.

    `stop` is set if the agent ends.
    """
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR else "/tmp"
    with ExitStack() as running:
        with scratch_folder(parent) as folder:
            running.enter_context(_serving(f"ipc://{folder}/host", state))
            # Linux still connects to a deleted socket through a handle on it, so a kill finds nothing to leave behind.
            handle = os.open(folder / "host", os.O_PATH)
            running.callback(os.close, handle)
        address = f"ipc:///proc/self/fd/{handle}"
        running.enter_context(_agent(address, handle, state.resolve(), stop))
        yield address


@contextmanager
def _serving(address: str, state: Path) -> Iterator[None]:
    host, finished = Host(address, state, agent_wait=math.inf), threading.Event()
    with ThreadPoolExecutor(1, "host") as pool:
        running: Future[None] = pool.submit(host.run, finished, private=True)
        try:
            yield
        finally:
            finished.set()
            running.result()


@contextmanager
def _agent(address: str, handle: int, state: Path, stop: threading.Event) -> Iterator[None]:
    """The agent ends when its standard input does, so it cannot outlive this process, however that ends."""
    python = os.environ.get("TKD_AGENT_PYTHON", sys.executable)
    python = os.path.abspath(python) if os.sep in python else python
    options = "--child", "--host", address, "--name", "local", "--state", str(state)
    try:
        process = subprocess.Popen(
            [python, "-m", "tkd_agent", "serve", *options],
            pass_fds=[handle],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=state,  # `-m` imports from the current folder, which may hold anything
            start_new_session=True,  # Ctrl-C is for the client, which collects the last batch
        )
    except OSError as error:
        raise InputError(f"cannot start {python}: {error.strerror}; correct TKD_AGENT_PYTHON, or unset it") from None

    def stop_when_it_ends() -> None:
        process.wait()
        stop.set()

    threading.Thread(target=stop_when_it_ends, daemon=True).start()
    try:
        yield
    except Interrupted:
        if process.returncode is None:
            raise
        raise TkdError(f"the agent ended with status {process.returncode}; the same command resumes") from None
    finally:
        assert process.stdin
        process.stdin.close()
        try:
            process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
