"""Plots as SVG. A board writes its own report, and a plotting package would double what it installs."""

from __future__ import annotations

import math
from typing import Callable, List, Mapping, NamedTuple, Optional, Sequence, Tuple
from xml.etree.ElementTree import Element

from tkd_core.report.markup import tag

Point = Tuple[float, float]

_WIDTH, _HEIGHT = 720, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 580, 12, 246  # the labels of levels stand to the right
_FARTHEST = 1e12
_LINE = 14  # of text


class Axis(NamedTuple):
    """An axis runs from its first tick to its last."""

    title: str
    ticks: List[float]
    label: Callable[[float], str] = "{:g}".format

    @classmethod
    def over(cls, title: str, values: Sequence[float], label: Callable[[float], str] = "{:g}".format) -> Axis:
        """Make an axis that covers 0 and the values, in round steps."""
        low, high = max(min([0, *values]), -_FARTHEST), min(max([0, *values]), _FARTHEST)
        rough = max(high - low, 1e-9) / 5 if high > low else 0.2
        power = 10.0 ** math.floor(math.log10(rough))
        step = power * next(factor for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
        first = math.floor(low / step)
        return cls(title, [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)], label)

    def place(self, value: float, start: float, end: float) -> float:
        """Map a value to a coordinate between `start` and `end`. One beyond the axis lands on its end."""
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(start + min(max(share, 0), 1) * (end - start), 1)


class Chart:
    """A chart starts as its axes and grid. Each method draws into `svg`, and a `style` is a class of style.css."""

    def __init__(self, x: Axis, y: Axis) -> None:
        self._x, self._y = x, y
        self.svg = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{y.title}, against {x.title}")
        for tick in y.ticks:
            self._line((x.ticks[0], tick), (x.ticks[-1], tick), "grid")
            self._text(y.label(tick), _LEFT - 8, self._at((0, tick))[1] + 4, "end")
        for tick in x.ticks:
            self._text(x.label(tick), self._at((tick, 0))[0], _BOTTOM + 18, "middle")
        self._text(x.title, (_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle")
        self._text(y.title, -(_TOP + _BOTTOM) / 2, 12, "middle").set("transform", "rotate(-90)")

    def _at(self, point: Point) -> Point:
        return self._x.place(point[0], _LEFT, _RIGHT), self._y.place(point[1], _BOTTOM, _TOP)

    def _text(self, text: str, x: float, y: float, anchor: str) -> Element:
        self.svg.append(tag("text", text, x=x, y=round(y, 1), text_anchor=anchor))
        return self.svg[-1]

    def _line(self, start: Point, end: Point, style: str) -> None:
        self.curve([start, end], style)

    def curve(self, points: Sequence[Point], style: str = "curve") -> None:
        """Join the points with a line."""
        self.svg.append(tag("polyline", points=" ".join("{},{}".format(*self._at(p)) for p in points), class_=style))

    def dots(self, points: Sequence[Point], style: str = "dot", tips: Optional[Sequence[str]] = None) -> None:
        """Draw a dot at each point, with its tip shown under the pointer."""
        for number, (x, y) in enumerate(map(self._at, points)):
            tip = [tag("title", tips[number])] if tips else []
            self.svg.append(tag("circle", *tip, cx=x, cy=y, r=2.5, class_=style))

    def columns(self, points: Sequence[Point], width: float, style: str) -> None:
        """Draw a column for each point, whose top left corner it is."""
        for x, y in points:
            (left, top), (right, bottom) = self._at((x, y)), self._at((x + width, 0))
            size = {"width": round(right - left, 1), "height": round(abs(bottom - top), 1)}
            self.svg.append(tag("rect", x=left, y=top, class_=style, **size))

    def levels(self, levels: Mapping[str, float]) -> None:
        """Draw a named horizontal line at each value. Labels that would overlap are moved down."""
        last = -math.inf
        for name, value in sorted(levels.items(), key=lambda level: -level[1]):
            self._line((self._x.ticks[0], value), (self._x.ticks[-1], value), "level")
            last = max(self._at((0, value))[1] + 4, last + _LINE)
            self._text(name, _RIGHT + 8, last, "start")

    def legend(self, styles: Mapping[str, str]) -> None:
        """Show each name beside a square of its style."""
        for number, (name, style) in enumerate(styles.items()):
            top = _TOP + 1.5 * _LINE * number
            self.svg.append(tag("rect", x=_RIGHT + 12, y=top, width=10, height=10, class_=style))
            self._text(name, _RIGHT + 28, top + 9, "start")
