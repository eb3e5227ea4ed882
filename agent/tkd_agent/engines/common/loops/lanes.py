"""Makes a product on Arm load four steps of a row at once, and multiply by each lane in turn.

Left alone, LLVM loads every element that is broadcast by itself, and those loads crowd out the multiply-adds. So the
reduction is first unrolled in fours. Later, once the register tile is straight code, neighbouring loads become one.
"""

from __future__ import annotations

from typing import Any, Dict, Iterator, List, Optional, Tuple

import numpy as np

from tkd_agent.engines.common.dialect import HAS_RELAY, dtype_of, map_nodes, structural_hash, substitute, tir
from tkd_agent.engines.common.expressions import Unknown, evaluate
from tkd_agent.engines.common.loops.accesses import Access, Accesses, Loop
from tkd_agent.search.spaces.cpu.neon import STEPS

_LONGEST_RUN = 28  # steps that are unrolled, as in a row of 7 pixels of 4 channels

_Row = Tuple[Any, int]  # a buffer, and the hash of an index less its constant


def with_steps_unrolled(function: Any, kernel: Accesses) -> Any:
    """Unrolls the innermost loops of a product's reduction, as far as they go along a row of the broadcast operand."""
    for loop, steps in _loops_to_unroll(kernel):

        def unroll(node: Any, loop: Loop = loop, steps: int = steps) -> Any:
            return _unrolled(node, steps) if node.loop_var.same_as(loop.variable) else node

        function = function.with_body(map_nodes(function.body, tir.For, unroll))
    return function


def _loops_to_unroll(kernel: Accesses) -> Iterator[Tuple[Loop, int]]:
    store = max((each for each in kernel.accesses if each.is_store), key=lambda each: len(each.loops), default=None)
    if store is None or not store.loops:
        return
    loads = [
        each for each in kernel.accesses if not each.is_store and each.loops[-1:] and each.loops[-1] is store.loops[-1]
    ]
    broadcast = next((each for each in loads if _stride(each, store.loops[-1]) == 0 and not each.conditions), None)
    run, is_reducing = 1, False
    for loop in reversed(store.loops) if broadcast else ():
        if _stride(store, loop) != 0 and not is_reducing:  # the register tile
            continue
        assert broadcast
        if _stride(store, loop) != 0 or _stride(broadcast, loop) != run or run >= STEPS:
            return
        if run == 1 and loop.extent % STEPS == 0:
            yield loop, STEPS
        elif run * loop.extent <= _LONGEST_RUN:
            yield loop, loop.extent
        run, is_reducing = run * loop.extent, True


def _stride(access: Access, loop: Loop) -> Optional[int]:
    places = [(each.variable, np.arange(2 if each is loop else 1)) for each in access.loops]
    try:
        first, second = np.broadcast_to(evaluate(access.index, places), 2)
    except Unknown:
        return None
    return int(second - first)


def _unrolled(loop: Any, steps: int) -> Any:
    """The loop keeps its variable, which then counts groups of steps."""
    kind = dtype_of(loop.loop_var)
    step, zero = tir.Var("step", kind), tir.const(0, kind)
    body = substitute(loop.body, {loop.loop_var: loop.loop_var * steps + step})
    inner = tir.For(step, zero, tir.const(steps, kind), tir.ForKind.UNROLLED, body)
    extent = tir.const(int(loop.extent) // steps, kind)
    return tir.For(loop.loop_var, zero, extent, loop.kind, inner, annotations=loop.annotations)


@tir.transform.prim_func_pass(opt_level=0)
def loads_by_lane(function: Any, module: Any, context: Any) -> Any:
    """It must follow unrolling. Each load stays where it is, and LLVM merges those that have become equal."""
    return function.with_body(map_nodes(function.body, tir.SeqStmt, _by_lane))


def _by_lane(block: Any) -> Any:
    offsets: Dict[_Row, List[int]] = {}
    for load in (each for each in map(_broadcast_load, block.seq) if each is not None):
        row, offset = _place(load)
        offsets.setdefault(row, []).append(offset)
    firsts = {row: _firsts(sorted(set(some))) for row, some in offsets.items()}

    def rewritten(statement: Any) -> Any:
        load = _broadcast_load(statement)
        row, offset = _place(load) if load is not None else (None, 0)
        if row is None or offset not in firsts[row]:
            return statement
        lane, index = offset - firsts[row][offset], load.indices[0]
        whole = tir.BufferLoad(row[0], [tir.Ramp(index - lane, tir.const(1, dtype_of(index)), STEPS)])
        element = tir.Shuffle([whole], [tir.const(lane, "int32")])

        def broadcast(node: Any) -> Any:
            return tir.Broadcast(element, node.lanes) if node.value.same_as(load) else node

        return map_nodes(statement, tir.Broadcast, broadcast)

    return tir.SeqStmt(list(map(rewritten, block.seq))) if any(firsts.values()) else block


def _broadcast_load(statement: Any) -> Any:
    """Returns the `a` of a statement like sums = sums + broadcast(a) * vector, or None."""
    total = statement.value if isinstance(statement, tir.BufferStore) else None
    product = total.b if isinstance(total, tir.Add) else None
    for factor in (product.a, product.b) if isinstance(product, tir.Mul) else ():
        if isinstance(factor, tir.Broadcast) and type(factor.value).__name__ in ("BufferLoad", "TensorLoad"):
            return factor.value
    return None


def _place(load: Any) -> Tuple[_Row, int]:
    base, offset = load.indices[0], 0
    if isinstance(base, (tir.Add, tir.Sub)) and isinstance(base.b, tir.IntImm):
        base, offset = base.a, int(base.b) if isinstance(base, tir.Add) else -int(base.b)
    return (load.buffer if HAS_RELAY else load.source, structural_hash(base)), offset


def _firsts(offsets: List[int]) -> Dict[int, int]:
    """Gives offsets the first one of their vector. A vector holds only elements that are read anyway."""
    firsts: Dict[int, int] = {}
    for offset, last in zip(offsets, offsets[STEPS - 1 :]):
        if offset not in firsts and last == offset + STEPS - 1:
            firsts.update(dict.fromkeys(range(offset, last + 1), offset))
    return firsts
