"""A MetaSchedule trace as Ansor's steps: the same loops, tiles, bindings and caches, for the features to read.

The steps describe the program, and cannot build it. What Ansor has no step for is left out.
"""

from __future__ import annotations

import re
from math import prod
from typing import Any, Dict, List, Optional, Sequence, Tuple

from tkd_core.ir.ansor.sketch import BLOCK, PARALLEL, THREAD, UNROLL, VECTORIZE, VIRTUAL_THREAD
from tkd_core.ir.metaschedule.workloads import Workload
from tkd_core.ir.schedule import Step

Instruction = Tuple[str, List[Any], List[Any], List[str]]  # its kind, inputs, attributes and outputs

_MARKS = {"Parallel": PARALLEL, "Vectorize": VECTORIZE, "Unroll": UNROLL}
_BINDINGS = {"blockIdx": BLOCK, "threadIdx": THREAD, "vthread": VIRTUAL_THREAD}
_NO_EFFECT = {"DecomposeReduction", "SetScope", "StorageAlign", "TransformLayout", "Unannotate"}
_INLINE, _ROOT = -2, -1  # where a block is computed
_MOST_INSTRUCTIONS = 2000


class Untranslatable(ValueError):
    """The trace is sound, but uses what no feature describes, such as a tensor intrinsic."""


class _Loop:
    def __init__(self, block: _Block) -> None:
        self.block = block

    @property
    def place(self) -> int:
        return self.block.loops.index(self)


class _Block:
    def __init__(self, name: str = "", reads: Sequence[_Block] = ()) -> None:
        self.name, self.reads = name, list(reads)
        self.loops: List[_Loop] = []
        self.anchor: Optional[_Loop] = None  # the loop that it runs in
        self.lent = 0  # its outer loops, which stand for those of the consumer that it runs in
        self.tiles: List[List[int]] = []  # of its spatial axes

    def new_loops(self, count: int) -> List[_Loop]:
        return [_Loop(self) for _ in range(count)]

    @property
    def all_loops(self) -> List[_Loop]:
        outer = self.anchor.block.all_loops if self.anchor else []
        return outer[: outer.index(self.anchor) + 1 if self.anchor else 0] + self.loops[self.lent :]

    @property
    def root(self) -> _Block:
        return self.anchor.block.root if self.anchor else self


def translate(
    instructions: Sequence[Instruction], decisions: Sequence[Tuple[int, Any]], workload: Optional[Workload]
) -> List[Step]:
    """Give a trace's steps. Raise ValueError for a trace that MetaSchedule cannot have written."""
    if len(instructions) > _MOST_INSTRUCTIONS:
        raise Untranslatable
    translator, decided = _Translator(workload), dict(decisions)
    try:
        for position, instruction in enumerate(instructions):
            translator.apply(*instruction, decided.get(position))
        return translator.steps()
    except (ArithmeticError, AttributeError, LookupError, RecursionError, StopIteration, TypeError) as error:
        raise ValueError(f"not a trace: {error!r}") from None


