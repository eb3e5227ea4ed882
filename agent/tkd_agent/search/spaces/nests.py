"""What the tilings of every kind of device need to know of a task's loops."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Optional, Tuple

from tkd_core.ir.computation import Computation

Factors = Tuple[int, ...]  # of one axis, outermost first


@lru_cache(maxsize=None)
def divisors(number: int) -> Tuple[int, ...]:
    """Returns a number's divisors, smallest first."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))


def apart(one: float, other: float) -> float:
    """Returns how far two sizes are from each other, whichever is the larger."""
    return abs(math.log(one / other))


def reducing_nest(computation: Computation) -> Optional[int]:
    """Returns the position of a task's one reduction, if all that comes after it is elementwise."""
    reducing = [position for position, operation in enumerate(computation) if operation.reduction]
    if len(reducing) != 1 or not computation[reducing[0]].spatial:
        return None
    main, after = computation[reducing[0]], set(reducing)
    same_place = tuple(((axis, 1.0),) if extent > 1 else () for axis, extent in enumerate(main.spatial))
    for position, operation in enumerate(computation):
        for read in operation.reads:
            if read.source in after:
                if (operation.spatial, read.indices) != (main.spatial, same_place):
                    return None
                after.add(position)
    return reducing[0] if len(computation) - 1 in after else None
