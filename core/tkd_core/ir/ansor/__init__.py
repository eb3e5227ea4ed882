"""Ansor's transform steps as a Schedule, with no TVM and no lowering."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import List, Optional, Sequence, Tuple

import msgspec

from tkd_core.ir.ansor.kernels import KernelTemplate, kernel_templates
from tkd_core.ir.ansor.nests import make_nests
from tkd_core.ir.ansor.sketch import Sketch, outline
from tkd_core.ir.computation import Computation
from tkd_core.ir.schedule import Kernel, Nest, Step


class AnsorSchedule:
    """This is the `Schedule` of one program. `parse_steps` makes it, and its nests are worked out on first use."""

    def __init__(self, steps: Sequence[Step], computation: Computation) -> None:
        self.steps = steps
        self._sketch, self.templates = _replay(msgspec.json.encode(outline(steps)), computation)
        self._extents = self._sketch.extents(steps)

    @cached_property
    def nests(self) -> List[Nest]:
        return make_nests(self._sketch, self._extents)

    @property
    def kernels(self) -> List[Kernel]:
        return [template.kernel(self._extents) for template in self.templates]


@lru_cache(maxsize=2048)
def _replay(outlined: bytes, computation: Computation) -> Tuple[Sketch, List[KernelTemplate]]:
    """Most programs of a task differ only in their split factors, and share this work."""
    described = () if any(operation.inferred for operation in computation) else computation
    sketch = Sketch(msgspec.json.decode(outlined), described)
    make_nests(sketch, [1] * sketch.slots)  # so that damaged steps fail now, and not when their nests are wanted
    return sketch, kernel_templates(sketch, computation[0] if computation and not described else None)


def parse_steps(steps: Sequence[Step], computation: Optional[Computation] = None) -> AnsorSchedule:
    """Make the schedule of a program's steps. Raise ValueError for steps that Ansor cannot have written."""
    try:
        return AnsorSchedule(steps, computation or ())
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"not Ansor's steps: {error!r}") from None
