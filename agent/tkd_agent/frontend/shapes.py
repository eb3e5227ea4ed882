"""The size of every input, from what the model declares and the user gives."""

from __future__ import annotations

from typing import Dict, Iterable, Optional, Tuple, Union

from tkd_core.errors import InputError
from tkd_core.jobs.specs import Shapes

Dimensions = Optional[Tuple[Union[int, str], ...]]  # sizes and names; None if even their number is unknown
Declared = Dict[str, Dimensions]

_UNNAMED = "?"


def is_open(dimensions: Dimensions) -> bool:
    """Says whether a declared shape leaves any size for the user to give."""
    return dimensions is None or any(isinstance(size, str) for size in dimensions)


def check_names(given: Shapes, models: Iterable[Declared]) -> None:
    """Refuses a --shape that names neither an input nor a dimension of the models."""
    inputs = {name: dimensions for declared in models for name, dimensions in declared.items()}
    named = {size for dimensions in inputs.values() for size in dimensions or () if isinstance(size, str)}
    for name, shape in given.items():
        if name and name not in inputs and not (name in named and len(shape) == 1):
            known = ", ".join(map(repr, sorted(inputs)))
            remedy = f"give one --shape for each of {known}" if known else "leave it out"
            raise InputError(f"--shape names {name!r}, which is not an input after any --outputs and --fix; {remedy}")


def settle(declared: Declared, given: Shapes) -> Shapes:
    """A dimension's name stands for one size in all inputs, unless an input is given its own."""
    shapes = {name: given[name] for name in declared if name in given}
    if "" in given:
        takers = [name for name in declared if is_open(declared[name])] or declared
        shapes = {**dict.fromkeys(takers, given[""]), **shapes}
    sizes: Dict[Union[int, str], int] = {}
    for name, shape in shapes.items():
        dimensions = shape if declared[name] is None else declared[name] or ()
        if len(shape) != len(dimensions) or any(isinstance(d, int) and d != s for d, s in zip(dimensions, shape)):
            wrong = ",".join(map(str, shape))
            raise InputError(
                f"the shape {wrong} does not fit input {name!r}, which takes {_pattern(dimensions)}; "
                f"give --shape {name}={_pattern(dimensions)}"
            )
        sizes.update((size, found) for size, found in zip(dimensions, shape) if size != _UNNAMED)
    sizes.update((name, shape[0]) for name, shape in given.items() if len(shape) == 1 and name not in declared)
    return {name: shapes[name] if name in shapes else _fill(name, declared[name], sizes) for name in declared}


def _fill(name: str, dimensions: Dimensions, sizes: Dict[Union[int, str], int]) -> Tuple[int, ...]:
    if dimensions is None:
        raise InputError(f"input {name!r} has no shape; give one, such as --shape {name}=1,3,224,224")
    for size in dimensions:
        if isinstance(size, str) and size not in sizes:
            remedy = f"add --shape {name}={_pattern(dimensions)}"
            raise InputError(f"dimension {size!r} of input {name!r} has no size; {remedy}")
    return tuple(sizes[size] if isinstance(size, str) else size for size in dimensions)


def _pattern(dimensions: Iterable[Union[int, str]]) -> str:
    return ",".join(str(size) if isinstance(size, int) else f"<{size}>" for size in dimensions) or "[]"
