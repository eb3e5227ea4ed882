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
    """This is one training run's file. Only the first of the processes writes it.

    The name in `path` must change with all that the run depends on, because nothing in the file is checked against
    that.
    """

    def __init__(self, path: Path, processes: ProcessGroup) -> None:
        self._path, self._processes = path, processes
        self._saved = time.monotonic()

    @property
    def due(self) -> bool:
        """It is time to save again."""
        return time.monotonic() > self._saved + SECONDS

    def save(self, model: CostModel, optimizer: torch.optim.Optimizer) -> None:
        """Write the weights and the optimiser's state, unless no step has been taken."""
        self._saved = time.monotonic()
        if self._processes.rank == 0 and optimizer.state:
            tensors = dict(model.state_dict())
            for number, moments in optimizer.state_dict()["state"].items():
                tensors.update({f"{number}.{name}": moments[name] for name in _MOMENTS})
            write_file(
                self._path, safetensors.torch.save({name: tensor.cpu().clone() for name, tensor in tensors.items()})
            )

    def discard(self) -> None:
        """Delete the file of a run that has finished."""
        self._path.unlink(missing_ok=True)

    def restore(self, model: CostModel, optimizer: torch.optim.Optimizer) -> int:
        """Load what was saved, and return the number of steps taken. A lost or damaged file gives 0."""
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
