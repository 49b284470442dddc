"""Runs a TRL trainer that pauses after each step, so that `versus_trl.py` can time it against padless.

    python benchmarks/trl_side.py FOLDER/job.json

`versus_trl.py` writes the job file. The metrics go to `FOLDER/metrics.jsonl`, under padless's metric names.
"""

import base64
import json
import resource
import sys
from pathlib import Path
from typing import Any

import torch
import trl
from agent_environment import Environment
from alternate import end_turn
from datasets import Dataset, Image
from forced_tokens import (
    AgentScript,
    force_lengths_in_generate,
    force_script_in_continuous_batching,
    force_script_in_generate,
)
from harness import DEVICE, write_jsonl
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    TrainerCallback,
)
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
    """A trainer callback that records each step's metrics, and ends the process's turn after each step.

    A turn runs from the end of one step to the end of the next, so it includes collation and generation.
    """

    def __init__(self, script: AgentScript | None) -> None:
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
            self.rows[-1] |= self.script.pop_token_counts()
            # TRL's own token count leaves out the tool results.
            self.rows[-1]["padding/real_tokens"] = self.rows[-1]["script/episode_tokens"]
            self.rows[-1]["reward/mean"] = logs["reward"]


def length_in_characters(completions: list[Any], **_: Any) -> list[float]:
    """Return each completion's length. A completion is a message in a list if its prompt has an image."""
    return [float(len(text if isinstance(text, str) else text[0]["content"])) for text in completions]


def render_prompt(row: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Return the row with its prompt rendered as text by the chat template.

    Given messages, TRL would also train on the template's text after the end-of-turn token.
    """
    prompt = tokenizer.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True)
    return row | {"prompt": prompt}


def wrap_replies_in_messages(row: dict[str, Any]) -> dict[str, Any]:
    """Return a pair with both replies as assistant messages, so that TRL scores the entire dialogues."""
    return row | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}


def group_by_length(
    rows: list[dict[str, Any]], warmup_rows: int, tokenizer: PreTrainedTokenizerBase
) -> list[dict[str, Any]]:
    """Sort the rows by length as TRL's `group_by_length` does, but warm-up and timed rows separately."""

    def padded_length(row: dict[str, Any]) -> int:
        prompt = render_prompt(row, tokenizer)["prompt"]
        return max(len(tokenizer.encode(prompt + text)) for column, text in row.items() if column != "prompt")

    parts = rows[:warmup_rows], rows[warmup_rows:]
    return [row for part in parts for row in sorted(part, key=padded_length, reverse=True)]


def prepare_for_images(job: dict[str, Any]) -> dict[str, Any]:
    """Return the trainer's model with its vision tower frozen, its one-tile processor, and its dataset."""
    model = AutoModelForImageTextToText.from_pretrained(
        job["model"], **job["settings"].pop("model_init_kwargs")
    )
    for tower in model.model.vision_model, model.model.connector:
        tower.requires_grad_(False)
    rows = [
        (wrap_replies_in_messages(row) if "chosen" in row else row)
        | {"image": {"bytes": base64.b64decode(row["image"].partition(",")[2])}}
        for row in job["rows"]
    ]
    return {
        "model": model,
        "processing_class": AutoProcessor.from_pretrained(job["model"], do_image_splitting=False),
        "train_dataset": Dataset.from_list(rows).cast_column("image", Image()),
    }


def main(job_path: Path) -> None:
    job = json.loads(job_path.read_text(encoding="utf-8"))
    if job["generates"]:  # cuDNN attention plans anew for each length, which takes longer than the step
        torch.backends.cuda.enable_cudnn_sdp(False)
    trainer_class, config_class = TRAINERS[job["recipe"]]
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    script = AgentScript(**job["script"]) if job["script"] else None
    rows = group_by_length(job["rows"], job["warmup_rows"], tokenizer) if job["sorted"] else job["rows"]
    if job["recipe"] == "reward_model":
        rows = list(map(wrap_replies_in_messages, rows))
    elif not script:
        rows = [render_prompt(row, tokenizer) for row in rows]
    trainer_kwargs = {
        "model": job["model"],
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(rows),
    }
    if "image" in rows[0]:
        trainer_kwargs = prepare_for_images(job)
    if script:
        tokenizer.chat_template = tool_template().read_text(encoding="utf-8")
        trainer_kwargs["environment_factory"] = Environment
    elif job["recipe"] == "grpo":
        trainer_kwargs["reward_funcs"] = length_in_characters
    elif job["teacher"]:
        trainer_kwargs["teacher_model"] = job["teacher"]
    recorder = StepRecorder(script)
    trainer = trainer_class(
        args=config_class(output_dir=str(job_path.parent), **job["settings"]),
        callbacks=[recorder],
        **trainer_kwargs,
    )
    if script:
        force_script_in_generate(script, trainer.model)
        force_script_in_continuous_batching(script)
    elif job["lengths"]:
        force_lengths_in_generate(trainer.model, job["lengths"], tokenizer.eos_token_id)
    trainer.train()
    write_jsonl(job_path.with_name("metrics.jsonl"), recorder.rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
