"""How the boards of a team divide a network's layers. Each works the division out for itself, and all agree."""

from __future__ import annotations

from typing import Set

from tkd_agent.engines.protocol import Extraction


def share_of(extraction: Extraction, rank: int, size: int) -> Set[str]:
    """Returns the keys of one board's tasks. A layer's algorithms stay together, to be timed against each other."""
    points = {task.key: task.points for task in extraction.tasks}
    work = {
        group: sum(count * points[key] for key, count in algorithms[0].tasks.items())
        for group, algorithms in extraction.groups.items()
    }
    share = set()
    # Dealt there and back, so that each board gets as many layers, and about as much of the network's time.
    for turn, group in enumerate(sorted(work, key=lambda group: (-work[group], group))):
        if rank in (turn % (2 * size), 2 * size - 1 - turn % (2 * size)):
            share |= {key for algorithm in extraction.groups[group] for key in algorithm.tasks}
    return share
