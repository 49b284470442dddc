"""DPO's variants, and the reward-model and KTO recipes, end to end."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from padless.checkpoints.load import read_tensors
from padless.run.models import Models
from padless.selftest import oracle
from tests.building import sequence
from tests.model.adapters import export_checkpoint
from tests.recipes.lab import ROWS, assert_same_run, lines, weights, write_rows
from tests.recipes.test_eval_only import held_out_pairs
from tests.tiny import CHAT_TEMPLATE, save_tiny

MARGINS = [0.5, None, 2]


# The defaults that each `loss=` should set.
VARIANTS = {
    "hinge": {"beta": 0.1},
    "robust": {"beta": 0.1, "label_smoothing": 0.1},
    "apo_zero": {"beta": 0.1},
    "apo_down": {"beta": 0.1},
    "simpo": {"beta": 2.0, "simpo_gamma": 1.0},
    "orpo": {"beta": 0.1},
}


def test_each_dpo_variant_has_the_oracles_gradient_and_held_out_loss_on_two_ranks(lab, tmp_path):
    settings = ["-m", f"loss={','.join(VARIANTS)}", "loss.sft_weight=0.05", "train.batch_size=7"]
    settings += ["train.max_steps=1", "optimizer.beta1=0", "train.max_grad_norm=null"]
    lab.run("dpo", tmp_path / "sweep", *settings, ranks=2)
    start, pairs = AutoModelForCausalLM.from_pretrained(lab.model), held_out_pairs(lab.model, ROWS)
    for job, (name, defaults) in enumerate(VARIANTS.items()):
        run, keys = tmp_path / "sweep" / str(job), defaults | {"name": name, "sft_weight": 0.05}
        start.zero_grad()
        oracle.dpo(start, start, pairs, **keys).backward()
        stored = read_tensors(run / "checkpoints/step_000001")
        for key, weight in start.named_parameters():
            torch.testing.assert_close(
                stored[f"policy/exp_avg/model.{key}"], weight.grad, rtol=1e-3, atol=1e-5
            )
        trained, last = AutoModelForCausalLM.from_pretrained(run / "model"), lines(run)[-1]
        assert last["eval/loss"] == pytest.approx(
            oracle.dpo(trained, start, pairs[:6], **keys).item(), rel=1e-4
        )
        assert last["eval/nll"] == pytest.approx(oracle.sft(trained, pairs[:6:2]).item(), rel=1e-4)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_a_loss_without_a_reference_trains_and_evaluates_without_one(loss, lab, tmp_path, monkeypatch):
    monkeypatch.delattr(Models, "reference")
    base = save_tiny(tmp_path / "base")
    lab.run("dpo", run := tmp_path / "run", f"loss={loss}", f"model.name_or_path={base}", "train.max_steps=1")
    base.rename(tmp_path / "moved")
    settings = [f"loss={loss}", f"model.name_or_path={run}/model", "eval_only=true", "reward=none"]
    lab.run("dpo", tmp_path / "again", *settings)
    assert lines(tmp_path / "again")[0]["eval/loss"] == pytest.approx(lines(run)[-1]["eval/loss"], rel=1e-4)


def scores(folder, rows):
    """Return the `[rows, 2]` scores that transformers gives on one padded batch of dialogues."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    dialogues = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for row in rows
        for side in ("completion", "rejected")
    ]
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        dialogues, padding=True, return_tensors="pt"
    )
    return model(**inputs).logits.detach().view(-1, 2)


def assert_scored_as_in_training(folder, line, margins=(0, 0, 0)):
    chosen, rejected = (both := scores(folder, ROWS[:3])).unbind(1)
    loss = -(chosen - rejected - torch.tensor(margins)).sigmoid().log().mean()
    wanted = {"eval/loss": loss, "eval/margin": (chosen - rejected).mean(), "eval/score": both.mean()}
    assert [line[name] for name in wanted] == pytest.approx(list(map(float, wanted.values())), abs=1e-4)
    assert wanted["eval/margin"] > 0.01


