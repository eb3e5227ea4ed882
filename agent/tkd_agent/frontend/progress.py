"""How a worker says which step of a long import it is at. Outside a worker, nobody listens."""

from __future__ import annotations

import time
from typing import Callable, Iterator, List, Sequence, TypeVar

Item = TypeVar("Item")

listeners: List[Callable[[str], None]] = []

_PAUSE_SECONDS = 2.0  # between two counts, each of which is a line in a log


def announce(step: str) -> None:
    """Tells the listeners which step has begun."""
    for listener in listeners:
        listener(step)


def counted(items: Sequence[Item], step: str) -> Iterator[Item]:
    """Yields the items, and now and then announces how far it is, as in "planning layer 12 of 80"."""
    due = 0.0
    for number, item in enumerate(items, 1):
        if time.monotonic() >= due:
            announce(f"{step} {number} of {len(items)}")
            due = time.monotonic() + _PAUSE_SECONDS
        yield item
