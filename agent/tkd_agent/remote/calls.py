"""A call of the compiler, and its answer, as the files that a board and a builder pass through the host.

Each end has a folder for the job. On the way, a path is a plain name inside that folder, so neither end can name a
file outside the other's.
"""

from __future__ import annotations

import mmap
import os
import re
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, get_type_hints

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tkd_agent.engines.protocol import Compiler, Probes, TrialLibrary
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import Built, attach_measured, build_order, build_untuned, link_tuned
from tkd_agent.graph.planner import make_plan
from tkd_agent.remote.mutation import blank_program, draw_programs, is_valid, mutate_programs
from tkd_agent.runtime.gpus import link_empty
from tkd_agent.runtime.systems import System
from tkd_core.jobs.native import check_name
from tkd_core.protocol import frames
from tkd_core.protocol.connection import Connection
from tkd_core.protocol.messages import File
from tkd_core.system.files import write_pieces

Move = Callable[[str], str]
Chunks = Dict[str, memoryview]

# All that a builder does. None of them runs what it builds.
LENT: Dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        Compiler.name, Compiler.describe_device, Compiler.sample, Compiler.build, Compiler.build_fixed,
        Compiler.build_probes, make_plan, build_untuned, build_order, link_tuned, attach_measured, link_empty,
        blank_program, draw_programs, mutate_programs, is_valid,
    )
}  # fmt: skip

_PATHS = "path", "folder"  # the parameters that are
_NAME = re.compile(r"\w[\w.-]{0,199}(/\w[\w.-]{0,199}){0,3}", re.ASCII)


class Call(Struct):
    """What a board asks."""

    function: str
    arguments: List[Any]
    system: System
    timeout: float
    files: Dict[str, File]  # that it reads


class Answer(Struct):
    """What a builder answers."""

    value: Any = None
    files: Dict[str, File] = {}  # that it wrote
    seconds: float = 0.0
    error: Optional[str] = None
    exit_code: Optional[int] = None  # set if the error is one for the user
    timed_out: bool = False


def _parameters(function: Callable[..., Any]) -> Dict[str, Any]:
    return {name: hint for name, hint in get_type_hints(function).items() if name != "return"}


def typed_arguments(function: Callable[..., Any], arguments: Sequence[Any]) -> List[Any]:
    """Gives a call's arguments their types again, or raises msgspec's error."""
    return [
        msgspec.convert(value, kind, str_keys=True) for value, kind in zip(arguments, _parameters(function).values())
    ]


def moved_arguments(function: Callable[..., Any], arguments: Sequence[Any], move: Move) -> List[Any]:
    """Returns the arguments with each of their paths moved."""
    named = zip(_parameters(function), arguments)
    return [move(value) if name in _PATHS else moved(value, move) for name, value in named]


def moved(value: Any, move: Move) -> Any:
    """Returns an argument or a result with each of its paths moved."""
    if isinstance(value, list):
        return [moved(each, move) for each in value]
    if isinstance(value, Network):  # its samples stay on the board, which does the checking
        check_name(value.library)
        return replace(value, path=move(value.path), samples=None, given=None)
    if isinstance(value, Artifacts):
        return Artifacts(move(value.stem))
    if isinstance(value, TrialLibrary):
        return replace(value, path=move(value.path))
    if isinstance(value, Probes):
        arithmetic, streaming, copying = moved([value.arithmetic, value.streaming, value.copying], move)
        return replace(value, arithmetic=arithmetic, streaming=streaming, copying=copying)
    if isinstance(value, Built):
        return replace(value, code=value.code._replace(path=move(value.code.path)), alone=moved(value.alone, move))
    return value


class JobFolder:
    """One end's folder. It remembers the chunks of its files, so that a large one is hashed and fetched only once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._known: Dict[Path, Tuple[Tuple[int, int], File]] = {}  # each with its size and time

    def name_of(self, path: str) -> str:
        """Returns the name under which a path travels."""
        return str(Path(path).relative_to(self.path))

    def path_of(self, name: str) -> str:
        """Returns the path of a name that the other end has sent, in a folder that exists."""
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name[:80]!r} does not name a file of the job")
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return str(self.path / name)

    def files_of(self, function: Callable[..., Any], arguments: Sequence[Any], result: Any = None) -> List[Path]:
        """Returns the files that a call reads or writes, as far as they exist."""
        paths: List[Path] = []

        def note(path: str) -> str:
            paths.append(Path(path))
            return path

        moved_arguments(function, arguments, note)
        moved(result, note)
        for each in arguments:
            if isinstance(each, Network):
                paths.append(Path(each.path).with_suffix(".weights"))
            elif isinstance(each, Artifacts):
                paths += [each.weights, each.plan] if function in (make_plan, link_tuned) else [each.plan]
        return [path for path in dict.fromkeys(paths) if path.is_file()]

    def offer(self, paths: Sequence[Path]) -> Tuple[Dict[str, File], Chunks]:
        """Returns some files by name, and their chunks, which are mapped and not read."""
        files, chunks = {}, {}
        for path in paths:
            content, file = _mapped(path), self._file(path)
            if file is None:
                self._known[path] = _stamp(path), (file := frames.split(content)[0])
            files[self.name_of(str(path))] = file
            for number, chunk in enumerate(file):
                chunks[chunk] = content[number * frames.FRAME_BYTES :][: frames.FRAME_BYTES]
        return files, chunks

    def fetch(self, host: Connection, files: Dict[str, File]) -> None:
        """Downloads those of the files that the folder lacks, in their order."""
        for name, file in files.items():
            path = Path(self.path_of(name))
            if self._file(path) != file:
                write_pieces(path, host.chunks(file))
                self._known[path] = _stamp(path), file

    def is_unchanged(self, path: Path) -> bool:
        """Says whether a file is as it was last offered or fetched."""
        return self._file(path) is not None

    def _file(self, path: Path) -> Optional[File]:
        stamp, file = self._known.get(path, (None, None))
        return file if stamp and path.exists() and stamp == _stamp(path) else None


def _stamp(path: Path) -> Tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        is_empty = not os.fstat(file.fileno()).st_size
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
