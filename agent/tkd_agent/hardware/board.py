"""The board, as its files describe it. Nothing here loads TVM or touches the GPU."""

from __future__ import annotations

import os
import platform
import re
from functools import lru_cache
from pathlib import Path
from typing import Dict, NamedTuple, Optional

from tkd_agent.engines.installed import tvm_version
from tkd_core.hardware.board import Board, Conditions
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_boards import BOARDS
from tkd_core.hardware.known_devices import known_limits

THROTTLING_CELSIUS = 90.0

_CHIPS = {"tegra210": "nano", "tegra186": "tx2", "tegra194": "xavier", "tegra234": "orin"}  # to known boards
# By type, because a Jetson's PMIC always reads 100 C. A PC's package sensor is left out: it is meant to run hot.
_PROCESSORS = re.compile(r"(gpu|[mb]?cpu)-therm(al)?", re.IGNORECASE)
_BRAKES = re.compile(r"balanced|cpufreq|devfreq")  # cooling devices that lower a clock, unlike a fan
_MOST_POLICIES = 8  # a server has one for each core, and every batch carries them
_NO_SENSOR = -100_000  # a missing one reads -256 C


def system_path(path: str) -> Path:
    """Return where a system file is. TKD_SYSROOT stands for the root, for a container that mounts them elsewhere."""
    return Path(os.environ.get("TKD_SYSROOT", "/"), path)


def _text(path: Path) -> str:
    try:
        # The sensor of a GPU that is powered down answers EAGAIN, for which Python returns None.
        content = path.read_bytes() or b""
    except OSError:
        return ""
    return content.decode(errors="replace").strip("\0 \n")


def _number(path: Path) -> Optional[int]:
    text = _text(path)
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else None


def _find(pattern: str, path: Path) -> str:
    found = re.search(pattern, _text(path), re.MULTILINE)
    return found[1].strip() if found else ""


def read_board() -> Board:
    """Return what this machine is. Only a Jetson's description has a GPU and a CUDA version."""
    tree = system_path("sys/firmware/devicetree/base")
    chip = _CHIPS.get(_find(r"nvidia,(tegra\d+)", tree / "compatible"))
    model = _text(tree / "model") or _processor(system_path("proc/cpuinfo"))
    if chip and "jetson" not in model.lower():  # a TX2 calls itself "quill"
        model = f"Jetson {chip.upper()} ({model})"
    return Board(
        model=model,
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        power_mode=_power_mode(),
        tvm=tvm_version(),
        cuda=_cuda_version() if chip else "",
        gpu=_gpu(chip) if chip else None,
    )


def jetpack_release() -> str:
    """Return the release of Linux for Tegra, such as 32.7.1, or no text on another system."""
    found = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", _text(system_path("etc/nv_tegra_release")))
    return ".".join(found.groups()) if found else ""


@lru_cache(maxsize=1)  # to read it, the kernel interrupts every core
def _processor(cpuinfo: Path) -> str:
    return _find(r"^model name\s*:(.+)", cpuinfo) or platform.machine()


def _gpu(chip: str) -> Device:
    gpu = BOARDS[chip].gpu
    assert gpu
    limits = {"warp": gpu.warp, "max_threads": gpu.max_threads, **known_limits(gpu.name)}
    return Device(gpu.name, "gpu", f"cuda -arch=sm_{gpu.architecture}", **limits)  # type: ignore[arg-type]


def _power_mode() -> str:
    number = _find(r"pmode:0*(\d+)", system_path("var/lib/nvpmodel/status"))
    if not number:
        return ""
    named = _find(rf"^<\s*POWER_MODEL\s+ID={number}\s+NAME=([^\s>]+)", system_path("etc/nvpmodel.conf"))
    return named or f"power mode {number}"


def _cuda_version() -> str:
    folder = system_path("usr/local/cuda")
    return _find(r"CUDA Version (\d+\.\d+)", folder / "version.txt") or _find(
        r'"version"\s*:\s*"(\d+\.\d+)', folder / "version.json"
    )


class Clock(NamedTuple):
    """A clock has these three frequencies, in hertz. It is pinned if the lowest is the highest."""

    now: int
    lowest: int
    highest: int


def read_clocks() -> Dict[str, Clock]:
    """Return by name the clocks that the kernel shows, of devices such as the GPU and of groups of cores."""
    clocks = {}
    for folder in sorted(system_path("sys/class/devfreq").glob("*")):
        now, lowest, highest = (_number(folder / f"{which}_freq") for which in ("cur", "min", "max"))
        if now and lowest and highest:
            clocks[folder.name] = Clock(now, lowest, highest)
    for folder in sorted(system_path("sys/devices/system/cpu/cpufreq").glob("policy*"))[:_MOST_POLICIES]:
        now, lowest, highest = (_number(folder / f"scaling_{which}_freq") for which in ("cur", "min", "max"))
        if now and lowest and highest:
            clocks[folder.name.replace("policy", "cpu")] = Clock(1000 * now, 1000 * lowest, 1000 * highest)
    return clocks


def read_celsius() -> Optional[float]:
    """Return the heat of the hottest processor, or None if no sensor gives a reading."""
    zones = system_path("sys/class/thermal").glob("thermal_zone*")
    readings = [_number(zone / "temp") for zone in zones if _PROCESSORS.fullmatch(_text(zone / "type"))]
    return max((reading / 1000 for reading in readings if reading is not None and reading > _NO_SENSOR), default=None)


def _is_throttled_at(celsius: Optional[float]) -> bool:
    brakes = system_path("sys/class/thermal").glob("cooling_device*")
    braking = any(_BRAKES.search(_text(brake / "type")) and _number(brake / "cur_state") for brake in brakes)
    return braking or (celsius or 0) >= THROTTLING_CELSIUS


def is_throttled() -> bool:
    """Return whether the board is so hot that it slows down, or a cooling device holds a clock down."""
    return _is_throttled_at(read_celsius())


def read_conditions() -> Conditions:
    """Return the board's heat and clocks now, as a hello and a batch carry them."""
    celsius = read_celsius()
    return Conditions(celsius, {name: clock.now for name, clock in read_clocks().items()}, _is_throttled_at(celsius))
