"""A Program as the state that Ansor's search and lowering work on, and back."""

from __future__ import annotations

from typing import Any

from tvm import auto_scheduler
from tvm.auto_scheduler import _ffi_api

from tkd_core.records.program import Program


def write_program(task: Any, state: Any) -> Program:
    """Returns the Program of one state of a SearchTask."""
    return Program(str(_ffi_api.SerializeMeasureInput(auto_scheduler.MeasureInput(task, state))))


def read_state(program: Program) -> Any:
    """Returns the state that has a program's steps."""
    return _ffi_api.DeserializeMeasureInput(program.text).state
