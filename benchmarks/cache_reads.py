"""Count the KV-cache bytes that decoding reads under CUDA graphs, relative to the bytes that hold tokens.

    python benchmarks/cache_reads.py --data FOLDER

It needs no GPU: it runs on the test suite's simulated one, which sees every operator of a graph replay. A
tiny model answers GSM8K questions, and its completions are forced to the lengths of GSM8K's solutions.
`--model` supplies only the tokenizer.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from unittest import mock

import torch
from forced_tokens import force_lengths_in_padless
from harness import build_data_parser, print_table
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
# The dtype decides which attention kernel decodes.
KERNELS = {"Flash decoding": torch.bfloat16, "Matmuls": torch.float32}


def count_reads(prompts: list[list[int]]) -> Iterator[list[object]]:
    """Generate from the prompts with each kernel and setting, and yield a table row for each."""
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=2**15)
    for kernel, dtype in KERNELS.items():
        for max_new_tokens, max_rows in ((512, 64), (16384, 64), (16384, 24)):
            with pretend_gpu() as card, mock.patch.object(fast_decoder, "MAX_ROWS", max_rows):
                local_engine, reads = (
                    engine(model, Letters(frozenset([0])), dtype, cache_gib=0.01),
                    CacheReads(),
                )
                card.calls.clear()
                run_requests(
                    reads.watching(local_engine), build_requests(prompts, GROUP_SIZE, max_new_tokens)
                )
            read, filled = map(sum, zip(*reads.steps))
            worst = max(read / filled for read, filled in reads.steps)
            yield [
                kernel,
                f"{max_new_tokens:,}",
                max_rows,
                f"{read / filled:.2f}x",
                f"{worst:.2f}x",
                card.calls["capture"],
            ]


def main() -> None:
    arguments = build_data_parser(__doc__).parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    rows = list(islice(gsm8k_solutions(arguments.data), PROMPTS * GROUP_SIZE))
    force_lengths_in_padless([len(tokenizer.encode(row["completion"])) + 1 for row in rows])
    prompts = [
        tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        for row in rows[:PROMPTS]
    ]
    ranks().device = CUDA
    headings = [
        "Attention kernel",
        "max_new_tokens",
        "Concurrent sequences",
        "Read / filled",
        "Read / filled in the worst step",
        "CUDA graphs captured",
    ]
    print_table(headings, count_reads([[token % VOCABULARY for token in prompt] for prompt in prompts]))


if __name__ == "__main__":
    main()
