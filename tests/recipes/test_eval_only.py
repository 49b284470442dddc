"""`eval_only` runs the recipe's own evaluation, and a recipe builds only what it uses."""

import math
from unittest import mock

import pytest
import torch
import yaml
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from padless.run import models, startup_checks
from padless.selftest import oracle
from tests.building import sequence
from tests.recipes.lab import ROWS, lines, write_rows
from tests.tiny import save_tiny, tiny_model

START = """
from padless.batch import Batch
from padless.config import RunConfig
from padless.losses import Loss, Mean, sft_loss, token_weights
from padless.run import models, recipe, startup_checks

loads, load = [], models.load_model
models.load_model = lambda source: loads.append(source) or load(source)
"""
OWN_METRIC = """
@recipe(RunConfig, config="sft", reads="replies")
def main(cfg, run):
    run.models.reference(), run.models.critic(1e-3)
    assert run.policy.optimizer is None
    rate = 1 / (cfg.seed or run.last_step)
    for step in run.steps(lambda examples: {"loads": Mean(len(loads), 1)}):
        pass
    print(step)
"""
PAIRS = """
@recipe(RunConfig, config="sft", reads="pairs")
def main(cfg, run):
    for step in run.steps():
        pass
"""
LATE_DECODER = """
checks, select = [], models.select_decoder
models.select_decoder = startup_checks.select_decoder = lambda *args: checks.append(1) or select(*args)

@recipe(RunConfig, config="sft", reads="replies")
def main(cfg, run):
    critics = [run.models.critic(rate) for rate in (1e-2, 1e-3)]
    for step in run.steps():
        batch = Batch.of_examples(step.examples)
        run.policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
        for critic in critics:
            critic.update(batch, lambda values: Loss((values - 1).square().sum()))
    assert not checks and len(loads) == 3
    rollout = run.generator.generate(step.examples, step.key)
    gap = run.policy.score(rollout.batch) - rollout.logprobs
    assert checks and gap[rollout.batch.loss_mask].abs().max() < 1e-4
"""


@pytest.fixture(autouse=True)
def restore_what_the_recipes_patch():
    with mock.patch.dict(vars(models)), mock.patch.dict(vars(startup_checks)):
        yield


def script(folder, body):
    (path := folder / "own.py").write_text(f"{START}{body}")
    return path


def held_out_pairs(model, rows=ROWS[:3]):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [
        sequence(
            tokenizer.encode(f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n"),
            tokenizer.encode(f"{row[side]}<|end|>"),
        )
        for row in rows
        for side in ("completion", "rejected")
    ]


def test_dpo_adds_its_own_metrics_to_the_reward_if_the_data_has_pairs(lab, tmp_path):
    tiny_model(seed=1).save_pretrained(base := save_tiny(tmp_path / "base"))
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "say", "answer": "word"}])

    def evaluate(name, rows, *overrides, fails=False):
        settings = "eval_only=true", "data.path=null", f"data.eval_path={rows}"
        return lab.run("dpo", tmp_path / name, *settings, *overrides, fails=fails).stdout

    assert "its own reference" in evaluate("alone", lab.rows)
    assert "left out. They need pairs" in evaluate("unpaired", prompts)
    evaluate("compared", lab.rows, f"eval.reference={base}")
    evaluate("no_pairs_to_compare", prompts, f"eval.reference={base}", fails=True)
    alone, compared, unpaired = (lines(tmp_path / name)[0] for name in ("alone", "compared", "unpaired"))

    assert alone["eval/loss"] == pytest.approx(math.log(2))
    assert "eval/loss" not in unpaired
    assert alone["eval/reward"] == compared["eval/reward"] and "eval/reward" in unpaired
    policy, reference = map(AutoModelForCausalLM.from_pretrained, (lab.model, base))
    expected = oracle.dpo(policy, reference, held_out_pairs(lab.model), 0.1).item()
    assert compared["eval/loss"] == pytest.approx(expected, rel=1e-4) != alone["eval/loss"]
    assert yaml.safe_load((tmp_path / "alone/config.yaml").read_text())["reward"]["weights"] == {"f1": 1}


def test_a_custom_eval_loads_no_unused_model_and_its_failure_keeps_other_metrics(lab, tmp_path):
    own = script(tmp_path, OWN_METRIC)
    lab.run("sft", tmp_path / "whole", "eval_only=true", "seed=1", script=own)
    shown = lab.run("sft", tmp_path / "failed", "eval_only=true", "seed=0", script=own).stdout
    whole, failed = (lines(tmp_path / name)[0] for name in ("whole", "failed"))
    assert whole.pop("eval/loads") == 1 and whole == failed and {"eval/loss", "eval/reward"} < whole.keys()
    assert "left out. It raised ZeroDivisionError" in shown


def test_the_default_eval_on_pairs_compares_chosen_and_rejected_log_probs(lab, tmp_path):
    lab.run("sft", tmp_path / "run", "train.max_steps=0", script=script(tmp_path, PAIRS))
    model = AutoModelForCausalLM.from_pretrained(lab.model)
    totals = torch.tensor([oracle.logprobs(model, each).sum().item() for each in held_out_pairs(lab.model)])
    margins, (line,) = totals[0::2] - totals[1::2], lines(tmp_path / "run")
    assert line["eval/margin"] == pytest.approx(margins.mean().item(), abs=1e-3)
    assert line["eval/accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_sft_tests_generation_only_if_it_generates_and_saves_all_trained_weights(lab, tmp_path):
    lab.run("sft", run := tmp_path / "run", script=script(tmp_path, LATE_DECODER))
    first, second = (AutoModel.from_pretrained(run / name).norm.weight for name in ("critic", "critic_2"))
    assert not first.equal(second)
