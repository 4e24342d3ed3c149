"""The report's charts as inline SVG, drawn by leather. style.css gives them their colours, light or dark."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple
from xml.etree import ElementTree

import leather
from markupsafe import Markup

Point = Sequence[float]

_WIDTH, _HEIGHT = 420, 260
_MOST_POINTS, _MOST_DOTTED = 200, 24


class Series(NamedTuple):
    """One line of a chart."""

    points: Sequence[Point]
    colour: int = 0
    dashed: bool = False


class _Scale(leather.Scale):
    """An axis with its ticks. leather's own is slow, and fails on the huge values of a run that diverged."""

    def __init__(self, values: Sequence[float]) -> None:
        low, high = min(values), max(values)
        pad = max(0.04 * (high - low), 1e-3 * abs(high)) or 1.0  # a flat curve should not show its rounding
        self._low, self._high = low - pad, high + pad

    def contains(self, value: float) -> bool:
        return self._low <= value <= self._high

    def project(self, value: float, start: float, end: float) -> float:
        return round(start + (value - self._low) / (self._high - self._low) * (end - start), 1)

    def ticks(self) -> list[float]:
        span = self._high - self._low
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
        return [n * step for n in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]


def line_chart(title: str, every: Sequence[Series], x_label: str = "step") -> Markup | None:
    """Draw the series as an SVG line chart, or return None if they have no points."""
    layers = []
    for points, colour, dashed in (series for series in every if series.points):
        points, paint = _thinned(points), f"var(--c{colour})"
        layers.append((points, leather.Line(paint, stroke_dasharray="5 3" if dashed else None)))
        if len(points) == 1 or (not dashed and len(points) <= _MOST_DOTTED):
            layers.append((points, leather.Dots(paint)))
    return _figure(title, x_label, layers) if layers else None


def histogram(title: str, x_label: str, counts: Sequence[float], edges: Sequence[float]) -> Markup:
    """Draw an SVG histogram. Each bar is a thick line, because leather's columns need named categories."""
    middles = [(low + high) / 2 for low, high in pairwise(edges)]
    bars = [([(x, 0), (x, count)], leather.Line(_by_sign(x), 9)) for x, count in zip(middles, counts, strict=True)]
    return _figure(title, x_label, bars)


def scatter(title: str, x_label: str, points: Sequence[Point]) -> Markup:
    """Draw an SVG scatter plot, with each point coloured by the sign of its y."""
    return _figure(title, x_label, [(points, leather.Dots(lambda point: _by_sign(point.y)))])


def _figure(title: str, x_label: str, layers: Sequence[tuple[Sequence[Point], Any]]) -> Markup:
    chart = leather.Chart()
    for points, shape in layers:
        shape.legend_to_svg = lambda *_: []  # the page has one key for all charts
        chart.add_series(leather.Series(points), shape)
    xs, ys = zip(*(point for points, _ in layers for point in points), strict=True)
    chart.set_x_scale(_Scale([0, *xs]))
    chart.set_y_scale(_Scale(ys))
    chart.add_x_axis(name=x_label, tick_formatter=_label)
    chart.add_y_axis(tick_formatter=_label)
    drawing = Markup(ElementTree.tostring(chart.to_svg_group(_WIDTH, _HEIGHT), "unicode"))
    svg = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>').format(_WIDTH, _HEIGHT, title, drawing)
    return Markup("<figure><figcaption>{}</figcaption>{}</figure>").format(title, svg)


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Average neighbouring points, so that a long run's curve stays legible and its file small."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _by_sign(value: float) -> str:
    return "var(--down)" if value < 0 else "var(--up)"


def _label(value: Any, *_: object) -> str:
    return f"{float(value):g}"
