"""Rewards for a rollout, split over the ranks, with the figures and samples that go to the log."""

import re
from dataclasses import dataclass
from math import ceil, comb
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from padless.data.rows import plain_name
from padless.errors import UserError
from padless.job import Job
from padless.losses import Mean, equal_groups
from padless.parallel.ranks import Ranks
from padless.rewards import Context, Rewards, Score, load_rewards
from padless.rollout import Rollout

ROWS_FOR_COLUMNS = 1000  # of each split, evenly spaced


class RewardFailed(UserError):
    """Raised on all ranks together, so that they can save the steps before it."""


def job_rewards(job: Job, device: torch.device) -> Rewards:
    columns = _columns(job) if job.cfg.reward.functions else ()
    steps_an_epoch = len(job.sampler) if job.steps else 1
    is_table = bool(re.search(r"\.[ct]sv\b", f"{job.cfg.data.path} {job.cfg.data.eval_path}", re.IGNORECASE))
    context = Context(job.chat, columns, job.steps, steps_an_epoch, _prompt_columns(job), is_table)
    return load_rewards(job.cfg.reward, device, context)


def _prompt_columns(job: Job) -> tuple[str, ...]:
    names = []
    for examples in filter(None, (job.data.train, job.data.eval)):
        parts = examples.facts["columns"]
        if name := parts.get("prompt") or parts.get("messages") or parts.get("text"):
            names += [name, plain_name(name)]
    return tuple(dict.fromkeys(names))


def _columns(job: Job) -> tuple[str, ...]:
    rows = (
        examples[index].row
        for examples in filter(None, (job.data.train, job.data.eval))
        for index in range(0, len(examples), ceil(len(examples) / ROWS_FOR_COLUMNS))
    )
    return tuple(dict.fromkeys(name for row in rows for name in row))


def checked_rewards(job: Job, rewards: Rewards) -> Rewards:
    for examples in filter(None, (job.data.train, job.data.eval)):
        rewards.check(examples[0])
    return rewards


@dataclass(frozen=True)
class Verdict:
    rollout: Rollout
    scores: list[Score]  # [N]

    @classmethod
    def of(cls, rollout: Rollout, rewards: Rewards, ranks: Ranks, step: int) -> "Verdict":
        """`step` counts from 1, and is the one whose starting weights made the rollout."""
        groups = ranks.share(rollout.groups)
        completions = [sample.completion for group in groups for sample in group]
        try:
            own, failure = iter(rewards(completions, ranks.wants_to_stop, step - 1)), None
        except UserError as error:
            own, failure = iter([]), error
        ranks.stop_if_asked()
        if messages := list(filter(None, ranks.gather(failure and str(failure)))):
            raise RewardFailed(messages[0]) from failure
        joined = ranks.join([[next(own) for _ in group] for group in groups])
        return cls(rollout, [score for group in joined for score in group])

    @property
    def rewards(self) -> Tensor:  # [groups, samples]
        return torch.tensor([score.total for score in self.scores]).view(len(self.rollout.groups), -1)

    def training_figures(self) -> dict[str, Mean]:
        figures = {"reward/mean": Mean(sum(score.total for score in self.scores), len(self.scores))}
        if len(self.rollout.groups[0]) > 1:
            figures["rollout/equal_groups"] = Mean.of(equal_groups(self.rewards))
        return figures | self._parts("reward/") | self._shape("rollout/")

    def held_out_figures(self, full_marks: float) -> dict[str, float]:
        figures = {"eval/reward": fmean(score.total for score in self.scores)}
        samples = len(self.rollout.groups[0])
        if samples > 1:
            passes = (self.rewards >= full_marks - 1e-6).sum(-1).tolist()
            for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
                # The chance that k of the samples, drawn without replacement, include a pass.
                figures[f"eval/pass@{k}"] = fmean(1 - comb(samples - n, k) / comb(samples, k) for n in passes)
        means = self._parts("eval/reward_") | self._shape("eval/")
        return figures | {name: float(mean) for name, mean in means.items()}

    def samples(self, step: int) -> list[dict[str, Any]]:
        return [
            {
                "step": step,
                "index": completion.example.index,
                "prompt": completion.example.prompt,
                "completion": completion.text,
                "answer": completion.example.row.get("answer"),
                "truncated": completion.truncated,
                "reward": score.total,
                "parts": score.parts,
            }
            | ({"extra": score.extra} if score.extra else {})
            for (completion, *_), score in zip(self.rollout.samples, self.scores)
        ]

    def _parts(self, prefix: str) -> dict[str, Mean]:
        """A curve for each part, and for each other number that a function reported."""
        values: dict[str, list[float]] = {}
        for score in self.scores:
            for name, value in (score.parts | score.extra).items():
                if isinstance(value, int | float):
                    values.setdefault(prefix + name, []).append(value)
        return {name: Mean(float(sum(each)), len(each)) for name, each in values.items()}

    def _shape(self, prefix: str) -> dict[str, Mean]:
        samples = self.rollout.samples
        tokens = sum(len(sample.completion.ids) for sample in samples)
        return {
            f"{prefix}length": Mean(tokens, len(samples)),
            f"{prefix}truncated": Mean.of(self.rollout.truncated),
            f"{prefix}entropy": Mean(sum(sample.entropy for sample in samples), tokens),
        }
