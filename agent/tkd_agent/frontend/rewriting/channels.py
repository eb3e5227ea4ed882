"""Folds channel shuffles and splits into the weights of the convolutions around them.

A convolution can read its channels in any order, and write them in any order, if its filters are reordered to match.
So each writes together the channels that will be picked together, and a shuffle becomes a copy of a few whole runs.
"""

from __future__ import annotations

import itertools
from typing import Any, Dict, List, Optional, Tuple

import numpy as np

from tkd_agent.frontend.rewriting.editor import Editor
from tkd_agent.frontend.rewriting.kinds import channels_of, is_channelwise, is_dense, is_depthwise
from tkd_agent.frontend.rewriting.selections import Channel, Selections

_MOST_RUNS = 16  # that are copied one by one

_Run = Tuple[str, int, int]  # a tensor, and the first and the end of some of its channels


def fold_channel_moves(editor: Editor) -> bool:
    """Rewrites the graph, and says whether that removed anything but plain concatenations."""
    folder = _Folder(editor)
    moves = [node.op_type for node in editor.nodes if folder.selections.is_absorbed(node)]
    if not set(moves) - {"Concat", "Identity"}:
        return False
    for node in editor.nodes:
        folder.visit(node)
    editor.commit()
    return True


class _Folder:
    def __init__(self, editor: Editor) -> None:
        self._editor, self.selections = editor, Selections(editor)
        self._orders: Dict[str, np.ndarray] = {}  # of the reordered tensors: the channel that each place now holds
        self._pickers: Dict[Channel, List[int]] = {}
        needed = filter(self.selections.is_needed, self.selections.picks)
        for number, name in enumerate(needed):
            for channel in self.selections.picks[name]:
                self._pickers.setdefault(channel, []).append(number)
        self._any_order: Dict[str, bool] = {}
        for node in reversed(editor.nodes):
            self._any_order.update((name, self._takes_any_order(name)) for name in node.output)

    def visit(self, node: Any) -> None:
        if self.selections.is_absorbed(node):
            for name in filter(self.selections.is_needed, node.output):
                self._pick(name)
            return
        order = self._orders.get(node.input[0]) if node.input else None
        if is_dense(self._editor, node):
            self._reorder_weights(node, 1, order)
            order = self._best_order(node.output[0])
            self._reorder_weights(node, 0, order)
        elif is_depthwise(self._editor, node):
            self._reorder_weights(node, 0, order)
        if order is not None:
            self._orders[node.output[0]] = order
        self._editor.keep(node)

    def _takes_any_order(self, name: str) -> bool:
        """The tensors that are computed from this one have been asked already."""
        return name not in self._editor.outputs and all(
            self.selections.is_absorbed(reader)
            or is_dense(self._editor, reader)
            or (is_channelwise(self._editor, reader) and self._any_order[reader.output[0]])
            for reader in self._editor.readers(name)
        )

    def _best_order(self, name: str) -> Optional[np.ndarray]:
        """Returns the order in which a convolution should write its channels, or None to leave them."""
        if not self._any_order[name]:
            return None
        while len(readers := self._editor.readers(name)) == 1 and is_channelwise(self._editor, readers[0]):
            name = readers[0].output[0]
        channels = range(channels_of(self._editor, name) or 0)
        order = sorted(channels, key=lambda number: self._pickers.get(Channel(name, number), []))
        return None if order == list(channels) else np.array(order)

    def _reorder_weights(self, node: Any, axis: int, order: Optional[np.ndarray]) -> None:
        """Axis 0 of the filters, the bias and any scales go with the output's channels. Axis 1 is the input's."""
        if order is None:
            return
        for position in range(1, len(node.input) if axis == 0 else 2):
            if node.input[position]:
                weights = self._editor.constant(node.input[position])
                node.input[position] = self._editor.add_constant(weights.take(order, axis))

    def _pick(self, name: str) -> None:
        """Makes a tensor from the places at which its channels now lie in their sources."""
        editor, picks = self._editor, self.selections.picks[name]
        sources = list(dict.fromkeys(pick.source for pick in picks))
        places = {source: np.argsort(self._orders[source]) for source in sources if source in self._orders}
        picks = [Channel(source, int(places[source][n]) if source in places else n) for source, n in picks]
        if self._any_order[name]:
            order = sorted(range(len(picks)), key=lambda n: (sources.index(picks[n].source), picks[n].number))
            if order != sorted(order):
                self._orders[name], picks = np.array(order), [picks[n] for n in order]

        runs = _runs(picks)
        if len(runs) <= _MOST_RUNS:
            parts = [
                source
                if end - first == channels_of(self._editor, source)
                else editor.add_slice(source, [1], [first], [end])
                for source, first, end in runs
            ]
            if len(parts) > 1:
                editor.add("Concat", parts, name, axis=1)
            else:
                editor.add("Identity", parts, name)
            return
        starts = dict(zip(sources, np.cumsum([0, *(channels_of(self._editor, source) for source in sources)])))
        indices = editor.add_constant(np.array([starts[source] + number for source, number in picks], np.int64))
        whole = editor.add("Concat", sources, axis=1) if len(sources) > 1 else sources[0]
        # In NHWC, where both engines compute, this reads within one pixel.
        picked = editor.add("Gather", [editor.add("Transpose", [whole], perm=[0, 2, 3, 1]), indices], axis=3)
        editor.add("Transpose", [picked], name, perm=[0, 3, 1, 2])


def _runs(picks: List[Channel]) -> List[_Run]:
    runs = []
    for (source, _), run in itertools.groupby(
        enumerate(picks), lambda each: (each[1].source, each[1].number - each[0])
    ):
        numbers = [pick.number for _, pick in run]
        runs.append((source, numbers[0], numbers[-1] + 1))
    return runs
