"""The report's drawings, as SVG. No user's text goes into them: the page names the runs."""

import io
import math
from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from padless.report.runs import Picture

INK, MUTED, RULE = "#1c2430", "#66707f", "#e2e6ec"
RUN_COLOURS = [
    "#2a6fdb",
    "#e8710a",
    "#12a078",
    "#c43d8b",
    "#7a56d1",
    "#b08d00",
    "#22a3c4",
    "#d43a35",
    "#5b6675",
]
# Runs that differ only in layout have equal curves, and dashes let the lower ones show.
RUN_DASHES = [(), (5, 2), (1.5, 1.5), (7, 2, 1.5, 2)]
KIND_COLOURS = {"prompt": "#8db8f0", "response": "#1f55b5", "shared": "#27b388", "pad": "#f2a79b"}
MOST_POINTS = 400

STYLE = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
}

PANEL_WIDTH, PANEL_HEIGHT, GUTTER, MARGIN, HEADING, TALLEST_ROW = 230, 320, 26, 16, 62, 12


def run_style(number: int) -> tuple[str, tuple[float, ...]]:
    return RUN_COLOURS[number % len(RUN_COLOURS)], RUN_DASHES[number % len(RUN_DASHES)]


def curves(name: str, series: list[dict[int, float]], from_zero: bool = False, percent: bool = False) -> str:
    """One line a run, by step. Line `n` has the id `run-<n>-<name>`, for the page to highlight."""
    with matplotlib.style.context(["default", STYLE | {"svg.hashsalt": name}]):
        figure = Figure(figsize=(5.4, 2.9), layout="constrained")
        axes = figure.subplots()
        for number, points in enumerate(series):
            colour, dashes = run_style(number)
            axes.plot(
                *_thinned(points),
                color=colour,
                linestyle=(0, dashes) if dashes else "-",
                linewidth=1.6,
                marker="o" if len(points) <= 12 else "",
                markersize=3.5,
                gid=f"run-{number}-{name}",
            )
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        if from_zero:
            top = max((value for points in series for value in points.values()), default=0) or 1
            axes.set_ylim(-0.03 * top, 1.08 * top)
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _thinned(points: dict[int, float]) -> tuple[list[int], list[float]]:
    """A long run is drawn as means over neighbouring steps."""
    steps = sorted(points)
    size = max(1, math.ceil(len(steps) / MOST_POINTS))
    spans = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [span[-1] for span in spans], [sum(points[step] for step in span) / len(span) for span in spans]


def layout_picture(picture: Picture) -> str:
    """One step in each layout, side by side. A position has the same area in every panel."""
    dense_rows = [
        row for name in ("global", "per_microbatch") for rows in picture.get(name, []) for row in rows
    ]
    counts = {name: _count_kinds(microbatches) for name, microbatches in picture.items()}
    largest = max((kinds.total() for kinds in counts.values()), default=0)
    wrap = max((sum(count for _, count in row) for row in dense_rows), default=math.isqrt(largest)) or 1
    wrapped = {
        name: [[line for row in rows for line in _wrap(row, wrap)] for rows in microbatches]
        for name, microbatches in picture.items()
    }
    # Half a line parts two microbatches.
    lines = max(
        (sum(len(each) + 0.5 for each in microbatches) for microbatches in wrapped.values()), default=0
    )
    line_height = min(TALLEST_ROW, PANEL_HEIGHT / (lines or 1))

    parts = []
    for number, (name, microbatches) in enumerate(wrapped.items()):
        positions, pads = counts[name].total(), counts[name]["pad"]
        parts += [
            f'<g transform="translate({MARGIN + number * (PANEL_WIDTH + GUTTER)} {MARGIN})">',
            f'<text y="13" font-size="15" font-weight="600" fill="{INK}">{escape(name)}</text>',
            f'<text y="32">{positions:,} positions, {pads / (positions or 1):.0%} padding</text>',
            f'<rect y="40" width="{PANEL_WIDTH}" height="4" fill="{RULE}"/>',
            f'<rect y="40" width="{PANEL_WIDTH * positions / (largest or 1):.1f}" height="4" fill="{INK}"/>',
            *_paths(microbatches, PANEL_WIDTH / wrap, line_height),
            "</g>",
        ]
    key_top = round(MARGIN + HEADING + lines * line_height + 10)
    for number, (kind, colour) in enumerate(KIND_COLOURS.items()):
        left = MARGIN + number * 96
        parts += [
            f'<rect x="{left}" y="{key_top}" width="12" height="12" rx="2" fill="{colour}"/>',
            f'<text x="{left + 18}" y="{key_top + 11}">{kind}</text>',
        ]
    width = 2 * MARGIN + max(len(picture), 2) * (PANEL_WIDTH + GUTTER) - GUTTER
    height = key_top + 12 + MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" '
        f'role="img" aria-label="The positions of one training step in each layout" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{MUTED}">\n'
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _count_kinds(microbatches: list[list[list[Any]]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for kind, count in (stretch for rows in microbatches for row in rows for stretch in row):
        counts[kind] += count
    return counts


def _wrap(row: list[Any], width: int) -> Iterator[list[Any]]:
    line: list[Any] = []
    room = width
    for kind, count in row:
        while count > 0:
            taken = min(count, room)
            line.append((kind, taken))
            count, room = count - taken, room - taken
            if not room:
                yield line
                line, room = [], width
    if line:
        yield line


def _paths(microbatches: list[list[list[Any]]], position_width: float, line_height: float) -> list[str]:
    """One path a kind, which keeps a step of thousands of sequences small."""
    outlines: dict[str, list[str]] = {kind: [] for kind in KIND_COLOURS}
    height = line_height * (0.88 if line_height >= 4 else 1)
    top = float(HEADING)
    for lines in microbatches:
        for line in lines:
            left = 0.0
            for kind, count in line:
                width = count * position_width
                outlines[kind].append(f"M{left:.2f} {top:.2f}h{width:.2f}v{height:.2f}h{-width:.2f}z")
                left += width
            top += line_height
        top += line_height / 2
    return [f'<path fill="{KIND_COLOURS[kind]}" d="{"".join(d)}"/>' for kind, d in outlines.items() if d]
