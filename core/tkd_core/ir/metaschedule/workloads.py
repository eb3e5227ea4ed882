"""What a database's tasks compute, from the graphs of nodes in which TVM saves their functions."""

from __future__ import annotations

import base64
import operator
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple, Union

import msgspec

from tkd_core.ir.computation import Computation, Index, Operation, Read
from tkd_core.records.text import text_lines
from tkd_core.system.limits import WORKLOAD_CHARACTERS

_REDUCTION = 2  # an axis's type
_CALL_COST = 10  # as the Ansor engine counts
_MOST_BLOCKS, _MOST_AXES = 200, 32
_ARITHMETIC: Dict[str, Callable[[int, int], int]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Min": min, "Max": max,
    "Div": operator.floordiv, "FloorDiv": operator.floordiv, "Mod": operator.mod, "FloorMod": operator.mod,
}  # fmt: skip
# The fields through which a statement or an expression holds others.
_PARTS = "body", "seq", "block", "value", "a", "b", "args", "condition", "true_value", "false_value"


class Workload(NamedTuple):
    """What one of a database's functions computes."""

    key: str
    computation: Computation
    blocks: Dict[str, int]  # their operations, by name


def read_workloads(path: Path) -> List[Optional[Workload]]:
    """Returns the workloads by their numbers. One that cannot be read leaves its task undescribed."""
    lines = (line.strip("\ufeff \t") for line in text_lines(path, WORKLOAD_CHARACTERS))
    return [_read(line) for line in lines if line and not line.startswith("#")]


def _read(line: str) -> Optional[Workload]:
    try:
        key, packed = msgspec.json.decode(line, type=Tuple[str, str])
        return describe(key, base64.b64decode(packed)[8:])  # after its length
    except (ValueError, msgspec.DecodeError):
        return None


def describe(key: str, saved: Union[bytes, str]) -> Optional[Workload]:
    """Describes a function as `tvm.ir.save_json` wrote it, if it is made of blocks with fixed sizes."""
    try:
        computation, blocks = _Graph(msgspec.json.decode(saved)["nodes"]).describe()
        return Workload(key, msgspec.convert(msgspec.to_builtins(computation), Computation), blocks)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, msgspec.DecodeError):
        return None


