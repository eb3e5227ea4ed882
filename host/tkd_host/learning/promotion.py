"""A new student replaces the old one only if it wins on measurements that it has not learned from."""

from __future__ import annotations

import hashlib
from typing import List, Sequence, Tuple

import numpy as np

from tkd_core.costmodel.comparison import StudentComparison
from tkd_core.records.logs import Record, by_task
from tkd_host.data.examples import Examples, count_programs
from tkd_host.learning.model import CostModel

_EVERY_TASK, _EVERY_PROGRAM = 6, 4  # one in so many is held back
_ENOUGH_TASKS = 10


def _falls_on(key: bytes, every: int) -> bool:
    return int.from_bytes(hashlib.sha256(key).digest()[:8], "little") % every == 0


def _is_held_back(record: Record, whole_tasks: bool) -> bool:
    if whole_tasks:
        return _falls_on(record.task.encode(), _EVERY_TASK)
    return _falls_on(record.identity, _EVERY_PROGRAM)


def can_spare_tasks(records: Sequence[Record]) -> bool:
    """Say whether whole tasks can be held back: there are many, and the hash picks some but under half of them."""
    held = [_is_held_back(group[0], whole_tasks=True) for group in by_task(records)]
    return len(held) >= _ENOUGH_TASKS and 0 < sum(held) < len(held) / 2


def hold_back(records: Sequence[Record], whole_tasks: bool) -> Tuple[List[Record], List[Record]]:
    """Part the valid records into those to learn from, and those to compare students on.

    A hash of the program or of its task decides, so a record stays on its side whichever others come and go. Whole
    tasks give many more pairs to compare, but a tuning job needs its student to learn from every task.
    """
    learned: List[Record] = []
    held: List[Record] = []
    for group in by_task(records):
        for record in group:
            side = held if _is_held_back(record, whole_tasks) else learned
            side.append(record)
    return learned, held


def agreement(model: CostModel, examples: Sequence[Examples]) -> float:
    """Correlate score with log speed within tasks. Unlike a count of pairs, this minds a large error most."""
    pairs = [np.stack([model.score(task.all_features()), np.log(task.labels)]) for task in examples]
    scores, speeds = np.concatenate([pair - pair.mean(axis=1, keepdims=True) for pair in pairs], axis=1)
    return float(scores @ speeds / (np.linalg.norm(scores) * np.linalg.norm(speeds) or 1))


def compare(start: CostModel, student: CostModel, held: Sequence[Examples]) -> StudentComparison:
    """Say how much better than `start` a job's student ranks the held-back measurements."""
    replaced = student is not start
    if not held:
        return StudentComparison(replaced)
    before, after = (np.concatenate([_accuracies(model, task) for task in held]) for model in (start, student))
    # A pair counts for both of its programs, so a mean over pairs varies twice as much as one of independent values.
    standard_error = 2 * float(np.std(after - before, ddof=1)) / len(after) ** 0.5
    return StudentComparison(
        replaced, count_programs(held), len(held), float(before.mean()), float(after.mean()), 2 * standard_error
    )


def _accuracies(model: CostModel, task: Examples) -> np.ndarray:
    """For each program, give the share of its pairs that the model puts in order. Equal scores are half right."""
    scores = model.score(task.all_features())
    truth = np.sign(task.labels[:, None] - task.labels)
    right_less_wrong = (truth * np.sign(scores[:, None] - scores)).sum(axis=1)
    return (1 + right_less_wrong / np.count_nonzero(truth, axis=1).clip(min=1)) / 2
