"""Times the layouts and the decoders, on a model and a step that are sized to the device."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.nn.attention import current_flash_attention_impl

from padless.batch import Batch, Sequence
from padless.config import RunConfig
from padless.config.train import MicrobatchConfig
from padless.engines.local.engine import LocalEngine
from padless.engines.local.select_decoder import FLASH, GRAPHS, PLAIN_DECODERS
from padless.kernels.compile import SECONDS_TO_COMPILE
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner
from padless.losses import sft_loss, token_weights
from padless.model.memory_estimate import GIB, MemoryEstimate
from padless.parallel.device import free_gpu_memory
from padless.parallel.ranks import Ranks
from padless.run.autotune import fullest_microbatches
from padless.selftest.checks import Measurements, Section
from padless.selftest.models import PreparedModel, build_requests, random_model, random_tokens, run_requests

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {"Qwen3-0.6B": (151936, 1024, 3072, 28, 16, 8, 128), "small": (4096, 256, 768, 4, 4, 2, 64)}
GROUP, ROUNDS = 8, 3
MATMUL_SIZE = {"cpu": 1024, "cuda": 4096}


def speed(ranks: Ranks, dtype: torch.dtype) -> Section:
    bench = cache(partial(SpeedBenchmark, ranks, dtype))  # inside a check, where a failure is reported
    yield "set-up", lambda: bench().facts
    for recipe, readers in (("SFT", 1), ("DPO", 2), ("GRPO", GROUP)):
        yield f"{recipe} update", partial(lambda n: bench().layouts(n), readers)
    yield "decoders", lambda: bench().decoders()
    if ranks.device.type == "cuda":
        yield "sharing a start", lambda: bench().sharing()
        yield "memory", lambda: bench().memory()
        yield "eager, beside the model", lambda: bench().beside_the_model()
        yield "compiling", lambda: bench().compile()
        yield "compiled, beside the model", lambda: bench().beside_the_model()
        yield "memory, compiled", lambda: bench().memory()


class SpeedBenchmark:
    def __init__(self, ranks: Ranks, dtype: torch.dtype) -> None:
        self.device, self.on_gpu = ranks.device, ranks.device.type == "cuda"
        size = MATMUL_SIZE[self.device.type]
        square = torch.randn(size, size).to(self.device, dtype)
        flops = 2 * size**3 / self._seconds({"": lambda: square @ square})[""]
        large = self.on_gpu and flops > 3e12 and free_gpu_memory(self.device) > 13 * GIB
        shape = "Qwen3-0.6B" if large else "small"
        model = random_model("qwen3", **dict(zip(SIZES + HEADS, SHAPES[shape])), tie_word_embeddings=True)
        # About a second's work at a third of that rate, where a group has some 3,000 positions.
        self.groups = int(np.clip(flops / 3 / (6 * model.num_parameters() * 3000), 1, 16 if large else 2))
        self.new_tokens = 128 if large else 32
        self.footprint = MemoryEstimate.from_config(RunConfig(), model.config, dtype, ranks=1, generates=True)
        budget = self.footprint.token_budget(free_gpu_memory(self.device)) if self.on_gpu else 1024
        self.planner = Planner(
            "packed", budget, hidden_size=model.config.hidden_size, sharing_costs=self.on_gpu
        )
        self.started = PreparedModel(model, ranks, dtype)
        self.facts = {
            "matmul_tflops": flops / 1e12,
            "model": shape,
            "rows": self.groups * GROUP,
            "budget": budget,
        }

    def layouts(self, readers: int) -> Measurements:
        """Prompts of 50 to 250 tokens, each with `readers` replies of 20 to 250."""
        rng = np.random.default_rng(0)
        prompts = [random_tokens(rng, rng.integers(50, 250)) for _ in range(self.groups * GROUP // readers)]
        batch = Batch.of(
            [
                Sequence(np.append(p, random_tokens(rng, rng.integers(20, 250))), len(p))
                for _ in range(readers)
            ]
            for p in prompts
        )
        seconds = self._updates(batch, {layout: self.planner.with_layout(layout) for layout in LAYOUTS})
        return {"global_s": seconds["global"]} | {
            f"{layout}_speedup": seconds["global"] / seconds[layout] for layout in LAYOUTS[1:]
        }

    def sharing(self) -> Measurements:
        """Where a common start begins to repay the copies, which the plan only estimates."""
        rng, figures = np.random.default_rng(0), {}
        always = replace(self.planner, layout="shared_prefix", sharing_costs=False)
        for percent in (2, 5, 15):
            start = random_tokens(rng, 3 * percent)
            rows = (
                np.append(start, random_tokens(rng, 300 - len(start))) for _ in range(self.groups * GROUP)
            )
            batch = Batch.of([Sequence(row, 150)] for row in rows)
            seconds = self._updates(batch, {"packed": self.planner, "shared": always})
            figures[f"speedup_at_{percent}%"] = seconds["packed"] / seconds["shared"]
        return figures

    def decoders(self) -> Measurements:
        """The chosen one, the same without each of its kernels, and the plain one. Graphs' captures count."""
        rng, chosen = np.random.default_rng(0), self.started.decoder
        prompts = [random_tokens(rng, length) for length in rng.integers(50, 250, self.groups)]
        off: dict[str, dict[str, Any]] = {FLASH: {"flash": False}, GRAPHS: {"capture": None}}
        decoders = {"chosen": chosen, "plain": PLAIN_DECODERS[0]} | {
            f"without {kernel}": chosen.using("", **off[kernel]) for kernel in chosen.kernels
        }

        def roll_out(engine: LocalEngine) -> None:
            run_requests(engine, build_requests(prompts, GROUP, self.new_tokens))

        seconds = self._seconds(
            {name: partial(roll_out, self.started.engine(d, range(0))) for name, d in decoders.items()}
        )
        return {
            f"{name}, tokens/s": len(prompts) * GROUP * self.new_tokens / s for name, s in seconds.items()
        }

    def memory(self) -> Measurements:
        """The estimate behind the default budget, beside the peak of two full microbatches."""
        full = next(
            fullest_microbatches(self.planner, longest=256, max_rows=self.groups * GROUP, unit_size=1)
        )
        planner = replace(self.planner, max_tokens=len(full) * full.longest)
        torch.cuda.reset_peak_memory_stats()
        self._update(full.select([*range(len(full))] * 2), planner)
        estimate = self.footprint.state_bytes + self.footprint.activation_bytes(len(full) * full.longest)
        return {"estimate_gib": estimate / GIB, "peak_gib": torch.cuda.max_memory_allocated() / GIB}

    def compile(self) -> Measurements:
        """`train.compile=auto` assumes a time for this. The head compiles in the first update."""
        started = time.perf_counter()
        self.started.compile()
        self._update(self._even_rows(), self.planner)
        self.footprint = replace(self.footprint, compiled=True)
        return {"seconds": time.perf_counter() - started, "assumed_seconds": SECONDS_TO_COMPILE}

    def beside_the_model(self) -> Measurements:
        """An SFT update's time, and what the cost model of `benchmarks/gpu_cost.py` gives it on an H100."""
        # These use torch's private modules, so a version that lacks one fails this check alone.
        from padless.selftest.cost import H100, CountingBackend, WorkCounter, meta_ranks
        from padless.selftest.cost.learners import H100Run

        batch, module = self._even_rows(), self.started.weights.module
        seconds = self._updates(batch, {"": self.planner})[""]
        cfg = RunConfig(microbatch=MicrobatchConfig(max_tokens=self.planner.max_tokens))
        with meta_ranks() as ranks:
            backend = CountingBackend() if module.is_compiled else None
            learner = H100Run(cfg, module.model.config, ranks, self.planner.layout, backend).policy()
            with WorkCounter() as counter:
                learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
        modelled = counter.cost(replace(H100, flash_attention=3) if current_flash_attention_impl() else H100)
        return {
            "measured_ms": 1e3 * seconds,
            "modelled_h100_ms": 1e3 * modelled.seconds,
            "tokens/s": len(batch) * batch.longest / seconds,
        }

    def _even_rows(self) -> Batch:
        """On an H100, the 16 rows of 1,024 tokens of that benchmark's `sft_0.6b`."""
        rng, length = np.random.default_rng(0), 8 * self.new_tokens
        return Batch.of([Sequence(random_tokens(rng, length), 1)] for _ in range(min(16, 2 * self.groups)))

    def _updates(self, batch: Batch, planners: dict[str, Planner]) -> dict[str, float]:
        return self._seconds(
            {name: partial(self._update, batch, planner) for name, planner in planners.items()}
        )

    def _update(self, batch: Batch, planner: Planner) -> None:
        self.started.learner(planner).update(batch, sft_loss, weights=token_weights(batch.loss_mask))

    def _seconds(self, jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Medians after a round to warm up. The jobs take turns, so that drift hits all alike."""
        times: dict[str, list[float]] = {name: [] for name in jobs}
        while (done := min(map(len, times.values()))) < 2 or (
            done <= ROUNDS and sum(map(sum, times.values())) < 15
        ):
            for name, job in jobs.items():
                started = time.perf_counter()
                job()
                if self.on_gpu:
                    torch.cuda.synchronize()
                times[name].append(time.perf_counter() - started)
        return {name: median(seconds[1:]) for name, seconds in times.items()}
