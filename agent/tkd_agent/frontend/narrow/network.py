"""From a simplified network that is quantised, or is to run in bfloat16, to one that an engine can read."""

from __future__ import annotations

from pathlib import Path
from typing import Optional

from tkd_agent.frontend.folding import folded
from tkd_agent.frontend.narrow.grids import is_marked, mark_bfloat16, place_marks
from tkd_agent.frontend.narrow.lowering import lower_marks
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.rewriting import rewrite
from tkd_agent.frontend.rewriting.editor import Editor
from tkd_core.hardware.device import Device


def narrowed(network: Network, path: Path, device: Device) -> Optional[Network]:
    """Returns the network at `path` with kernels on narrow numbers, or None for one that has no such numbers."""
    model = network.graph()
    if any(map(is_marked, model.graph.node)):
        editor = Editor(model, Path(network.path).parent)
        place_marks(editor)
    elif network.dtype == "bfloat16":
        editor = Editor(folded(network, path), path.parent)
    else:
        return None
    rewrite(editor, device.vector_bytes // 4, splits_groups=device.kind == "cpu")
    if network.dtype == "bfloat16":
        mark_bfloat16(editor)
    lower_marks(editor, device)
    editor.write(path)
    return network.rewritten_at(path)
