"""Measure the CPU time and memory that one rank spends outside the model, in a large multi-turn RL step.

    python benchmarks/host_work.py

The real recipe runs as rank 0 of 64, which also writes the samples. The model, the inference engine and the
environment are stubs that answer at once. Each collective copies, or unpickles, what the other 63 ranks
would have sent. `--model` supplies only the tokenizer.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from harness import build_model_parser, patch, print_table

from padless.batch import Episode, Example, Sequence
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig, ModelConfig, RolloutConfig
from padless.engines.interface import Request
from padless.envs.environments import EnvResult
from padless.kernels.prefix_cache import PrefixStore
from padless.launch.process import prepare_process
from padless.layout.inputs import Layout, ModelInputs
from padless.layout.plan import Plan, Planner
from padless.learner import Learner
from padless.logging.files import SAMPLES, RunFolder
from padless.logging.memory import peak_memory_gib
from padless.optim import Optimizer
from padless.rewards.combined import Score
from padless.rollout import Rollout
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator, pack_episodes
from padless.rollout.scoring import score_rollout
from padless.run import Step, load_recipe
from padless.run.job import Job, prepare_job
from padless.run.spec import RecipeSpec

RANKS, GROUP_SIZE, TURNS = 64, 8, 8
# Shares of an episode's tokens. Reply lengths vary by ±50%, so the planner has to balance the ranks.
SYSTEM, TASK, REPLIES, OBSERVATIONS = 0.15, 0.05, 0.6, 0.2
CASES = [  # recipe, episodes per step, tokens per episode
    ("grpo", 4096, 4000),
    ("ppo", 4096, 4000),
    ("grpo", 4096, 2000),
    ("grpo", 2048, 4000),
    ("grpo", 8192, 4000),
]
rng = np.random.default_rng(0)


class StubEnvironments:
    """Stands in for `Environments`, and is also the source of all random text.

    Its methods take lengths as shares of an episode's `tokens`.
    """

    gives_reward, has_get_reward = True, False

    def __init__(self, job: Job, tokens: int) -> None:
        self.chat, self.tokens = job.chat, tokens
        vocabulary = job.chat.tokenizer.get_vocab()
        self.word_ids = np.array(
            [index for text, index in vocabulary.items() if text[0] == "Ġ" and text[1:].isalpha()]
        )
        self.system, self.tasks = self.text(SYSTEM), dict[int, str]()

    def ids(self, share: float) -> list[int]:
        return rng.choice(self.word_ids, int(share * self.tokens)).tolist()

    def text(self, share: float) -> str:
        return self.chat.decode(self.ids(share))

    def reply(self) -> list[int]:
        return [*self.ids(REPLIES / TURNS * rng.uniform(0.5, 1.5)), min(self.chat.stop_ids)]

    def reset(self, _: Example, seed: int) -> tuple[int, Future[EnvResult]]:
        return 0, completed_result(opening=self.system + self.tasks.setdefault(seed, self.text(TASK)))

    def step(self, *_: object) -> Future[EnvResult]:
        return completed_result(messages=[{"role": "user", "content": self.text(OBSERVATIONS / TURNS)}])

    def finish(self, _: int) -> Future[EnvResult]:
        return completed_result(reward=rng.random())

    def reserve(self, *_: object) -> Future[EnvResult]:
        return completed_result()

    release = reserve  # there are no environment instances to close

    def random_group(self, system: list[int]) -> Iterator[Episode]:
        """Yield a group of finished episodes, as another rank would have generated them."""
        task = system + self.ids(TASK)
        for _ in range(GROUP_SIZE):
            tokens, replies = list(task), []
            for _ in range(TURNS):
                tokens += self.ids(OBSERVATIONS / TURNS)
                reply = self.reply()
                replies.append(range(len(tokens), len(tokens) + len(reply)))
                tokens += reply
            sequence = Sequence(np.array(tokens, np.int64), replies[0].start, replies=tuple(replies))
            yield Episode((sequence,), np.full(sequence.response_length, -1, np.float32))


class StubEngine:
    """Stands in for an inference engine, and completes each request at once with random words."""

    def __init__(self, envs: StubEnvironments) -> None:
        self.envs, self.finished = envs, list[Request]()

    def session(self, _: object) -> Any:
        return nullcontext()

    def add_request(self, request: Request) -> None:
        request.ids, request.ended = self.envs.reply(), True
        request.logprobs = [-1.0] * len(request.ids)
        self.finished.append(request)

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.finished)

    def step(self) -> list[Request]:
        finished, self.finished = self.finished, []
        return finished


def completed_result(**fields: Any) -> Future[EnvResult]:
    """Return a future that already holds an `EnvResult` with these fields."""
    future: Future[EnvResult] = Future()
    future.set_result(EnvResult(**fields))
    return future


class StubRanks:
    """Stands in for `Ranks` on rank 0, and makes up what the other ranks contribute to each collective."""

    rank, size, is_main, device = 0, RANKS, True, torch.device("cpu")

    def __init__(self, envs: StubEnvironments, groups: int) -> None:
        system = envs.ids(SYSTEM)
        episodes_by_rank = (
            [episode for _ in range(groups // RANKS) for episode in envs.random_group(system)]
            for _ in range(RANKS - 1)
        )
        # For each array of `pack_episodes`, the other ranks' versions of it.
        self.episode_arrays = list(zip(*map(pack_episodes, episodes_by_rank)))
        self.num_gathers = 0
        self.plan: Plan | None = None  # the latest, once a learner has made one

    def gather(self, value: Any) -> list[Any]:
        sent = pickle.dumps(value)
        return [pickle.loads(sent) for _ in range(RANKS)]

    gather_on_main = gather

    def gather_arrays(self, array: Any) -> list[Any]:
        """Return `array` and the other ranks' arrays. A step gathers episodes, then rewards, then scores."""
        self.num_gathers += 1
        if self.num_gathers <= len(self.episode_arrays):
            return [array, *map(np.copy, self.episode_arrays[self.num_gathers - 1])]
        if self.plan is None:  # the rewards
            return [array, *rng.random((RANKS - 1, len(array)))]
        sequences = self.plan.batch.sequences
        sizes = [
            sum(
                sequences[seq_id].response_length for pass_ in passes for seq_id in pass_.microbatch.loss_seqs
            )
            for passes in self.plan.scoring_passes
        ]
        return [array, *(np.full(size, -1, np.float32) for size in sizes[1:])]

    def wants_to_stop(self) -> bool:
        return False

    def stop_if_asked(self) -> None:
        pass


