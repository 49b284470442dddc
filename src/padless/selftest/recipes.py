"""Each recipe for one step, from its command line to its checkpoint, against the oracle."""

import io
import json
import runpy
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from padless.batch import Sequence
from padless.checkpoints.load import read_tensors
from padless.model.loading import PRECISIONS
from padless.parallel.ranks import Ranks
from padless.paths import recipe_file
from padless.selftest import oracle
from padless.selftest.checks import (
    CheckFailed,
    Measurements,
    Section,
    Tensors,
    compare_with_oracle,
    gradients,
)
from padless.selftest.models import SMALL, random_model

END = "<end>"
TEMPLATE = "{% for message in messages %}{{ message.content }}" + END + "{% endfor %}"
PROMPTS = [f"{'Count the sheep, one by one. ' * n}How many are there?" for n in (9, 2, 5, 1)]
ROWS = [
    {"prompt": p, "chosen": f"There are {len(p)}.", "rejected": p[: 4 + 9 * n]} for n, p in enumerate(PROMPTS)
]
# It keeps what was sampled, for the oracle.
REWARD = """
import json, pathlib

def reward(prompt, completion, completion_ids, **row):
    score = sum(completion_ids) % 11 / 10
    with pathlib.Path(__file__).with_name("sampled.jsonl").open("a") as file:
        file.write(json.dumps([prompt, completion_ids, score]) + "\\n")
    return score
"""
LR, EPS, BETA, LAMBDA, LORA_SCALE, PENALTY = 1e-3, 1e-4, 0.1, 0.9, 2, 0.5
COMMON = (
    f"data=file train.batch_size={len(ROWS)} train.max_steps=1 train.minibatches=1 train.max_grad_norm=null "
    f"scheduler=constant optimizer.lr={LR} optimizer.eps={EPS} optimizer.beta1=0 rollout.max_new_tokens=20 "
    "model.save_precision=fp32"
)
RL = f"reward=file rollout.group_size=4 loss.beta={BETA}"
SETTINGS = {
    "sft": "data.columns.completion=chosen",
    "dpo": f"loss.beta={BETA}",
    "distill": "data.columns.completion=chosen on_policy=false loss=jsd",
    "grpo": RL,
    "ppo": f"{RL} loss.gae_lambda={LAMBDA} loss.critic_lr=0 loss.critic_warmup_steps=0 "
    f"loss.missing_eos_penalty={PENALTY}",
}


def recipes(ranks: Ranks, dtype: torch.dtype) -> Section:
    for recipe in SETTINGS:
        yield recipe, partial(_check, recipe, dtype)
    lora = [
        "lora=default",
        "lora.rank=16",
        f"lora.alpha={16 * LORA_SCALE}",
        "train.gradient_checkpointing=true",
    ]
    yield "grpo, LoRA and checkpointing", partial(_check, "grpo", dtype, lora)
    yield "sft, eval_only", partial(_check, "sft", dtype, ["eval_only=true"])


def sharding(ranks: Ranks, dtype: torch.dtype) -> Section:
    """PPO, because it has three models and generates. One GPU is sharded only under offload."""
    if ranks.device.type == "cpu" or torch.cuda.device_count() > 1:
        yield "ppo, FSDP on 2 ranks", partial(_check, "ppo", dtype, nproc=2)
    yield "ppo, FSDP with offload", partial(_check, "ppo", dtype, ["distributed.cpu_offload=true"], nproc=1)


def _check(recipe: str, dtype: torch.dtype, extra: list[str] | None = None, nproc: int = 0) -> Measurements:
    model, tokenizer = random_model("qwen3", **SMALL, tie_word_embeddings=True), _byte_tokenizer()
    with tempfile.TemporaryDirectory() as temporary:
        folder, run = Path(temporary), Path(temporary, "run")
        for part in (model, tokenizer):
            part.save_pretrained(folder / "model")
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        (folder / "reward.py").write_text(REWARD)
        paths = {"model.name_or_path": "model", "data.path": "rows.jsonl", "hydra.run.dir": "run"}
        if recipe == "distill":
            for part in (_teacher(), tokenizer):
                part.save_pretrained(folder / "teacher")
            paths["teacher.name_or_path"] = "teacher"
        paths |= {"reward.path": "reward.py"} if "reward=file" in SETTINGS[recipe] else {}
        overrides = [*COMMON.split(), *SETTINGS[recipe].split(), f"train.precision={PRECISIONS[dtype]}"]
        overrides += [*(extra or ()), *(f"{key}='{folder / name}'" for key, name in paths.items())]
        with mock.patch.dict("os.environ", PADLESS_CACHE=temporary):
            _run(recipe, overrides, nproc)

        facts = json.loads((run / "run.json").read_bytes())
        metrics = json.loads((run / "metrics.jsonl").read_bytes().splitlines()[-1])
        sequences, rewards = _sequences(recipe, tokenizer, folder / "sampled.jsonl")
        if "eval/loss" in metrics:
            figures = _hold_evaluation(metrics["eval/loss"], sequences, model, dtype)
        else:
            stored = read_tensors(run / "checkpoints" / "step_000001")
            # With beta1 = 0, Adam's first moment is the gradient.
            expected = partial(_expected_moments, recipe, sequences, rewards, stored)
            figures = compare_with_oracle(stored, expected, model, dtype)
            _hold_export(run / "model", stored, model)
    return figures | {"kernels": facts["kernels"], "logprob_gap": metrics.get("rollout/logprob_gap")}


