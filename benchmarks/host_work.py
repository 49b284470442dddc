"""A rank's work outside the model, in a large step of RL with an environment.

    python benchmarks/host_work.py

The real recipe runs as the main one of 64 ranks, which also writes the samples. The model, the engine and the
environment answer at once. Collectives copy, or unpickle, what the other 63 would have sent.
"""

import argparse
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
from harness import print_table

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
from padless.rewards.combined import Score
from padless.rollout import Rollout
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator, pack_episodes
from padless.rollout.scoring import score_rollout
from padless.run import Step, load_recipe
from padless.run.job import Job, prepare_job
from padless.run.spec import RecipeSpec

RANKS, GROUP, TURNS = 64, 8, 8
# Shares of an episode's tokens. Replies vary by a half either way, so the plan has to balance them.
SYSTEM, TASK, REPLIES, OBSERVATIONS = 0.15, 0.05, 0.6, 0.2
CASES = [
    ("grpo", 4096, 4000),
    ("ppo", 4096, 4000),
    ("grpo", 4096, 2000),
    ("grpo", 2048, 4000),
    ("grpo", 8192, 4000),
]
rng = np.random.default_rng(0)


class World:
    """The environment, and the source of random text."""

    gives_reward, has_get_reward = True, False

    def __init__(self, job: Job, tokens: int) -> None:
        self.chat, self.tokens = job.chat, tokens
        vocabulary = job.chat.tokenizer.get_vocab()
        self.words = np.array([n for text, n in vocabulary.items() if text[0] == "Ġ" and text[1:].isalpha()])
        self.system, self.tasks = self.text(SYSTEM), dict[int, str]()

    def ids(self, share: float) -> list[int]:
        return rng.choice(self.words, int(share * self.tokens)).tolist()

    def text(self, share: float) -> str:
        return self.chat.decode(self.ids(share))

    def reply(self) -> list[int]:
        return [*self.ids(REPLIES / TURNS * rng.uniform(0.5, 1.5)), min(self.chat.stop_ids)]

    def reset(self, _: Example, seed: int) -> tuple[int, Future[EnvResult]]:
        return 0, answer(opening=self.system + self.tasks.setdefault(seed, self.text(TASK)))

    def step(self, *_: object) -> Future[EnvResult]:
        return answer(messages=[{"role": "user", "content": self.text(OBSERVATIONS / TURNS)}])

    def finish(self, _: int) -> Future[EnvResult]:
        return answer(reward=rng.random())

    def reserve(self, *_: object) -> Future[EnvResult]:
        return answer()

    release = reserve  # it keeps no instances

    def others_group(self, system: list[int]) -> Iterator[Episode]:
        task = system + self.ids(TASK)
        for _ in range(GROUP):
            tokens, replies = list(task), []
            for _ in range(TURNS):
                tokens += self.ids(OBSERVATIONS / TURNS)
                reply = self.reply()
                replies.append(range(len(tokens), len(tokens) + len(reply)))
                tokens += reply
            sequence = Sequence(np.array(tokens, np.int32), replies[0].start, replies=tuple(replies))
            yield Episode((sequence,), np.full(sequence.response_length, -1, np.float32))


class InstantEngine:
    """Answers each request at once with random words."""

    def __init__(self, world: World) -> None:
        self.world, self.finished = world, list[Request]()

    def session(self, _: object) -> Any:
        return nullcontext()

    def add_request(self, request: Request) -> None:
        request.ids, request.ended = self.world.reply(), True
        request.logprobs = [-1.0] * len(request.ids)
        self.finished.append(request)

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.finished)

    def step(self) -> list[Request]:
        finished, self.finished = self.finished, []
        return finished


def answer(**outcome: Any) -> Future[EnvResult]:
    future: Future[EnvResult] = Future()
    future.set_result(EnvResult(**outcome))
    return future


