"""Held-out evaluation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from padless.batch import Batch, Example, Sequence
from padless.data import Examples
from padless.job import Job
from padless.learner import Learner
from padless.losses.sums import Mean, add_up
from padless.rewards import Rewards
from padless.rollout import Generator
from padless.run.judge import Verdict

CHUNK = 256  # examples scored at a time, which bounds the [N, R] columns
SHOWN_TOKENS = 24

Measure = Callable[[list[Example]], dict[str, Mean]]


def held_out(job: Job) -> list[Example]:
    """Under `eval_only`, data with no held-out part is itself what the user wants scored."""
    examples = job.data.eval or (job.data.train if job.cfg.eval_only else Examples())
    return [examples[index] for index in range(len(examples))[: job.cfg.eval.max_examples]]


def measured(examples: list[Example], measure: Measure) -> dict[str, float]:
    sums = add_up(measure(examples[start : start + CHUNK]) for start in range(0, len(examples), CHUNK))
    return {f"eval/{name}": float(mean) for name, mean in sums.items()}


def reply_loss(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    batch = Batch.of_examples(examples)
    return {"loss": Mean.of(-policy.score(batch), batch.loss_mask)}


def generated(
    job: Job, generator: Generator, rewards: Rewards, step: int
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Figures and samples. The draws are the same at every step, so that a change is the model's."""
    if not (examples := held_out(job)):
        return {}, []
    cfg = job.cfg
    rollout = generator.generate(examples, (cfg.seed, -1), cfg.eval.samples, cfg.eval.temperature)
    verdict = Verdict.of(rollout, rewards, generator.ranks, step + 1)  # the step is done
    full_marks = sum(max(weight, 0) for weight in rewards.weights.values())
    return verdict.held_out_figures(full_marks), verdict.samples(step)


def showcase(job: Job, generator: Generator) -> tuple[str, str] | None:
    """One prompt and the start of its greedy completion."""
    if job.kind != "prompts" and job.cfg.distributed.shards(generator.ranks.size):
        return None  # a model that was sharded to fit may not fit whole
    sequence = (job.data.eval or job.data.train)[0].sequences[0]
    prompt = sequence.tokens[: sequence.prompt_length]
    length = min(SHOWN_TOKENS, job.cfg.rollout.max_new_tokens, job.max_length - len(prompt))
    brief = replace(generator, cfg=replace(generator.cfg, max_new_tokens=length))
    rollout = brief.generate([Example(0, (Sequence(prompt, len(prompt)),))], (), samples=1, temperature=0)
    return job.chat.decode(prompt.tolist()), rollout.samples[0].completion.text
