"""How the window of a convolution or a pool moves over its input, whichever way a node says it."""

from __future__ import annotations

import itertools
from typing import Any, Dict, Iterator, NamedTuple, Sequence

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Value


class Window(NamedTuple):
    """Each field has one number for each axis of the image."""

    sizes: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray  # padding
    after: np.ndarray

    @classmethod
    def stated(cls, call: Call, sizes: Sequence[int]) -> Window:
        """Reads a call's attributes, but for its `auto_pad`."""
        ones = [1] * len(sizes)
        before, after = np.reshape(call.get("pads", [0, 0] * len(sizes)), (2, -1))
        strides, dilations = (np.array(call.get(name, ones)) for name in ("strides", "dilations"))
        return cls(np.array(sizes), strides, dilations, before, after)

    @classmethod
    def over(cls, call: Call, sizes: Sequence[int]) -> Window:
        """Reads the window that moves over a call's first input."""
        window, image = cls.stated(call, sizes), np.array(call.input().shape[2:])
        if not call.get("auto_pad", "").startswith("SAME"):
            return window
        needed = (-(-image // window.strides) - 1) * window.strides + window.reach - image
        return window.padded_by(np.maximum(needed, 0), more_after=call.get("auto_pad") == "SAME_UPPER")

    def padded_by(self, both: np.ndarray, more_after: bool) -> Window:
        before = both // 2 if more_after else both - both // 2
        return self._replace(before=before, after=both - before)

    @property
    def reach(self) -> np.ndarray:
        return np.asarray((self.sizes - 1) * self.dilations + 1)

    @property
    def attributes(self) -> Dict[str, Any]:
        """These leave out the dilations, which not every pool has."""
        pads = [*self.before.tolist(), *self.after.tolist()]
        return {"kernel_shape": self.sizes.tolist(), "strides": self.strides.tolist(), "pads": pads}

    def places(self, image: Sequence[int]) -> np.ndarray:
        """Returns how many places it takes along each axis."""
        return np.asarray((image + self.before + self.after - self.reach) // self.strides + 1)

    def padded(self, x: Value, filling: float = 0) -> Value:
        return x.pad([0, 0, *self.before], [0, 0, *self.after], filling)

    def taps(self, x: Value, filling: float) -> Iterator[Value]:
        """Yields, for each element of the window, what it meets at every place."""
        padded, axes = self.padded(x, filling), list(range(2, x.rank))
        span = (self.places(x.shape[2:]) - 1) * self.strides + 1
        for tap in itertools.product(*map(range, self.sizes)):
            start = tap * self.dilations
            yield padded.apply("Slice", start, start + span, axes, self.strides)
