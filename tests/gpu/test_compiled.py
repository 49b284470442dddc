"""`train.compile` in a run: when it is on, what the console says, and what happens where it cannot be."""

import json

import pytest

from tests.recipes.forked import Forked
from tests.recipes.lab import assert_same_run, card_counts, edited, finish, lines

COMPILED = "compiled blocks"


def facts(run):
    return json.loads((run / "run.json").read_text())


@pytest.mark.parametrize(
    ("recipe", "roles", "ranks"),
    [("ppo", ["policy", "reference", "critic"], 2), ("distill", ["policy", "teacher"], None)],
)
def test_every_model_of_a_run_is_compiled_and_matches_the_cpu_run(recipe, roles, ranks, lab, tmp_path):
    settings = ["train.max_steps=2", "microbatch.max_tokens=40"]
    assert "Compiling" not in lab.run(recipe, tmp_path / "cpu", *settings).stdout
    result = lab.run(recipe, run := tmp_path / "gpu", *settings, "train.compile=true", gpu="", ranks=ranks)
    assert all(f"Compiling the {role}." in result.stdout for role in roles)
    assert facts(run)["kernels"][0] == COMPILED and facts(run)["kernels"][-1] == "compiled decoding"
    assert not [path for path in facts(run)["refused"] if "compiled" in path]
    assert all(card["compiled"] for card in card_counts(result))
    assert_same_run(run, tmp_path / "cpu")


def test_compile_auto_compiles_long_gpu_runs_and_explains_why_it_skips_short_ones(lab, tmp_path):
    script = edited(
        "sft", "            step.log_update(update)\n", "            raise SystemExit\n", tmp_path
    )
    settings, how = ["train.precision=bf16", "data.eval_path=null"], {"gpu": "", "script": script}
    short = lab.run("sft", tmp_path / "short", *settings, **how).stdout
    assert "Compiling" not in short and "too short to repay" in " ".join(short.split())
    lab.run("sft", tmp_path / "long", *settings, "train.max_steps=100000", **how)
    assert facts(tmp_path / "long")["kernels"] == [COMPILED, "varlen_attn", "chunked head"]
    lab.run("sft", tmp_path / "cpu", *settings, "train.max_steps=100000", script=script)
    assert COMPILED not in facts(tmp_path / "cpu")["kernels"]


def test_a_machine_with_no_compiler_runs_eagerly_and_says_why(lab, tmp_path):
    # What CXX sets when torch loads, which is before the fork.
    lacking = "import torch._inductor.config as c\nc.cpp.cxx = (None, 'no-such-compiler')\n\n\n@dataclass"
    script, run = edited("dpo", "@dataclass", lacking, tmp_path), tmp_path / "run"
    command = lab.command("dpo", run, "train.compile=true", "train.max_steps=1", script=script)
    shown = finish(Forked(command, tmp_path, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))).stdout
    assert "No working C++ compiler" in facts(run)["refused"][COMPILED] and COMPILED in shown
    assert shown.count("Compiling") == 1 and lines(run)[1]["train/grad_norm"] > 0
