"""Draws hit ratio against write budget, a panel for each trace."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 380, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 360, 35, 205
_COLOURS = ("#777", "#0b69c7")


class Curve(NamedTuple):
    name: str
    ratios: list[float]  # one for each budget


def draw(budgets: Sequence[float], panels: dict[str, list[Curve]]) -> str:
    size = f'width="{_WIDTH * len(panels)}" height="{_HEIGHT}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    lines.append(f'<rect {size} fill="#fff"/>')
    for number, (title, curves) in enumerate(panels.items()):
        lines += [f'<g transform="translate({number * _WIDTH})">', *_panel(title, budgets, curves), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def _panel(title: str, budgets: Sequence[float], curves: list[Curve]) -> Iterator[str]:
    twentieths = [20 * ratio for curve in curves for ratio in curve.ratios]
    low, high = math.floor(min(twentieths)), math.floor(max(twentieths)) + 1
    xs = [_LEFT + (_RIGHT - _LEFT) * math.log(b / budgets[0], budgets[-1] / budgets[0]) for b in budgets]

    def y(ratio: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (20 * ratio - low) / (high - low)

    yield _text((_LEFT + _RIGHT) / 2, 20, f"Simulated hit ratio: {title}")
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "budget, in drive writes per day")
    for step in range(low, high + 1):
        yield f'<path d="M{_LEFT} {y(step / 20):.1f}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 8, y(step / 20) + 4, f"{step / 20:.2f}", "end")
    for x, budget in zip(xs, budgets, strict=True):
        yield _text(x, _BOTTOM + 17, f"{budget:g}")
    for number, (curve, colour) in enumerate(zip(curves, _COLOURS, strict=True)):
        points = " ".join(f"{x:.1f},{y(ratio):.1f}" for x, ratio in zip(xs, curve.ratios, strict=True))
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield _text(_RIGHT, _BOTTOM - 8 - 16 * number, curve.name, "end", colour)