class _Translator:
    """Steps name blocks until the end, when every cache is known and they can be numbered."""

    def __init__(self, workload: Optional[Workload]) -> None:
        self._described, self._sampling = workload is not None, True
        self._stages: List[_Block] = []  # Ansor's, before any cache. Steps on any other block are dropped
        for operation in workload.computation if workload else ():
            self._stages.append(block := _Block(reads=[self._stages[read.source] for read in operation.reads]))
            block.loops = block.new_loops(len(operation.spatial + operation.reduction))
        self._named = {name: self._stages[place] for name, place in workload.blocks.items()} if workload else {}
        for name, block in self._named.items():
            block.name = name
        self._live = list(self._named.values())  # producers first
        self._named["root"] = _Block("root")
        self._caches: Dict[str, List[Tuple[_Block, _Block]]] = {"CHR": [], "CHW": []}
        self._steps: List[List[Any]] = []
        self._values: Dict[str, Any] = {"None": None}

    def steps(self) -> List[Step]:
        stages, steps = self._stages.copy(), []
        for kind, caches in self._caches.items():
            for cached, cache in (pair for pair in caches if pair[0] in stages):
                steps.append([kind, stages.index(cached), *(["shared", []] if kind == "CHR" else ["local"])])
                stages.insert(stages.index(cached) + 1, cache)
        places = {block: place for place, block in enumerate(stages)}
        for step in self._steps:
            if all(part in places for part in step if isinstance(part, _Block)):
                steps.append([places[part] if isinstance(part, _Block) else part for part in step])
        return list(steps)

    def apply(self, kind: str, inputs: List[Any], attributes: List[Any], outputs: List[str], decision: Any) -> None:
        given = [self._values.get(name, name) if isinstance(name, str) else name for name in inputs]
        made: Optional[Sequence[Any]] = None
        if kind in _MARKS or kind == "Bind":
            mark = _MARKS.get(kind) or _BINDINGS[attributes[0].partition(".")[0]]
            self._steps.append(["AN", given[0].block, given[0].place, mark])
        elif kind == "SampleCategorical":
            made = [attributes[0][decision]]
        elif kind == "SamplePerfectTile":
            made = decision
        elif kind == "SampleComputeLocation":
            made = [decision if decision < 0 else self._consumers(given[0])[0].all_loops[decision]]
        elif kind == "GetLoops":
            made = self._loops(given[0], len(outputs))
        elif kind not in _NO_EFFECT:
            method = _METHODS.get(re.sub("(?<=Get)S(?=Block)", "", kind))
            if method is None:
                raise Untranslatable
            made = method(self, given, attributes)
        # What the trace names and this translation does not follow has no part in the steps.
        self._values.update(zip(outputs, made if made and len(made) == len(outputs) else [_Block() for _ in outputs]))

    def _loops(self, block: _Block, count: int) -> List[_Loop]:
        block.loops += block.new_loops(count - len(block.all_loops))
        return block.all_loops[-count:] if count else []

    def _consumers(self, block: _Block) -> List[_Block]:
        def reads(reader: _Block) -> bool:
            return any(source is block or (source not in self._live and reads(source)) for source in reader.reads)

        later = self._live[self._live.index(block) + 1 :]
        return list(filter(reads, later)) or later[:1]

    def get_block(self, _: List[Any], attributes: List[Any]) -> List[_Block]:
        name = attributes[0]
        if name not in self._named:
            self._named[name] = _Block(name)
            if self._sampling and not self._described:
                self._stages.append(self._named[name])
                self._live.append(self._named[name])
        return [self._named[name]]

    def get_child_blocks(self, *_: List[Any]) -> List[_Block]:
        return sorted(self._live, key=lambda block: self._live.index(block.root))

    def get_consumers(self, given: List[Any], _: List[Any]) -> List[_Block]:
        if not self._described and given[0] is self._live[-1]:  # the first that the trace says of it
            self._stages.append(consumer := _Block(reads=given[:1]))
            self._live.append(consumer)
        return self._consumers(given[0])

    def get_producers(self, given: List[Any], _: List[Any]) -> List[_Block]:
        return [block for block in self._live if given[0] in self._consumers(block)]

    def enter_postproc(self, *_: List[Any]) -> None:
        self._sampling = False

    def annotate(self, given: List[Any], attributes: List[Any]) -> None:
        (target, value), name = given, attributes[0]
        if isinstance(target, _Loop) and name != "pragma_unroll_explicit":  # others only tell two programs apart
            self._steps.append(["PR", target.block, 0, f"{name.replace('pragma_', '')}${value}"])

    def add_unit_loop(self, given: List[Any], _: List[Any]) -> List[_Loop]:
        return _Block().new_loops(1)

    def split(self, given: List[Any], _: List[Any]) -> List[_Loop]:
        loop, outer, *factors = given
        if not all(isinstance(factor, int) for factor in (outer or 0, *factors)):
            raise Untranslatable
        self._steps.append(["SP", loop.block, loop.place, (outer or 0) * prod(factors), factors, 1])
        if outer and len(factors) >= 3:
            loop.block.tiles.append([outer, *factors])
        return self._replace([loop], 1 + len(factors))

    def fuse(self, loops: List[Any], _: List[Any]) -> List[_Loop]:
        own = [loop for loop in loops if loop.block is loops[-1].block]
        self._steps.append(["FU", own[0].block, [loop.place for loop in own]])
        return self._replace(own, 1)

    def _replace(self, old: List[_Loop], count: int) -> List[_Loop]:
        block, place = old[0].block, old[0].place
        new = block.loops[place : place + len(old)] = block.new_loops(count)
        for guest in self._live:
            guest.anchor = new[-1] if guest.anchor in old else guest.anchor
        return new

    def reorder(self, loops: List[Any], _: List[Any]) -> None:
        block = loops[-1].block
        moved = iter([loop for loop in loops if loop.block is block])
        order = [next(moved) if loop in loops else loop for loop in block.loops]
        self._steps.append(["RE", block, [loop.place for loop in order]])
        block.loops = order

    def inline(self, given: List[Any], _: List[Any]) -> None:
        self._steps.append(["CI", given[0]])
        self._live = [block for block in self._live if block is not given[0]]

    def compute_at(self, given: List[Any], _: List[Any]) -> None:
        block, loop = given
        if loop == _INLINE:
            self.inline(given, [])
        elif loop != _ROOT:
            block.anchor = loop
            self._steps.append(["CA", block, loop.block, loop.place])

    def reverse_compute_at(self, given: List[Any], _: List[Any]) -> None:
        """Ansor has the reverse: the consumer has the outer tiles, and the producer runs inside them."""
        consumer, loop = given
        producer, outer = loop.block, loop.block.loops[: loop.place + 1]
        rank = len(producer.tiles)
        depth = len(outer) // rank if rank else 0
        # A GPU's outer loops are fused by now, and its features need only the producer.
        if (
            rank == 0
            or len(producer.tiles[0]) > 4
            or depth * rank != len(outer)
            or len(consumer.loops) not in (0, rank)
        ):
            consumer.anchor, consumer.loops = loop, []
            self._steps.append(["CI", consumer])
            return
        for axis, tiles in reversed(list(enumerate(producer.tiles))):
            self._steps.append(["SP", consumer, axis, prod(tiles), [*tiles[1:depth], prod(tiles[depth:])], 1])
        order = [axis * (depth + 1) + level for level in range(depth + 1) for axis in range(rank)]
        self._steps += [["RE", consumer, order], ["CA", producer, consumer, len(outer) - 1]]
        consumer.loops, producer.loops[: len(outer)] = outer + consumer.new_loops(rank), producer.new_loops(len(outer))
        producer.anchor, producer.lent = loop, len(outer)
        for each in outer:
            each.block = consumer

    def cache_read(self, given: List[Any], attributes: List[Any]) -> List[_Block]:
        (reader, *_), (operand, scope), cache = given, attributes[:2], _Block()
        if reader in self._live:
            self._live.insert(self._live.index(reader), cache)
        if scope.startswith("shared") and reader in self._stages:
            if not self._described:
                self._stages.insert(self._stages.index(reader), source := _Block())
            else:
                source = reader.reads[min(operand, len(reader.reads) - 1)]
            self._caches["CHR"].append((source, cache))
        return [cache]

    def cache_write(self, given: List[Any], attributes: List[Any]) -> List[_Block]:
        writer = given[0]
        copy = self._named[f"{writer.name}_{attributes[1]}"] = _Block(reads=[writer])
        self._live.insert(self._live.index(writer) + 1, copy)
        self._caches["CHW"].append((writer, copy))
        return [copy]

    def rfactor(self, given: List[Any], _: List[Any]) -> List[_Block]:
        """The partial sums keep the block's loops. The last sum is small, and is left out."""
        partial = given[0].block
        last = _Block(partial.name, [partial])
        self._live.insert(self._live.index(partial) + 1, last)
        self._values.update({name: last for name, value in self._values.items() if value is partial})
        self._named.update({partial.name: last, f"{partial.name}_rf": partial})
        return [partial]


_METHODS: Dict[str, Any] = {
    "AddUnitLoop": _Translator.add_unit_loop,
    "Annotate": _Translator.annotate,
    "CacheRead": _Translator.cache_read,
    "CacheWrite": _Translator.cache_write,
    "ComputeAt": _Translator.compute_at,
    "ComputeInline": _Translator.inline,
    "EnterPostproc": _Translator.enter_postproc,
    "Fuse": _Translator.fuse,
    "GetBlock": _Translator.get_block,
    "GetChildBlocks": _Translator.get_child_blocks,
    "GetConsumers": _Translator.get_consumers,
    "GetProducers": _Translator.get_producers,
    "RFactor": _Translator.rfactor,
    "Reorder": _Translator.reorder,
    "ReverseComputeAt": _Translator.reverse_compute_at,
    "ReverseComputeInline": _Translator.inline,
    "Split": _Translator.split,
}
