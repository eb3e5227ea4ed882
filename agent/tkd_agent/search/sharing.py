"""How the boards of a team divide a network's layers. Each works the division out for itself, and all agree."""

from __future__ import annotations

from typing import Set

from tkd_agent.engines.protocol import Extraction


def share_of(extraction: Extraction, rank: int, size: int) -> Set[str]:
    """Tasks. A layer's ways stay together, since they are raced against each other."""
    points = {task.key: task.points for task in extraction.tasks}
    work = {
        choice: sum(count * points[key] for key, count in ways[0].tasks.items())
        for choice, ways in extraction.choices.items()
    }
    share = set()
    # Dealt there and back, so that each board gets as many layers, and about as much of the network's time.
    for turn, choice in enumerate(sorted(work, key=lambda choice: (-work[choice], choice))):
        if rank in (turn % (2 * size), 2 * size - 1 - turn % (2 * size)):
            share |= {key for way in extraction.choices[choice] for key in way.tasks}
    return share
