"""How much memory the agent may still take, and how a job is sized to fit it."""

from __future__ import annotations

import ctypes
import math
import re
from pathlib import Path
from typing import Dict, Iterator

from tkd_agent.hardware.board import system_path
from tkd_core.errors import InputError

_JOB_BYTES = 400 << 20  # of the agent, the runner and one builder, before they hold a model
_BUILDER_BYTES = 350 << 20  # of each further one
_COPIES = 2  # of a model's weights that reading it or checking it cannot do without

# For each version of control groups: its folder, the files of its limit and its use, and its count of cached files.
_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
}


def free_bytes() -> float:
    """Returns what the machine has to spare, or the service's or the container's limit if that leaves less."""
    machine = _counts(system_path("proc/meminfo"))
    spare = 1024 * (machine.get("MemAvailable", math.inf) + machine.get("SwapFree", 0))
    return min([spare, *_left_in_groups()])


def require_room(name: str, model_bytes: int) -> None:
    """Refuses a model that would get the job, or something else on the board, killed for memory minutes later."""
    needed, free = _JOB_BYTES + _COPIES * model_bytes, free_bytes()
    if needed > free:
        raise InputError(
            f"tuning {name} takes at least {needed / 1e9:.1f} GB of memory, and the agent has {free / 1e9:.1f} GB "
            "free; stop other programs there, add swap, or raise the service's MemoryMax"
        )


def builders_that_fit(wanted: int, weight_bytes: int) -> int:
    """Returns how many of the wanted builders fit beside a model's weights, and at least one."""
    spare = free_bytes() - _JOB_BYTES - _COPIES * weight_bytes
    return int(max(min(wanted, 1 + spare / _BUILDER_BYTES), 1))


def release_memory() -> None:
    """Gives back to the system the memory that this process has freed, which glibc would keep."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def _left_in_groups() -> Iterator[float]:
    for line in _text(system_path("proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in _GROUPS:
            root, limit, used, cached = _GROUPS[controllers]
            for each in (Path(group), *Path(group).parents):
                folder = system_path(f"{root}{each}")
                most, now = _text(folder / limit).strip(), _text(folder / used).strip()
                if most.isdigit() and now.isdigit():
                    yield int(most) - int(now) + _counts(folder / "memory.stat").get(cached, 0)


def _counts(path: Path) -> Dict[str, float]:
    return {name: int(count) for name, count in re.findall(r"^(\w+):? +(\d+)", _text(path), re.MULTILINE)}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
