"""The cases of `gpu_cost.py` and `gpu_time.py`: models' shapes, batches, and what each case runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import SMOLLM2
from transformers import AutoConfig, AutoTokenizer
from versus_cases import gsm8k_fewshot_prompts, gsm8k_solutions, hh_pairs

from padless.batch import Batch, Sequence, Tokens
from padless.config import DistillLossConfig, DPOLossConfig, LoraConfig, PolicyLossConfig, RunConfig
from padless.divergence import Divergence
from padless.learner import Learner
from padless.losses import divergence_loss, dpo_loss, pair_weights, policy_loss, sft_loss, token_weights
from padless.selftest.cost.learners import H100Run

GROUP, PAIRS, PROMPTS = 8, 128, 32  # a step of the recipes by default


def shape(model_type: str, vocabulary: int, *sizes: int, tied: bool = False, **others: Any) -> Any:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
    settings = dict(zip(names.split(), sizes, strict=True)) | others
    return AutoConfig.for_model(model_type, vocab_size=vocabulary, tie_word_embeddings=tied, **settings)


QWEN3_06B = shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, tied=True)
QWEN3_8B = shape("qwen3", 151936, 4096, 12288, 36, 32, 8, 128)
OLMOE_7B = shape("olmoe", 50304, 2048, 1024, 16, 16, 16, 128, num_experts=64, num_experts_per_tok=8)
QWEN35_08B = shape("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, tied=True, linear_num_value_heads=16)
GEMMA3_1B = shape("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, tied=True, sliding_window=512)


class Random:
    """Seeded tokens and lengths."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def tokens(self, count: Any) -> Tokens:
        return self.rng.integers(0, 50_000, int(count), dtype=np.int32)

    def lengths(self, count: int, mean: float, sigma: float, most: int = 4096) -> Any:
        """Log-normal."""
        return np.clip(self.rng.lognormal(np.log(mean) - sigma**2 / 2, sigma, count), 2, most).astype(int)

    def group(self, prompt: Tokens, lengths: Any) -> list[Sequence]:
        return [Sequence(np.append(prompt, self.tokens(length)), len(prompt)) for length in lengths]


def even_rows(_: Path | None, rows: int = 16) -> Batch:
    return Batch.of([Sequence(row, 1)] for row in Random().tokens(rows * 1024).reshape(rows, 1024))


def uneven_rows(_: Path | None, ranks: int = 8) -> Batch:
    """16 rows and 16,384 tokens for each rank."""
    random = Random()
    lengths = random.lengths(16 * ranks, 1024, 0.5)
    ends = np.round(lengths.cumsum() * ranks * 16384 / lengths.sum()).astype(int)
    return Batch.of([Sequence(row, 1)] for row in np.split(random.tokens(ends[-1]), ends[:-1]))


def short_prompts(_: Path | None) -> Batch:
    """Prompts of 150 tokens, and replies of 1,000 in the mean."""
    random = Random()
    return Batch.of(
        random.group(random.tokens(150), random.lengths(GROUP, 1000, 0.5, 2048)) for _ in range(8)
    )


def documents(_: Path | None) -> Batch:
    """Two prompts of 20,000 tokens, which are cut across passes, and replies of 500 in the mean."""
    random = Random()
    return Batch.of(random.group(random.tokens(20_000), random.lengths(GROUP, 500, 0.5)) for _ in range(2))


def preference_pairs(data: Path | None) -> Batch:
    if data:
        rows = islice(hh_pairs(data), PAIRS)
        return Batch.of(tokenised((row["prompt"], [row["chosen"], row["rejected"]]) for row in rows), True)
    random = Random()
    header, prompts = random.tokens(24), random.lengths(PAIRS, 125, 0.9)
    starts = (np.append(header, random.tokens(length)) for length in prompts)
    return Batch.of((random.group(start, random.lengths(2, 46, 0.85)) for start in starts), paired=True)


def fewshot_groups(data: Path | None, prompts: int = PROMPTS) -> Batch:
    """Three worked problems and a question. Other problems' solutions stand for the samples."""
    if data:
        solutions = (row["completion"] for row in gsm8k_solutions(data))
        rows = islice(gsm8k_fewshot_prompts(data), prompts)
        return Batch.of(tokenised((row["prompt"], list(islice(solutions, GROUP))) for row in rows))
    random = Random()
    worked, questions = random.tokens(606), random.lengths(prompts, 72, 0.35)
    starts = (np.append(worked, random.tokens(length)) for length in questions)
    return Batch.of(random.group(start, random.lengths(GROUP, 128, 0.42)) for start in starts)


def tokenised(groups: Any) -> list[list[Sequence]]:
    tokenizer, sequences = AutoTokenizer.from_pretrained(SMOLLM2), []
    for messages, replies in groups:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids = ([*prompt, *tokenizer.encode(reply), tokenizer.eos_token_id] for reply in replies)
        sequences.append([Sequence(np.array(each, dtype=np.int32), len(prompt)) for each in ids])
    return sequences


# Each builds its models, and returns the work to count.
Work = Callable[[H100Run, Learner, Batch], Callable[[], object]]


def sft(_: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    return partial(policy.update, batch, sft_loss, weights=token_weights(batch.loss_mask))


def dpo(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """The reference's pass is counted too."""
    reference, loss = run.frozen(), partial(dpo_loss, cfg=DPOLossConfig())
    columns = {"weights": pair_weights(len(batch)), "mask": batch.loss_mask}
    return lambda: policy.update(batch, loss, reference=reference.score(batch).sum(-1), **columns)


def grpo(_: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    columns = {"weights": token_weights(batch.loss_mask), "advantages": torch.ones(len(batch))}
    return partial(policy.update, batch, partial(policy_loss, cfg=PolicyLossConfig()), **columns)


def distill(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """The reverse KL to a teacher of Qwen3-8B's shape, whose pass is counted too."""
    against = Divergence.of(run.frozen(QWEN3_8B), DistillLossConfig("reverse_kl"))
    return partial(
        policy.update, batch, divergence_loss, against=against, weights=token_weights(batch.loss_mask)
    )


@dataclass(frozen=True)
class Case:
    model: Any
    batch: Callable[[Path | None], Batch]
    work: Work = sft
    ranks: int = 1
    has_peer: bool = False  # where nothing is shared, the peer runs the very same kernels
    cfg: RunConfig = field(default_factory=RunConfig)


CASES = {
    "sft_0.6b": Case(QWEN3_06B, even_rows),
    "sft_8b": Case(QWEN3_8B, uneven_rows, ranks=8),
    "dpo_0.6b": Case(QWEN3_06B, preference_pairs, dpo, has_peer=True),
    "fewshot_0.6b": Case(QWEN3_06B, fewshot_groups, grpo, has_peer=True),
    "short_prompts_0.6b": Case(QWEN3_06B, short_prompts, grpo, has_peer=True),
    "distill_0.6b": Case(QWEN3_06B, even_rows, distill),
    "lora_8b": Case(QWEN3_8B, partial(uneven_rows, ranks=1), cfg=RunConfig(lora=LoraConfig(rank=16))),
    "hybrid_0.8b": Case(QWEN35_08B, partial(fewshot_groups, prompts=8), grpo, has_peer=True),
    "experts_7b": Case(OLMOE_7B, uneven_rows, ranks=8),
    "documents_1b": Case(GEMMA3_1B, documents, grpo, has_peer=True),
}
