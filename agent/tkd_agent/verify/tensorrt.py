"""TensorRT's latency for a network, by its own `trtexec`, where the board has it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from typing import List, Optional

from tkd_agent.frontend.network import Network
from tkd_agent.hardware.board import system_path
from tkd_core.errors import Interrupted, TkdError
from tkd_core.jobs.specs import Shapes

_LIMIT_SECONDS = 1200  # it tunes too
_WORKSPACE_MIB = 1024
_MEDIAN = re.compile(r"\] Latency: .*?median = ([0-9]+\.?[0-9]*) ms")  # with the copies in and out, as ours is


def find_trtexec() -> Optional[str]:
    """Returns the path of `trtexec`, from the PATH or from where JetPack puts it."""
    return shutil.which(
        "trtexec", path=os.pathsep.join([*os.get_exec_path(), str(system_path("usr/src/tensorrt/bin"))])
    )


def _workspace(trtexec: str) -> List[str]:
    """Up to TensorRT 8.2 it has only 16 MiB unless told, which rules out its fastest kernels. Later it takes all."""
    usage = subprocess.run([trtexec, "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60).stdout
    return [] if b"--memPoolSize" in usage else [f"--workspace={_WORKSPACE_MIB}"]


def _command(trtexec: str, network: Network, shapes: Shapes) -> List[str]:
    command = [trtexec, f"--onnx={network.path}", *_workspace(trtexec)]
    if network.dtype == "float16":
        command.append("--fp16")
    if shapes:
        sized = (f"'{name}':{'x'.join(map(str, shape))}" for name, shape in shapes.items())
        command.append(f"--shapes={','.join(sized)}")
    return command


def time_tensorrt(trtexec: str, network: Network, shapes: Shapes, stop: threading.Event) -> float:
    """Returns TensorRT's milliseconds for the network. `shapes` are those that the user gave."""
    end = time.monotonic() + _LIMIT_SECONDS
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                _command(trtexec, network, shapes), stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise TkdError(f"trtexec does not start ({error})") from None
        with process:
            try:
                while process.poll() is None and time.monotonic() < end:
                    if stop.wait(0.1):
                        raise Interrupted
            finally:
                process.kill()
        log.seek(0)
        output = log.read().decode(errors="replace")
    if median := _MEDIAN.search(output):
        return float(median[1])
    cause = next((line for line in output.splitlines() if "[E]" in line), f"it ended with status {process.returncode}")
    raise TkdError(f"trtexec gave no latency ({cause[:200]})")
