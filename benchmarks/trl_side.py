"""TRL's side of `versus_trl.py`: train on one job and write `metrics.jsonl` beside it, in padless's keys.

python benchmarks/trl_side.py FOLDER/job.json
"""

import json
import resource
import sys
from pathlib import Path
from typing import Any

import torch
import trl
from agent_environment import Environment
from agent_script import Script, force_in_continuous_batching, force_in_generate
from alternate import end_turn
from datasets import Dataset
from fixed_lengths import fix_in_transformers
from harness import DEVICE, write_jsonl
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainerCallback
from versus_cases import tool_template

TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    "reward_model": (trl.RewardTrainer, trl.RewardConfig),
    "distill": (trl.DistillationTrainer, trl.DistillationConfig),
}


def peak_memory_gib() -> float:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


class StepRecorder(TrainerCallback):
    """A turn runs from one step's end to the next, so collating and generation are inside."""

    def __init__(self, script: Script | None) -> None:
        self.script = script
        self.rows: list[dict[str, Any]] = []
        self.tokens_so_far = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        end_turn()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.rows.append({"step": len(self.rows) + 1, "perf/peak_memory_gib": peak_memory_gib()})
        end_turn()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" not in logs:  # the summary at the end of training
            return
        self.rows[-1]["train/loss"] = logs["loss"]
        self.rows[-1]["padding/real_tokens"] = logs["num_tokens"] - self.tokens_so_far
        self.tokens_so_far = logs["num_tokens"]
        if "completions/mean_length" in logs:
            self.rows[-1]["rollout/length"] = logs["completions/mean_length"]
        if self.script:
            self.rows[-1] |= self.script.take_counts()
            # TRL's own count leaves the tools' results out.
            self.rows[-1]["padding/real_tokens"] = self.rows[-1]["script/episode_tokens"]
            self.rows[-1]["reward/mean"] = logs["reward"]


def length_in_characters(completions: list[str], **_: Any) -> list[float]:
    return [float(len(completion)) for completion in completions]


def as_plain_text(row: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Given messages, TRL would also train on the template's text after the end of the turn."""
    prompt = tokenizer.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True)
    return row | {"prompt": prompt}


def as_dialogues(row: dict[str, Any]) -> dict[str, Any]:
    """A reward model reads all that the template writes."""
    return row | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}


def group_by_length(
    rows: list[dict[str, Any]], warmup_rows: int, tokenizer: PreTrainedTokenizerBase
) -> list[dict[str, Any]]:
    """Sort as TRL's `group_by_length` does, but without moving a row into or out of the timed steps."""

    def padded_length(row: dict[str, Any]) -> int:
        prompt = as_plain_text(row, tokenizer)["prompt"]
        return max(len(tokenizer.encode(prompt + text)) for column, text in row.items() if column != "prompt")

    parts = rows[:warmup_rows], rows[warmup_rows:]
    return [row for part in parts for row in sorted(part, key=padded_length, reverse=True)]


def main(job_path: Path) -> None:
    job = json.loads(job_path.read_text(encoding="utf-8"))
    if job["generates"]:  # cuDNN would plan anew for each length, which takes longer than the step
        torch.backends.cuda.enable_cudnn_sdp(False)
    trainer_class, config_class = TRAINERS[job["recipe"]]
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    script = Script(**job["script"]) if job["script"] else None
    rows = group_by_length(job["rows"], job["warmup_rows"], tokenizer) if job["sorted"] else job["rows"]
    if job["recipe"] == "reward_model":
        rows = list(map(as_dialogues, rows))
    elif not script:
        rows = [as_plain_text(row, tokenizer) for row in rows]
    judge: dict[str, Any] = {}
    if script:
        tokenizer.chat_template = tool_template().read_text(encoding="utf-8")
        judge["environment_factory"] = Environment
    elif job["recipe"] == "grpo":
        judge["reward_funcs"] = length_in_characters
    elif job["teacher"]:
        judge["teacher_model"] = job["teacher"]
    recorder = StepRecorder(script)
    trainer = trainer_class(
        model=job["model"],
        args=config_class(output_dir=str(job_path.parent), **job["settings"]),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[recorder],
        **judge,
    )
    if script:
        force_in_generate(script, trainer.model)
        force_in_continuous_batching(script)
    elif job["lengths"]:
        fix_in_transformers(trainer.model, job["lengths"], tokenizer.eos_token_id)
    trainer.train()
    write_jsonl(job_path.with_name("metrics.jsonl"), recorder.rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
