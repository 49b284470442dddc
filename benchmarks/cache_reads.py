"""Counts the bytes of the key-value cache that a decode step reads under CUDA graphs, against those filled.

    python benchmarks/cache_reads.py --data FOLDER

It runs on the tests' pretend GPU, where every operator of a replay can be seen, so it needs no real one.
A tiny model answers GSM8K's questions, and its completions end at the lengths of GSM8K's own solutions.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from unittest import mock

import torch
from fixed_lengths import fix_in_padless
from harness import data_parser, print_table
from transformers import AutoTokenizer
from versus_cases import gsm8k_solutions

from padless.engines.local import fast_decoder
from padless.selftest.models import build_requests, run_requests

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.building import Letters, engine, ranks
from tests.pretend_gpu import CUDA, pretend_gpu
from tests.pretend_gpu.cache_reads import CacheReads
from tests.tiny import VOCABULARY, tiny_model

PROMPTS, GROUP_SIZE = 8, 8
KERNELS = {"flash decoding": torch.bfloat16, "products": torch.float32}


def count(prompts: list[list[int]]) -> Iterator[list[object]]:
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=2**15)
    for kernel, dtype in KERNELS.items():
        for limit, rows in ((512, 64), (16384, 64), (16384, 24)):
            with pretend_gpu() as card, mock.patch.object(fast_decoder, "MAX_ROWS", rows):
                source, reads = engine(model, Letters(frozenset([0])), dtype, cache_gib=0.01), CacheReads()
                card.calls.clear()
                run_requests(reads.watching(source), build_requests(prompts, GROUP_SIZE, limit))
            read, filled = map(sum, zip(*reads.steps))
            worst = max(read / filled for read, filled in reads.steps)
            yield [
                kernel,
                f"{limit:,}",
                rows,
                f"{read / filled:.2f}x",
                f"{worst:.2f}x",
                card.calls["capture"],
            ]


def main() -> None:
    arguments = data_parser(__doc__).parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    rows = list(islice(gsm8k_solutions(arguments.data), PROMPTS * GROUP_SIZE))
    fix_in_padless([len(tokenizer.encode(row["completion"])) + 1 for row in rows])
    prompts = [
        tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        for row in rows[:PROMPTS]
    ]
    ranks().device = CUDA
    headings = ["kernel", "limit", "rows at a time", "read / filled", "worst step", "graphs captured"]
    print_table(headings, count([[token % VOCABULARY for token in prompt] for prompt in prompts]))


if __name__ == "__main__":
    main()
