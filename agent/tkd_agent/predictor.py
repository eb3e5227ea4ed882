"""Scores schedules with a bundle, in ONNX Runtime."""

from __future__ import annotations

import os
from typing import Sequence, Union

import numpy as np

from tkd_core.costmodel import bundle
from tkd_core.errors import InputError, TkdError, gist
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import Schedule
from tkd_core.system.files import PathLike, read_file
from tkd_core.system.limits import COST_MODEL_BYTES
from tkd_core.system.sessions import open_session

_BATCH = 256  # keeps the activations in cache


def wants_cuda() -> bool:
    """Says whether the student should run on the GPU. Only builders ask, and they rest while a kernel is timed."""
    wanted = os.environ.get("TKD_PREDICTOR", "cpu")
    if wanted not in ("cpu", "cuda"):
        raise InputError(f"TKD_PREDICTOR is {wanted!r}; set it to cpu or cuda")
    return wanted == "cuda"


class Predictor:
    """A student, from a bundle's path or bytes. It is tried on its check vector before it is trusted."""

    def __init__(
        self, source: Union[PathLike, bytes] = bundle.SHIPPED_STUDENTS["cpu"], *, threads: int = 1, cuda: bool = False
    ) -> None:
        name = "the bundle" if isinstance(source, bytes) else str(source)
        content = source if isinstance(source, bytes) else read_file(source, COST_MODEL_BYTES)
        try:
            self._session = open_session(content, threads, spin=False, cuda=cuda)
            self.provider = self._session.get_providers()[0]
            self.info = bundle.read_info(self._session.get_modelmeta().custom_metadata_map, name)
            check = self.info.check
            sound = check and bundle.scores_agree(
                self.score_features(np.array(check.features, "f4")), np.array(check.scores)
            )
        except TkdError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"{name} is not a bundle ({gist(error)}); make one with `tkd export`") from None
        if not sound:
            raise InputError(f"{name} does not reproduce its check scores; export it again with `tkd export`")

    def score(self, schedules: Sequence[Schedule], device: Device) -> np.ndarray:
        """Returns a score for each schedule, where higher is faster. Scores compare within one task only."""
        batches = (schedules[start : start + _BATCH] for start in range(0, len(schedules), _BATCH))
        scores = [self.score_features(self.info.featurize(batch, device)) for batch in batches]
        return np.concatenate(scores) if scores else np.zeros(0, np.float32)

    def score_features(self, features: np.ndarray) -> np.ndarray:
        """Does the same for one or more programs whose features are at hand."""
        batches = np.split(features, range(_BATCH, len(features), _BATCH))
        return np.concatenate([self._session.run([bundle.OUTPUT], {bundle.INPUT: batch})[0] for batch in batches])
