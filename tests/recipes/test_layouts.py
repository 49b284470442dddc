"""Complete runs agree under every layout, and a dry run predicts their padding."""

import math
from itertools import product

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from padless.layout.microbatch import LAYOUTS
from padless.selftest import oracle
from tests.building import sequence
from tests.recipes.lab import ROWS, assert_same_run, lines, read_metrics

CASES = {
    "sft": ("sft", "train.minibatches=2"),
    "dpo": ("dpo", "train.max_steps=4"),
    "grpo": ("grpo", "rollout.temperature=0.8"),
    "gspo": ("grpo", "loss=gspo"),
    "ppo": ("ppo", "train.update_epochs=2"),
}


@pytest.mark.parametrize("case", CASES)
def test_all_four_padding_modes_give_the_same_run(case, lab, tmp_path):
    recipe, setting = CASES[case]
    settings = setting, "microbatch.max_tokens=200"
    runs = [tmp_path / layout for layout in LAYOUTS]
    for run in runs:
        lab.run(recipe, run, *settings, f"padding={run.name}")
    for run in runs[1:]:
        assert_same_run(run, runs[0])
    computed = [[line["padding/computed_tokens"] for line in lines(run)[1:]] for run in runs]
    assert all(list(step) == sorted(step, reverse=True) for step in zip(*computed))
    assert sum(computed[3]) < sum(computed[2]) <= sum(computed[0])

    if case == "dpo":
        assert lines(runs[0])[1]["train/loss"] == pytest.approx(math.log(2))
    if case in ("gspo", "ppo"):
        assert max(line["train/clip_fraction"] for line in lines(runs[0])[1:]) > 0
    if case in ("sft", "dpo"):
        assert lines(runs[0])[-1]["eval/loss"] < lines(runs[0])[0]["eval/loss"]
        for run in runs:
            lab.run(
                recipe, dry := tmp_path / f"dry_{run.name}", *settings, f"padding={run.name}", "dry_run=true"
            )
            assert lines(dry) == read_metrics(run, "train/", "eval/")[1:]


def test_sft_matches_the_reference_loss_and_exports_the_model_that_it_evaluated(lab, tmp_path):
    run = tmp_path / "run"
    settings = ["sampler=sequential", "microbatch=fixed", "microbatch.size=2", "microbatch.max_tokens=null"]
    shown = lab.run("sft", run, *settings, "train.max_steps=null", "train.epochs=2").stdout

    def loss(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompts = [f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n" for row in ROWS[:3]]
        replies = [f"{row['completion']}<|end|>" for row in ROWS[:3]]
        sequences = [sequence(tokenizer.encode(p), tokenizer.encode(r)) for p, r in zip(prompts, replies)]
        return oracle.sft(AutoModelForCausalLM.from_pretrained(folder), sequences).item()

    log = lines(run)
    assert [line["step"] for line in log] == list(range(7))
    assert [log[0]["eval/loss"], log[1]["train/loss"]] == pytest.approx([loss(lab.model)] * 2, rel=1e-5)
    assert log[-1]["eval/loss"] == pytest.approx(loss(run / "model"), rel=1e-5)
    for words in (
        "shared_prefix (auto)",
        "sequential",
        "before",
        "after",
        "(padding=global) would have computed",
        str(run / "model"),
    ):
        assert words in shown


def test_dr_grpo_and_dapo_skip_mask_and_resample_as_configured(lab, tmp_path):
    sparse = tmp_path / "sparse.py"
    sparse.write_text(
        "def reward(prompt, completion, completion_ids):\n    return float(completion_ids[0] % 4 == 0)\n"
    )
    settings = [f"reward.path={sparse}", "sampler=bucketed"]
    for loss, mask in product(("dr_grpo", "dapo"), ("false", "true")):
        lab.run("grpo", tmp_path / f"{loss}_{mask}", f"loss={loss}", f"loss.mask_truncated={mask}", *settings)
    dr_grpo, masked, dapo = (
        lines(tmp_path / name)[1:] for name in ("dr_grpo_false", "dr_grpo_true", "dapo_false")
    )

    assert "train/kl" not in dr_grpo[0]
    assert all((line["padding/skipped_tokens"] > 0) == (line["rollout/equal_groups"] > 0) for line in dr_grpo)
    cut_off = [line for line in masked if line["rollout/truncated"] == 1]
    assert cut_off and all(
        line["padding/computed_tokens"] == line["train/grad_norm"] == 0 for line in cut_off
    )
    skipped = [sum(line["padding/skipped_tokens"] for line in run) for run in (dapo, dr_grpo)]
    assert skipped[0] < skipped[1]
    assert len(lines(tmp_path / "dapo_false", "samples.jsonl")) > len(
        lines(tmp_path / "dr_grpo_false", "samples.jsonl")
    )


def test_rounding_in_bf16_is_not_clipped_as_a_change_of_policy(lab, tmp_path):
    settings = ["loss=gspo", "optimizer.lr=0", "train.precision=bf16", "microbatch.max_tokens=1000"]
    lab.run("grpo", tmp_path / "run", *settings, "padding=per_microbatch")
    assert [line["train/clip_fraction"] for line in lines(tmp_path / "run")[1:]] == [0, 0, 0]
