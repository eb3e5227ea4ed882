"""What one kernel on narrow numbers computes. A node of the rewritten model carries this, and an engine spells it out.

Its inputs are those of its window, then its operands, and last one tensor with all of its single numbers. No constant
of the model is written here, so that layers which differ only in their scales share a task.
"""

from __future__ import annotations

from enum import Enum
from typing import Literal, NamedTuple, Optional, Tuple

import msgspec
from msgspec import Struct

OPERATOR, DOMAIN, ATTRIBUTE = "NarrowKernel", "tkd", "kernel"
WORD_BYTES = 4


class Dot(str, Enum):
    """A dot product of two words: four bytes with four signed ones, or two bfloat16 numbers with two."""

    UNSIGNED = "unsigned"
    SIGNED = "signed"
    SYMMETRIC = "symmetric"  # signed, and no weight is -128, so that two products fit in 16 bits
    BFLOAT16 = "bfloat16"


class Window(Struct, frozen=True):
    """The reduction that a kernel begins with. It has no sizes if it is a matrix product, and else reads an NHWC image.

    A product takes words of weights, whose last two axes are the input's words and the result's channels.
    """

    kind: Literal["product", "depthwise", "max", "min", "sum"]
    sizes: Tuple[int, ...] = ()
    strides: Tuple[int, ...] = (1, 1)
    dilations: Tuple[int, ...] = (1, 1)
    pads: Tuple[int, ...] = (0, 0, 0, 0)
    filling: int = 0  # of the border, as an element of the input
    dot: Optional[Dot] = None
    is_planar: bool = False  # the image is NCHW, and holds words already

    @property
    def inputs(self) -> int:
        return 2 if self.kind in ("product", "depthwise") else 1


class Term(NamedTuple):
    """One step of the arithmetic in float32 that follows the window.

    It is "window", "operand" or "number" with a position among those, or else a function of some earlier terms.
    """

    operator: str
    of: Tuple[int, ...] = ()


class Kernel(Struct, frozen=True):
    """The term `result` becomes the nearest of `dtype`. A bfloat16 is stored as a uint16, which TVM leaves alone."""

    shape: Tuple[int, ...]
    dtype: str
    terms: Tuple[Term, ...]
    result: int
    window: Optional[Window] = None
    packed_channels: int = 0  # if not 0, the result is planar words, each with some of so many channels of an image
    on_gpu: bool = False

    @property
    def stored_dtype(self) -> str:
        return "int32" if self.packed_channels else self.dtype

    @property
    def name(self) -> str:
        """A profile shows it."""
        if self.window is None:
            return f"elementwise_{self.dtype}".replace("uint16", "bfloat16")
        element = {None: "", Dot.BFLOAT16: "_bfloat16"}.get(self.window.dot, "_int8")
        names = {"product": "conv2d" if self.window.sizes else "matmul", "depthwise": "depthwise_conv2d"}
        return names.get(self.window.kind, f"{self.window.kind}_pool") + element

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def decode_kernel(text: object) -> Kernel:
    """Reads a node's attribute, which an importer gives as bytes or as some kind of string."""
    return msgspec.json.decode(text if isinstance(text, bytes) else str(text), type=Kernel)
