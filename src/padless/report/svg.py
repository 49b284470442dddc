"""Draws the report's line charts as SVG, and picks each run's colour and dashes.

The charts are drawn here and not by a plotting library so that the page stays small, needs no script, and
can highlight a run with CSS. Coordinates are percentages, so text keeps its size at any width. No text from
users goes into a chart, so nothing here needs escaping.
"""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator

from padless.report.comparison import VariedSetting, compares_speed, group_runs

COLOURS = ["#2a6fdb", "#e8710a", "#12a078", "#c43d8b", "#7a56d1", "#b08d00", "#22a3c4", "#d43a35", "#5b6675"]
# The line colours for a numeric setting, from blue (low) to orange (high). None is too pale for a white page.
RAMP = LinearSegmentedColormap.from_list("ramp", ["#35b3d9", "#2a55d0", "#8a2bb8", "#dc2f55", "#f29a0c"])
DASHES = ["none", "7 4", "2 3", "10 3 2 3"]

MAX_POINTS = 100  # in a curve; a longer one is averaged
MAX_DOTS = 15  # a curve with more points is drawn without dots
MAX_TICKS = 6
LOG_SCALE_RATIO = 30  # on a linear axis, a value this many times the others would flatten their curves
MAX_MAGNITUDE = 1e100  # values are clamped to this, or the axis of a diverged run could overflow


@dataclass(frozen=True)
class RunStyle:
    """How one run's lines look in every chart."""

    colour: str
    dashes: str  # an SVG `stroke-dasharray`
    bold: bool


def run_styles(num_runs: int, settings: list[VariedSetting], best: list[int]) -> list[RunStyle]:
    """Return each run's line colour and dash pattern.

    The colour encodes one of the settings in which the runs differ, and the dashes encode the others.
    """
    if settings and settings[0].key != "recipe":
        coloured = max(settings, key=_colour_priority)
    else:  # the runs do not form a grid, so each gets its own colour
        coloured = VariedSetting("run", [f"run {run}" for run in range(num_runs)])
    indices, groups = coloured.indices, group_runs(settings, coloured)
    if coloured.is_numeric:
        colours = [to_hex(RAMP(index / max(indices))) for index in indices]
    else:
        colours = [COLOURS[index % len(COLOURS)] for index in indices]

    groups_tell_runs_apart = len(set(zip(colours, groups))) == num_runs > len(set(colours))
    if groups_tell_runs_apart and max(groups) < len(DASHES):
        dashes = groups
    elif compares_speed(settings):  # the learning curves coincide, and dashes let the lower ones show through
        dashes = list(range(num_runs))
    else:
        dashes = [colours[:run].count(colour) for run, colour in enumerate(colours)]
    return [RunStyle(colours[run], DASHES[dashes[run] % len(DASHES)], run in best) for run in range(num_runs)]


def _colour_priority(setting: VariedSetting) -> tuple[bool, bool, bool, int]:
    """Return a sort key for choosing which setting to encode by line colour. The highest is chosen."""
    dashes_suffice = max(Counter(setting.indices).values()) <= len(DASHES)
    return not setting.is_seed, dashes_suffice, setting.is_numeric, max(setting.indices)


@dataclass(frozen=True)
class Axis:
    """The range of a chart's axis, and its tick labels by value."""

    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    def position(self, value: float) -> float:
        """Return a value's position along the axis, as a percentage of its length.

        On a log axis, a value that is far too small or not positive is placed just outside the chart.
        """
        if not self.log:
            return 100 * (value - self.low) / (self.high - self.low)
        return max(100 * math.log(value / self.low, self.high / self.low), -5) if value > 0 else -5


