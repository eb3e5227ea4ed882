"""Goes once through a marked graph, and makes a kernel of each window with the elementwise operators after it.

The engines would fuse these too, but they would put a tensor's conversion to floats on the wrong side of memory.
"""

from __future__ import annotations

from typing import Any, Dict, List, Set

import numpy as np

from tkd_agent.frontend.narrow.arithmetic import ELEMENTWISE, KernelWriter
from tkd_agent.frontend.narrow.grids import grid_of, is_marked, is_move
from tkd_agent.frontend.narrow.kernel import DOMAIN, WORD_BYTES
from tkd_agent.frontend.narrow.storage import Storage, Stored
from tkd_agent.frontend.narrow.windows import begin_kernel, has_window, partial_extremes
from tkd_agent.frontend.rewriting.editor import Editor, attribute
from tkd_agent.frontend.rewriting.kinds import POOLS, channels_of, is_dense
from tkd_core.hardware.device import Device

_MOST_NODES = 32  # in one kernel


def lower_marks(editor: Editor, device: Device) -> None:
    """Rewrites the graph so that no mark is left."""
    lowering = _Lowering(editor, Storage(editor, device))
    for node in editor.nodes:
        lowering.visit(node)
    for name in sorted(editor.outputs):
        lowering.restore(name)
    editor.import_domain(DOMAIN)
    editor.commit()
    _drop_identities(editor)


def _drop_identities(editor: Editor) -> None:
    """An engine would copy an output that only has a new name."""
    made = {name for node in editor.nodes for name in node.output} - editor.outputs
    names = {
        node.input[0]: node.output[0] for node in editor.nodes if node.op_type == "Identity" and node.input[0] in made
    }
    names = {old: new for old, new in names.items() if new not in names}
    for node in editor.nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        if node.input != node.output:
            node.output[:] = [names.get(name, name) for name in node.output]
            editor.keep(node)
    editor.commit()


class _Lowering:
    def __init__(self, editor: Editor, storage: Storage) -> None:
        self._editor, self._storage = editor, storage
        self._positions = {node.output[0]: number for number, node in enumerate(editor.nodes)}
        self._taken: Set[str] = set()  # the results of the nodes that belong to a kernel
        self._kernels: Dict[str, List[Any]] = {}  # their nodes, by the last one's result
        self._restored: Set[str] = set()

    def visit(self, node: Any) -> None:
        """A kernel is written in the place of its last node, when all that it reads has been."""
        result = node.output[0]
        if result not in self._taken:
            self._begin(node)
        if result in self._kernels:
            self._write(self._kernels.pop(result))
        elif result not in self._taken and not (is_move(node) and self._storage.move(node)):
            self._keep(node)

    def _begin(self, node: Any) -> None:
        is_window = has_window(self._storage, node)
        nodes = self._fused_with(node) if is_window or self._is_elementwise(node) else []
        if is_window or any(is_marked(each) or not all(map(self._storage.is_plain, each.input)) for each in nodes):
            self._taken.update(each.output[0] for each in nodes)
            self._kernels[nodes[-1].output[0]] = nodes

    def _is_elementwise(self, node: Any) -> bool:
        editor = self._editor
        if node.op_type not in ELEMENTWISE or node.domain or not editor.shape(node.output[0]):
            return False
        computed = [name for name in node.input if not editor.is_constant(name)]
        has_options = node.op_type in ("BatchNormalization", "Clip")
        is_plain = computed == node.input[:1] if has_options else bool(computed)
        return is_plain and all(editor.shape(name) is not None for name in computed)

    def _fused_with(self, first: Any) -> List[Any]:
        """Returns the most nodes, from this one on, of which only the last has a result that others read."""
        editor, nodes, count = self._editor, [first], 1
        waiting: Dict[int, Any] = {}  # by position: the readers of the nodes so far
        while len(nodes) < _MOST_NODES and nodes[-1].output[0] not in editor.outputs:
            waiting.update((self._positions[each.output[0]], each) for each in editor.readers(nodes[-1].output[0]))
            node = waiting.pop(min(waiting))
            is_free = node.output[0] not in self._taken and self._is_elementwise(node)
            if not is_free or editor.shape(node.output[0]) != editor.shape(first.output[0]):
                break
            nodes.append(node)
            count = count if waiting else len(nodes)
        return nodes[:count]

    def _write(self, nodes: List[Any]) -> None:
        editor, storage, first, result = self._editor, self._storage, nodes[0], nodes[-1].output[0]
        if first.op_type in ELEMENTWISE:
            whole = [
                n for node in nodes for n in node.input if n in storage and editor.shape(n) == editor.shape(result)
            ]
            writer = KernelWriter(storage, storage[whole[0] if whole else result].order)
        else:
            writer = begin_kernel(storage, first)
        for node in nodes:
            if node.op_type in ELEMENTWISE:
                writer.compute(node)
        readers = editor.readers(result)
        is_narrow = any(is_marked(each) or is_move(each) or each.op_type in {*ELEMENTWISE, *POOLS} for each in readers)
        is_planar = first.op_type in ELEMENTWISE and writer.order == (0, 1, 2, 3) and self._is_picture(nodes[-1])
        storage[result] = writer.store(result, is_narrow, is_planar)

    def _is_picture(self, node: Any) -> bool:
        """A few channels in planes, as a model's input has them, are packed into words as they are rounded."""
        editor, name, grid = self._editor, node.output[0], grid_of(self._editor, node)
        if not grid or name in editor.outputs or (channels_of(editor, name) or 0) > WORD_BYTES:
            return False
        self._storage[name] = self._storage[name]._replace(grid=grid)
        return all(is_dense(editor, each) and has_window(self._storage, each) for each in editor.readers(name))

    def _in_floats(self, name: str) -> Stored:
        stored = self._storage[name]
        return KernelWriter(self._storage, stored.order).store(name) if stored.grid else stored

    def _softmax(self, node: Any) -> None:
        """One over an image's channels is then along the last axis, where it runs in vectors."""
        name, order, *_ = self._in_floats(node.input[0])
        axis, result = order.index(attribute(node, "axis", -1) % len(order)), node.output[0]
        self._storage[result] = Stored(
            self._editor.add("Softmax", [name], self._editor.new_name(result), axis=axis), order
        )

    def restore(self, name: str) -> None:
        """Makes a stored tensor exist as the model has it, in float32 and under its own name."""
        storage = self._storage
        if name not in storage or name in self._restored:
            return
        self._restored.add(name)
        stored = storage[name]
        storage[name] = self._in_floats(name)
        self._editor.add("Identity", [storage.in_order(name, tuple(sorted(stored.order)))], name)
        storage[name] = stored

    def _keep(self, node: Any) -> None:
        """Whatever has no narrow kernel runs in float32."""
        editor = self._editor
        if extremes := partial_extremes(self._storage, node):
            editor.add(node.op_type, [extremes], node.output[0], keepdims=0)
            return
        if node.op_type == "Softmax" and node.input[0] in self._storage:
            self._softmax(node)
            return
        for name in node.input:
            self.restore(name)
        if grid_of(editor, node):
            raise ValueError(f"the shape of the quantised tensor {node.input[0]!r} is not known")
        if is_marked(node):
            levels, scales = editor.constant(node.input[1]), editor.constant(node.input.pop())
            scales = scales.reshape(-1, *[1] * (levels.ndim - 1)) if node.op_type == "Conv" else scales
            node.input[1] = editor.add_constant((levels * scales).astype(np.float32))
        editor.keep(node)
