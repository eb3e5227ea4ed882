"""How large an input may be. Each limit is far above real use, and docs/troubleshooting.md states them."""

from __future__ import annotations

import re
from itertools import accumulate

NETWORK_BYTES = (2 << 30) - 1  # all that a protobuf holds
COST_MODEL_BYTES = 512 << 20
SMALL_FILE_BYTES = 16 << 20  # a result, a report, a key or a table of devices
DATABASE_BYTES = 256 << 20  # each of the two files that a library may carry
LINE_CHARACTERS = 1 << 18  # a longer line is skipped
WORKLOAD_CHARACTERS = 16 << 20  # a line of MetaSchedule's, which holds a whole function
UNBROKEN_CHARACTERS = 64 << 20  # with no line's end, and the file is refused
NESTING = 256

_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*"?|[^][{}"]+')


def is_too_deep(json: str) -> bool:
    """Return whether a JSON text is nested deeper than NESTING, without parsing it.

    Python's own limit depends on how deep the caller's stack is, so a text could parse once and fail later.
    """
    if json.count("[") + json.count("{") <= NESTING:
        return False
    return max(accumulate(1 if c in "[{" else -1 for c in _ALL_BUT_BRACKETS.sub("", json)), default=0) > NESTING
