import ctypes
import platform
import re
import subprocess

import pytest

from tkd_agent.runtime import glibc, toolchain
from tkd_agent.runtime.foreign import version_of
from tkd_agent.runtime.systems import System, environment_for
from tkd_core.errors import InputError

LIBC = """
0000000000000000      DO *UND*\t0000000000000000 (GLIBC_2.17) __stack_chk_guard
000000000007ef44 g    DF .text\t0000000000000cac (GLIBC_2.17) pthread_create
000000000007ef44 g    DF .text\t0000000000000cac  GLIBC_2.34  pthread_create
0000000000081e14 g    DF .text\t00000000000002ec  GLIBC_2.17  pthread_mutex_lock
0000000000092c90 g   iD  .text\t000000000000014c  GLIBC_2.17  memcpy
00000000000e5a00  w   DF .text\t000000000000000c  GLIBC_2.30  gettid
00000000000e5b00 g    DF .text\t000000000000000c  GLIBC_PRIVATE __libc_own
"""


@pytest.mark.parametrize(
    ("version", "in_libc", "in_libpthread"),
    [
        ("2.27", {"pthread_mutex_lock@2.17", "memcpy@2.17"}, {"pthread_create@2.17"}),
        ("2.36", {"pthread_mutex_lock@2.17", "memcpy@2.17", "gettid@2.30", "pthread_create@2.34"}, set()),
    ],
)
def test_a_symbol_has_the_version_and_the_home_that_it_had_then(version, in_libc, in_libpthread):
    libraries = glibc.symbols_up_to(version, {"libpthread.so.0": "", "libc.so.6": LIBC})
    found = [{f"{each.name}@{each.version}" for each in some} for some in libraries.values()]
    assert found == [in_libpthread, in_libc]


def test_a_library_for_an_old_system_needs_nothing_newer_and_one_that_would_is_refused(tmp_path, monkeypatch):
    for name, value in environment_for(System(platform.machine(), "any", "2.17", 1, 1)).items():
        monkeypatch.setenv(name, value)

    def link(body):
        (tmp_path / "one.c").write_text(f"#include <pthread.h>\nint gettid(void);\nlong one(void) {{ {body} }}")
        toolchain.link(["one.c"], ["one"], "one.so", tmp_path / "one.so", tmp_path)

    link("return (long)pthread_create;")
    headers = subprocess.check_output(["objdump", "-p", tmp_path / "one.so"], text=True)
    assert "required from libpthread.so.0" in headers
    assert max(map(version_of, re.findall(r"GLIBC_([\d.]+)", headers))) <= (2, 17)
    assert ctypes.CDLL(str(tmp_path / "one.so")).one()
    with pytest.raises(RuntimeError, match="undefined reference to `gettid'"):
        link("return gettid();")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine's own compiler would do")
def test_a_missing_cross_compiler_is_named_with_its_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross"):
        toolchain.compiler_for("aarch64")
