"""Ansor's lowered features, safe to ask for: TVM's code aborts on rare candidates, so it runs in a child."""

from __future__ import annotations

import os
import tempfile
from typing import Any, List, Sequence

import numpy as np
from tvm.auto_scheduler import feature
from tvm.auto_scheduler.cost_model import xgb_model

_CHUNK = 256


def _in_child(states: Sequence[Any], task: Any) -> List[np.ndarray]:
    """On all cores, as usual."""
    with tempfile.TemporaryFile() as file:
        child = os.fork()
        if not child:
            try:
                found = feature.get_per_store_features_from_states(states, task)
                np.savez(file, np.concatenate(list(found)).astype(float), np.cumsum([len(rows) for rows in found]))
                file.flush()
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1] == 0:
            file.seek(0)
            rows, ends = np.load(file).values()
            return np.split(rows, ends[:-1])
    if len(states) == 1:
        return [np.zeros((1, feature.DEFAULT_FEATURE_VEC_LEN))]  # which Ansor reads as invalid
    half = len(states) // 2
    return _in_child(states[:half], task) + _in_child(states[half:], task)


def lowered_features(states: Sequence[Any], task: Any) -> np.ndarray:
    states, found = list(states), np.empty(len(states), object)
    for start in range(0, len(states), _CHUNK):
        for position, rows in enumerate(_in_child(states[start : start + _CHUNK], task), start):
            found[position] = rows
    return found


def guard_features() -> None:
    xgb_model.get_per_store_features_from_states = lowered_features
