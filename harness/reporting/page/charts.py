"""Charts as SVG, drawn by leather. The page's style sheet gives them their colours and type."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any, NamedTuple
from xml.etree import ElementTree

import leather
from markupsafe import Markup

WIDTH, HEIGHT = 420, 240
BUCKETS = 200  # A longer curve keeps the lowest and the highest point of each.
SQUEEZED = 8
LONGEST_LABELS = 44  # The characters that fit along an axis.
COLOURS = {"main": "#2f5f98", "second": "#1c1f23", "discarded": "#a8adb4", "mark": "#b5500a"}

Point = tuple[float, float]  # NaN leaves a gap.


class Line(NamedTuple):
    points: Sequence[Point]
    kind: str = "main"  # A key of COLOURS.


class Mark(NamedTuple):
    x: float
    kind: str  # "incident" or "trial", or "band" for the steps from here to `end`.
    title: str
    link: str = ""
    end: float = 0


@dataclass
class Axis:
    """leather's own axes are linear, and fail on huge values and on nearly equal ones."""

    low: float
    high: float
    is_log: bool = False
    unit: float = 1.0

    @classmethod
    def over(cls, values: Sequence[float]) -> "Axis":
        """Logarithmic if most values would otherwise be squeezed into one end."""
        low, high = min(values), max(values)
        if low > 0 and median_low(values) - low < (high - low) / SQUEEZED and high > SQUEEZED * low:
            return cls(math.log10(low), math.log10(high), is_log=True)
        size = max(abs(low), abs(high)) or 1.0
        unit = 10.0 ** math.floor(math.log10(size))
        room = 0.05 * size / unit * (high / unit - low / unit < 1e-3)
        return cls(low / unit - room, high / unit + room, unit=unit)

    def place(self, value: float) -> float | None:
        """A value beyond the axis is drawn at its edge."""
        if math.isnan(value):
            return None
        scaled = math.log10(max(value, 1e-300)) if self.is_log else value / self.unit
        return min(max(scaled, self.low), self.high)

    def ticks(self, label: Callable[[float], str]) -> leather.Axis:
        def text(place: Any, *_: int) -> str:
            return label(10 ** float(place) if self.is_log else float(place) * self.unit)

        if not self.is_log:
            return leather.Axis(None, text)
        decades = range(math.floor(self.low), math.ceil(self.high) + 1)
        places = [d + math.log10(m) for d in decades for m in (1, 3)[: 1 + (len(decades) < 6)]]
        places = [place for place in places if self.low <= place <= self.high]
        return leather.Axis(places[:: len(places) // 7 + 1], text)


class _Tight(leather.Linear):
    """It ends where its axis does, and not at the next round number."""

    def __init__(self, axis: Axis) -> None:
        super().__init__(axis.low, axis.high)
        self.axis = axis

    def project(self, value: Any, start: float, end: float) -> float:
        share = (float(value) - self.axis.low) / (self.axis.high - self.axis.low)
        return start + (end - start) * share

    def ticks(self) -> list[Any]:
        return [tick for tick in super().ticks() if self.contains(tick)]


class _Bare(leather.Shape):
    """One of leather's shapes, under a class for the style sheet, and with no legend."""

    def __init__(self, shape: leather.Shape, kind: str) -> None:
        self.shape = shape
        self.kind = kind

    def validate_series(self, series: leather.Series) -> None:
        self.shape.validate_series(series)

    def legend_to_svg(self, series: leather.Series, palette: Any) -> list[Any]:
        return []

    def to_svg(self, *frame: Any) -> ElementTree.Element:
        group = self.shape.to_svg(*frame)
        group.set("class", self.kind)
        return group


class _Marks(leather.Shape):
    """Each row of its series has a mark's start, any height, its end, and the mark."""

    def validate_series(self, series: leather.Series) -> None:
        return

    def to_svg(self, width: float, height: float, x: Any, y: Any, series: Any, _: Any) -> Any:
        group, drawn = ElementTree.Element("g", fill=COLOURS["mark"]), set()
        for start, _, end, mark in (datum.row for datum in series.data()):
            left, right = (round(x.project(place, 0, width)) for place in (start, end))
            if (spot := (mark.kind, left // 4, right // 4)) in drawn:
                continue
            drawn.add(spot)
            link = ElementTree.SubElement(group, "a", {"class": mark.kind, "href": mark.link})
            ElementTree.SubElement(link, "title").text = mark.title
            outline = {
                "band": f"M{left} 0H{max(right, left + 1)}V{height}H{left}z",
                "incident": f"M{left - 5} -12h10l-5 10z",
                "trial": f"M{left} -12l5 5l-5 5l-5 -5z",
            }[mark.kind]
            opacity = "0.14" if mark.kind == "band" else "1"
            ElementTree.SubElement(link, "path", d=outline, opacity=opacity)
        return group


def number(value: float) -> str:
    return re.sub(r"e([+-])0*", r"e\1", f"{value:.4g}").replace("e+", "e")


def curves(
    lines: Sequence[Line], marks: Iterable[Mark], last_step: int, label: Callable[[float], str]
) -> Markup | None:
    """Values by step. Discarded steps may be far off, so they widen the axis only a little."""
    lines = [line._replace(points=_thinned(line.points)) for line in lines]
    kept, everything = _values(each for each in lines if each.kind != "discarded"), _values(lines)
    if not everything:
        return None
    if kept and max(kept) > 0:
        everything = [*kept, min(max(everything), 5 * max(kept))]
    x, y = Axis(0, max(last_step, 4)), Axis.over(everything)
    chart = _chart(x, x.ticks(_step_label), y, label)
    if rows := [(x.place(m.x), y.low, x.place(m.end or m.x), m) for m in marks]:
        chart.add_series(leather.Series(rows), _Bare(_Marks(), "marks"))
    for line in (line for line in lines if _values([line])):
        series = leather.Series([(x.place(a), y.place(b)) for a, b in line.points])
        chart.add_series(series, _Bare(leather.Line(COLOURS[line.kind], 1.5), f"line {line.kind}"))
        if len(line.points) <= 12:
            dots = leather.Dots(COLOURS[line.kind], 2.5)
            chart.add_series(series, _Bare(dots, f"dots {line.kind}"))
    return _svg(chart)


def scatter(
    pairs: Sequence[tuple[Any, float]], best: float, label: Callable[[float], str]
) -> Markup:
    """Scores against a setting's values, which are numbers or else texts."""
    if all(isinstance(value, float) for value, _ in pairs):
        x = Axis.over([value for value, _ in pairs])
        edge = (x.high - x.low) / 20
        x = replace(x, low=x.low - edge, high=x.high + edge)
        ticks = x.ticks(number)
    else:
        places = {name: n for n, name in enumerate(dict.fromkeys(str(v) for v, _ in pairs))}
        pairs = [(places[str(value)], score) for value, score in pairs]
        room, x = max(3, LONGEST_LABELS // len(places)), Axis(-0.5, len(places) - 0.5)
        names = [name if len(name) <= room else f"…{name[1 - room :]}" for name in places]
        shown = list(places.values())[:: len(places) // 14 + 1]
        ticks = leather.Axis(shown, lambda place, *_: names[place])
    y = Axis.over([score for _, score in pairs])
    chart = _chart(x, ticks, y, label)
    for kind, chosen in ("main", pairs), ("mark", [pair for pair in pairs if pair[1] == best]):
        if rows := [(x.place(value), y.place(score)) for value, score in chosen]:
            dots = _Bare(leather.Dots(COLOURS[kind], 4), f"dots {kind}")
            chart.add_series(leather.Series(rows), dots)
    return _svg(chart)


def _chart(x: Axis, ticks: leather.Axis, y: Axis, label: Callable[[float], str]) -> leather.Chart:
    chart = leather.Chart()
    chart.set_x_scale(_Tight(x))
    chart.set_y_scale(_Tight(y) if y.is_log else leather.Linear(y.low, y.high))
    chart.set_x_axis(ticks)
    chart.set_y_axis(y.ticks(label))
    return chart


def _svg(chart: leather.Chart) -> Markup:
    root = ElementTree.Element("svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", width=str(WIDTH))
    root.append(chart.to_svg_group(WIDTH, HEIGHT))
    for element in root.iter():  # leather writes 28 digits.
        for key in element.attrib.keys() & {"d", "cx", "cy", "x", "y", "x1", "x2", "y1", "y2"}:
            element.set(key, re.sub(r"(\.\d)\d+(?![\dEe])", r"\1", element.attrib[key]))
    return Markup(ElementTree.tostring(root, "unicode"))


def _values(lines: Iterable[Line]) -> list[float]:
    return [value for line in lines for _, value in line.points if math.isfinite(value)]


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    if len(points) <= 2 * BUCKETS:
        return points
    size, kept = -(-len(points) // BUCKETS), []
    for start in range(0, len(points), size):
        if finite := [each for each in points[start : start + size] if math.isfinite(each[1])]:
            kept += sorted({choose(finite, key=lambda each: each[1]) for choose in (min, max)})
    return kept


def _step_label(step: float) -> str:
    if step >= 10_000:
        return f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1e3:g}k"
    return f"{step:.0f}" if step.is_integer() else ""
