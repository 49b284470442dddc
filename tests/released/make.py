"""Makes the archive of runs that `test_released.py` resumes. Run it once for each released format.

    python tests/released/make.py <a checkout of that release> tests/released/format_1.tar.xz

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

if __name__ == "__main__":
    release, archive = (Path(argument).resolve() for argument in sys.argv[1:])
    sys.path[0] = str(release)
    from tests.tiny import save_tiny

    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        save_tiny(
            Path("model"), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
        rows = [{"prompt": f"Say {n}.", "completion": f"{n}" * n, "rejected": "no"} for n in range(1, 21)]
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
