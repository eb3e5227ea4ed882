"""A new student replaces the old one only if it wins on measurements that it has not learned from."""

from __future__ import annotations

from typing import List, Sequence, Tuple

import numpy as np

from tkd_core.records.logs import Record, by_task
from tkd_host.data.examples import Examples
from tkd_host.learning.model import CostModel

_ENOUGH_TASKS, _EVERY_TASK, _EVERY_PROGRAM = 10, 6, 4


def hold_back(records: Sequence[Record], whole_tasks: bool) -> Tuple[List[Record], List[Record]]:
    """The records to learn from, and those to judge by. One that is held back stays so as more arrive.

    Whole tasks give many more pairs to compare, but a tuning job needs its student to learn from every task.
    """
    groups = by_task(records)
    by_tasks = whole_tasks and len(groups) >= _ENOUGH_TASKS
    learned: List[Record] = []
    held: List[Record] = []
    for task, group in enumerate(groups, 1):
        for program, record in enumerate(group, 1):
            (learned if (task % _EVERY_TASK if by_tasks else program % _EVERY_PROGRAM) else held).append(record)
    return learned, held


def agreement(model: CostModel, examples: Sequence[Examples]) -> float:
    """The correlation of score and log speed within tasks. Unlike a count of pairs, it minds a large error most."""
    pairs = [np.stack([model.score(task.all_features()), np.log(task.labels)]) for task in examples]
    scores, speeds = np.concatenate([pair - pair.mean(axis=1, keepdims=True) for pair in pairs], axis=1)
    return float(scores @ speeds / (np.linalg.norm(scores) * np.linalg.norm(speeds) or 1))


def wins(challenger: CostModel, holder: CostModel, held: Sequence[Examples]) -> bool:
    return agreement(challenger, held) > agreement(holder, held)
