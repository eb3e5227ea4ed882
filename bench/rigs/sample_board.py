"""The files by which a Jetson TX2 describes itself. They follow its documentation, and are no copy of a board."""

from __future__ import annotations

from pathlib import Path

_THERMAL, _GPU = "sys/class/thermal", "sys/class/devfreq/17000000.gp10b"
_CPU = "sys/devices/system/cpu/cpufreq/policy0"
_ZONES = {"BCPU-therm": 39500, "MCPU-therm": -256000, "GPU-therm": 41000, "PMIC-Die": 100000}
GPU_HEAT, GPU_BRAKE = f"{_THERMAL}/thermal_zone2/temp", f"{_THERMAL}/cooling_device1/cur_state"

TX2 = {
    "sys/firmware/devicetree/base/model": "quill\0",
    "sys/firmware/devicetree/base/compatible": "nvidia,quill\0nvidia,tegra186\0",
    "etc/nv_tegra_release": "# R32 (release), REVISION: 7.1, GCID: 1, BOARD: t186ref, EABI: aarch64\n",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=1 NAME=MAXQ >\n",
    "var/lib/nvpmodel/status": "pmode:0000 fmode:quiet",
    "usr/local/cuda/version.txt": "CUDA Version 10.2.300\n",
    f"{_GPU}/cur_freq": "114750000\n",
    f"{_GPU}/min_freq": "114750000\n",
    f"{_GPU}/max_freq": "1300500000\n",
    **{f"{_CPU}/scaling_{which}_freq": "2035200\n" for which in ("cur", "min", "max")},
    **{f"{_THERMAL}/thermal_zone{n}/type": f"{name}\n" for n, name in enumerate(_ZONES)},
    **{f"{_THERMAL}/thermal_zone{n}/temp": f"{heat}\n" for n, heat in enumerate(_ZONES.values())},
    f"{_THERMAL}/cooling_device0/type": "pwm-fan\n",
    f"{_THERMAL}/cooling_device0/cur_state": "2\n",
    f"{_THERMAL}/cooling_device1/type": "gpu-balanced\n",
    GPU_BRAKE: "0\n",
    **dict.fromkeys(["dev/nvmap", "dev/nvhost-ctrl", "dev/nvhost-gpu"], ""),
}


def write_tx2(root: Path) -> Path:
    """Write the files under `root`, which can then be TKD_SYSROOT, and return it."""
    for name, content in TX2.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root
