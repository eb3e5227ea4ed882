"""The networks that an Architecture can name."""

from __future__ import annotations

from typing import Callable, Dict

from tkd_core.costmodel.bundle import ModelInfo
from tkd_host.learning.model import Network
from tkd_host.learning.networks.attention import Attention
from tkd_host.learning.networks.bilstm import BiLstm
from tkd_host.learning.networks.ensemble import Ensemble
from tkd_host.learning.networks.mamba import Mamba
from tkd_host.learning.networks.tlp import Tlp

NETWORKS: Dict[str, Callable[[ModelInfo], Network]] = {
    "attention": Attention,
    "bilstm": BiLstm,
    "ensemble": Ensemble,
    "mamba": Mamba,
    "tlp": Tlp,
}


def build_model(info: ModelInfo) -> Network:
    return NETWORKS[info.architecture.network](info)
