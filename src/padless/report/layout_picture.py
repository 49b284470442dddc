"""One step in each layout, as runs of prompt, response, shared and pad positions."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from html import escape
from itertools import groupby
from typing import Any

import numpy as np

from padless.batch import Batch
from padless.layout.inputs import Layout
from padless.layout.microbatch import LAYOUTS, Microbatch
from padless.layout.plan import Planner
from padless.report.runs import LayoutPicture

KINDS = ("pad", "prompt", "response", "shared")
MOST_ROWS = 64  # more would be too small to see


def build_layout_picture(batch: Batch, planner: Planner) -> LayoutPicture:
    batch = batch.select(range(batch.seq_rows[MOST_ROWS] or 1)) if len(batch.sequences) > MOST_ROWS else batch
    plans = {name: replace(planner, layout=name, ranks=1).plan(batch) for name in LAYOUTS}
    return {name: [_microbatch(each.microbatch) for each in plan.scoring[0]] for name, plan in plans.items()}


def _microbatch(microbatch: Microbatch) -> list[list[list[str | int]]]:
    paths, shape = Layout(microbatch.layout).arrange(microbatch)
    kinds = np.zeros(shape[0] * shape[1], dtype=int)
    for part, path in zip(microbatch.slices, paths):
        sequence = microbatch.batch.sequences[part.seq_id]
        own = np.full(len(sequence.tokens), KINDS.index("prompt"))
        own[sequence.response_positions] = KINDS.index("response")
        kinds[path] = np.where(kinds[path], KINDS.index("shared"), own[part.start : part.stop])
    return [[[KINDS[kind], len(list(run))] for kind, run in groupby(row)] for row in kinds.reshape(shape)]


# MERGED: One step in each layout, as SVG.

INK, MUTED, RULE = "#1c2430", "#66707f", "#e2e6ec"
KIND_COLOURS = {"prompt": "#8db8f0", "response": "#1f55b5", "shared": "#27b388", "pad": "#f2a79b"}
PANEL_WIDTH, PANEL_HEIGHT, GUTTER, MARGIN, HEADING, TALLEST_ROW = 230, 320, 26, 16, 62, 12


def draw_layout_picture(picture: LayoutPicture) -> str:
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
