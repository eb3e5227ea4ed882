"""Published methods that move a teacher to a new device. Each gives a model of the teacher's own size."""

from __future__ import annotations

from typing import Callable, Dict, List

from tkd_host.data.examples import Examples
from tkd_host.learning.methods import continual, moses, multitask
from tkd_host.learning.methods.pool import Pool
from tkd_host.learning.model import CostModel
from tkd_host.learning.training import Proceed

# The distiller calls a method whenever the agent wants a new student. It takes the teacher, all of the device's
# measurements that are not held back, the pool and a seed. It trains a copy, for as long as `Proceed` allows.
Method = Callable[[CostModel, List[Examples], Pool, int, Proceed], CostModel]

METHODS: Dict[str, Method] = {"continual": continual.adapt, "moses": moses.adapt, "multitask": multitask.adapt}
