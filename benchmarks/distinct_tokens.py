"""Count how close the microbatch planner comes to computing each distinct token only once.

    python benchmarks/distinct_tokens.py [--ranks N]

It needs no model and no data. Real tokens are the sum of the sequences' lengths, and distinct tokens count a
shared prefix once. Computed tokens run forward and backward, and repeated tokens run in an extra forward
pass. The work ratio is (computed + repeated / 3) / distinct, and its minimum is 1.
"""

from collections.abc import Iterator

import numpy as np
from harness import build_parser, print_table

from padless.batch import Batch, Episode, Sequence, Turn, merge_turns
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner

BUDGETS = 512, 4096, 16384
GROUPS, GROUP_SIZE = 4, 8
TURNS = 10
SYSTEM, TASK, REASONING, CALL, RESULT = 3000, 100, 200, 40, 100  # tokens in each part of an episode
rng = np.random.default_rng(0)


def random_tokens(count: int) -> list[int]:
    return rng.integers(0, 50_000, count).tolist()


def document_batch(prompt_length: int, reply_length: int) -> Batch:
    """Return groups of random replies, in which each group shares one long prompt."""
    prompts = [random_tokens(prompt_length) for _ in range(GROUPS)]
    return Batch.of(
        [
            Sequence(np.array(prompt + random_tokens(reply_length), np.int64), prompt_length)
            for _ in range(GROUP_SIZE)
        ]
        for prompt in prompts
    )


def agent_episode(history: list[int]) -> Episode:
    """Return a random episode of tool calls that starts from the tokens `history`.

    Each turn's reasoning is dropped from later prompts, as some chat templates do, so each turn becomes a
    separate sequence.
    """
    turns = []
    for _ in range(TURNS):
        call = random_tokens(CALL)
        turns.append(Turn(np.array(history, np.int64), random_tokens(REASONING) + call))
        history = history + call + random_tokens(RESULT)
    return Episode(merge_turns(turns), np.zeros(TURNS * (REASONING + CALL), np.float32))


def agent_batch() -> Batch:
    """Return groups of agent episodes that all share one system prompt."""
    system = random_tokens(SYSTEM)
    tasks = [system + random_tokens(TASK) for _ in range(GROUPS)]
    return Batch.of([agent_episode(task) for _ in range(GROUP_SIZE)] for task in tasks)


def count_tokens(ranks: int) -> Iterator[list[str]]:
    """Plan each workload at each token budget, and yield a table row for each plan."""
    batches = {
        "4,000-token documents, 300-token replies": document_batch(4000, 300),
        "16,000-token documents, 500-token replies": document_batch(16000, 500),
        "Ten-turn agents": agent_batch(),
    }
    for name, batch in batches.items():
        for budget in BUDGETS:
            padding = PaddingStats.from_plan(Planner("shared_prefix", budget, ranks=ranks).plan(batch))
            tokens = budget, padding.real, padding.distinct, padding.computed, padding.repeated
            yield [name, *(f"{count:,}" for count in tokens), f"{padding.work_per_token:.2f}"]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--ranks", type=int, default=1, help="the number of ranks to plan for")
    headings = ["Workload", "Token budget", "Real", "Distinct", "Computed", "Repeated", "Work ratio"]
    print_table(headings, count_tokens(parser.parse_args().ranks))


if __name__ == "__main__":
    main()
