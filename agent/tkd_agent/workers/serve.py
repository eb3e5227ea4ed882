"""A worker's side: one JSON request a line on standard input, one JSON reply a line on standard output."""

from __future__ import annotations

import ctypes
import os
import queue
import sys
import threading
import traceback
from functools import partial
from typing import Any, Callable, Dict, List, Optional, get_type_hints

import msgspec

from tkd_agent.comparison import compare, is_correct, run_and_time, try_reference
from tkd_agent.engines import Engine, load_engine
from tkd_agent.excerpts import cut_out
from tkd_core.errors import TkdError, gist

_FUNCTIONS: Dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (compare, cut_out, is_correct, run_and_time, try_reference)
}


class Request(msgspec.Struct):
    function: str  # a method of the engine, or a function that takes the engine first
    arguments: List[Any]


class Reply(msgspec.Struct):
    value: Any = None
    error: Optional[str] = None
    exit_code: Optional[int] = None  # set if the error is one for the user, not a failed trial
    spent: bool = False  # the worker must be replaced


def _answer(request: Request) -> bytes:
    try:
        declared = _FUNCTIONS.get(request.function) or getattr(Engine, request.function)
        types = [hint for name, hint in get_type_hints(declared).items() if name not in ("engine", "return")]
        call = getattr(load_engine(), request.function, None) or partial(declared, load_engine())
        return msgspec.json.encode(Reply(call(*map(msgspec.convert, request.arguments, types))))
    except TkdError as error:
        return msgspec.json.encode(Reply(error=str(error), exit_code=error.exit_code))
    except Exception as error:
        traceback.print_exc()
        spent = load_engine.cache_info().currsize > 0 and not load_engine().is_sound()
        return msgspec.json.encode(Reply(error=gist(error), spent=spent))


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # TVM prints
    requests: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin.buffer:
            requests.put(line)
        os._exit(0)  # the agent is gone, however it went, and whatever this process is stuck in

    threading.Thread(target=listen, daemon=True).start()
    # glibc keeps what a compile freed, which would look like a leak.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
    while True:
        reply = _answer(msgspec.json.decode(requests.get(), type=Request))
        trim(0)
        replies.write(reply + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()
