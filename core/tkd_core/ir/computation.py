"""What a task computes: the description that an engine may attach to its records."""

from __future__ import annotations

import hashlib
import math
from typing import Optional, Tuple

import msgspec
from msgspec import Struct

USUAL_DTYPE = "float32"  # also that of a description that names none
_IN_A_WORD = {"int8": 4, "uint8": 4, "uint16": 2}  # the last holds a bfloat16

# One index of a buffer, as (axis, stride) terms. Axes count the spatial ones first, then the reductions.
Index = Tuple[Tuple[int, float], ...]


class Read(Struct, frozen=True, array_like=True):
    """How a loop nest indexes one buffer that it reads."""

    source: int  # the operation that produces the buffer
    shape: Tuple[int, ...]
    indices: Tuple[Index, ...]
    packed: bool = False  # weights that the compiler lays out in the order of the loops


class Operation(Struct, frozen=True, array_like=True, cache_hash=True):
    """An input if it has no cost; else one loop nest, which writes an element for each point of `spatial`."""

    spatial: Tuple[int, ...]
    reduction: Tuple[int, ...] = ()
    reads: Tuple[Read, ...] = ()
    cost: int = 0  # arithmetic for one point, roughly
    branches: bool = False
    inferred: bool = False  # from a log's steps. It is then the task's tiled nest, and all that is known of the task
    dtype: str = USUAL_DTYPE  # of the elements that it writes, or that the input holds


Computation = Tuple[Operation, ...]  # producers before consumers


def fingerprint(computation: Computation) -> str:
    """A short digest. Shipped cost models hold digests that name no element type, so the usual type is left out."""
    described = [msgspec.structs.astuple(operation) for operation in computation]
    described = [fields[:-1] if fields[-1] == USUAL_DTYPE else fields for fields in described]
    return hashlib.sha256(msgspec.json.encode(described)).hexdigest()[:12]


def in_words(computation: Computation) -> Computation:
    """Count in words what a nest reads a word at a time, so that a product of narrow numbers looks like any other."""

    def counted(read: Read) -> Read:
        count = _IN_A_WORD.get(computation[read.source].dtype, 1)
        if count == 1 or not read.shape or [stride for _, stride in read.indices[-1]] != [count]:
            return read
        last = tuple((axis, stride / count) for axis, stride in read.indices[-1])
        shape = *read.shape[:-1], max(read.shape[-1] // count, 1)
        return msgspec.structs.replace(read, shape=shape, indices=(*read.indices[:-1], last))

    return tuple(msgspec.structs.replace(each, reads=tuple(map(counted, each.reads))) for each in computation)


def _arithmetic(operation: Operation) -> int:
    return operation.cost * math.prod(operation.spatial + operation.reduction)


def arithmetic(computation: Optional[Computation]) -> int:
    """Returns roughly a task's FLOPs, or 0 if it is not described."""
    return sum(map(_arithmetic, computation or ()))


def operator_kind(computation: Optional[Computation]) -> str:
    """Names a task's kind by its heaviest nest's axes, which tell a convolution from a matrix product or a pool."""
    heaviest = max(computation or (), key=_arithmetic, default=None)
    return f"{len(heaviest.spatial)} {len(heaviest.reduction)} {len(heaviest.reads)}" if heaviest else ""
