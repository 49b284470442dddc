"""The frozen weights' bytes, counted from the live tensors, and an update's CPU time, with and without NF4.

python benchmarks/qlora.py
"""

import argparse
import time
from statistics import median

import numpy as np
import torch

from padless.batch import Batch, Sequence
from padless.config import LoraConfig, ModelConfig, OptimizerConfig
from padless.kernels.select_kernels import FastPathChecks, select_kernels, select_layout, select_nf4_kernel
from padless.kernels.self_check import Probe
from padless.launch.process import prepare_process
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.losses import sft_loss, token_weights
from padless.model.blocks import run_in_fp32
from padless.model.heads import Policy
from padless.model.loading import PRECISIONS, load_model
from padless.model.lora.apply import add_lora
from padless.model.lora.nf4 import nf4_layers
from padless.optim import Optimizer
from padless.parallel.fsdp import ReplicatedModel
from padless.parallel.ranks import Ranks

ROWS, LENGTH = 4, 128  # one microbatch of the CPU's default budget


def learner_of(source: ModelConfig, ranks: Ranks, dtype: torch.dtype) -> Learner:
    policy, checks = Policy(load_model(source), None), FastPathChecks(ranks)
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
    module = learner.weights.module
    plain = sum(each.nbytes for each in module.parameters() if not each.requires_grad)
    return plain + sum(layer.nf4.nbytes for layer in nf4_layers(module).values())


def cpu_seconds(learner: Learner, batch: Batch) -> float:
    start = time.process_time()
    learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask, "token_mean"))
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=5)
    arguments = parser.parse_args()
    prepare_process()
    tokens = np.random.default_rng(0).integers(0, 1000, (ROWS, LENGTH), dtype=np.int32)
    batch, ranks, in_fp32 = Batch.of([Sequence(row, LENGTH // 2)] for row in tokens), Ranks(), 0

    print("| Precision | Weights | Frozen, MiB | Of fp32 | CPU seconds an update |\n|---|---|---|---|---|")
    for dtype, precision in PRECISIONS.items():
        both = [
            learner_of(ModelConfig(arguments.model, quantize=each), ranks, dtype) for each in (None, "nf4")
        ]
        # In turns, so that both meet the same machine. The first round compiles kernels.
        _, *rounds = ([cpu_seconds(each, batch) for each in both] for _ in range(arguments.updates + 1))
        in_fp32 = in_fp32 or frozen_bytes(both[0])
        for name, learner, seconds in zip((precision, "nf4"), both, zip(*rounds)):
            share = (size := frozen_bytes(learner)) / in_fp32
            print(f"| {precision} | {name} | {size / 2**20:.0f} | {share:.1%} | {median(seconds):.2f} |")


if __name__ == "__main__":
    main()
