"""One step in each layout, as runs of prompt, response, shared and pad positions."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from padless.batch import Batch
from padless.layout.microbatch import LAYOUTS, Microbatch
from padless.layout.plan import Planner
from padless.layout.rows import Layout
from padless.report.runs import Picture

KINDS = ("pad", "prompt", "response", "shared")
MOST_ROWS = 64  # more would be too small to see


def picture(batch: Batch, planner: Planner) -> Picture:
    batch = batch.select(range(batch.row_of[MOST_ROWS] or 1)) if len(batch.sequences) > MOST_ROWS else batch
    plans = {name: replace(planner, layout=name, ranks=1).plan(batch) for name in LAYOUTS}
    return {name: [_microbatch(each.microbatch) for each in plan.scoring[0]] for name, plan in plans.items()}


def _microbatch(microbatch: Microbatch) -> list[list[list[str | int]]]:
    paths, shape = Layout(microbatch.layout).arrange(microbatch)
    kinds = np.zeros(shape[0] * shape[1], dtype=int)
    for part, path in zip(microbatch.parts, paths):
        sequence = microbatch.batch.sequences[part.number]
        own = np.full(len(sequence.tokens), KINDS.index("prompt"))
        own[sequence.response_places] = KINDS.index("response")
        kinds[path] = np.where(kinds[path], KINDS.index("shared"), own[part.start : part.stop])
    return [[[KINDS[kind], len(list(run))] for kind, run in groupby(row)] for row in kinds.reshape(shape)]