def format_number(value: float, percent: bool = False) -> str:
    """Format a number compactly, as in `12.5%`, `40k` or `3e-5`."""
    if percent:
        return f"{100 * value:.4g}%"
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e3:.4g}k" if abs(value) < 1e6 else f"{value / 1e6:.4g}M"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
        digits, _, exponent = f"{value:.3e}".partition("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value + 0.0:.6g}"  # the addition turns -0.0 into 0.0


def draw_curves(
    series: list[dict[int, float]], styles: list[RunStyle], *, percent: bool, from_zero: bool, allow_log: bool
) -> str:
    """Draw a metric against the step, with a line for each run. Run `n` has the CSS class `run-<n>`."""
    curves = [_downsample(points) for points in series]
    values = [value for curve in curves for value in curve.values()]
    medians = [statistics.median(curve.values()) for curve in curves if curve]
    typical = min((median for median in medians if median > 0), default=MAX_MAGNITUDE)
    if allow_log and min(values) >= 0 and max(values) > LOG_SCALE_RATIO * typical:
        y_axis = _log_axis(max(min(filter(None, values)), typical / LOG_SCALE_RATIO), max(values))
    else:
        y_axis = _linear_axis([*values, 0] if from_zero else values, percent)
    x_axis = _step_axis(max(step for curve in curves for step in curve))

    show_dots = max(map(len, curves)) <= MAX_DOTS
    runs = [run for run, curve in enumerate(curves) if curve]
    marks = []
    for run in sorted(runs, key=lambda run: styles[run].bold):  # the best run is drawn last, on top
        style = styles[run]
        points = [(x_axis.position(step), y_axis.position(value)) for step, value in curves[run].items()]
        dots = [_dot(*point, style.colour, 2.5) for point in points] if show_dots or len(points) == 1 else []
        line = _polyline(points, style.colour, style.dashes, 2.6 if style.bold else 1.5)
        marks.append(f'<g class="run run-{run}">{line}{"".join(dots)}</g>')
    return _frame(x_axis, y_axis, marks)


def draw_metric_by_setting(
    points: dict[int, tuple[float, float]],
    groups: list[int],
    styles: list[RunStyle],
    *,
    percent: bool,
    allow_log: bool,
) -> str:
    """Draw a dot for each run at its (setting, metric) point, and a line through the runs of each group."""
    x_axis = _setting_axis(sorted({setting for setting, _ in points.values()}))
    values = [_clamp(value) for _, value in points.values()]
    if allow_log and 0 < LOG_SCALE_RATIO * min(values) < max(values):
        y_axis = _log_axis(min(values), max(values))
    else:
        y_axis = _linear_axis(values, percent)
    positions = {
        run: (x_axis.position(points[run][0]), y_axis.position(value)) for run, value in zip(points, values)
    }

    marks = []
    for group in sorted({groups[run] for run in positions}):
        runs = [run for run in positions if groups[run] == group]
        colours, dashes = {styles[run].colour for run in runs}, {styles[run].dashes for run in runs}
        colour = colours.pop() if len(colours) == 1 else "#9aa3b0"
        dash = dashes.pop() if len(dashes) == 1 else "none"
        marks.append(_polyline(sorted(positions[run] for run in runs), colour, dash, 1.3))
    for run, position in positions.items():
        ring = _dot(*position, "none", 9, ring=styles[run].colour) if styles[run].bold else ""
        marks.append(f'<g class="run run-{run}">{ring}{_dot(*position, styles[run].colour, 4.5)}</g>')
    return _frame(x_axis, y_axis, marks)


def _clamp(value: float) -> float:
    return max(-MAX_MAGNITUDE, min(value, MAX_MAGNITUDE))


def _downsample(points: dict[int, float]) -> dict[int, float]:
    """Reduce a curve to at most `MAX_POINTS` points, each the mean of some consecutive steps."""
    steps = sorted(points)
    size = max(1, math.ceil(len(steps) / MAX_POINTS))
    spans = [steps[start : start + size] for start in range(0, len(steps), size)]
    return {span[-1]: _clamp(sum(points[step] for step in span) / len(span)) for span in spans}


def _linear_axis(values: list[float], percent: bool = False) -> Axis:
    low, high = min(values), max(values)
    margin = 0.07 * max(high - low, 1e-3 * abs(high)) or 1
    low, high = low - margin, high + margin
    ticks = MaxNLocator(nbins=5, steps=[1, 2, 5, 10], min_n_ticks=3).tick_values(low, high)
    ticks = [tick if abs(tick) > 1e-6 * margin else 0 for tick in ticks if low <= tick <= high]
    return Axis(low, high, {tick: format_number(tick, percent) for tick in ticks})


def _log_axis(low: float, high: float) -> Axis:
    low = max(low, high / MAX_MAGNITUDE)
    margin = (high / low) ** 0.06
    low, high = low / margin, min(high * margin, 10 * MAX_MAGNITUDE)
    powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    ticks = [10.0**power for power in powers[:: math.ceil(len(powers) / MAX_TICKS)]]
    if len(ticks) < 3:
        ticks += [tick for tick in (0.3 * ticks[0], *(3 * tick for tick in ticks)) if low <= tick <= high]
    return Axis(low, high, {tick: format_number(tick) for tick in ticks}, log=True)


def _step_axis(last_step: int) -> Axis:
    last_step = max(last_step, 1)
    ticks = MaxNLocator(nbins=MAX_TICKS, steps=[1, 2, 5, 10], integer=True).tick_values(0, last_step)
    labels = {tick: format_number(tick) for tick in ticks if 0 <= tick <= last_step}
    return Axis(-0.02 * last_step, 1.02 * last_step, labels)


def _setting_axis(values: list[float]) -> Axis:
    """Return an axis for a setting's sorted values, with a tick at each value whose label fits."""
    low, high = values[0], values[-1]
    log = low > 0 and high >= 4 * low
    if log:
        low, high = low / (high / low) ** 0.07, high * (high / low) ** 0.07
    else:
        low, high = low - 0.07 * (high - low), high + 0.07 * (high - low)
    axis = Axis(low, high, {}, log)
    for value in values:
        if all(axis.position(value) - axis.position(tick) > 13 for tick in axis.ticks):
            axis.ticks[value] = format_number(float(f"{value:.4g}"))
    return axis


def _polyline(points: list[tuple[float, float]], colour: str, dashes: str, width: float) -> str:
    coordinates = " ".join(f"{x:.1f},{100 - y:.1f}" for x, y in points)
    return (
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{coordinates}" '
        f'stroke="{colour}" stroke-dasharray="{dashes}" stroke-width="{width}"/></svg>'
    )


def _dot(x: float, y: float, colour: str, radius: float, ring: str = "none") -> str:
    if y < 0:  # below a log axis
        return ""
    return f'<circle cx="{x:.1f}%" cy="{100 - y:.1f}%" r="{radius}" fill="{colour}" stroke="{ring}"/>'


def _frame(x_axis: Axis, y_axis: Axis, marks: list[str]) -> str:
    """Return a whole chart: grid lines and tick labels, with the marks on top."""
    frame = ['<line class="axis" x2="100%" y1="100%" y2="100%"/>']
    for tick, text in y_axis.ticks.items():
        top = f"{100 - y_axis.position(tick):.1f}%"
        frame.append(f'<line x2="100%" y1="{top}" y2="{top}"/><text class="y" x="-6" y="{top}">{text}</text>')
    for tick, text in x_axis.ticks.items():
        frame.append(f'<text x="{x_axis.position(tick):.1f}%" y="100%" dy="16">{text}</text>')
    if y_axis.log:
        frame.append('<text class="y" x="100%" y="-4">log scale</text>')
    return f'<svg class="chart" role="img">{"".join(frame + marks)}</svg>'
