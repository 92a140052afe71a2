"""A plan as one HTML page, or one SVG plot. Neither loads anything or runs any script."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jinja2

from radixkv.config.size import format_bytes
from radixkv.plan import report_text
from radixkv.plan.options import Option
from radixkv.plan.sizing import Plan
from radixkv.shadow import comparison

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 720, 70, 350
# From Okabe and Ito's palette, which survives colour blindness.
_COLOURS = {"gpu": "#009e73", "host-memory": "#0072b2", "nvme": "#d55e00", "nvme-unlimited-writes": "#d55e00"}

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


class _Dot(NamedTuple):
    x: float
    y: float
    tip: str


class _Series(NamedTuple):
    name: str
    colour: str
    dash: str
    points: list[_Dot]


class _Plot(NamedTuple):
    """What report_plot.svg.j2 draws. Ticks and levels are a coordinate and a label."""

    title: str
    subtitle: str
    frame: dict[str, int]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    series: list[_Series]
    recommended: _Dot


def svg(plan: Plan) -> str:
    return _templates.get_template("report_plot.svg.j2").render(plot=_hit_rate_plot(plan))


def html(plan: Plan, source: str) -> str:
    net = _plot(
        plan,
        "Simulated net saving a month",
        lambda option: option.net_per_month,
        report_text.money,
        {"today": 0},
    )
    return _templates.get_template("report.html.j2").render(
        plan=plan, source=source, text=report_text, comparison=comparison, plots=[_hit_rate_plot(plan), net]
    )


def _hit_rate_plot(plan: Plan) -> _Plot:
    levels = {"today": plan.today_hit_rate, "no eviction": plan.best_hit_rate}
    return _plot(
        plan,
        "Simulated hit rate",
        lambda option: option.hit_rate,
        lambda r: f"{round(r * 100, 1):g}%",
        levels,
    )


def _size_bytes(option: Option) -> int:
    return list(option.size_bytes.values())[-1]


def _ticks(values: list[float]) -> list[float]:
    """Round numbers that take in all the values, and zero."""
    low, high = min(0, *values), max(0.01, *values)
    magnitude = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude * 6 >= high - low)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _plot(
    plan: Plan,
    title: str,
    value: Callable[[Option], float],
    label: Callable[[float], str],
    levels: dict[str, float],
) -> _Plot:
    options = [plan.recommended, *(option for curve in plan.curves.values() for option in curve)]
    powers = [math.log2(_size_bytes(option)) for option in options]
    first, last = math.floor(min(powers)), math.ceil(max(powers))
    ticks = _ticks([*map(value, options), *levels.values()])

    def x(power: float) -> float:
        return round(_LEFT + (power - first) / (last - first) * (_RIGHT - _LEFT), 1)

    def y(amount: float) -> float:
        return round(_BOTTOM - (amount - ticks[0]) / (ticks[-1] - ticks[0]) * (_BOTTOM - _TOP), 1)

    def point(option: Option) -> _Dot:
        sizes = ", ".join(f"{name} {format_bytes(size)}" for name, size in option.size_bytes.items())
        return _Dot(x(math.log2(_size_bytes(option))), y(value(option)), f"{sizes}: {label(value(option))}")

    return _Plot(
        title=f"{title}, by size of the lowest tier",
        subtitle=f"{plan.requests:,} requests, "
        f"{format_bytes(plan.assumptions.bytes_per_token)} of KV a token, "
        f"{format_bytes(plan.assumptions.gpu_bytes)} GPU pool, "
        f"drive writes a day limited to {plan.assumptions.drive_writes_per_day:g}",
        frame={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        x_ticks=[(x(p), format_bytes(2**p)) for p in range(first, last + 1, (last - first) // 11 + 1)],
        y_ticks=[(y(tick), label(tick)) for tick in ticks],
        levels=[(y(amount), f"{name}, {label(amount)}") for name, amount in levels.items()],
        series=[
            _Series(
                name=report_text.CURVE_NAMES[name],
                colour=_COLOURS[name],
                dash="5 4" if name == "nvme-unlimited-writes" else "none",
                points=[point(option) for option in curve],
            )
            for name, curve in plan.curves.items()
            if curve
        ],
        recommended=point(plan.recommended),
    )
