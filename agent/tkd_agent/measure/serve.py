"""A worker's side: one JSON request a line on standard input, one JSON reply a line on standard output."""

from __future__ import annotations

import os
import queue
import sys
import threading
import traceback
from typing import Any, Callable, Dict, List, Optional, get_type_hints

import msgspec

from tkd_agent.engines.protocol import Compiler, load_compiler
from tkd_agent.frontend import progress
from tkd_agent.graph.assembly import attach_measured, build_order, build_untuned, link_tuned, list_orders
from tkd_agent.graph.planner import make_plan
from tkd_agent.hardware.memory import release_memory
from tkd_agent.measure.in_network import profile_libraries
from tkd_agent.measure.stopwatch import time_kernels, try_kernel
from tkd_agent.remote.mutation import blank_program, draw_programs, is_valid, mutate_programs
from tkd_agent.runtime.binding import DEVICE_FAILED, RuntimeFailure
from tkd_agent.runtime.gpus import ask_gpu, find_gpu, link_empty
from tkd_agent.verify.compare import compare, is_correct, run_and_time, try_reference
from tkd_agent.verify.emulated import assess_here, assess_in_qemu
from tkd_agent.verify.single_operators import cut_out
from tkd_core.errors import TkdError, gist


def is_ready() -> bool:
    """Answers once the worker has started."""
    return True


_FUNCTIONS: Dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        is_ready, attach_measured, build_order, build_untuned, link_tuned, list_orders, make_plan, cut_out,
        find_gpu, time_kernels, try_kernel, compare, is_correct, run_and_time, try_reference, profile_libraries,
        assess_here, assess_in_qemu, link_empty, ask_gpu, blank_program, draw_programs, mutate_programs, is_valid,
    )
}  # fmt: skip


class Request(msgspec.Struct):
    """One call that the agent asks of a worker."""

    function: str  # one of the functions above, or a method of the compiler, which is loaded when it is first needed
    arguments: List[Any]


class Reply(msgspec.Struct):
    """A call's value or its error."""

    value: Any = None
    error: Optional[str] = None
    exit_code: Optional[int] = None  # set if the error is one for the user, not a failed trial
    spent: bool = False  # the worker must be replaced
    step: Optional[str] = None  # if set, this only says how far the call has come, and the answer follows


def _answer(request: Request) -> bytes:
    try:
        declared = _FUNCTIONS.get(request.function) or getattr(Compiler, request.function)
        types = [hint for name, hint in get_type_hints(declared).items() if name != "return"]
        call = _FUNCTIONS.get(request.function) or getattr(load_compiler(), request.function)
        arguments = [msgspec.convert(value, kind, str_keys=True) for value, kind in zip(request.arguments, types)]
        return msgspec.json.encode(Reply(call(*arguments)))
    except TkdError as error:
        return msgspec.json.encode(Reply(error=str(error), exit_code=error.exit_code))
    except Exception as error:
        traceback.print_exc()
        # After an illegal access, or a launch that timed out, every later call to a GPU's driver may fail.
        spent = isinstance(error, RuntimeFailure) and error.status == DEVICE_FAILED
        return msgspec.json.encode(Reply(error=gist(error), spent=spent))


def main() -> None:
    """Answers requests one by one, until standard input closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # TVM prints
    requests: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin.buffer:
            requests.put(line)
        os._exit(0)  # the agent is gone, however it went, and whatever this process is stuck in

    def send(reply: bytes) -> None:
        replies.write(reply + b"\n")
        replies.flush()

    progress.listeners.append(lambda step: send(msgspec.json.encode(Reply(step=step))))
    threading.Thread(target=listen, daemon=True).start()
    while True:
        reply = _answer(msgspec.json.decode(requests.get(), type=Request))
        release_memory()  # or what a compile freed would look like a leak
        send(reply)


if __name__ == "__main__":
    main()
