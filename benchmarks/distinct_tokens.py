"""How near the plan comes to computing each distinct token once. It counts, and needs no model or data.

python benchmarks/distinct_tokens.py [--ranks N]
"""

import argparse
from collections.abc import Iterator

import numpy as np
from harness import print_table

from padless.batch import Batch, Episode, Sequence, Turn, merge_turns
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner

BUDGETS = 512, 4096, 16384
GROUPS, GROUP_SIZE = 4, 8
TURNS = 10
SYSTEM, TASK, REASONING, CALL, RESULT = 3000, 100, 200, 40, 100  # an agent's tokens
rng = np.random.default_rng(0)


def draw(count: int) -> list[int]:
    return rng.integers(0, 50_000, count).tolist()


def documents(length: int, reply: int) -> Batch:
    prompts = [draw(length) for _ in range(GROUPS)]
    return Batch.of(
        [Sequence(np.array(prompt + draw(reply), np.int32), length) for _ in range(GROUP_SIZE)]
        for prompt in prompts
    )


def episode(history: list[int]) -> Episode:
    """The template drops a turn's reasoning from later prompts, so each turn is a sequence of its own."""
    turns = []
    for _ in range(TURNS):
        call = draw(CALL)
        turns.append(Turn(np.array(history, np.int32), draw(REASONING) + call))
        history = history + call + draw(RESULT)
    return Episode(merge_turns(turns), np.zeros(TURNS * (REASONING + CALL), np.float32))


def agents() -> Batch:
    system = draw(SYSTEM)
    tasks = [system + draw(TASK) for _ in range(GROUPS)]
    return Batch.of([episode(task) for _ in range(GROUP_SIZE)] for task in tasks)


def counts(ranks: int) -> Iterator[list[str]]:
    batches = {
        "4,000-token documents, 300-token replies": documents(4000, 300),
        "16,000-token documents, 500-token replies": documents(16000, 500),
        "Ten-turn agents": agents(),
    }
    for name, batch in batches.items():
        for budget in BUDGETS:
            padding = PaddingStats.from_plan(Planner("shared_prefix", budget, ranks=ranks).plan(batch))
            tokens = budget, padding.real, padding.distinct, padding.computed, padding.repeated
            yield [name, *(f"{count:,}" for count in tokens), f"{padding.work_per_token:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1)
    headings = ["Work", "Budget", "Real", "Distinct", "Computed", "Repeated", "Distance from the limit"]
    print_table(headings, counts(parser.parse_args().ranks))


if __name__ == "__main__":
    main()
