"""The self-test's `recipes` and `sharding` checks.

Each runs one step of a recipe, and compares its checkpoint and saved model with the reference implementation
in `oracle.py`.
"""

import io
import json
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
from padless.errors import UserError
from padless.launch.recipe import load_recipe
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
    require_small_error,
)
from padless.selftest.models import SMALL, random_model

END, END_ID = "<end>", 0
TEMPLATE = "{% for message in messages %}{{ message.content }}" + END + "{% endfor %}"
PROMPTS = [f"{'Count the sheep, one by one. ' * n}How many are there?" for n in (9, 2, 5, 1)]
ROWS = [
    {"prompt": p, "chosen": f"There are {len(p)}.", "rejected": p[: 4 + 9 * n]} for n, p in enumerate(PROMPTS)
]
# The source of a reward function that also logs each completion, so that the reference implementation can
# compute the loss on the same samples.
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


def recipe_checks(ranks: Ranks, dtype: torch.dtype) -> Section:
    for recipe in SETTINGS:
        yield recipe, partial(_check_recipe, recipe, dtype)
    lora = f"lora=default lora.rank=16 lora.alpha={16 * LORA_SCALE} train.gradient_checkpointing=true"
    yield "grpo, LoRA and checkpointing", partial(_check_recipe, "grpo", dtype, lora)
    yield "sft, eval_only", partial(_check_recipe, "sft", dtype, "eval_only=true")


def sharding_checks(ranks: Ranks, dtype: torch.dtype) -> Section:
    """Yield checks of one PPO step under FSDP.

    PPO exercises the most code, since it has a policy, a reference model and a critic, and it generates. Two
    ranks cannot share a GPU, so with a single GPU only the check with CPU offload runs.
    """
    if ranks.device.type == "cpu" or torch.cuda.device_count() > 1:
        yield "ppo, FSDP on 2 ranks", partial(_check_recipe, "ppo", dtype, nproc=2)
    offload = "distributed.cpu_offload=true"
    yield "ppo, FSDP with offload", partial(_check_recipe, "ppo", dtype, offload, nproc=1)


def _check_recipe(recipe: str, dtype: torch.dtype, extra: str = "", nproc: int = 0) -> Measurements:
    """Run one step of the recipe, and compare its outputs with the reference implementation.

    It runs on `nproc` new processes, or in this one if `nproc` is 0. `extra` holds more config overrides.
    """
    model, tokenizer = random_model("qwen3", **SMALL, tie_word_embeddings=True), byte_tokenizer()
    with tempfile.TemporaryDirectory() as temporary:
        folder, run = Path(temporary), Path(temporary, "run")
        model.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        (folder / "reward.py").write_text(REWARD)
        paths = {"model.name_or_path": "model", "data.path": "rows.jsonl", "hydra.run.dir": "run"}
        if recipe == "distill":
            _teacher().save_pretrained(folder / "teacher")
            tokenizer.save_pretrained(folder / "teacher")
            paths["teacher.name_or_path"] = "teacher"
        if "reward=file" in SETTINGS[recipe]:
            paths["reward.path"] = "reward.py"
        overrides = f"{COMMON} {SETTINGS[recipe]} train.precision={PRECISIONS[dtype]} {extra}".split()
        overrides += [f"{key}='{folder / name}'" for key, name in paths.items()]
        with mock.patch.dict("os.environ", PADLESS_CACHE=temporary):
            if nproc:
                _launch(recipe, overrides, nproc)
            else:
                _run_in_process(recipe, overrides)

        kernels = json.loads((run / "run.json").read_bytes())["kernels"]
        metrics = json.loads((run / "metrics.jsonl").read_bytes().splitlines()[-1])
        sequences, rewards = _trained_sequences(recipe, tokenizer, folder / "sampled.jsonl")
        if "eval/loss" in metrics:
            measurements = _check_eval_loss(metrics["eval/loss"], sequences, model, dtype)
        else:
            checkpoint = read_tensors(run / "checkpoints" / "step_000001")
            # With beta1 = 0, Adam's first moment is the gradient.
            expected = partial(_expected_moments, recipe, sequences, rewards, checkpoint)
            measurements = compare_with_oracle(checkpoint, expected, model, dtype)
            _check_saved_model(run / "model", checkpoint, model)
    return measurements | {"kernels": kernels, "logprob_gap": metrics.get("rollout/logprob_gap")}


def _run_in_process(recipe: str, overrides: list[str]) -> None:
    """Run a recipe quietly in this process. Importing torch in a new one would take longer than the run."""
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            load_recipe(recipe).run(overrides)
    except UserError as error:
        raise CheckFailed(f"{output.getvalue()}{error}") from None


def _launch(recipe: str, overrides: list[str], nproc: int) -> None:
    script = str(recipe_file(recipe))
    command = [sys.executable, "-m", "padless", "launch", f"--nproc={nproc}", script, *overrides]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            errors = launcher.communicate(timeout=120)[1]
        finally:
            launcher.terminate()  # this ends its ranks too, should they hang
    if launcher.returncode:
        raise CheckFailed(errors)


def _teacher() -> Any:
    return random_model("llama", **SMALL)


def byte_tokenizer() -> Any:
    """Return a tokenizer with a token for each byte, which needs no download."""
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE)


