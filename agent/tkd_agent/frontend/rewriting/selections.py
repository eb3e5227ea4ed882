"""Finds the tensors that only pick whole channels from others, however the model spells that.

A channel shuffle is written as reshapes, transposes and gathers. Here each such operator runs in NumPy on the elements'
numbers in place of their values, and the numbers that come out show where each channel came from.
"""

from __future__ import annotations

import math
from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple

import numpy as np

from tkd_agent.frontend.rewriting.editor import Editor, attribute
from tkd_agent.frontend.rewriting.kinds import RESHAPES

_MOVES = (*RESHAPES, "Concat", "Gather", "Slice", "Split", "Transpose")
_MOST_ELEMENTS = 1 << 23  # of a tensor that is followed
_PIXEL_BITS = 32  # an element's number is its channel's, and then its place in the batch's images


class Channel(NamedTuple):
    source: str
    number: int


class Selections:
    """`picks` has the channels of each such tensor. `absorbed` has the nodes that nothing else needs."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._channels: List[Channel] = []
        self._firsts: Dict[str, int] = {}  # the number of each source's first channel
        self.picks: Dict[str, List[Channel]] = {}
        self._absorbed: Set[str] = set()  # by their first outputs

        numbers: Dict[str, np.ndarray] = {}
        unread: Dict[str, int] = {}  # readers still to come, after which a tensor's numbers are dropped
        followed = []
        for node in editor.nodes:
            results = self._follow(node, numbers)
            if results is not None:
                followed.append(node)
                numbers.update(zip(node.output, results))
                unread.update((name, len(editor.readers(name))) for name in node.output)
                self.picks.update((name, found) for name in node.output if (found := self._picked(numbers[name])))
            for name in unread.keys() & set(node.input):
                unread[name] -= 1
                if not unread[name]:
                    del numbers[name]
        for node in reversed(followed):
            if all(name in self.picks or not self.is_needed(name) for name in node.output):
                self._absorbed.add(node.output[0])

    def is_absorbed(self, node: Any) -> bool:
        """Says whether all that is needed of the node's results can be picked straight from the sources."""
        return node.output[0] in self._absorbed

    def is_needed(self, name: str) -> bool:
        """Says whether a tensor must exist, because it is an output or a node that stays reads it."""
        return name in self._editor.outputs or not all(map(self.is_absorbed, self._editor.readers(name)))

    def _follow(self, node: Any, numbers: Dict[str, np.ndarray]) -> Optional[List[np.ndarray]]:
        editor = self._editor
        shapes = [editor.shape(name) for name in node.output]
        if node.op_type not in _MOVES or node.domain or any(not s or math.prod(s) > _MOST_ELEMENTS for s in shapes):
            return None
        data, options = (node.input, []) if node.op_type == "Concat" else (node.input[:1], node.input[1:])
        known = all(name in numbers or len(editor.shape(name) or ()) == 4 for name in data)
        if not known or not all(map(editor.is_constant, filter(None, options))):
            return None
        operands = [numbers[name] if name in numbers else self._numbered(name) for name in data]
        given = [editor.constant(name) if name else None for name in options]
        results = _moved(node, operands, given, [shape or () for shape in shapes])
        return results if [result.shape for result in results] == shapes else None

    def _numbered(self, source: str) -> np.ndarray:
        shape = self._editor.shape(source) or ()
        if source not in self._firsts:
            self._firsts[source] = len(self._channels)
            self._channels += [Channel(source, number) for number in range(shape[1])]
        return _numbers(self._firsts[source] + np.arange(shape[1]), shape)

    def _picked(self, numbers: np.ndarray) -> Optional[List[Channel]]:
        if numbers.ndim != 4:
            return None
        firsts = numbers[0, :, 0, 0] >> _PIXEL_BITS
        channels = [self._channels[first] for first in firsts]
        sizes = {_image_size(self._editor.shape(source) or ()) for source in {each.source for each in channels}}
        is_whole = sizes == {_image_size(numbers.shape)} and np.array_equal(numbers, _numbers(firsts, numbers.shape))
        return channels if is_whole else None


def _image_size(shape: Tuple[int, ...]) -> Tuple[int, ...]:
    batch, _, height, width = shape
    return batch, height, width


def _numbers(channels: np.ndarray, shape: Tuple[int, ...]) -> np.ndarray:
    batch, height, width = _image_size(shape)
    pixels = np.arange(batch * height * width).reshape(batch, 1, height, width)
    return (channels.astype(np.int64)[:, None, None] << _PIXEL_BITS) + pixels


def _moved(node: Any, operands: List[np.ndarray], given: List[Any], shapes: List[Tuple[int, ...]]) -> List[np.ndarray]:
    x, axis = operands[0], attribute(node, "axis", 0)
    if node.op_type in RESHAPES:
        return [x.reshape(shapes[0])]
    if node.op_type == "Concat":
        return [np.concatenate(operands, axis)]
    if node.op_type == "Transpose":
        return [x.transpose(attribute(node, "perm"))]
    if node.op_type == "Gather":
        return [np.take(x, given[0], axis)]
    if node.op_type == "Split":
        return np.split(x, np.cumsum([shape[axis] for shape in shapes])[:-1], axis)
    starts, ends, *options = given
    axes, steps = [*options, None, None][:2]
    cuts = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        cuts[n if axes is None else axes[n]] = slice(start, end, 1 if steps is None else int(steps[n]))
    return [x[tuple(cuts)]]
