"""One step in each layout, as runs of prompt, response, shared and pad positions."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from padless.batch import Batch
from padless.layout.plan import LAYOUTS, Planner
from padless.layout.rows import Layout
from padless.report.runs import Picture

KINDS = ("pad", "prompt", "response", "shared")
MOST_ROWS = 64  # more would be too small to see


def picture(batch: Batch, planner: Planner) -> Picture:
    batch = batch.select(range(batch.row_of[MOST_ROWS] or 1)) if len(batch.sequences) > MOST_ROWS else batch
    plans = {name: replace(planner, layout=name, ranks=1).plan(batch) for name in LAYOUTS}
    return {
        name: [
            _microbatch(Layout(plan.layout_of(each)), batch.select_sequences(each))
            for each in plan.microbatches[0]
        ]
        for name, plan in plans.items()
    }


def _microbatch(layout: Layout, batch: Batch) -> list[list[list[str | int]]]:
    paths, shape, _ = layout.arrange(batch)
    kinds = np.zeros(shape[0] * shape[1], dtype=int)
    for sequence, path in zip(batch.sequences, paths):
        own = np.full(len(path), KINDS.index("prompt"))
        own[sequence.response_places] = KINDS.index("response")
        kinds[path] = np.where(kinds[path], KINDS.index("shared"), own)
    return [[[KINDS[kind], len(list(run))] for kind, run in groupby(row)] for row in kinds.reshape(shape)]
