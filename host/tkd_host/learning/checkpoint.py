"""A training run's weights, optimiser and step, from which the same command goes on."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from tkd_core.system.files import write_file
from tkd_host.learning.model import CostModel
from tkd_host.learning.processes import ProcessGroup

SECONDS = 15.0  # between two saves
_MOMENTS = "step", "exp_avg", "exp_avg_sq"


class Checkpoint:
    """`path` must name all that the run depends on. Only the first process keeps the file."""

    def __init__(self, path: Path, processes: ProcessGroup) -> None:
        self._path, self._processes = path, processes
        self._saved = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() > self._saved + SECONDS

    def save(self, model: CostModel, optimizer: torch.optim.Optimizer) -> None:
        self._saved = time.monotonic()
        if self._processes.rank == 0 and optimizer.state:
            tensors = dict(model.state_dict())
            for number, moments in optimizer.state_dict()["state"].items():
                tensors.update({f"{number}.{name}": moments[name] for name in _MOMENTS})
            write_file(
                self._path, safetensors.torch.save({name: tensor.cpu().clone() for name, tensor in tensors.items()})
            )

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def restore(self, model: CostModel, optimizer: torch.optim.Optimizer) -> int:
        """The number of steps already taken. A lost or damaged checkpoint costs only time."""
        content = b""
        with suppress(OSError):
            content = self._path.read_bytes()
        try:
            tensors = safetensors.torch.load(self._processes.from_leader(content))
            weights = {name: tensors[name] for name in model.state_dict()}
            state = {n: {name: tensors[f"{n}.{name}"] for name in _MOMENTS} for n, _ in enumerate(model.parameters())}
        except (KeyError, safetensors.SafetensorError):
            return 0
        model.load_state_dict(weights)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return int(state[0]["step"])
