"""Published ways to move a teacher to a new device. Each gives a model of the teacher's own size."""

from __future__ import annotations

from typing import Callable, Dict, List

from tkd_host.data.examples import Examples
from tkd_host.learning.methods import continual, moses, multitask
from tkd_host.learning.methods.pool import Pool
from tkd_host.learning.model import CostModel
from tkd_host.learning.training import Proceed

# From the teacher, the device's measurements, its pool, and a seed.
Method = Callable[[CostModel, List[Examples], Pool, int, Proceed], CostModel]

METHODS: Dict[str, Method] = {"continual": continual.adapt, "moses": moses.adapt, "multitask": multitask.adapt}
