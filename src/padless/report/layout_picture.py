"""Draws how one training batch is arranged under each `padding` setting (each "layout").

Prompt, response, pad and shared-prefix tokens each have a colour. A run records this picture for its first
step in `run.json`, and the report draws it as SVG.
"""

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

# For each `padding` setting, its microbatches. Each is a list of rows, and each row a list of spans such as
# ["pad", 3].
LayoutPicture = dict[str, list[list[list[Any]]]]

KINDS = ("pad", "prompt", "response", "shared")
MAX_SEQUENCES = 64  # more would be too small to see

INK, MUTED, RULE = "#1c2430", "#66707f", "#e2e6ec"
KIND_COLOURS = {"prompt": "#8db8f0", "response": "#1f55b5", "shared": "#27b388", "pad": "#f2a79b"}
PANEL_WIDTH, PANEL_HEIGHT = 230, 320
GUTTER, MARGIN, HEADING_HEIGHT, MAX_LINE_HEIGHT = 26, 16, 62, 12


def build_layout_picture(batch: Batch, planner: Planner) -> LayoutPicture:
    """Return the data for a picture of the batch under each `padding` setting, on one rank.

    It records which tokens are prompt, response, padding or a shared prefix. A large batch is cut short.
    """
    if len(batch.sequences) > MAX_SEQUENCES:
        batch = batch.select(range(batch.seq_rows[MAX_SEQUENCES] or 1))
    plans = {name: replace(planner, layout=name, ranks=1).plan(batch) for name in LAYOUTS}
    return {
        name: [_describe_rows(p.microbatch) for p in plan.scoring_passes[0]] for name, plan in plans.items()
    }


def _describe_rows(microbatch: Microbatch) -> list[list[list[str | int]]]:
    """Return each row of the microbatch's `input_ids` as spans, such as `[["pad", 3], ["prompt", 9]]`."""
    positions_by_slice, shape = Layout(microbatch.layout).arrange(microbatch)
    kinds = np.full(shape[0] * shape[1], KINDS.index("pad"))
    for seq_slice, positions in zip(microbatch.slices, positions_by_slice):
        sequence = microbatch.batch.sequences[seq_slice.seq_id]
        token_kinds = np.full(len(sequence.tokens), KINDS.index("prompt"))
        token_kinds[sequence.response_positions] = KINDS.index("response")
        is_taken = kinds[positions] != KINDS.index("pad")
        kinds[positions] = np.where(
            is_taken, KINDS.index("shared"), token_kinds[seq_slice.start : seq_slice.stop]
        )
    return [[[KINDS[kind], len(list(span))] for kind, span in groupby(row)] for row in kinds.reshape(shape)]


def draw_layout_picture(picture: LayoutPicture) -> str:
    """Return an SVG with a panel for each `padding` setting. A token has the same area in every panel."""
    # Rows are wrapped at the length of the longest padded row, since a packed row is far longer.
    padded = [*picture.get("global", []), *picture.get("per_microbatch", [])]
    row_lengths = [sum(count for _, count in row) for rows in padded for row in rows]
    counts = {name: _count_kinds(microbatches) for name, microbatches in picture.items()}
    largest = max((kinds.total() for kinds in counts.values()), default=0)
    line_length = max(row_lengths, default=math.isqrt(largest)) or 1
    wrapped = {
        name: [[line for row in rows for line in _wrap_row(row, line_length)] for rows in microbatches]
        for name, microbatches in picture.items()
    }
    # A gap of half a line separates two microbatches.
    lines = max((sum(len(rows) + 0.5 for rows in panel) for panel in wrapped.values()), default=0)
    line_height = min(MAX_LINE_HEIGHT, PANEL_HEIGHT / (lines or 1))

    elements = []
    for index, (name, microbatches) in enumerate(wrapped.items()):
        positions, pads = counts[name].total(), counts[name]["pad"]
        elements += [
            f'<g transform="translate({MARGIN + index * (PANEL_WIDTH + GUTTER)} {MARGIN})">',
            f'<text y="13" font-size="15" font-weight="600" fill="{INK}">{escape(name)}</text>',
            f'<text y="32">{positions:,} positions, {pads / (positions or 1):.0%} padding</text>',
            f'<rect y="40" width="{PANEL_WIDTH}" height="4" fill="{RULE}"/>',
            f'<rect y="40" width="{PANEL_WIDTH * positions / (largest or 1):.1f}" height="4" fill="{INK}"/>',
            *_draw_paths(microbatches, PANEL_WIDTH / line_length, line_height),
            "</g>",
        ]
    legend_top = round(MARGIN + HEADING_HEIGHT + lines * line_height + 10)
    for index, (kind, colour) in enumerate(KIND_COLOURS.items()):
        left = MARGIN + index * 96
        elements += [
            f'<rect x="{left}" y="{legend_top}" width="12" height="12" rx="2" fill="{colour}"/>',
            f'<text x="{left + 18}" y="{legend_top + 11}">{kind}</text>',
        ]
    width = 2 * MARGIN + max(len(picture), 2) * (PANEL_WIDTH + GUTTER) - GUTTER
    height = legend_top + 12 + MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" '
        f'role="img" aria-label="The positions of one training step in each layout" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{MUTED}">\n'
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>\n' + "\n".join(elements) + "\n</svg>\n"
    )


def _count_kinds(microbatches: list[list[list[Any]]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for kind, count in (span for rows in microbatches for row in rows for span in row):
        counts[kind] += count
    return counts


def _wrap_row(row: list[Any], width: int) -> Iterator[list[Any]]:
    """Split a row of (kind, length) spans into lines of at most `width` tokens."""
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


def _draw_paths(microbatches: list[list[list[Any]]], position_width: float, line_height: float) -> list[str]:
    """Return one SVG path for each kind of token: prompt, response, shared prefix or padding.

    That makes a far smaller file than a rectangle for each span of tokens.
    """
    outlines: dict[str, list[str]] = {kind: [] for kind in KIND_COLOURS}
    height = line_height * (0.88 if line_height >= 4 else 1)
    top = float(HEADING_HEIGHT)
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
