"""The self-test's `speed` checks: they time training and generation on a model sized for the device."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.nn.attention import current_flash_attention_impl

from padless.batch import Batch, Sequence, Tokens
from padless.config import RunConfig
from padless.config.train import MicrobatchConfig
from padless.engines.local.engine import LocalEngine
from padless.engines.local.select_decoder import COMPILED, FLASH, GRAPHS, PLAIN_DECODERS, SPLIT_KV
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner
from padless.losses import sft_loss, token_weights
from padless.model.compile import SECONDS_TO_COMPILE
from padless.model.memory_estimate import GIB, MemoryEstimate
from padless.parallel.device import free_gpu_memory
from padless.parallel.ranks import Ranks
from padless.run.autotune import fullest_microbatches
from padless.selftest.checks import Measurements, Section
from padless.selftest.models import PreparedModel, build_requests, random_model, random_tokens, run_requests

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {"Qwen3-0.6B": (151936, 1024, 3072, 28, 16, 8, 128), "small": (4096, 256, 768, 4, 4, 2, 64)}
GROUP_SIZE = 8
ROUNDS = 3  # timed runs of each job, after one to warm up
TIME_BUDGET_SECONDS = 15  # once a timing has taken this long, it starts no further round
MATMUL_SIZE = {"cpu": 1024, "cuda": 4096}


def speed_checks(ranks: Ranks, dtype: torch.dtype) -> Section:
    # The benchmark is built lazily, so that an error in building it is reported as the first check's failure.
    benchmark = cache(partial(SpeedBenchmark, ranks, dtype))
    yield "set-up", lambda: benchmark().setup
    for recipe, group_size in (("SFT", 1), ("DPO", 2), ("GRPO", GROUP_SIZE)):
        yield f"{recipe} update", partial(lambda size: benchmark().time_layouts(size), group_size)
    yield "decoders", lambda: benchmark().time_decoders()
    if ranks.device.type == "cuda":
        yield "sharing a short prefix", lambda: benchmark().time_prefix_sharing()
        yield "memory", lambda: benchmark().measure_memory()
        yield "eager update vs cost model", lambda: benchmark().compare_with_cost_model()
        yield "compiling", lambda: benchmark().time_compiling()
        yield "compiled update vs cost model", lambda: benchmark().compare_with_cost_model()
        yield "decoders, compiled", lambda: benchmark().time_decoders()
        yield "memory, compiled", lambda: benchmark().measure_memory()


class SpeedBenchmark:
    """Times training and generation, with a larger model and batch on a device with faster matmuls."""

    def __init__(self, ranks: Ranks, dtype: torch.dtype) -> None:
        self.device, self.on_gpu = ranks.device, ranks.device.type == "cuda"
        size = MATMUL_SIZE[self.device.type]
        square = torch.randn(size, size).to(self.device, dtype)
        flops = 2 * size**3 / self._time({"": lambda: square @ square})[""]
        large = self.on_gpu and flops > 3e12 and free_gpu_memory(self.device) > 13 * GIB
        shape = "Qwen3-0.6B" if large else "small"
        model = random_model("qwen3", **dict(zip(SIZES + HEADS, SHAPES[shape])), tie_word_embeddings=True)
        # Use enough groups (8 sequences, about 3,000 tokens) for an update to take a second, at a third of
        # the device's matmul speed.
        self.num_groups = int(np.clip(flops / 3 / (6 * model.num_parameters() * 3000), 1, 16 if large else 2))
        self.num_rows = self.num_groups * GROUP_SIZE
        self.new_tokens = 128 if large else 32
        self.estimate = MemoryEstimate.from_config(RunConfig(), model.config, dtype, ranks=1, generates=True)
        budget = self.estimate.token_budget(free_gpu_memory(self.device)) if self.on_gpu else 1024
        self.planner = Planner(
            "packed", budget, hidden_size=model.config.hidden_size, sharing_costs=self.on_gpu
        )
        self.model = PreparedModel(model, ranks, dtype)
        self.setup = {"matmul_tflops": flops / 1e12, "model": shape, "rows": self.num_rows, "budget": budget}

    def time_layouts(self, group_size: int) -> Measurements:
        """Time one update under each `padding` setting.

        The batch has prompts of 50 to 250 tokens, with `group_size` replies each.
        """
        rng = np.random.default_rng(0)
        prompts = [random_tokens(rng, rng.integers(50, 250)) for _ in range(self.num_rows // group_size)]

        def add_reply(prompt: Tokens) -> Sequence:
            return Sequence(np.append(prompt, random_tokens(rng, rng.integers(20, 250))), len(prompt))

        batch = Batch.of([add_reply(prompt) for _ in range(group_size)] for prompt in prompts)
        seconds = self._time_updates(batch, {layout: self.planner.with_layout(layout) for layout in LAYOUTS})
        return {"global_s": seconds["global"]} | {
            f"{layout}_speedup": seconds["global"] / seconds[layout] for layout in LAYOUTS[1:]
        }

    def time_prefix_sharing(self) -> Measurements:
        """Time an update with `padding=shared_prefix` against `packed`, on short common prefixes.

        Sharing a prefix saves compute but adds copies. This measures the prefix length at which it starts to
        pay. A training run only estimates that length.
        """
        rng, speedups = np.random.default_rng(0), {}
        always_share = replace(self.planner, layout="shared_prefix", sharing_costs=False)
        for percent in (2, 5, 15):
            prefix = random_tokens(rng, 3 * percent)
            rows = (np.append(prefix, random_tokens(rng, 300 - len(prefix))) for _ in range(self.num_rows))
            batch = Batch.of([Sequence(row, 150)] for row in rows)
            seconds = self._time_updates(batch, {"packed": self.planner, "shared": always_share})
            speedups[f"speedup_at_{percent}%"] = seconds["packed"] / seconds["shared"]
        return speedups

    def time_decoders(self) -> Measurements:
        """Return generation's tokens per second with the decoding implementation that a run selects.

        For comparison, generation is also timed with each optimisation, such as CUDA graphs, turned off in
        turn, and with the fallback decoder, which uses transformers' own KV cache on a padded batch. The
        times include capturing CUDA graphs.
        """
        rng, chosen = np.random.default_rng(0), self.model.decoder
        prompts = [random_tokens(rng, length) for length in rng.integers(50, 250, self.num_groups)]
        disable: dict[str, dict[str, Any]] = {
            FLASH: {"flash": False},
            SPLIT_KV: {"split_kv": False},
            GRAPHS: {"capture": None},
            COMPILED: {"compiled": False},
        }
        decoders = {"chosen": chosen, "plain": PLAIN_DECODERS[0]} | {
            f"without {kernel}": chosen.using("", **disable[kernel]) for kernel in chosen.kernels
        }

        def generate(engine: LocalEngine) -> None:
            run_requests(engine, build_requests(prompts, GROUP_SIZE, self.new_tokens))

        jobs = {name: partial(generate, self.model.engine(d, range(0))) for name, d in decoders.items()}
        num_tokens = self.num_rows * self.new_tokens
        return {f"{name}, tokens/s": num_tokens / seconds for name, seconds in self._time(jobs).items()}

    def measure_memory(self) -> Measurements:
        """Return the estimated and the measured peak GPU memory of an update with two full microbatches.

        The estimate is the one that sets the default of `microbatch.max_tokens`.
        """
        full = next(fullest_microbatches(self.planner, longest=256, max_rows=self.num_rows, unit_size=1))
        num_tokens = len(full) * full.longest
        torch.cuda.reset_peak_memory_stats()
        self._update(full.select([*range(len(full))] * 2), replace(self.planner, max_tokens=num_tokens))
        estimate = self.estimate.state_bytes + self.estimate.activation_bytes(num_tokens)
        return {"estimate_gib": estimate / GIB, "peak_gib": torch.cuda.max_memory_allocated() / GIB}

    def time_compiling(self) -> Measurements:
        """Compile the model, and compare the time that takes with what `train.compile=auto` assumes.

        The time includes one update, because the LM head is compiled on first use.
        """
        start_time = time.perf_counter()
        self.model.compile()
        self._update(self._equal_length_batch(), self.planner)
        self.estimate = replace(self.estimate, compiled=True)
        return {"seconds": time.perf_counter() - start_time, "assumed_seconds": SECONDS_TO_COMPILE}

    def compare_with_cost_model(self) -> Measurements:
        """Time an SFT update, and compare that with the cost model's estimate for an H100."""
        # Imported here because these use torch's private modules. If one is missing, only this check fails.
        from padless.selftest.cost.counter import WorkCounter
        from padless.selftest.cost.distributed import meta_ranks
        from padless.selftest.cost.inductor import CountingBackend
        from padless.selftest.cost.learners import H100Run
        from padless.selftest.cost.timing import H100

        batch, module = self._equal_length_batch(), self.model.weights.module
        seconds = self._time_updates(batch, {"": self.planner})[""]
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

    def _equal_length_batch(self) -> Batch:
        """Return random sequences of equal length.

        On an H100 there are 16 sequences of 1,024 tokens each, as in `benchmarks/gpu_cost.py`.
        """
        rng, length = np.random.default_rng(0), 8 * self.new_tokens
        num_rows = min(16, 2 * self.num_groups)
        return Batch.of([Sequence(random_tokens(rng, length), 1)] for _ in range(num_rows))

    def _time_updates(self, batch: Batch, planners: dict[str, Planner]) -> dict[str, float]:
        return self._time({name: partial(self._update, batch, planner) for name, planner in planners.items()})

    def _update(self, batch: Batch, planner: Planner) -> None:
        self.model.learner(planner).update(batch, sft_loss, weights=token_weights(batch.loss_mask))

    def _time(self, jobs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Return the median seconds of each function in `jobs`, after one warm-up call.

        The functions are called in rotation, so that a drift in the machine's speed affects all alike.
        """
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for round_index in range(1 + ROUNDS):
            if round_index >= 2 and sum(map(sum, times.values())) >= TIME_BUDGET_SECONDS:
                break
            for name, job in jobs.items():
                start_time = time.perf_counter()
                job()
                if self.on_gpu:
                    torch.cuda.synchronize()
                times[name].append(time.perf_counter() - start_time)
        return {name: median(seconds[1:]) for name, seconds in times.items()}