@pytest.fixture(scope="module")
def trained(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward_model")
    rows = [row | {"chosen": row["completion"], "Margin": MARGINS[n % 3]} for n, row in enumerate(ROWS)]
    path = write_rows(folder / "pairs.jsonl", rows)
    settings = [f"data.path={path}", f"data.eval_path={path}", "loss.center=0"]
    lab.run("reward_model", folder / "run", *settings, "padding=global")
    return folder / "run", settings


def test_the_export_gives_the_scores_that_training_saw_and_two_ranks_train_the_same(trained, lab, tmp_path):
    run, settings = trained
    assert_scored_as_in_training(run / "model", lines(run)[-1], margins=(0.5, 0, 2))
    lab.run("reward_model", tmp_path / "two", *settings, "microbatch.max_tokens=40", ranks=2)
    assert_same_run(tmp_path / "two", run)
    torch.testing.assert_close(weights(export_checkpoint(run, tmp_path / "again")), weights(run / "model"))


def test_grpo_accepts_the_reward_model_as_its_reward_but_not_as_its_policy(trained, lab, tmp_path):
    model = trained[0] / "model"
    reward = ["reward=model", "reward.path=null", f"reward.name_or_path={model}", "train.max_steps=1"]
    refused = lab.run("grpo", tmp_path / "refused", f"model.name_or_path={model}", *reward, fails=True)
    assert "is a classifier" in refused.stderr
    lab.run("grpo", tmp_path / "run", *reward)
    samples = lines(tmp_path / "run", "samples.jsonl")
    # A random policy may spell a control token, which stays text, as it did in the reward model's training.
    tokenizer = AutoTokenizer.from_pretrained(model, split_special_tokens=True)
    classifier = AutoModelForSequenceClassification.from_pretrained(model)
    start, end = tokenizer.convert_tokens_to_ids(["<|start|>", "<|end|>"])
    for sample in samples:
        texts = [f"user\n{sample['prompt']}", f"assistant\n{sample['completion']}", "\n"]
        user, reply, newline = tokenizer(texts).input_ids
        ids = torch.tensor([[start, *user, end, *newline, start, *reply, end, *newline]])
        assert sample["reward"] == pytest.approx(classifier(ids).logits.item(), abs=1e-4)


def test_eval_only_reproduces_the_reward_models_last_metrics(trained, lab, tmp_path):
    run, settings = trained
    lab.run("reward_model", tmp_path / "run", *settings, f"model.name_or_path={run}/model", "eval_only=true")
    (line,) = lines(tmp_path / "run")
    assert line == pytest.approx({key: lines(run)[-1][key] for key in line} | {"step": 0}, abs=1e-5)


def test_a_lora_reward_model_scores_correctly_when_replies_end_in_the_pad_token(lab, tmp_path):
    template = "{{ greeting }}" + CHAT_TEMPLATE.replace("<|end|>\n", "<|end|>")
    model = save_tiny(tmp_path / "base", "qwen3", template)
    settings = [f"model.name_or_path={model}", "lora=default", "+data.template_kwargs.greeting=Hello"]
    lab.run("reward_model", run := tmp_path / "run", *settings)
    assert_scored_as_in_training(run / "model", lines(run)[-1])

    # A reward model from elsewhere has its own pad token, and so reads the end-of-turn token.
    config = json.loads((file := run / "model/config.json").read_text())
    file.write_text(json.dumps(config | {"pad_token_id": 2}))
    lab.run("reward_model", more := tmp_path / "more", f"model.name_or_path={run}/model", "train.max_steps=1")
    tokenizer = AutoTokenizer.from_pretrained(more / "model")
    assert tokenizer.pad_token_id == 2
    tokenizer.save_pretrained(run / "model")
    assert lines(more)[0]["eval/score"] == pytest.approx(
        scores(run / "model", ROWS[:3]).mean().item(), abs=1e-5
    )
    assert lines(more)[0]["eval/score"] != pytest.approx(lines(run)[-1]["eval/score"], abs=1e-3)


def test_kto_matches_the_reference_loss_and_its_kl_baseline_spans_all_microbatches(lab, tmp_path):
    labels = [True, "False", 1, 0, "yes", False, True]
    rows = [
        {"prompt": row["prompt"], "completion": "The city", "label": label}
        for row, label in zip(ROWS, labels)
    ]
    path = write_rows(
        tmp_path / "labelled.jsonl", [row | {"completion": f"The city {n}"} for n, row in enumerate(rows)]
    )
    settings = [
        f"data.path={path}",
        f"data.eval_path={path}",
        "loss.undesirable_weight=0.5",
        "train.max_steps=4",
    ]
    lab.run("kto", one := tmp_path / "one", *settings, "padding=global", "microbatch.max_tokens=1000")
    lab.run("kto", two := tmp_path / "two", *settings, "microbatch.max_tokens=40", ranks=2)
    assert_same_run(two, one)
    assert max(line["train/kl"] for line in lines(one)[1:]) > 0.1

    encode = AutoTokenizer.from_pretrained(lab.model).encode
    prompts = [encode(f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n") for row in ROWS[:3]]
    replies = [encode(f"The city {n}<|end|>") for n in range(3)]
    own, others = ([sequence(prompts[n], replies[n - shift]) for n in range(3)] for shift in (0, 1))
    models = map(AutoModelForCausalLM.from_pretrained, (one / "model", lab.model))
    wanted = oracle.kto(*models, own, [True, False, True], others, beta=0.1, good=1, bad=0.5)
    assert lines(one)[-1]["eval/loss"] == pytest.approx(wanted.item(), rel=1e-4)
    assert lines(one)[-1]["eval/kl"] > 0.1
