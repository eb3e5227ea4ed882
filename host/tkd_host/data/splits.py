"""The three splits of Verma and others (2023), which part a set into what a model learns from and is tested on."""

from __future__ import annotations

from typing import Callable, Dict, List, Sequence, Tuple

import numpy as np

from tkd_core.costmodel.metrics import POOL
from tkd_core.errors import InputError
from tkd_host.data.examples import Examples

_EVERY = 4  # one in so many is held out

# For each task, which of its programs are held out.
_Split = Callable[[Sequence[Examples], np.random.Generator], List[np.ndarray]]


def _within_task(tasks: Sequence[Examples], rng: np.random.Generator) -> List[np.ndarray]:
    """A program that was measured twice, or on two devices, falls on one side."""
    programs = np.unique(np.concatenate([task.programs for task in tasks]))
    held = rng.permutation(len(programs)) % _EVERY == 0
    return [held[np.searchsorted(programs, task.programs)] for task in tasks]


def _by_task(tasks: Sequence[Examples], rng: np.random.Generator) -> List[np.ndarray]:
    """A task is held out on every device, even where it has another key."""
    by_key = {task.group.task: task.group.fingerprint for task in tasks if task.group.fingerprint}
    names = [by_key.get(task.group.task, task.group.task) for task in tasks]
    held = set(rng.permutation(sorted({*names}))[::_EVERY])
    return [np.full(len(task.labels), name in held) for task, name in zip(tasks, names)]


def _by_target(tasks: Sequence[Examples], rng: np.random.Generator) -> List[np.ndarray]:
    return [np.full(len(task.labels), task.group.device == tasks[-1].group.device) for task in tasks]


SPLITS: Dict[str, _Split] = {"within_task": _within_task, "by_task": _by_task, "by_target": _by_target}
_NEEDS = {
    "within_task": "tasks with more programs",
    "by_task": "two tasks or more",
    "by_target": "two devices or more, such as a=logs/a b=logs/b",
}


def check_name(name: str) -> None:
    """Refuse a name that `--split` does not take."""
    if name not in SPLITS:
        raise InputError(f"there is no split {name!r}; choose from {', '.join(SPLITS)}")


def split(tasks: Sequence[Examples], name: str, seed: int) -> Tuple[List[Examples], List[Examples]]:
    """Return the examples to learn from, and the held-out part of each task's pool."""
    learned, held_out = [], []
    for task, held in zip(tasks, SPLITS[name](tasks, np.random.default_rng(seed))):
        _, first_records = np.unique(task.programs, return_index=True)
        pool = np.sort(first_records)[:POOL]
        learned += task.rankable_part(np.flatnonzero(~held))
        held_out += task.rankable_part(pool[held[pool]])
    if not (learned and held_out):
        purpose = "test on" if learned else "learn from"
        raise InputError(f"--split {name} leaves nothing to {purpose}; give logs of {_NEEDS[name]}")
    return learned, held_out
