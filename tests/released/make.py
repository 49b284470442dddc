"""Makes the archive of runs that `test_released.py` resumes. Run it once for each released format.

    python tests/released/make.py <a checkout of that release> tests/released/format_1.tar.xz

Format 1's is from commit 84d3c11, which like 0.1.0 wrote no checksums and had other defaults.
Each run is left as if killed late: its checkpoint is step 2's, and `metrics.jsonl` has all four steps.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON = (
    "model.name_or_path=model data=file data.path=rows.jsonl data.eval_fraction=0.1 train.precision=fp32 "
)
COMMON += "train.max_steps=4 checkpoint.every=2 eval.every=2"
SHORT = "rollout.stop=[a,e,i,o,u,A,E,I,O,U]"
RUNS = {
    "sft": "sft",
    "sft_lora": "sft lora=default lora.rank=2",
    "dpo": "dpo",
    "grpo": f"grpo {SHORT}",
    "gspo": f"grpo loss=gspo reward=file reward.path=reward.py {SHORT}",
    "ppo": "ppo reward=file reward.path=reward.py rollout.max_new_tokens=6",
}
SHRINK = 2**-10


def save_sensitive_model(folder):
    """A tiny model that four steps at the default learning rates move by far more than rounding does.

    Its residual stream is scaled down, which the norms undo. Adam's steps do not shrink with the weights.
    """
    from tests.tiny import tiny_model, tiny_tokenizer  # the release's own

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = tiny_model(**shape, rms_norm_eps=1e-6 * SHRINK**2)
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
            weight.data *= SHRINK
    model.model.norm.weight.data /= SHRINK  # the head is tied to the embedding
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


if __name__ == "__main__":
    release, archive = (Path(argument).resolve() for argument in sys.argv[1:])
    sys.path[0] = str(release)

    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        save_sensitive_model(Path("model"))
        # Words of one letter, which random replies hit often enough for `f1` to give GRPO a gradient.
        words = "bcdfghjklmnpqrstvwxyz0123456789"
        rows = [
            {"prompt": f"Say {n}.", "completion": " ".join(words[: 10 + n]), "rejected": "no"}
            for n in range(1, 21)
        ]
        Path("rows.jsonl").write_text(
            "".join(json.dumps(row | {"chosen": row["completion"]}) + "\n" for row in rows)
        )
        Path("reward.py").write_text(
            "def reward(prompt, completion, completion_ids):\n    return sum(completion_ids) % 7\n"
        )
        for name, settings in RUNS.items():
            recipe, *overrides = f"{settings} {COMMON} hydra.run.dir={name}".split()
            command = [sys.executable, release / "recipes" / f"{recipe}.py", *overrides]
            subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(release / "src")})
            for folder in ("model", "adapter", "checkpoints/step_000004"):
                shutil.rmtree(Path(name, folder), ignore_errors=True)
        shutil.rmtree("__pycache__", ignore_errors=True)
        shutil.make_archive(str(archive).removesuffix(".tar.xz"), "xztar", owner="root", group="root")
