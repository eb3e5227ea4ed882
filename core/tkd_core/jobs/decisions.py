"""The file in which a library's choices are kept, so that they can be applied to other weights."""

from __future__ import annotations

from typing import Dict, Optional

from msgspec import Struct

from tkd_core.hardware.device import Device
from tkd_core.records.program import Program

DECISION_VERSION = 1


class SavedDecision(Struct, frozen=True):
    """The content of decision.json. Records cannot replace it, since a job's last choices are made in the network."""

    version: int
    device: Device
    algorithms: Dict[str, str]  # by layer group
    programs: Dict[str, Optional[Program]]  # by task; None stands for its fixed schedule
    chains: bool