class _Graph:
    """Nodes are named by their numbers. TVM has changed how it writes them, and the prefixes of their types."""

    def __init__(self, nodes: List[Dict[str, Any]]) -> None:
        self._nodes = nodes
        self._operations: List[Operation] = []
        self._sources: Dict[int, int] = {}  # by buffer
        self._packed: Set[int] = set()

    def describe(self) -> Tuple[Computation, Dict[str, int]]:
        function = list(map(self._kind, range(len(self._nodes)))).index("PrimFunc")
        self._packed = self._layout_free(function)
        found = [node for node in self._below(function, set()) if self._kind(node) in ("Block", "SBlock")]
        leaves = [node for node in found if self._list(node, "iter_vars")]
        if not 0 < len(leaves) <= _MOST_BLOCKS:
            raise ValueError("not a task")
        blocks = {self._text(self._field(block, "name_hint")): self._add_block(block) for block in leaves}
        return tuple(self._operations), blocks

    def _layout_free(self, function: int) -> Set[int]:
        """The weights that MetaSchedule may pack. Where a parameter is not yet its own buffer, none is found."""
        with suppress(LookupError):
            pairs = self._list(self._field(function, "attrs"), "__dict__")
            places = dict(zip(map(self._text, pairs[::2]), pairs[1::2]))["layout_free_buffers"]
            parameters = self._list(function, "params")
            return {parameters[self._value(place, {})] for place in self._nodes[places]["data"]}
        return set()

    def _add_block(self, block: int) -> int:
        variables = sorted(
            self._list(block, "iter_vars"), key=lambda axis: self._field(axis, "iter_type") == _REDUCTION
        )
        extents = {self._field(v, "var"): self._size(self._field(self._field(v, "dom"), "extent")) for v in variables}
        rank = sum(self._field(variable, "iter_type") != _REDUCTION for variable in variables)
        if len(extents) > _MOST_AXES:
            raise ValueError("not a task")
        written = [self._buffer(region) for region in self._list(block, "writes")]
        reads: Dict[int, Read] = {}
        cost, branches = 1, False
        for node in self._below(block, set()):
            kind = self._kind(node)
            if kind in ("BufferLoad", "TensorLoad") and (buffer := self._buffer(node)) not in written:
                indices = tuple(self._index(index, extents) for index in self._list(node, "indices"))
                reads[buffer] = Read(self._source(buffer), self._shape(buffer), indices, buffer in self._packed)
            elif kind == "Call":
                is_branch = len(self._list(node, "args")) == 3  # if_then_else
                cost, branches = cost + (1 if is_branch else _CALL_COST), branches or is_branch
            elif kind in _ARITHMETIC and "float" in str(self._fields(self._typed(node)).get("dtype")):
                cost += 1
        sizes = tuple(extents.values())
        self._sources.update(dict.fromkeys(written, len(self._operations)))
        nest = Operation(
            sizes[:rank], sizes[rank:], tuple(reads.values()), cost, branches, dtype=self._dtype(written[0])
        )
        self._operations.append(nest)
        return len(self._operations) - 1

    def _source(self, buffer: int) -> int:
        """A buffer that no block has written is an input."""
        if buffer not in self._sources:
            self._sources[buffer] = len(self._operations)
            self._operations.append(Operation(self._shape(buffer), dtype=self._dtype(buffer)))
        return self._sources[buffer]

    def _shape(self, buffer: int) -> Tuple[int, ...]:
        return tuple(map(self._size, self._list(self._typed(buffer), "shape")))

    def _dtype(self, buffer: int) -> str:
        """Today's TVM gives an element type a node of its own."""
        dtype = str(self._fields(self._typed(buffer))["dtype"])
        return str(self._fields(int(dtype))["dtype"]) if dtype.isdigit() else dtype

    def _size(self, node: int) -> int:
        return max(self._value(node, {}), 1)  # an adaptive pool's window depends on where it is; take the first

    def _index(self, node: int, extents: Dict[int, int]) -> Index:
        """How far it moves with each axis. Winograd's divide and wrap, so probe at both ends."""
        origin, used, terms = self._value(node, {}), set(self._below(node, set())), []
        for number, (variable, extent) in enumerate(extents.items()):
            if extent > 1 and variable in used:
                stride = max(abs(self._value(node, {variable: end}) - origin) / end for end in (1, extent - 1))
                terms.append((number, round(stride, 3)))
        return tuple(terms)

    def _value(self, node: int, known: Dict[int, int]) -> int:
        """What is neither known nor arithmetic counts as zero."""
        if node not in known:
            kind, value = self._kind(node), 0
            if kind == "IntImm":
                value = self._number(node, "value")
            elif kind == "int":
                value = int(self._nodes[node]["data"])
            elif kind == "Cast":
                value = self._value(self._field(node, "value"), known)
            elif kind in _ARITHMETIC:
                value = _ARITHMETIC[kind](*(self._value(self._field(node, side), known) for side in "ab"))
            known[node] = min(max(value, -(1 << 40)), 1 << 40)
        return known[node]

    def _below(self, node: int, seen: Set[int]) -> Iterator[int]:
        """Each once, in the order in which they run."""
        if node in seen:
            return
        seen.add(node)
        yield node
        if self._kind(node) == "Array":
            parts = self._nodes[node].get("data", [])
        else:
            parts = (
                []
                if self._kind(node).endswith("Imm")
                else [self._field(node, n) for n in _PARTS if n in self._fields(node)]
            )
        for part in parts:
            yield from self._below(part, seen)

    def _kind(self, node: int) -> str:
        written = self._nodes[node]
        return str(written.get("type_key", written.get("type"))).rpartition(".")[2]

    def _fields(self, node: int) -> Dict[str, Any]:
        fields = self._nodes[node].get("attrs", self._nodes[node].get("data"))
        return fields if isinstance(fields, dict) else {}

    def _field(self, node: int, name: str) -> int:
        return int(self._fields(node)[name])

    def _number(self, node: int, name: str) -> int:
        """An IntImm's value is a node of its own, now that it may be of any size."""
        number = self._field(node, name)
        return int(self._nodes[number]["data"]) if "ty" in self._fields(node) else number

    def _typed(self, node: int) -> int:
        """Where its type and shape are written."""
        return self._field(node, "ty") if "ty" in self._fields(node) else node

    def _buffer(self, access: int) -> int:
        return self._field(access, "buffer" if "buffer" in self._fields(access) else "source")

    def _list(self, node: int, name: str) -> List[int]:
        return list(self._nodes[self._field(node, name)].get("data", []))

    def _text(self, node: int) -> str:
        return str(self._nodes[node].get("repr_str", self._nodes[node].get("data")))
