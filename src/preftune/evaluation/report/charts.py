"""The geometry of the report's charts. chart.html draws it as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

Point = Sequence[float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 328, 8, 160  # in a view of 340 by 196
_MOST_POINTS, _MOST_DOTTED = 200, 24


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    colour: int = 0
    dashed: bool = False


@dataclass
class Chart:
    title: str
    x_label: str
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    whole_x: bool = True
    lines: list[tuple[Series, str]] = field(default_factory=list)
    dots: list[tuple[float, float, str]] = field(default_factory=list)  # x, y, class
    bars: list[tuple[float, float, float, float, str]] = field(default_factory=list)  # x, y, width, height, class

    def x(self, value: float) -> float:
        return _placed(value, self.x_range, _LEFT, _RIGHT)

    def y(self, value: float) -> float:
        return _placed(value, self.y_range, _BOTTOM, _TOP)

    def x_ticks(self) -> list[tuple[float, str]]:
        return [(self.x(tick), _label(tick)) for tick in _ticks(*self.x_range) if tick % 1 == 0 or not self.whole_x]

    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tick), _label(tick)) for tick in _ticks(*self.y_range)]


def line_chart(title: str, every: Sequence[Series]) -> Chart | None:
    drawn = [(series, _thinned(series.points)) for series in every if series.points]
    if not drawn:
        return None
    steps, values = zip(*(point for _, points in drawn for point in points), strict=True)
    chart = Chart(title, "step", (0, max(*steps, 1)), _padded(values))
    for series, points in drawn:
        placed = [(chart.x(step), chart.y(value)) for step, value in points]
        chart.lines.append((series, " ".join(f"{x},{y}" for x, y in placed)))
        if len(placed) == 1 or (not series.dashed and len(placed) <= _MOST_DOTTED):
            chart.dots += [(x, y, f"c{series.colour}") for x, y in placed]
    return chart


def histogram(title: str, x_label: str, counts: Sequence[float], edges: Sequence[float]) -> Chart:
    chart = Chart(title, x_label, (edges[0], edges[-1]), (0, 1.05 * max(counts)), whole_x=False)
    for count, low, high in zip(counts, edges, edges[1:], strict=False):
        width, height = round(chart.x(high) - chart.x(low) - 1, 1), round(_BOTTOM - chart.y(count), 1)
        chart.bars.append((chart.x(low), chart.y(count), width, height, _sign(low + high)))
    return chart


def scatter(title: str, x_label: str, points: Sequence[Point]) -> Chart:
    xs, ys = zip(*points, (0, 0), strict=True)
    chart = Chart(title, x_label, _padded(xs), _padded(ys))
    chart.dots = [(chart.x(x), chart.y(y), _sign(y)) for x, y in points]
    return chart


def _sign(value: float) -> str:
    return "down" if value < 0 else "up"


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Means of neighbours, so that a long run's curve is legible and its file small."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _padded(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values), max(values)
    pad = max(0.06 * (high - low), 1e-3 * abs(high)) or 1.0
    return low - pad, high + pad


def _placed(value: float, span: tuple[float, float], start: float, end: float) -> float:
    return round(start + (value - span[0]) / (span[1] - span[0]) * (end - start), 1)


def _ticks(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
    return [float(f"{n * step:.12g}") for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.4g}"
