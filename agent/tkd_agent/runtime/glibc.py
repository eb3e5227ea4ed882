"""Stands in for an older C library at link time, so that a new toolchain's libraries load on an old board.

glibc keeps every old version of each symbol. So stubs that have only the toolchain's symbols up to some version are
what that version offered, and the linker refuses whatever is newer.
"""

from __future__ import annotations

import re
from typing import Dict, Iterator, List, Mapping, NamedTuple, Tuple

from tkd_agent.runtime.foreign import version_of

LOADERS = {"aarch64": "ld-linux-aarch64.so.1", "x86_64": "ld-linux-x86-64.so.2"}
LIBRARIES = "libpthread.so.0", "libdl.so.2", "libm.so.6", "libc.so.6"

_DEFINED = re.compile(r"^\w+ .{6}(.) (?!\*UND\*)\S+\s+(\w+) +\(?GLIBC_([\d.]+)\)? +(\w+)$", re.MULTILINE)
# From this version on, libc has taken in these libraries, and each of their symbols got a new version as it moved.
_MERGED = 2, 32
_FORMER_HOMES = {"pthread_": "libpthread.so.0", "sem_": "libpthread.so.0", "dl": "libdl.so.2"}


class Symbol(NamedTuple):
    """One version of a function or a variable of the C library."""

    name: str
    version: str
    is_function: bool
    size: int


def symbols_up_to(glibc: str, tables: Mapping[str, str]) -> Dict[str, List[Symbol]]:
    """Returns what each library had in that version. `tables` holds what `objdump -T` prints of the toolchain's."""
    libraries: Dict[str, List[Symbol]] = {library: [] for library in tables}
    for library, table in tables.items():
        versions: Dict[str, Dict[Tuple[int, ...], Symbol]] = {}
        for kind, size, version, name in _DEFINED.findall(table):
            versions.setdefault(name, {})[version_of(version)] = Symbol(name, version, kind != "O", int(size, 16))
        for name, known in versions.items():
            if old := [version for version in known if version <= version_of(glibc)]:
                has_moved = library == "libc.so.6" and max(old) < _MERGED <= max(known)
                homes = [home for prefix, home in _FORMER_HOMES.items() if has_moved and name.startswith(prefix)]
                libraries[homes[0] if homes else library].append(known[max(old)])
    return libraries


def stub_assembly(symbols: List[Symbol]) -> str:
    """Returns a source that defines the symbols, with no code."""

    def lines() -> Iterator[str]:
        for name, _, is_function, size in symbols:
            yield ".text" if is_function else ".data"
            yield f".balign 16\n.globl {name}\n.type {name}, %{'function' if is_function else 'object'}"
            yield f"{name}: .zero {4 if is_function else max(size, 1)}\n.size {name}, . - {name}"

    return "\n".join([*lines(), ""])


def version_script(symbols: List[Symbol]) -> str:
    """Returns the linker's script that gives each symbol its version."""
    versions: Dict[str, List[str]] = {}
    for symbol in symbols:
        versions.setdefault(symbol.version, []).append(symbol.name)
    return "".join(f"GLIBC_{version} {{ {'; '.join(names)}; }};\n" for version, names in versions.items())
