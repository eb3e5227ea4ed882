"""A program: one schedule of one task, in the form that Ansor's logs give it."""

from __future__ import annotations

import json
from typing import Any, List, NamedTuple, Sequence, Tuple

import msgspec
from msgspec import Struct

from tkd_core.ir.schedule import Step


class Heading(Struct, frozen=True, array_like=True):
    """The task of a program, and how it is built. Logs from before Ansor packed weights end after the target."""

    task: str
    target: str
    hardware: Tuple[int, ...] = ()  # Ansor's `hardware_params`
    host_target: Any = ""
    layout_option: int = 0  # Ansor's `LayoutRewriteOption`, where 0 leaves the weights as they are


class _Parts(NamedTuple):
    heading: Heading
    state: _State


class _State(NamedTuple):
    trace: Any
    steps: List[List[Any]]


class Program(Struct, frozen=True, array_like=True, cache_hash=True):
    """`text` is the "i" of a record's line. It is kept as it was written, because TVM and the logs both read it."""

    text: str

    @classmethod
    def of(cls, heading: Sequence[Any], steps: Sequence[Step], trace: Any = ()) -> Program:
        """`heading` holds the fields of a Heading, and any further ones that the engine wants."""
        return cls(json.dumps([heading, [trace, steps]], separators=(",", ":")))

    @property
    def heading(self) -> Heading:
        return _decode(self.text).heading

    @property
    def steps(self) -> List[List[Any]]:
        """Ansor's transform steps, which the student reads whichever engine builds the program."""
        return _decode(self.text).state.steps

    @property
    def trace(self) -> Any:
        """MetaSchedule's instructions and decisions. They are empty if the steps alone say what to build."""
        return _decode(self.text).state.trace

    @property
    def identity(self) -> bytes:
        """This is equal for two programs of one task that have the same steps, and to their records' `identity`."""
        return msgspec.json.encode(self.steps)


_decode = msgspec.json.Decoder(_Parts).decode