def _run(recipe: str, overrides: list[str], nproc: int) -> None:
    """In this process unless it needs a launcher: starting torch takes longer than such a run."""
    script, output = str(recipe_file(recipe)), io.StringIO()
    if nproc:
        command = [sys.executable, "-m", "padless", "launch", f"--nproc={nproc}", script, *overrides]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as launcher:
            try:
                errors = launcher.communicate(timeout=120)[1]
            finally:
                launcher.terminate()  # which ends its ranks too, should they hang
        if launcher.returncode:
            raise CheckFailed(errors)
        return
    try:
        with mock.patch("sys.argv", [script, *overrides]), redirect_stdout(output), redirect_stderr(output):
            runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        raise (CheckFailed(output.getvalue()) if end.code == 1 else KeyboardInterrupt()) from None


def _teacher() -> Any:
    return random_model("llama", **SMALL)


def _byte_tokenizer() -> Any:
    vocabulary = {
        token: number for number, token in enumerate([END, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE)


def _sequences(recipe: str, tokenizer: Any, sampled: Path) -> tuple[list[Sequence], list[float]]:
    """What the step trained on, a prompt after another, and in RL the rewards."""
    if sampled.exists():
        samples = sorted(map(json.loads, sampled.read_bytes().splitlines()))
    else:
        sides = ("chosen", "rejected") if recipe == "dpo" else ("chosen",)
        samples = [(row["prompt"], tokenizer.encode(row[side] + END), 0) for row in ROWS for side in sides]
    sequences = []
    for text, reply, _ in samples:
        prompt = tokenizer.encode(text + END)
        sequences.append(Sequence(np.array(prompt + reply, np.int32), len(prompt)))
    return sequences, [reward for *_, reward in samples]


def _expected_moments(
    recipe: str, sequences: list[Sequence], rewards: list[float], stored: Tensors, model: Any
) -> Tensors:
    """In step 1 the policy is its own reference, and nothing is clipped."""
    expected = {}
    if recipe in ("sft", "dpo"):
        loss = oracle.sft(model, sequences) if recipe == "sft" else oracle.dpo(model, model, sequences, BETA)
    elif recipe == "distill":
        teacher = _teacher().to(model.dtype)
        loss = torch.cat([oracle.divergences(model, teacher, each, "jsd") for each in sequences]).mean()
    else:
        new = [oracle.logprobs(model, sequence) for sequence in sequences]
        old = [row.detach() for row in new]
    if recipe == "grpo":
        groups = np.reshape(rewards, (len(ROWS), -1)).tolist()
        advantages = [(r - fmean(group)) / (stdev(group) + 1e-6) for group in groups for r in group]
        loss = oracle.grpo(new, old, old, advantages, 1, 1, BETA)
    if recipe == "ppo":
        head = (stored[f"critic/weight/value_{part}"] for part in ("weight", "bias"))
        values = list(map(partial(oracle.values, model, *head), sequences))
        rewards = [reward - PENALTY * bool(s.tokens[-1]) for reward, s in zip(rewards, sequences)]  # END is 0
        gains = [
            torch.tensor(oracle.gae([0] * (len(value) - 1) + [reward], value.tolist(), 1, LAMBDA))
            for value, reward in zip(values, rewards)
        ]
        flat, before = torch.cat(gains), [value.detach() for value in values]
        loss = oracle.token_sum(new, old, [(gain - flat.mean()) / flat.std() for gain in gains], 1, 1) / len(
            flat
        )
        error = oracle.value_error(values, before, [gain + value for gain, value in zip(gains, before)], 1)
        expected = {f"critic/exp_avg/model.{n}": g for n, g in gradients(error, model.base_model).items()}

    for name, gradient in gradients(loss, model).items():
        layer = name.removesuffix(".weight")
        if (down := stored.get(f"policy/weight/model.{layer}.lora_A.default.weight")) is not None:
            # The adapter adds scale B A to the weight. B starts at zero, so A has not moved.
            expected[f"policy/exp_avg/model.{layer}.lora_B.default.weight"] = (
                LORA_SCALE * gradient.float() @ down.T
            )
        elif not any("lora_" in key for key in stored):
            expected[f"policy/exp_avg/model.{name}"] = gradient
    return expected


@torch.no_grad()
def _hold_evaluation(loss: float, sequences: list[Sequence], model: Any, dtype: torch.dtype) -> Measurements:
    error = abs(loss / float(oracle.sft(model, sequences)) - 1)
    limit = torch.finfo(dtype).eps + 1e-5
    if not error <= limit:
        raise CheckFailed(f"eval/loss is {error:.2g} off the oracle's, where rounding explains {limit:.2g}")
    return {"error": error, "limit": limit}


def _hold_export(folder: Path, stored: Tensors, model: Any) -> None:
    """The saved model is the starting one after AdamW's first step, or with its adapter merged."""
    exported = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    for name, before in model.named_parameters():
        change, layer = torch.zeros(()), f"policy/weight/model.{name.removesuffix('.weight')}"
        if (gradient := stored.get(f"policy/exp_avg/model.{name}")) is not None:
            change = -LR * gradient / (gradient.abs() + EPS)
        elif (up := stored.get(f"{layer}.lora_B.default.weight")) is not None:
            change = LORA_SCALE * up @ stored[f"{layer}.lora_A.default.weight"]
        if not torch.allclose(exported[name], before + change, rtol=0, atol=LR / 100):
            raise CheckFailed(f"the saved model's {name} is not what the step should have made it")
