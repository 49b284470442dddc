"""A run's colour shows one varied setting, and its dashes the others."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator

from padless.report.comparison import VariedSetting, compares_speed, group_runs

COLOURS = ["#2a6fdb", "#e8710a", "#12a078", "#c43d8b", "#7a56d1", "#b08d00", "#22a3c4", "#d43a35", "#5b6675"]
# For numbers: from cold to hot, with nothing too pale for a white page.
RAMP = LinearSegmentedColormap.from_list("ramp", ["#35b3d9", "#2a55d0", "#8a2bb8", "#dc2f55", "#f29a0c"])
DASHES = ["none", "7 4", "2 3", "10 3 2 3"]


@dataclass(frozen=True)
class RunStyle:
    colour: str
    dashes: str
    bold: bool


def run_styles(count: int, settings: list[VariedSetting], best: list[int]) -> list[RunStyle]:
    coloured = VariedSetting("run", [f"run {number}" for number in range(count)])
    if settings and settings[0].key != "recipe":  # different recipes' runs are no grid
        coloured = max(settings, key=_claim_to_colour)
    places, family = coloured.places, group_runs(settings, coloured)
    if coloured.is_numeric:
        colours = [to_hex(RAMP(place / max(places))) for place in places]
    else:
        colours = [COLOURS[place % len(COLOURS)] for place in places]

    if len(set(zip(colours, family))) == count > len(set(colours)) and max(family) < len(DASHES):
        dashes = family
    elif compares_speed(settings):  # their learning curves are equal, and dashes let the lower ones show
        dashes = list(range(count))
    else:
        dashes = [colours[:number].count(colour) for number, colour in enumerate(colours)]
    return [RunStyle(colours[n], DASHES[dashes[n] % len(DASHES)], n in best) for n in range(count)]


def _claim_to_colour(setting: VariedSetting) -> tuple[bool, bool, bool, int]:
    dashes_suffice = max(Counter(setting.places).values()) <= len(DASHES)
    return not setting.is_seed, dashes_suffice, setting.is_numeric, max(setting.places)


# MERGED: Line charts as SVG, with no user's text. Places are percentages, so text keeps its size at any width.

MOST_POINTS, MOST_DOTS, MOST_TICKS = 100, 15, 6
WIDE_RANGE = 30  # on a linear axis, a run this much higher would flatten the others
HUGE = 1e100  # a run may blow up to where a range is no longer a float


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    def place(self, value: float) -> float:
        """From 0 to 100. What is below a log axis is just off the chart."""
        if not self.log:
            return 100 * (value - self.low) / (self.high - self.low)
        return max(100 * math.log(value / self.low, self.high / self.low), -5) if value > 0 else -5


def format_number(value: float, percent: bool = False) -> str:
    if percent:
        return f"{100 * value:.4g}%"
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e3:.4g}k" if abs(value) < 1e6 else f"{value / 1e6:.4g}M"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
        digits, _, exponent = f"{value:.3e}".partition("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value + 0.0:.6g}"


def draw_curves(
    series: list[dict[int, float]], styles: list[RunStyle], *, percent: bool, from_zero: bool, may_log: bool
) -> str:
    """One line a run, by step. Run `n` has the class `run-<n>`, for the page to highlight."""
    lines = [_thinned(points) for points in series]
    values = [value for line in lines for value in line.values()]
    typical = min((m for line in lines if line and (m := statistics.median(line.values())) > 0), default=HUGE)
    if may_log and min(values) >= 0 and max(values) > WIDE_RANGE * typical:
        y = _log_axis(max(min(filter(None, values)), typical / WIDE_RANGE), max(values))
    else:
        y = _linear_axis([*values, 0] if from_zero else values, percent)
    x = _step_axis(max(step for line in lines for step in line))

    dotted = max(map(len, lines)) <= MOST_DOTS
    marks = []
    for run in sorted((run for run, line in enumerate(lines) if line), key=lambda run: styles[run].bold):
        style, points = styles[run], [(x.place(step), y.place(value)) for step, value in lines[run].items()]
        dots = [_dot(*point, style.colour, 2.5) for point in points] if dotted or len(points) == 1 else []
        line = _line(points, style.colour, style.dashes, 2.6 if style.bold else 1.5)
        marks.append(f'<g class="run run-{run}">{line}{"".join(dots)}</g>')
    return _chart(x, y, marks)


def draw_metric_by_setting(
    points: dict[int, tuple[float, float]],
    families: list[int],
    styles: list[RunStyle],
    *,
    percent: bool,
    may_log: bool,
) -> str:
    """A dot for each run, from its setting and its figure. A line joins those of one family."""
    x = _setting_axis(sorted({setting for setting, _ in points.values()}))
    figures = [_bounded(figure) for _, figure in points.values()]
    wide = may_log and 0 < WIDE_RANGE * min(figures) < max(figures)
    y = _log_axis(min(figures), max(figures)) if wide else _linear_axis(figures, percent)
    places = {run: (x.place(points[run][0]), y.place(figure)) for run, figure in zip(points, figures)}
    marks = []
    for family in sorted({families[run] for run in places}):
        runs = [run for run in places if families[run] == family]
        colours, dashes = {styles[run].colour for run in runs}, {styles[run].dashes for run in runs}
        colour = colours.pop() if len(colours) == 1 else "#9aa3b0"
        dash = dashes.pop() if len(dashes) == 1 else "none"
        marks.append(_line(sorted(places[run] for run in runs), colour, dash, 1.3))
    for run, place in places.items():
        ring = _dot(*place, "none", 9, ring=styles[run].colour) if styles[run].bold else ""
        marks.append(f'<g class="run run-{run}">{ring}{_dot(*place, styles[run].colour, 4.5)}</g>')
    return _chart(x, y, marks)


def _bounded(value: float) -> float:
    return max(-HUGE, min(value, HUGE))


def _thinned(points: dict[int, float]) -> dict[int, float]:
    """A long run is drawn as means over neighbouring steps."""
    steps = sorted(points)
    size = max(1, math.ceil(len(steps) / MOST_POINTS))
    spans = [steps[start : start + size] for start in range(0, len(steps), size)]
    return {span[-1]: _bounded(sum(points[step] for step in span) / len(span)) for span in spans}


def _linear_axis(values: list[float], percent: bool = False) -> Axis:
    low, high = min(values), max(values)
    margin = 0.07 * max(high - low, 1e-3 * abs(high)) or 1
    low, high = low - margin, high + margin
    ticks = MaxNLocator(nbins=5, steps=[1, 2, 5, 10], min_n_ticks=3).tick_values(low, high)
    ticks = [tick if abs(tick) > 1e-6 * margin else 0 for tick in ticks if low <= tick <= high]
    return Axis(low, high, {tick: format_number(tick, percent) for tick in ticks})


def _log_axis(low: float, high: float) -> Axis:
    low = max(low, high / HUGE)
    margin = (high / low) ** 0.06
    low, high = low / margin, min(high * margin, 10 * HUGE)
    powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    ticks = [10.0**power for power in powers[:: math.ceil(len(powers) / MOST_TICKS)]]
    if len(ticks) < 3:
        ticks += [tick for tick in (0.3 * ticks[0], *(3 * tick for tick in ticks)) if low <= tick <= high]
    return Axis(low, high, {tick: format_number(tick) for tick in ticks}, log=True)


def _step_axis(last: int) -> Axis:
    last = max(last, 1)
    ticks = MaxNLocator(nbins=MOST_TICKS, steps=[1, 2, 5, 10], integer=True).tick_values(0, last)
    return Axis(-0.02 * last, 1.02 * last, {tick: format_number(tick) for tick in ticks if 0 <= tick <= last})


def _setting_axis(values: list[float]) -> Axis:
    """Marked at the values that were tried, as far as their labels fit."""
    low, high = values[0], values[-1]
    if log := low > 0 and high >= 4 * low:
        low, high = low / (high / low) ** 0.07, high * (high / low) ** 0.07
    else:
        low, high = low - 0.07 * (high - low), high + 0.07 * (high - low)
    axis = Axis(low, high, {}, log)
    for value in values:
        if all(axis.place(value) - axis.place(tick) > 13 for tick in axis.ticks):
            axis.ticks[value] = format_number(float(f"{value:.4g}"))
    return axis


def _line(points: list[tuple[float, float]], colour: str, dashes: str, width: float) -> str:
    places = " ".join(f"{x:.1f},{100 - y:.1f}" for x, y in points)
    return (
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{places}" '
        f'stroke="{colour}" stroke-dasharray="{dashes}" stroke-width="{width}"/></svg>'
    )


def _dot(x: float, y: float, colour: str, radius: float, ring: str = "none") -> str:
    circle = f'<circle cx="{x:.1f}%" cy="{100 - y:.1f}%" r="{radius}" fill="{colour}" stroke="{ring}"/>'
    return circle if y >= 0 else ""


def _chart(x: Axis, y: Axis, marks: list[str]) -> str:
    frame = ['<line class="axis" x2="100%" y1="100%" y2="100%"/>']
    for tick, text in y.ticks.items():
        top = f"{100 - y.place(tick):.1f}%"
        frame.append(f'<line x2="100%" y1="{top}" y2="{top}"/><text class="y" x="-6" y="{top}">{text}</text>')
    frame += [
        f'<text x="{x.place(tick):.1f}%" y="100%" dy="16">{text}</text>' for tick, text in x.ticks.items()
    ]
    if y.log:
        frame.append('<text class="y" x="100%" y="-4">log scale</text>')
    return f'<svg class="chart" role="img">{"".join(frame + marks)}</svg>'
