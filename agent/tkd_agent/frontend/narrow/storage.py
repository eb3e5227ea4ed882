"""Where each of the model's tensors lies once it is narrow: in which type, and with its axes in which order."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.frontend.narrow.grids import BFLOAT16, LEVELS, Grid, data_of
from tkd_agent.frontend.rewriting.editor import Editor, attribute
from tkd_agent.frontend.rewriting.kinds import RESHAPES
from tkd_core.hardware.device import Device, has_neon

Order = Tuple[int, ...]  # the model's axis at each place

NHWC: Order = 0, 2, 3, 1


class Stored(NamedTuple):
    """A tensor of the rewritten graph that holds one of the model's. With no grid it is in float32."""

    name: str
    order: Order
    grid: Optional[Grid] = None
    is_planar: bool = False  # its channels are packed into words


class Storage:
    """Bytes are all signed or all unsigned, as the processor's dot product takes them, whatever the model says."""

    def __init__(self, editor: Editor, device: Device) -> None:
        self.editor, self.device, self.is_signed = editor, device, has_neon(device) or device.kind == "gpu"
        self._stored: Dict[str, Stored] = {}
        self._turned: Dict[Tuple[str, Order], str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Stored:
        return self._stored.get(name) or Stored(name, tuple(range(len(self.shape(name)))))

    def __setitem__(self, name: str, stored: Stored) -> None:
        self._stored[name] = stored

    def is_plain(self, name: str) -> bool:
        """Says whether a tensor lies in memory just as the model has it."""
        return not self[name].grid and list(self[name].order) == sorted(self[name].order)

    def shape(self, name: str, order: Optional[Order] = None) -> Tuple[int, ...]:
        """Returns the shape of one of the model's tensors, with its axes in some order."""
        shape = self.editor.shape(name) or ()
        return shape if order is None else tuple(shape[axis] for axis in order)

    def dtype(self, grid: Optional[Grid]) -> str:
        if grid is None:
            return "float32"
        return "uint16" if grid == BFLOAT16 else "int8" if self.is_signed else "uint8"

    def zero(self, grid: Grid) -> int:
        """Returns the stored element that stands for 0."""
        return grid.zero - LEVELS // 2 if self.is_signed and grid != BFLOAT16 else grid.zero

    def in_order(self, name: str, order: Order) -> str:
        """Returns a tensor that holds the model's with its axes in that order. It is copied only if it must be."""
        stored, shape = self[name], self.shape(name)
        if stored.order == order:
            return stored.name
        if (stored.name, order) not in self._turned:
            given, wanted = ([axis for axis in each if shape[axis] > 1] for each in (stored.order, order))
            self._turned[stored.name, order] = (
                self.editor.add_reshape(stored.name, self.shape(name, order))
                if given == wanted
                else self.editor.add("Transpose", [stored.name], perm=[stored.order.index(axis) for axis in order])
            )
        return self._turned[stored.name, order]

    def move(self, node: Any) -> bool:
        """Moves the stored elements as a node moves the model's. It returns False if they are not stored alike."""
        editor, data, result = self.editor, data_of(node), node.output[0]
        first = self[data[0]]
        is_alike = all(name in self and self[name].grid == first.grid for name in data)
        if (
            not is_alike
            or not editor.shape(result)
            or not all(map(editor.is_constant, filter(None, node.input[len(data) :])))
        ):
            return False
        plain, name = tuple(range(len(first.order))), editor.new_name(result)
        if node.op_type == "Transpose":
            axes = list(attribute(node, "perm", plain[::-1]))
            self[result] = first._replace(order=tuple(map(axes.index, first.order)))
        elif node.op_type == "Identity":
            self[result] = first
        elif node.op_type == "Resize":
            self[result] = first._replace(name=self._enlarged(data[0], self.shape(result, first.order), name))
        elif node.op_type in RESHAPES:
            editor.add_reshape(self.in_order(data[0], plain), self.shape(result), name)
            self[result] = Stored(name, tuple(range(len(self.shape(result)))), first.grid)
        else:
            keeps_rank = len(self.shape(result)) == len(plain)
            order = first.order if keeps_rank else plain
            self._cut(node, [self.in_order(each, order) for each in data], order, name)
            self[result] = Stored(name, order if keeps_rank else tuple(range(len(self.shape(result)))), first.grid)
        return True

    def _enlarged(self, given: str, shape: Sequence[int], name: str) -> str:
        """The simplifier has left only the resizes by whole factors, which repeat each pixel."""
        editor, sizes = self.editor, self.shape(given, self[given].order)
        apart = editor.add_reshape(self[given].name, [n for size in sizes for n in (size, 1)])
        repeats = [n for size, wanted in zip(sizes, shape) for n in (1, wanted // size)]
        return editor.add_reshape(
            editor.add("Tile", [apart, editor.add_constant(np.array(repeats, np.int64))]), shape, name
        )

    def _cut(self, node: Any, data: Sequence[str], order: Order, name: str) -> None:
        options = list(node.input[len(data) :])
        if node.op_type == "Slice":
            axes = self.editor.constant(options[2]).tolist()
            options[2] = self.editor.add_constant(np.array([order.index(axis % len(order)) for axis in axes], np.int64))
            self.editor.add("Slice", [*data, *options], name)
        else:
            axis = order.index(attribute(node, "axis", 0) % len(order))
            self.editor.add(node.op_type, [*data, *options], name, axis=axis)
