"""GRPO with its entropy options and an SFT loss, end to end."""

from statistics import fmean, stdev

import pytest
import torch

from padless.checkpoints.load import read_tensors
from padless.selftest import oracle
from tests.building import sequence
from tests.chat.helpers import turns
from tests.recipes.lab import ROOT, lines
from tests.tiny import tiny_model, tiny_tokenizer

# One prompt's rewards are all equal.
REWARD = """
import json

def reward(prompt, completion, completion_ids, answer):
    score = 0.0 if len(answer) == 3 else sum(completion_ids) % 7 / 6
    with open("played", "a") as file:
        file.write(json.dumps([prompt, completion_ids, answer, score]) + "\\n")
    return score
"""
SETTINGS = [
    *("reward.path=reward.py", "sampler=sequential", "train.max_steps=1", "eval.max_examples=0"),
    *("optimizer.beta1=0", "train.max_grad_norm=null", "loss.beta=0", "rollout.temperature=0.7"),
    *("loss.entropy_coef=0.5", "loss.top_entropy_quantile=0.4", "sft_weight=0.3", "microbatch.max_tokens=40"),
]


def test_the_gradient_on_two_ranks_matches_the_oracle_and_each_prompt_is_computed_once(lab, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    lab.run("grpo", run := tmp_path / "run", *SETTINGS, script=ROOT / "examples/sft_in_grpo.py", ranks=2)

    model, tokenizer, played = tiny_model(), tiny_tokenizer(), lines(tmp_path, "played")
    for row in played:
        row[0] = tokenizer.apply_chat_template(turns(row[0]), add_generation_prompt=True)["input_ids"]
    samples = [sequence(prompt, reply) for prompt, reply, *_ in played]
    groups = {answer: [score for *_, other, score in played if other == answer] for *_, answer, _ in played}
    advantages = [(score - fmean(groups[key])) / (stdev(groups[key]) + 1e-6) for *_, key, score in played]
    assert advantages.count(0) >= 3 and any(advantages)
    new = [oracle.logprobs(model, sample, 0.7) for sample in samples]
    entropies = [oracle.entropies(model, sample, 0.7) for sample in samples]
    kept = [row >= 0.9999 * torch.cat(entropies).quantile(0.6) for row in entropies]
    old = [row.detach() for row in new]
    grpo = oracle.grpo(new, old, old, [a * row for a, row in zip(advantages, kept)], 1, 1, beta=0)
    prompts = {answer: prompt for prompt, _, answer, _ in played}
    replies = [
        sequence(ids, [*tokenizer.encode(text, add_special_tokens=False), 0]) for text, ids in prompts.items()
    ]
    (grpo - 0.5 * torch.cat(entropies)[torch.cat(kept)].mean() + 0.3 * oracle.sft(model, replies)).backward()

    stored, metrics = read_tensors(run / "checkpoints/step_000001"), lines(run)[-1]
    for name, parameter in model.named_parameters():
        actual = stored[f"policy/exp_avg/model.{name}"]
        torch.testing.assert_close(actual, parameter.grad, rtol=1e-3, atol=1e-5, msg=name)
    assert metrics["padding/real_tokens"] == sum(len(each.tokens) for each in samples + replies)
    assert metrics["padding/skipped_tokens"] == 0
    responses = sum(each.response_length for each in samples + replies)
    assert metrics["padding/computed_tokens"] <= sum(map(len, prompts.values())) + responses


@pytest.mark.parametrize("script", ["examples/sft_in_grpo.py", "recipes/grpo.py"])
def test_equal_rewards_only_warn_if_another_loss_trains_the_policy(script, lab, tmp_path):
    (tmp_path / "zero.py").write_text("def reward(prompt, completion):\n    return 0.0\n")
    settings = ["reward.path=zero.py", "train.max_steps_without_signal=1", "train.max_steps=2"]
    settings += ["eval.max_examples=0", f"loss.entropy_coef={0 if 'sft' in script else 0.1}"]
    shown = lab.run("grpo", tmp_path / "run", *settings, script=ROOT / script).stdout
    assert shown.count("not from rewards") == 2 and lines(tmp_path / "run")[-1]["train/grad_norm"] > 0
