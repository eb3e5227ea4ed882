"""Elements of a page. It is built as a tree, so whatever a name holds stays text."""

from __future__ import annotations

from typing import Iterable, Sequence, Union
from xml.etree.ElementTree import Element

Content = Union[Element, str]


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """Make an element. The attribute `text_anchor` is written text-anchor, and `class_` class."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for item in content:
        if not isinstance(item, str):
            element.append(item)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + item
        else:
            element.text = (element.text or "") + item
    return element


def section(name: str, heading: str, *content: Content) -> Element:
    """Make a section with the id `name`. Each string of its content becomes a paragraph."""
    return tag("section", tag("h2", heading), *(tag("p", c) if isinstance(c, str) else c for c in content), id=name)


def table(heading: Sequence[str], rows: Iterable[Sequence[Content]], numbers: Sequence[int] = ()) -> Element:
    """Make a table. `numbers` are the columns that align to the right."""

    def row(cell: str, contents: Sequence[Content]) -> Element:
        return tag("tr", *(tag(cell, c, **{"class": "number"} if n in numbers else {}) for n, c in enumerate(contents)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("div", tag("table", tag("thead", row("th", heading)), body), class_="scrolls")


def bar(part: float, whole: float, label: str, strong: bool = True) -> Element:
    """Make a labelled bar that is filled to `part` of `whole`."""
    share = min(max(ratio(part, whole), 0), 1)
    filled = tag("span", style=f"width:{share:.1%}", class_="fill" if strong else "fill faint")
    return tag("span", tag("span", filled, class_="track"), tag("span", label), class_="bar")


def ratio(part: float, whole: float) -> float:
    """Divide, and give 0 where the whole is 0."""
    return part / whole if whole else 0.0


def figure(value: float) -> str:
    """Write a number to three digits, and with no exponent where people write none."""
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e12 else f"{value:#.3g}"
