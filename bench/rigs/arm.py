"""An emulated Arm board: a Python that runs under qemu, and what a library asks of the board's system.

As a program, it installs that Python in build/arm-python, with the light agent's packages or with TVM's.
"""

from __future__ import annotations

import argparse
import configparser
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Tuple

from tkd_agent.runtime.foreign import version_of

ROOT = Path(__file__).resolve().parents[2]
# The oldest C library for 64-bit Arm, which `make` fetches. What loads on it loads on every board.
OLD_ROOT = ROOT / "build/glibc-2.17/aarch64-conda-linux-gnu/sysroot"
PYTHON = ROOT / "build/arm-python"

_EXTRAS = {"light": ["cpu"], "tvm": ["cpu", "ansor"]}
_PLATFORMS = "manylinux2014", "manylinux_2_17", "manylinux_2_27", "manylinux_2_28", "manylinux_2_34"
_CORTEX_A57 = """processor\t: {}
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x1
CPU part\t: 0xd07
CPU revision\t: 3

"""


def newest_glibc(library: Path) -> Tuple[int, ...]:
    """Returns the latest version among the symbols that a library needs."""
    headers = subprocess.check_output(["aarch64-linux-gnu-objdump", "-p", library], text=True)
    return max(map(version_of, re.findall(r"GLIBC_([\d.]+)", headers)))


def emulated_python(kind: str) -> Path:
    """Returns the interpreter of an emulated Cortex-A57, which has TKD and the packages of `light` or `tvm`."""
    return PYTHON / "bin" / kind


def _install(kind: str) -> None:
    version = "{}.{}".format(*sys.version_info)  # so that this Python's compiled files serve that one
    if not PYTHON.exists():
        create = "micromamba", "create", "-qy", "-p", str(PYTHON), "--platform", "linux-aarch64", "-c", "conda-forge"
        subprocess.run([*create, f"python={version}", "libstdcxx"], check=True)
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    listed = [setup["options"]["install_requires"], *(setup["options.extras_require"][e] for e in _EXTRAS[kind])]
    pip = sys.executable, "-m", "pip", "install", "-qU", "--no-warn-conflicts", "-c", str(ROOT / "constraints.txt")
    foreign = "--only-binary", ":all:", *(f"--platform={each}_aarch64" for each in _PLATFORMS)
    subprocess.run([*pip, "--target", str(PYTHON / kind), *foreign, *" ".join(listed).split()], check=True)
    _write_interpreter(kind)


def _write_interpreter(kind: str) -> None:
    """It is a script that names itself as the program, so that its own children start under qemu too."""
    root, script = PYTHON / "root", emulated_python(kind)
    (root / "proc").mkdir(parents=True, exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(map(_CORTEX_A57.format, range(4))))
    if not (root / "lib").is_symlink():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    path = ":".join(map(str, [ROOT / "core", ROOT / "agent", PYTHON / kind]))
    # A board with TVM links with a gcc that is not emulated, and the light one must need none.
    variables = f"PYTHONPATH={path}", f"CC={'aarch64-linux-gnu-gcc' if kind == 'tvm' else 'absent'}"
    qemu = "qemu-aarch64-static", "-cpu", "cortex-a57", "-L", root, "-0", script, PYTHON / "bin/python3"
    script.write_text(f'#!/bin/sh\nexec env {shlex.join(map(str, [*variables, *qemu]))} "$@"\n')
    script.chmod(0o755)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", choices=_EXTRAS)
    _install(parser.parse_args().packages)