class OneOfMany:
    """Stands for `Ranks`."""

    rank, size, is_main, device = 0, RANKS, True, torch.device("cpu")

    def __init__(self, world: World, groups: int) -> None:
        system = world.ids(SYSTEM)
        shares = (
            [e for _ in range(groups // RANKS) for e in world.others_group(system)] for _ in range(RANKS - 1)
        )
        self.episodes = list(zip(*map(pack_episodes, shares)))  # the four arrays, each from every other rank
        self.calls, self.plan = 0, None

    def gather(self, value: Any) -> list[Any]:
        sent = pickle.dumps(value)
        return [pickle.loads(sent) for _ in range(RANKS)]

    gather_on_main = gather

    def gather_arrays(self, array: Any) -> list[Any]:
        self.calls += 1
        if self.calls <= len(self.episodes):
            return [array, *map(np.copy, self.episodes[self.calls - 1])]
        if self.plan is None:  # the rewards
            return [array, *rng.random((RANKS - 1, len(array)))]
        sequences = self.plan.batch.sequences
        sizes = [
            sum(sequences[n].response_length for each in share for n in each.microbatch.loss_seqs)
            for share in self.plan.scoring_passes
        ]
        return [array, *(np.full(size, -1, np.float32) for size in sizes[1:])]

    def __getattr__(self, _: str) -> Any:
        return lambda *_: False  # no signal comes


def learner(ranks: Any) -> Learner:
    weight = torch.zeros((), requires_grad=True)

    def model(inputs: ModelInputs, store: PrefixStore) -> torch.Tensor:
        store.update({stretch: {} for stretch in inputs.write_spans})
        return weight.expand(len(inputs.output_index)) - 1

    class Noting(Planner):
        def plan(self, *arguments: Any) -> Plan:
            ranks.plan = super().plan(*arguments)
            return ranks.plan

    weights: Any = SimpleNamespace(
        ranks=ranks, module=model, loss_scale=1, release=lambda: None, before_backward=lambda is_last: None
    )
    optimizer: Any = mock.Mock(lr=0.0, **{"gradient_norm.return_value": 1.0})

    class Unchecked(Learner):
        def _check_loss(self, *_: Any) -> bool:
            return True  # it reads the other ranks' outputs, which are not computed here

    return Unchecked(weights, Noting("shared_prefix", 16384, ranks=RANKS), Layout("shared_prefix"), optimizer)


class EnvironmentsReward:
    sees_groups, weights = False, {"env": 1.0}

    def __call__(self, completions: list[Any], *_: object) -> list[Score]:
        return [Score(each.reward, {"env": each.reward}) for each in completions]


def measure(recipe: str, episodes: int, tokens: int, model: str, folder: Path) -> dict[str, float]:
    script = load_recipe(recipe)
    groups, rollout = episodes // GROUP, RolloutConfig(GROUP, max_new_tokens=tokens)
    data = DataConfig("env", size=groups, max_length=2 * tokens)
    cfg = script.schema(model=ModelConfig(model), data=data, rollout=rollout)
    cfg.train, cfg.loss.beta = replace(cfg.train, batch_size=groups), 0.04  # so that there is a reference
    job = prepare_job(cfg, RecipeSpec("prompts"))
    world: Any = World(job, tokens)
    ranks: Any = OneOfMany(world, groups)
    agent = EnvSpec(world, TranscriptFactory(job.chat, data, None, None, []), TURNS, 2 * tokens)
    files, totals, rewards = RunFolder(folder, resuming=False), [], EnvironmentsReward()

    def reward(step: Step, played: Rollout) -> torch.Tensor:
        scored = score_rollout(played, rewards, ranks, 0, has_environment=True)
        step.log(scored.metrics)
        files.append(SAMPLES, scored.samples_at(step.number))
        totals.append(sum(len(sequence.tokens) for sequence in played.batch.sequences))
        return scored.rewards

    generator = RolloutGenerator(InstantEngine(world), ranks, job.chat, rollout, {"": agent})
    run = SimpleNamespace(
        policy=learner(ranks),
        models=SimpleNamespace(reference=lambda: learner(ranks), critic=lambda _: learner(ranks)),
        rollout=lambda step: generator.generate(step.examples, step.key),
        reward=reward,
        steps=lambda: [Step(job, 1, 0)],
        last_step=1,
    )
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from what is held now
    before, started = peak_memory_gib(ranks.device), time.perf_counter()
    script.train(cfg, run)
    seconds = time.perf_counter() - started
    return {"tokens": totals[0], "seconds": seconds, "gib": peak_memory_gib(ranks.device) - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--case", type=int, help="run one of them, in this process")
    arguments = parser.parse_args()
    if arguments.case is not None:
        prepare_process()
        torch.set_num_threads(1)  # as under a launcher
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(*CASES[arguments.case], arguments.model, Path(folder))))
        return
    rows = []
    for number, (recipe, episodes, _) in enumerate(CASES):
        command = [sys.executable, __file__, f"--model={arguments.model}", f"--case={number}"]
        tokens, seconds, gib = json.loads(subprocess.check_output(command)).values()
        figures = f"{seconds:.2f}", f"{gib:.2f}", f"{1e9 * seconds / tokens:.0f}"
        rows.append([recipe, f"{episodes:,}", f"{tokens // episodes:,}", *figures])
    print_table(["recipe", "episodes", "tokens each", "seconds", "peak GiB added", "ns a token"], rows)


if __name__ == "__main__":
    main()
