"""The feature sets. Each turns schedules into [program, row, column] floats, with rows of zeros as padding."""

from __future__ import annotations

from typing import Callable, Dict, NamedTuple, Sequence

import numpy as np

from tkd_core.features import cpu_tiles, gpu_tiles, hardware, primitives, tiles
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import Schedule


class FeatureSet(NamedTuple):
    """A model's file names its feature set and that set's version, and is refused if either is unknown."""

    version: int  # raised whenever a column's meaning changes
    extract: Callable[[Sequence[Schedule], Device], np.ndarray]


FEATURE_SETS: Dict[str, FeatureSet] = {
    "steps": FeatureSet(1, primitives.extract),
    "steps-hardware": FeatureSet(1, hardware.extract),
    "cpu-tiles": FeatureSet(1, cpu_tiles.extract),
    "gpu-tiles": FeatureSet(1, gpu_tiles.extract),
    # No new model gets these, but users have files that read them.
    "primitives": FeatureSet(1, primitives.extract_cropped),
    "hardware": FeatureSet(1, hardware.extract_cropped),
    "tiles": FeatureSet(1, tiles.extract),
}
