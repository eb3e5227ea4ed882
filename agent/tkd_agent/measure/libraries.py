"""Opens a whole network's library: in the runtime if it is native, and otherwise in TVM."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Dict, List, Optional

import numpy as np

from tkd_agent.engines.installed import import_tvm
from tkd_agent.runtime.binding import Library
from tkd_core.jobs.native import attachments, name_among
from tkd_core.system.files import PathLike

LoadedNetwork = Callable[[Dict[str, np.ndarray]], List[np.ndarray]]


def native_name(path: PathLike) -> Optional[str]:
    """Returns the library's --name, or None for one that only TVM runs."""
    return name_among(attachments(Path(path)))


def open_library(path: PathLike) -> LoadedNetwork:
    """Loads a library, and returns a function from its named inputs to its outputs."""
    if name := native_name(path):
        return Library(Path(path), name)
    import_tvm()
    from tkd_agent.engines.common.executor import load_in_tvm

    return load_in_tvm(str(path))
