"""Count and time an update on an agent's calls, under padding=shared_prefix and under padding=packed.

    python benchmarks/agent_update.py [--groups N] [--rounds N]

The agent has a system prompt of 1,000 tokens and makes 12 calls: 3 in its main conversation, 3 by a
sub-agent, 2 more in the main conversation, 1 for a summary, and 3 that go on from the summary. A group has 8
episodes. As in a run, a call is joined to the sequence of the call before it if it extends that call.

The tokens are random. The times are those of one layer of the model, with the layouts taking turns. On a CPU
they are the process's CPU time, so set OMP_NUM_THREADS=1. `--rounds 0` only counts, and needs no model.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from alternate import Ratio
from harness import DEVICE, build_model_parser, print_table
from model_slice import build_one_layer_learner, time_update

from padless.batch import Batch, Episode, Turn, merge_turns
from padless.launch.process import prepare_process
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner

GROUP_SIZE, CALLS = 8, 12
SYSTEM, TASK, CALL, RESULT, SUMMARY = 1000, 100, 40, 100, 100  # tokens in each part of an episode


@dataclass(frozen=True)
class Agent:
    """An agent whose episodes are made of random tokens."""

    same_calls: int = 0  # how many of the first calls, and their results, a group's episodes have in common
    reasoning: int = 0  # tokens before each call, which differ between episodes and later calls do not see
    delegates_after: int = 3  # calls of the main conversation before the sub-agent. With 0, all 6 are joined
    sub_agent_prompt: int = 0  # tokens in the sub-agent's own system prompt. With 0 it has the main agent's

    def batch(self, groups: int) -> Batch:
        return Batch.of([self.episode(group, n) for n in range(GROUP_SIZE)] for group in range(groups))

    def episode(self, group: int, member: int) -> Episode:
        own = np.random.default_rng([1, group, member])
        in_group, in_batch = np.random.default_rng([2, group]), np.random.default_rng(0)
        turns: list[Turn] = []

        def draw(count: int, rng: np.random.Generator | None = None) -> list[int]:
            rng = rng or (in_group if len(turns) < self.same_calls else own)
            return rng.integers(0, 50_000, count).tolist()

        def call(history: list[int], times: int, length: int = CALL) -> list[int]:
            for _ in range(times):
                reply, result = draw(length), draw(RESULT)
                turns.append(Turn(np.array(history, np.int64), draw(self.reasoning, own) + reply))
                history = history + reply + result
            return history

        system, task = draw(SYSTEM, in_batch), draw(TASK, in_group)
        history = call(system + task, self.delegates_after)
        call((draw(self.sub_agent_prompt, in_batch) or system) + draw(TASK), 3)
        call(call(history, 5 - self.delegates_after), 1, SUMMARY)
        call(system + task + turns[-1].completion_ids[-SUMMARY:], 3)
        return Episode(merge_turns(turns), np.zeros(sum(len(reply) for _, reply in turns), np.float32))


AGENTS = {
    "Different calls": Agent(),
    "Different calls, with the sub-agent first": Agent(delegates_after=0),
    "Different calls, with the sub-agent first and on a 200-token prompt": Agent(
        delegates_after=0, sub_agent_prompt=200
    ),
    "The same first 6 calls": Agent(same_calls=6),
    "The same calls, but for the last": Agent(same_calls=CALLS - 1),
    "The same calls, each after 100 tokens of reasoning": Agent(same_calls=CALLS, reasoning=100),
}
PLANNERS = [
    *(Planner("shared_prefix", budget, hidden_size=576) for budget in (512, 2048)),
    *(Planner("shared_prefix", budget, sharing_costs=True) for budget in (4096, 16384, 32768)),
]


def count_tokens(groups: int) -> Iterator[list[str]]:
    """Yield a row for each agent, with each planner's tokens and work as multiples of the minimum."""
    for name, agent in AGENTS.items():
        batch = agent.batch(groups)
        counts = [PaddingStats.from_plan(planner.plan(batch)) for planner in PLANNERS]
        cells = (f"{count.computed / count.distinct:.2f} ({count.work_per_token:.2f})" for count in counts)
        yield [name, f"{counts[0].distinct:,}", f"{counts[0].real / counts[0].distinct:.1f}", *cells]


def time_layouts(model: str, groups: int, budget: int, rounds: int) -> Iterator[list[str]]:
    """Yield the seconds of an update under each layout, for the agents whose episodes differ."""
    learners = [
        build_one_layer_learner(model, Planner(layout, budget, sharing_costs=DEVICE == "cuda"))
        for layout in ("packed", "shared_prefix")
    ]
    for learner in learners:
        time_update(learner, Agent().batch(1).select([0]))  # to warm up
    for name, agent in list(AGENTS.items())[:3]:
        batch, seconds = agent.batch(groups), (list[float](), list[float]())
        for _ in range(rounds):
            for learner, times in zip(learners, seconds):
                started = time.process_time()
                elapsed = time_update(learner, batch)
                times.append(elapsed if DEVICE == "cuda" else time.process_time() - started)
        yield [name, *(f"{np.median(times):.2f}" for times in seconds), str(Ratio.from_seconds(*seconds))]


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--groups", type=int, default=4, help="the groups of 8 episodes in an update")
    parser.add_argument("--budget", type=int, default=2048, help="microbatch.max_tokens of the timed updates")
    parser.add_argument("--rounds", type=int, default=3, help="the timed updates of each agent and layout")
    arguments = parser.parse_args()
    prepare_process()
    print("Tokens computed forward and backward, divided by the distinct tokens (and the work ratio)")
    limits = [f"{'GPU' if planner.sharing_costs else 'CPU'}, {planner.max_tokens:,}" for planner in PLANNERS]
    print_table(["Agent", "Distinct tokens", "packed", *limits], count_tokens(arguments.groups))
    if arguments.rounds:
        rows = time_layouts(arguments.model, arguments.groups, arguments.budget, arguments.rounds)
        print_table(["Agent", "Seconds, packed", "Seconds, shared_prefix", "Speed-up"], rows)


if __name__ == "__main__":
    main()
