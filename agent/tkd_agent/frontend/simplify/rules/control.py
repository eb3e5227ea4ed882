"""Branches, loops and sequences, which all go once the shapes are settled."""

from __future__ import annotations

import itertools
from typing import Dict, List

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value, join, stack

_MOST_TURNS = 2_000


def _if(call: Call) -> Replacement:
    """If the data decide, both branches run, and the condition picks their results."""
    condition, branches = call.input(), (call.get("then_branch"), call.get("else_branch"))
    if condition.is_known:
        return call.graph.inline(branches[0] if condition.array.item() else branches[1], [])
    pairs = list(zip(*(call.graph.inline(branch, []) for branch in branches)))
    if not all(one.is_settled and other.is_settled and one.shape == other.shape for one, other in pairs):
        raise Unsupported("has branches of different shapes, between which the data decide")
    return [condition.reshape().apply("Where", one, other) for one, other in pairs]


def _loop(call: Call) -> Replacement:
    graph, count, condition = call.graph, call.optional(0), call.optional(1)
    going, carried = condition or graph.constant(True), [call.input(n) for n in range(2, len(call.inputs))]
    scanned: List[List[Value]] = []
    for turn in itertools.count():
        if (count and not count.is_known) or (condition and not going.is_known):
            raise Unsupported("runs a number of times that depends on the data")
        if (count and turn >= count.array.item()) or (condition and not going.array.item()):
            break
        if turn == _MOST_TURNS:
            raise Unsupported(f"runs over {_MOST_TURNS:,} times")
        going, *results = graph.inline(call.get("body"), [graph.constant(turn, np.int64), going, *carried])
        carried = results[: len(carried)]
        scanned.append(results[len(carried) :])
    if not scanned and call.outputs > len(carried):
        raise Unsupported("never runs, so its results have no shape")
    return [*carried, *(stack(0, turns) for turns in zip(*scanned))]


def _scan(call: Call) -> Replacement:
    if call.opset < 9:
        raise Unsupported("is of opset 8, in which it has an axis of batches")
    if not all(value.is_settled for value in call.given):
        raise Unsupported("runs a number of times that depends on the data")
    count = call.get("num_scan_inputs")
    carried, sources = call.given[:-count], call.given[-count:]
    axes, backwards = (call.get(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    length, scanned = sources[0].shape[axes[0]], []
    for turn in range(length):
        parts = [x.take(axis, length - 1 - turn if back else turn) for x, axis, back in zip(sources, axes, backwards)]
        results = call.graph.inline(call.get("body"), [*carried, *parts])
        carried = results[: len(carried)]
        scanned.append(results[len(carried) :])
    axes, backwards = (call.get(f"scan_output_{name}", itertools.repeat(0)) for name in ("axes", "directions"))
    outputs = zip(zip(*scanned), axes, backwards)
    return [*carried, *(stack(axis, turns[::-1] if back else turns) for turns, axis, back in outputs)]


def _items(call: Call) -> List[Value]:
    items = call.input().items
    if items is None:
        raise Unsupported("reads a sequence whose length depends on the data")
    return list(items)


def _insert(call: Call) -> Replacement:
    items = _items(call)
    items.insert(call.numbers(2, [len(items)])[0], call.input(1))
    return call.graph.sequence(items)


def _erase(call: Call) -> Replacement:
    items = _items(call)
    del items[call.numbers(1, [-1])[0]]
    return call.graph.sequence(items)


def _split_to_sequence(call: Call) -> Replacement:
    x, sizes, axis = call.input(), call.optional(1), call.get("axis", 0)
    length = x.shape[axis]
    if sizes is None and not call.get("keepdims", 1):
        return call.graph.sequence([x.take(axis, index) for index in range(length)])
    if sizes is not None and sizes.rank:
        return call.graph.sequence(x.split(axis, sizes.array))
    (size,) = call.numbers(1, [1])
    return call.graph.sequence([x.slice(axis, start, start + size) for start in range(0, length, size)])


def _has_element(call: Call) -> Replacement:
    """An empty optional is held as an empty sequence."""
    return call.graph.constant(bool(call.given) and call.input().items != [])


RULES: Dict[str, Rule] = {
    "ConcatFromSequence": lambda call: (stack if call.get("new_axis") else join)(call.get("axis"), _items(call)),
    "Identity": lambda call: call.input(),
    "If": _if,
    "Loop": _loop,
    "Optional": lambda call: call.optional(0) or call.graph.sequence([]),
    "OptionalGetElement": lambda call: call.input(),
    "OptionalHasElement": _has_element,
    "Scan": _scan,
    "SequenceAt": lambda call: _items(call)[call.numbers(1)[0]],
    "SequenceConstruct": lambda call: call.graph.sequence(call.given),
    "SequenceEmpty": lambda call: call.graph.sequence([]),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda call: call.graph.constant(len(_items(call)), np.int64),
    "SplitToSequence": _split_to_sequence,
}
