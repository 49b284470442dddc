"""Makes an archive of runs with an earlier commit's code, for `test_released.py` to resume and compare with.

    python tests/released/make.py COMMIT <a checkout of that commit>

Commit 84d3c11, like 0.1.0, wrote no checksums and had other defaults. Commit ba433a6 has all seven recipes.
Each run is left as if killed late: its checkpoint is step 2's, and `metrics.jsonl` has four steps.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON = (
    "model.name_or_path=model data=file data.eval_fraction=0.1 train.precision=fp32 "
    "train.max_steps=4 checkpoint.every=2 eval.every=2"
)
SHORT = "rollout.stop=[a,e,i,o,u,A,E,I,O,U]"
OWN_REWARD = "reward=file reward.path=reward.py"
# By commit and run name: the recipe and its overrides.
RUNS = {
    "84d3c11": {
        "sft": "sft",
        "sft_lora": "sft lora=default lora.rank=2",
        "dpo": "dpo",
        "grpo": f"grpo {SHORT}",
        "gspo": f"grpo loss=gspo {OWN_REWARD} {SHORT}",
        "ppo": f"ppo {OWN_REWARD} rollout.max_new_tokens=6",
    },
    "ba433a6": {
        "sft": "sft",
        "sft_lora": "sft lora=default lora.rank=2",
        "dpo": "dpo",
        "kto": "kto",
        "reward_model": "reward_model optimizer.lr=3e-7",  # the default would drive the loss to 0 at once
        "grpo": f"grpo {OWN_REWARD} rollout.group_size=4 rollout.max_new_tokens=6",
        "ppo": f"ppo {OWN_REWARD} rollout.max_new_tokens=6",
        "distill": "distill teacher.name_or_path=teacher rollout.max_new_tokens=6",
    },
}
SHRINK = 2**-10


def save_sensitive_model(folder, **settings):
    """A tiny model that four steps at the default learning rates move by far more than rounding does.

    Its residual stream is scaled down, which the norms undo. Adam's steps do not shrink with the weights.
    """
    from tests.tiny import tiny_model, tiny_tokenizer  # from the earlier commit's checkout

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = tiny_model(**shape | settings, rms_norm_eps=1e-6 * SHRINK**2)
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
            weight.data *= SHRINK
    model.model.norm.weight.data /= SHRINK  # the head is tied to the embedding
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    """Write the models, data and reward of all runs into the working directory."""
    save_sensitive_model(Path("model"))
    save_sensitive_model(Path("teacher"), intermediate_size=16)
    # Words of one letter, which random replies hit often enough for `f1` to give GRPO a gradient.
    words = "bcdfghjklmnpqrstvwxyz0123456789"
    rows = [{"prompt": f"Say {n}.", "completion": " ".join(words[: 10 + n])} for n in range(1, 21)]
    write_rows("rows.jsonl", [row | {"rejected": "no", "chosen": row["completion"]} for row in rows])
    # The labels are uneven, which changes KTO's default weights in later commits.
    write_rows("labelled.jsonl", [row | {"label": n % 4 == 0} for n, row in enumerate(rows)])
    Path("reward.py").write_text(
        "def reward(prompt, completion, completion_ids):\n    return sum(completion_ids) % 7\n"
    )


def main(commit, checkout):
    checkout, archive = Path(checkout).resolve(), Path(__file__).resolve().with_name(commit)
    sys.path[0] = str(checkout)
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        write_inputs()
        for name, settings in RUNS[commit].items():
            data = "labelled.jsonl" if name == "kto" else "rows.jsonl"
            recipe, *overrides = f"{settings} {COMMON} data.path={data} hydra.run.dir={name}".split()
            command = [sys.executable, checkout / "recipes" / f"{recipe}.py", *overrides]
            subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(checkout / "src")})
            for folder in ("model", "adapter", "critic", "checkpoints/step_000004"):
                shutil.rmtree(Path(name, folder), ignore_errors=True)
        shutil.rmtree("__pycache__", ignore_errors=True)
        shutil.make_archive(str(archive), "xztar", owner="root", group="root")


if __name__ == "__main__":
    main(*sys.argv[1:])
