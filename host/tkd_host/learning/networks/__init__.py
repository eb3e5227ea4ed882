"""The networks that an Architecture can name."""

from __future__ import annotations

from typing import Callable, Dict

from tkd_core.bundle import ModelInfo
from tkd_host.learning.model import CostModel
from tkd_host.learning.networks.attention import Attention
from tkd_host.learning.networks.ensemble import Ensemble
from tkd_host.learning.networks.tlp import Tlp

NETWORKS: Dict[str, Callable[[ModelInfo], CostModel]] = {"attention": Attention, "ensemble": Ensemble, "tlp": Tlp}


def build_model(info: ModelInfo) -> CostModel:
    return NETWORKS[info.architecture.network](info)
