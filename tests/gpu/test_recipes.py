"""Every recipe on the pretend GPU, as a user starts it."""

import json

import pytest

from padless.layout.microbatch import DENSE_LAYOUTS, LAYOUTS
from tests.recipes.lab import RECIPES, assert_same_run, card_counts, edited, lines

EVERY_LAYOUT = ["-m", f"padding={','.join(LAYOUTS)}", "train.max_steps=1"]
DEFAULTS = ["train.precision=auto", "microbatch.max_tokens=null"]
DECODER = ["fast decoder", "flash decoding", "split-KV kernel", "CUDA graphs"]


def facts(run):
    return json.loads((run / "run.json").read_text())


@pytest.mark.parametrize("recipe", ["dpo", "grpo"])  # the test of LoRA below runs the other two in bf16
def test_every_padding_mode_uses_the_fast_gpu_kernels_in_bf16(recipe, lab, tmp_path):
    result = lab.run(recipe, tmp_path / "sweep", *EVERY_LAYOUT, *DEFAULTS, gpu="")
    generates = recipe == "grpo"
    for job, layout in enumerate(LAYOUTS):
        run = tmp_path / "sweep" / str(job)
        attention = "transformers' sdpa attention" if layout in DENSE_LAYOUTS else "varlen_attn"
        assert facts(run)["kernels"] == [attention, "chunked head", *DECODER * generates]
        assert facts(run)["refused"] == {}
        first = lines(run)[1]
        assert (first["padding/shared_tokens"] > 0) == (layout == "shared_prefix")
        assert first.get("rollout/logprob_gap", 0) < 0.05
        if not generates:  # in RL, rounding may draw other tokens
            expected = lines(tmp_path / "sweep" / "0")[1]["train/grad_norm"]
            assert first["train/grad_norm"] == pytest.approx(expected, rel=0.03)
    (card,) = card_counts(result)
    assert card["cudnn plans"] == 0 and ("replay" in card) == generates
    assert result.stdout.count("bf16, with fp32 master weights") == 4 and result.stderr == ""


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_without_bf16_matches_the_cpu_run_in_every_padding_mode(recipe, lab, tmp_path):
    # Each layout has a recipe that generates and one that does not, each recipe a padded and a packed one.
    layouts = LAYOUTS[1::2] if recipe in ("dpo", "ppo") else LAYOUTS[::2]
    sweep = ["-m", f"padding={','.join(layouts)}", "train.max_steps=2"]
    lab.run(recipe, tmp_path / "cpu", "train.max_steps=2")
    result = lab.run(recipe, tmp_path / "sweep", *sweep, *DEFAULTS, gpu="--no-bf16")
    for job in range(len(layouts)):
        run = tmp_path / "sweep" / str(job)
        assert_same_run(run, tmp_path / "cpu")
        assert set(facts(run)["refused"].values()) == {"it needs bf16"}
        assert ("CUDA graphs" in facts(run)["kernels"]) == (recipe in ("grpo", "ppo"))
    assert f"varlen_attn{', flash decoding' * (recipe in ('grpo', 'ppo'))}: it needs bf16" in result.stdout


@pytest.mark.parametrize("recipe", ["sft", "ppo"])
def test_lora_and_eval_only_runs_use_the_fast_gpu_kernels(recipe, lab, tmp_path):
    sweep = [
        "-m",
        "eval_only=false,true",
        "lora=default",
        "train.max_steps=2",
        "train.gradient_checkpointing=true",
    ]
    lab.run(recipe, tmp_path / "sweep", *sweep, *DEFAULTS, gpu="")
    trained, scored = tmp_path / "sweep" / "0", tmp_path / "sweep" / "1"
    assert facts(trained)["refused"] == facts(scored)["refused"] == {}
    assert (trained / "adapter").is_dir() and lines(trained)[1]["train/grad_norm"] > 0
    assert facts(scored)["kernels"] == ["varlen_attn", "chunked head", *DECODER]
    assert len(lines(scored, "samples.jsonl")) == 3


# Inserted into a copy of ppo.py, after its loop.
KEPT_GRAPHS = """
    graphs = []
    for _ in range(2):
        run.generator.generate(step.examples, step.key)
        graphs.append(run.models.engine._decoders.decoder.graphs)
    assert graphs[0] is graphs[1]

if __name__"""


def test_sharded_ranks_keep_their_cuda_graphs_and_match_the_cpu_run_after_a_resume(lab, tmp_path):
    lab.run("ppo", tmp_path / "cpu", "train.max_steps=4", "eval.every=3")
    run, how = tmp_path / "gpu", {"gpu": "", "script": edited("ppo", "\nif __name__", KEPT_GRAPHS, tmp_path)}
    result = lab.run("ppo", run, "train.max_steps=3", ranks=2, **how)  # the third gathers into kept weights
    assert "pretend GPU x 2, sharded by FSDP2" in result.stdout
    assert all(card["replay"] for card in card_counts(result))
    lab.run("ppo", run, f"checkpoint.resume={run}", "train.max_steps=4", **how)
    assert_same_run(run, tmp_path / "cpu")
