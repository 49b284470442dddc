"""Compare the peak memory and time of SFT on one long sequence, split across passes and in one pass.

    python benchmarks/long_sequence.py --precision fp32

Each measurement runs in a fresh process. Its first step trains on a short row, so that the optimizer's state
is in memory during the second step, which is measured. In one pass, 8,192 tokens need about 14 GiB in fp32.
"""

import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent_environment import random_words
from harness import build_model_parser, print_table, run_recipe, write_jsonl
from transformers import AutoTokenizer

PROMPT = [{"role": "user", "content": "Write a long list."}]


def run_long_step(length: int, budget: int, model: str, precision: str) -> dict[str, Any]:
    """Return the metrics of an SFT step on one sequence of `length` tokens, nearly all of them supervised."""
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(PROMPT, add_generation_prompt=True)
    reply_lengths = 8, length - len(prompt["input_ids"]) - 1  # minus the end-of-turn token
    rows = [
        {"prompt": PROMPT, "completion": random_words(random.Random(0), count)} for count in reply_lengths
    ]
    with tempfile.TemporaryDirectory() as folder:
        overrides = [
            f"model.name_or_path='{model}'",
            "data=file",
            f"data.path='{write_jsonl(Path(folder, 'rows.jsonl'), rows)}'",
            f"data.max_length={length}",
            "sampler=sequential",
            "train.batch_size=1",
            "train.max_steps=2",
            f"train.precision={precision}",
            f"microbatch.max_tokens={budget}",
            "optimizer.lr=1e-6",
            "checkpoint.every=0",
        ]
        step = run_recipe("sft", overrides).rows[-1]
    if (tokens := step["padding/real_tokens"]) != length:
        raise SystemExit(f"With this tokenizer the row has {tokens:,} tokens, not {length:,}.")
    return step


def compare(lengths: list[int], budget: int, model: str, precision: str) -> Iterator[list[str]]:
    """Yield a table row for each length, from one run at the token budget and one run in a single pass."""
    for length in lengths:
        split, one_pass = (run_long_step(length, size, model, precision) for size in (budget, length))
        yield [
            f"{length:,}",
            *(
                f"{split[metric]:.2f} / {one_pass[metric]:.2f} = {split[metric] / one_pass[metric]:.2f}"
                for metric in ("perf/peak_memory_gib", "time/step")
            ),
            f"{split['padding/repeated_tokens']:,}",
            f"{abs(split['train/grad_norm'] / one_pass['train/grad_norm'] - 1):.0e}",
        ]


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192], help="sequence lengths")
    parser.add_argument("--budget", type=int, default=512, help="microbatch.max_tokens of the split run")
    parser.add_argument(
        "--precision", choices=["auto", "fp32", "bf16"], default="auto", help="train.precision"
    )
    arguments = parser.parse_args()
    print_table(
        [
            "Tokens",
            "Peak GiB, split / one pass",
            "Seconds, split / one pass",
            "Repeated tokens",
            "Difference in gradient norm",
        ],
        compare(arguments.lengths, arguments.budget, arguments.model, arguments.precision),
    )


if __name__ == "__main__":
    main()
