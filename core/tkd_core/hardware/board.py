"""A machine that an agent runs on: what it is, and how it is doing."""

from __future__ import annotations

from typing import Dict, Optional

from msgspec import Struct

from tkd_core.hardware.device import Device


class Board(Struct, frozen=True, kw_only=True):
    """An agent describes its machine to the host with this."""

    model: str
    cores: int  # that the agent may use
    memory_bytes: int = 0
    power_mode: str = ""
    tvm: str = ""
    cuda: str = ""
    gpu: Optional[Device] = None

    @property
    def kind(self) -> str:
        """This text is equal for boards whose timings are alike, and which may therefore share a job."""
        versions = [f"{name} {version}" for name, version in (("TVM", self.tvm), ("CUDA", self.cuda)) if version]
        return ", ".join(filter(None, [self.model, f"{self.cores} cores", self.power_mode, *versions]))


class Conditions(Struct, frozen=True):
    """An agent sends these readings of its machine with each batch."""

    celsius: Optional[float] = None  # of the hottest processor
    clocks: Dict[str, int] = {}  # in hertz
    throttled: bool = False
