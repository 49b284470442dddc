"""SFT on one long sequence in pieces, against the same sequence in one pass: peak memory and time.

    python benchmarks/long_sequence.py --precision fp32

Each figure is from a fresh process. Its first step is on a short row, so that the optimizer's state is in
memory during the second, which is the one measured. In one pass, 8,192 tokens need about 14 GiB in fp32.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent_environment import words
from harness import SMOLLM2, print_table, run_recipe, write_jsonl
from transformers import AutoTokenizer

PROMPT = [{"role": "user", "content": "Write a long list."}]


def long_step(length: int, budget: int, model: str, precision: str) -> dict[str, Any]:
    """The metrics of a step on `length` tokens, nearly all of them the reply's."""
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(PROMPT, add_generation_prompt=True)
    counts = 8, length - len(prompt["input_ids"]) - 1  # the end of the turn is a token too
    rows = [{"prompt": PROMPT, "completion": words(random.Random(0), count)} for count in counts]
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
    for length in lengths:
        pieces, whole = (long_step(length, size, model, precision) for size in (budget, length))
        yield [
            f"{length:,}",
            *(
                f"{pieces[metric]:.2f} / {whole[metric]:.2f} = {pieces[metric] / whole[metric]:.2f}"
                for metric in ("perf/peak_memory_gib", "time/step")
            ),
            f"{pieces['padding/repeated_tokens']:,}",
            f"{abs(pieces['train/grad_norm'] / whole['train/grad_norm'] - 1):.0e}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192])
    parser.add_argument("--budget", type=int, default=512, help="microbatch.max_tokens of the pieces")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    arguments = parser.parse_args()
    print_table(
        ["Tokens", "Peak GiB, pieces / one pass", "Seconds", "Repeated tokens", "Gradient norms differ by"],
        compare(arguments.lengths, arguments.budget, arguments.model, arguments.precision),
    )


if __name__ == "__main__":
    main()