def build_stub_learner(ranks: Any) -> Learner:
    """Return a real `Learner` whose model computes nothing, so that only planning and layout take time."""
    weight = torch.zeros((), requires_grad=True)

    def model(inputs: ModelInputs, store: PrefixStore) -> torch.Tensor:
        store.update({span: {} for span in inputs.write_spans})
        return weight.expand(len(inputs.output_index)) - 1

    class RecordingPlanner(Planner):
        def plan(self, *arguments: Any) -> Plan:
            ranks.plan = super().plan(*arguments)
            return ranks.plan

    weights: Any = SimpleNamespace(
        ranks=ranks, module=model, loss_scale=1, release=lambda: None, before_backward=lambda is_last: None
    )
    optimizer = mock.Mock(spec=Optimizer, lr=0.0, has_stepped=False)
    optimizer.gradient_norm.return_value = 1.0
    planner = RecordingPlanner("shared_prefix", 16384, ranks=RANKS)
    learner = Learner(weights, planner, Layout("shared_prefix"), optimizer)
    # The additivity check reads the other ranks' outputs, which are not computed here.
    patch(learner, "_check_loss", lambda *_: True)
    return learner


class StubRewards:
    """Stands in for `Rewards`, and scores each episode with the reward from its environment."""

    sees_groups, weights = False, {"env": 1.0}

    def __call__(self, completions: list[Any], *_: object) -> list[Score]:
        return [Score(completion.reward, {"env": completion.reward}) for completion in completions]


def measure(recipe: str, episodes: int, tokens: int, model: str, folder: Path) -> dict[str, float]:
    """Run one step of a recipe, and return its tokens, its seconds and the GiB that it added to the peak."""
    script = load_recipe(recipe)
    groups = episodes // GROUP_SIZE
    rollout_cfg = RolloutConfig(GROUP_SIZE, max_new_tokens=tokens)
    data = DataConfig("env", size=groups, max_length=2 * tokens)
    cfg = script.schema(model=ModelConfig(model), data=data, rollout=rollout_cfg)
    cfg.train = replace(cfg.train, batch_size=groups)
    cfg.loss.beta = 0.04  # so that the recipe scores with a reference model
    job = prepare_job(cfg, RecipeSpec("prompts"))
    envs: Any = StubEnvironments(job, tokens)
    ranks: Any = StubRanks(envs, groups)
    env_spec = EnvSpec(envs, TranscriptFactory(job.chat, data, None, None, []), TURNS, 2 * tokens)
    run_folder = RunFolder(folder, resuming=False)
    rewards: Any = StubRewards()
    token_counts = []

    def reward(step: Step, rollout: Rollout) -> torch.Tensor:
        scored = score_rollout(rollout, rewards, ranks, 0, has_environment=True)
        step.log(scored.metrics)
        run_folder.append(SAMPLES, scored.samples_at(step.number))
        token_counts.append(sum(len(sequence.tokens) for sequence in rollout.batch.sequences))
        return scored.rewards

    generator = RolloutGenerator(StubEngine(envs), ranks, job.chat, rollout_cfg, {"": env_spec})
    run: Any = SimpleNamespace(
        policy=build_stub_learner(ranks),
        models=SimpleNamespace(
            reference=lambda: build_stub_learner(ranks), critic=lambda _: build_stub_learner(ranks)
        ),
        rollout=lambda step: generator.generate(step.examples, step.key),
        reward=reward,
        steps=lambda: [Step(job, 1, 0, ranks)],
        last_step=1,
    )
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
    before, started = peak_memory_gib(ranks.device), time.perf_counter()
    script.train(cfg, run)
    seconds = time.perf_counter() - started
    return {"tokens": token_counts[0], "seconds": seconds, "gib": peak_memory_gib(ranks.device) - before}


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument(
        "--case",
        type=int,
        choices=range(len(CASES)),
        help="run only the case with this index, and print JSON",
    )
    arguments = parser.parse_args()
    if arguments.case is not None:
        prepare_process()
        torch.set_num_threads(1)  # as under torchrun
        with tempfile.TemporaryDirectory() as folder:
            recipe, episodes, tokens = CASES[arguments.case]
            print(json.dumps(measure(recipe, episodes, tokens, arguments.model, Path(folder))))
        return
    rows = []
    for number, (recipe, episodes, _) in enumerate(CASES):  # each in its own process, for a clean memory peak
        command = [sys.executable, __file__, f"--model={arguments.model}", f"--case={number}"]
        tokens, seconds, gib = json.loads(subprocess.check_output(command)).values()
        cells = f"{seconds:.2f}", f"{gib:.2f}", f"{1e9 * seconds / tokens:.0f}"
        rows.append([recipe, f"{episodes:,}", f"{tokens // episodes:,}", *cells])
    headings = [
        "Recipe",
        "Episodes",
        "Tokens per episode",
        "Seconds",
        "Added peak memory, GiB",
        "ns per token",
    ]
    print_table(headings, rows)


if __name__ == "__main__":
    main()
