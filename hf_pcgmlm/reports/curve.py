"""A loss curve as a small SVG, so that a model card needs no plotting library."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.display import printable
from .summary import validation_name

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 320, 60, 610, 40, 270
_SERIES = {"loss": ("training", "#0072b2"), "eval_loss": ("validation", "#d55e00")}


def axis_ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    span = (high - low) or 1.0
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * k for k in (1, 2, 5, 10) if span / (power * k) <= 6)
    first = math.floor(low / step)
    return [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def loss_curve(history: Sequence[Mapping[str, Any]], by_file: Mapping[str, Any]) -> str:
    """`history` is Trainer's `log_history`. Each file gets a dashed line from its first loss to its last."""
    points = {key: [(e["step"], e[key]) for e in history if math.isfinite(e.get(key, math.nan))] for key in _SERIES}
    last = max([0, *(entry["step"] for entry in history)])
    files = {name: [(0, each["before"]["loss"]), (last, each["after"]["loss"])] for name, each in by_file.items()}
    everything = [point for series in (*points.values(), *files.values()) for point in series] or [(1, 0.0)]
    xs = axis_ticks(0, max(5, *(x for x, _ in everything)))
    ys = axis_ticks(min(y for _, y in everything), max(y for _, y in everything))

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = x / xs[-1], (y - ys[0]) / (ys[-1] - ys[0])
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(_BOTTOM - up * (_BOTTOM - _TOP), 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for y in ys:
        level = at(0, y)[1]
        parts.append(f'<path d="M{_LEFT} {level}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{level + 4}" text-anchor="end">{y:g}</text>')
    parts += [f'<text x="{at(x, 0)[0]}" y="{_BOTTOM + 20}" text-anchor="middle">{x:,.0f}</text>' for x in xs]
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 10}" text-anchor="middle">step</text>')
    parts.append(f'<text x="{_LEFT}" y="22">loss</text>')
    for place, (key, (label, colour)) in enumerate(_SERIES.items()):
        if spots := [at(*point) for point in points[key]]:
            line = " ".join(f"{x},{y}" for x, y in spots)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
            parts.append(f'<circle cx="{spots[-1][0]}" cy="{spots[-1][1]}" r="4" fill="{colour}"/>')
            parts.append(f'<text x="{_RIGHT - 160 + 85 * place}" y="22" fill="{colour}">{label}</text>')
    for name, ends in files.items():
        (x0, y0), (x1, y1) = (at(*point) for point in ends)
        parts.append(f'<path d="M{x0} {y0}L{x1} {y1}" stroke="#555" stroke-dasharray="5 4"/>')
        label = html.escape(printable(validation_name(name)))
        parts.append(f'<text x="{x1}" y="{y1 - 8}" text-anchor="end">{label}</text>')
    viewport = (
        f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    )
    return f'<svg {viewport} font-family="sans-serif" font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"