def _trained_sequences(recipe: str, tokenizer: Any, sampled: Path) -> tuple[list[Sequence], list[float]]:
    """Return the sequences that the recipe's one step trained on, in order of prompt, and their rewards.

    The rewards are 0 for a recipe that is not RL.
    """
    if sampled.exists():
        samples = sorted(map(json.loads, sampled.read_bytes().splitlines()))
    else:
        sides = ("chosen", "rejected") if recipe == "dpo" else ("chosen",)
        samples = [(row["prompt"], tokenizer.encode(row[side] + END), 0) for row in ROWS for side in sides]
    sequences = []
    for text, reply, _ in samples:
        prompt = tokenizer.encode(text + END)
        sequences.append(Sequence(np.array(prompt + reply, np.int64), len(prompt)))
    return sequences, [reward for *_, reward in samples]


def _expected_moments(
    recipe: str, sequences: list[Sequence], rewards: list[float], checkpoint: Tensors, model: Any
) -> Tensors:
    """Return the values that Adam's `exp_avg` should have in the checkpoint after one step, by tensor name.

    The run has beta1 = 0, so `exp_avg` is just the gradient, which is computed here with the reference
    implementation. In the first step the policy equals its reference model, and nothing is clipped.
    """
    expected = {}
    if recipe == "sft":
        loss = oracle.sft(model, sequences)
    elif recipe == "dpo":
        loss = oracle.dpo(model, model, sequences, BETA)
    elif recipe == "distill":
        teacher = _teacher().to(model.dtype)
        loss = torch.cat([oracle.divergences(model, teacher, seq, "jsd") for seq in sequences]).mean()
    elif recipe == "grpo":
        loss = _grpo_loss(model, sequences, rewards)
    else:
        loss, value_loss = _ppo_losses(model, sequences, rewards, checkpoint)
        for name, gradient in gradients(value_loss, model.base_model).items():
            expected[f"critic/exp_avg/model.{name}"] = gradient

    has_lora = any("lora_" in key for key in checkpoint)
    for name, gradient in gradients(loss, model).items():
        layer = name.removesuffix(".weight")
        lora_a = checkpoint.get(f"policy/weight/model.{layer}.lora_A.default.weight")
        if lora_a is not None:
            # The adapter adds scale * B @ A to the weight. B starts at zero, so A has not moved.
            key = f"policy/exp_avg/model.{layer}.lora_B.default.weight"
            expected[key] = LORA_SCALE * gradient.float() @ lora_a.T
        elif not has_lora:
            expected[f"policy/exp_avg/model.{name}"] = gradient
    return expected


def _grpo_loss(model: Any, sequences: list[Sequence], rewards: list[float]) -> torch.Tensor:
    logprobs = [oracle.logprobs(model, sequence) for sequence in sequences]
    old_logprobs = [row.detach() for row in logprobs]
    groups = np.reshape(rewards, (len(ROWS), -1)).tolist()
    advantages = [(r - fmean(group)) / (stdev(group) + 1e-6) for group in groups for r in group]
    return oracle.grpo(logprobs, old_logprobs, old_logprobs, advantages, 1, 1, BETA)


def _ppo_losses(
    model: Any, sequences: list[Sequence], rewards: list[float], checkpoint: Tensors
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return PPO's policy loss and value loss, computed by the reference implementation.

    The value head is read from `checkpoint`. The critic's learning rate is 0, so the step has not changed it.
    """
    logprobs = [oracle.logprobs(model, sequence) for sequence in sequences]
    old_logprobs = [row.detach() for row in logprobs]
    weight, bias = checkpoint["critic/weight/value_weight"], checkpoint["critic/weight/value_bias"]
    values = [oracle.values(model, weight, bias, sequence) for sequence in sequences]
    old_values = [row.detach() for row in values]

    advantages = []
    for sequence, reward, row in zip(sequences, rewards, values):
        if sequence.tokens[-1] != END_ID:
            reward -= PENALTY
        token_rewards = [0.0] * (len(row) - 1) + [reward]
        advantages.append(torch.tensor(oracle.gae(token_rewards, row.tolist(), 1, LAMBDA)))
    flat = torch.cat(advantages)
    whitened = [(row - flat.mean()) / flat.std() for row in advantages]
    returns = [row + value for row, value in zip(advantages, old_values)]
    policy_loss = oracle.token_sum(logprobs, old_logprobs, whitened, 1, 1) / len(flat)
    return policy_loss, oracle.value_error(values, old_values, returns, 1)


@torch.no_grad()
def _check_eval_loss(loss: float, sequences: list[Sequence], model: Any, dtype: torch.dtype) -> Measurements:
    error = abs(loss / float(oracle.sft(model, sequences)) - 1)
    return require_small_error(error, "eval/loss", torch.finfo(dtype).eps + 1e-5)


def _check_saved_model(folder: Path, checkpoint: Tensors, model: Any) -> None:
    """Check that the saved model equals the initial model plus one AdamW step, with any adapter merged."""
    exported = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    for name, before in model.named_parameters():
        change, layer = torch.zeros(()), f"policy/weight/model.{name.removesuffix('.weight')}"
        if (gradient := checkpoint.get(f"policy/exp_avg/model.{name}")) is not None:
            change = -LR * gradient / (gradient.abs() + EPS)
        elif (lora_b := checkpoint.get(f"{layer}.lora_B.default.weight")) is not None:
            change = LORA_SCALE * lora_b @ checkpoint[f"{layer}.lora_A.default.weight"]
        if not torch.allclose(exported[name], before + change, rtol=0, atol=LR / 100):
            raise CheckFailed(f"the saved model's {name} is not the initial weight plus AdamW's update")
