"""Compare LoRA with QLoRA (NF4 weights): the memory of the frozen weights, and the CPU time of an update.

    python benchmarks/qlora.py

Bytes are counted from the live tensors.
"""

import time
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from harness import build_model_parser, print_table

from padless.batch import Batch, Sequence
from padless.config import LoraConfig, ModelConfig, OptimizerConfig
from padless.launch.process import prepare_process
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.losses import sft_loss, token_weights
from padless.model.blocks import run_in_fp32
from padless.model.fsdp import ReplicatedModel
from padless.model.heads import Policy
from padless.model.loading import PRECISIONS, load_model
from padless.model.lora.apply import add_lora
from padless.model.lora.nf4 import nf4_layers
from padless.model.select_kernels import FastPathChecks, select_kernels, select_layout, select_nf4_kernel
from padless.model.self_check import Probe
from padless.optim import Optimizer
from padless.parallel.ranks import Ranks

ROWS, LENGTH = 4, 128  # one microbatch at a CPU's default token budget


def build_lora_learner(model_config: ModelConfig, ranks: Ranks, dtype: torch.dtype) -> Learner:
    """Return a learner with LoRA adapters of rank 16, and the kernels and layout that a run would select."""
    policy, checks = Policy(load_model(model_config), None), FastPathChecks(ranks)
    select_nf4_kernel(policy.model, checks, dtype)
    with run_in_fp32(policy, ranks.device):
        probe = Probe(policy, ranks.device, LENGTH)
        select_kernels(probe, checks, dtype)
        layout, _ = select_layout(probe, checks, "auto", pad_id=0)
    add_lora(policy.model, LoraConfig(rank=16), seed=0)
    weights = ReplicatedModel(policy, ranks, dtype)
    planner = Planner(layout.name, max_tokens=ROWS * LENGTH)
    return Learner(weights, planner, layout, Optimizer(weights, OptimizerConfig(), max_grad_norm=1.0))


def frozen_bytes(learner: Learner) -> int:
    """Return the bytes of the model's frozen weights, quantised or not."""
    module = learner.weights.module
    unquantized = sum(weight.nbytes for weight in module.parameters() if not weight.requires_grad)
    return unquantized + sum(layer.nf4.nbytes for layer in nf4_layers(module).values())


def cpu_seconds(learner: Learner, batch: Batch) -> float:
    """Return the CPU time of one SFT update, summed over all threads."""
    start = time.process_time()
    learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask, "token_mean"))
    return time.process_time() - start


def compare(model: str, updates: int) -> Iterator[list[str]]:
    """Yield a table row for each precision, without and with quantisation."""
    tokens = np.random.default_rng(0).integers(0, 1000, (ROWS, LENGTH), dtype=np.int32)
    batch = Batch.of([Sequence(row, LENGTH // 2)] for row in tokens)
    ranks = Ranks()
    fp32_bytes = 0  # set by the first precision, which is fp32
    for dtype, precision in PRECISIONS.items():
        learners = [
            build_lora_learner(ModelConfig(model, quantize=method), ranks, dtype) for method in (None, "nf4")
        ]
        # The learners take turns, so that drift in the machine's speed affects both alike.
        rounds = [[cpu_seconds(learner, batch) for learner in learners] for _ in range(updates + 1)]
        timed_rounds = rounds[1:]  # the first round compiles kernels
        fp32_bytes = fp32_bytes or frozen_bytes(learners[0])
        for method, learner, seconds in zip(("null", "nf4"), learners, zip(*timed_rounds)):
            size = frozen_bytes(learner)
            yield [
                precision,
                method,
                f"{size / 2**20:.0f}",
                f"{size / fp32_bytes:.1%}",
                f"{median(seconds):.2f}",
            ]


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--updates", type=int, default=5, help="timed updates, after one warm-up update")
    arguments = parser.parse_args()
    prepare_process()
    headings = [
        "train.precision",
        "model.quantize",
        "Frozen weights, MiB",
        "Share of the fp32 size",
        "CPU seconds per update",
    ]
    print_table(headings, compare(arguments.model, arguments.updates))


if __name__ == "__main__":
    main()
