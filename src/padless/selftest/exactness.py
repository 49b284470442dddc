"""Kernels against their formulas, and layouts and decoders against the oracle."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from padless.batch import Batch, Sequence
from padless.engines.interface import Request, Workload
from padless.engines.local.checks import check_decode_attention
from padless.engines.local.select_decoder import FLASH
from padless.kernels.attention import AttentionLayer, AttentionOptions, failure_reason
from padless.kernels.fused_head import FusedHead
from padless.kernels.kernel_checks import TOLERANCE, check_attention, check_head
from padless.kernels.segment_attention import CPU_FLASH, PORTABLE, VARLEN
from padless.kernels.select_kernels import KERNEL_PACKAGES
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner
from padless.losses import Loss, Mean, sft_loss, token_weights
from padless.parallel.ranks import Ranks
from padless.selftest import oracle
from padless.selftest.checks import (
    CheckFailed,
    CheckSkipped,
    Measurements,
    Section,
    Tensors,
    compare_tensors,
    compare_with_oracle,
    gradients,
    reference_and_tolerance,
)
from padless.selftest.models import (
    SMALL,
    PreparedModel,
    build_requests,
    random_model,
    random_tokens,
    request_to_sequence,
)

RECURRENT_FIRST: dict[str, Any] = {"layer_types": ["linear_attention", "full_attention"]}
DENSE_GRANITE = {"num_local_experts": 0, "shared_intermediate_size": 192}
# Each model's settings, and the fast paths that it is known not to get.
MODELS: dict[str, tuple[dict[str, Any], set[str]]] = {
    "qwen3": ({"head_dim": 128, "tie_word_embeddings": True}, set()),
    "mistral": ({"sliding_window": 100}, {FLASH}),
    "gemma2": (
        {"sliding_window": 100, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
        {VARLEN, CPU_FLASH, FLASH},
    ),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, set()),
    "qwen3_5_text": (
        RECURRENT_FIRST | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
        set(),
    ),
    "granitemoehybrid": (
        RECURRENT_FIRST | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 64} | DENSE_GRANITE,
        set(),
    ),
}
# Every token goes to both experts, so that rounding cannot change the routing.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
COMPILED_MODELS = {name: MODELS[name][0] for name in ("qwen3", "qwen3_5_text")} | {"qwen3_moe": EXPERTS}
SCORING_GAP = 3e-5  # a tenth of GSPO's clip


def kernels(ranks: Ranks, dtype: torch.dtype) -> Section:
    def figures(check: Callable[..., float], *arguments: Any, flash: bool = False) -> Measurements:
        if flash and not (ranks.device.type == "cuda" and dtype == torch.bfloat16):
            raise CheckSkipped("it needs a GPU and bf16")
        return {"error": check(*arguments, ranks.device, dtype), "limit": TOLERANCE[dtype]}

    plain = [
        AttentionLayer(query_heads, heads, dim, dim, AttentionOptions(1.0))
        for query_heads, heads, dim in ((9, 3, 64), (4, 4, 96), (14, 2, 128), (2, 1, 256))
    ]
    plain.append(AttentionLayer(4, 2, 64, 64, AttentionOptions(1.0), has_sinks=True))
    windowed = [
        *plain,
        *(layer._replace(options=AttentionOptions(1.0, window=1)) for layer in (plain[0], plain[-1])),
    ]
    windowed.append(AttentionLayer(2, 1, 512, 512, AttentionOptions(1.0)))  # too wide for FlashAttention
    capped = [*windowed, plain[0]._replace(options=AttentionOptions(1.0, window=1, softcap=5.0))]
    yield VARLEN, partial(figures, check_attention, VARLEN, windowed, flash=True)
    if ranks.device.type == "cpu":
        yield CPU_FLASH, partial(figures, check_attention, CPU_FLASH, plain)
    yield PORTABLE, partial(figures, check_attention, PORTABLE, capped)
    yield FLASH, partial(figures, check_decode_attention, True, plain, flash=True)
    yield "decoding by products", partial(figures, check_decode_attention, False, capped)
    yield "chunked head", partial(figures, check_head, FusedHead())
    yield "chunked head, capped", partial(figures, check_head, FusedHead(scale=0.5, cap=3.0))


def layouts(ranks: Ranks, dtype: torch.dtype) -> Section:
    for name, (settings, refusals) in MODELS.items():
        model = random_model(name, **SMALL | settings)
        start = cache(
            partial(PreparedModel, model, ranks, dtype)
        )  # inside a check, where a failure is reported
        truth = cache(
            partial(reference_and_tolerance, _oracle_gradients, model, dtype)
        )  # the same in every layout
        yield f"{name}, start-up", partial(_start_up, start, refusals)
        # The other layouts run a hybrid's stock code, or a case of the same.
        for layout in ("shared_prefix",) if "layer_types" in settings else LAYOUTS:
            yield f"{name}, {layout}", partial(_update, start, truth, layout)
        yield f"{name}, across passes", partial(_update, start, truth, "shared_prefix", budget=128)
        yield f"{name}, decoder", partial(_generate, start, model)


def compiled(ranks: Ranks, dtype: torch.dtype) -> Section:
    for name, settings in COMPILED_MODELS.items():
        model = random_model(name, **SMALL | settings)
        start = cache(partial(_compiled_start, model, ranks, dtype))
        truth = partial(reference_and_tolerance, _oracle_gradients, model, dtype)
        yield f"{name}, across passes", partial(_compiled_update, start, truth)
        yield f"{name}, scoring", partial(_scores_as_the_update, start)


def _compiled_start(model: Any, ranks: Ranks, dtype: torch.dtype) -> PreparedModel | str:
    """Or why it cannot be compiled, so that the cache spares a second try."""
    started = PreparedModel(model, ranks, dtype)
    return failure_reason(started.compile) or started


def _require_compiled(start: Callable[[], PreparedModel | str]) -> PreparedModel:
    if isinstance(started := start(), PreparedModel):
        return started
    if "InvalidCxxCompiler" in started:  # only a CPU needs one, and there compiling is no default
        raise CheckSkipped("it needs a C++ compiler")
    raise CheckFailed(started)


def _compiled_update(
    start: Callable[[], PreparedModel | str], truth: Callable[[], tuple[Tensors, float]]
) -> Measurements:
    started = _require_compiled(start)
    figures = _update(lambda: started, truth, "shared_prefix", budget=128)
    compiler = started.weights.module.compiler
    if reasons := compiler and list(filter(None, compiler.head_failures.values())):
        raise CheckFailed(f"the compiled head: {reasons[0]}")
    return figures


def _scores_as_the_update(start: Callable[[], PreparedModel | str]) -> Measurements:
    """With unchanged weights, or GSPO would clip on rounding alone."""

    def loss(logprobs: torch.Tensor, scores: torch.Tensor) -> Loss:
        return Loss(logprobs.sum(), {"gap": Mean.of((logprobs - scores).abs(), scores != 0)})

    batch, learner = _batch(), _require_compiled(start).learner(Planner("shared_prefix", max_tokens=128))
    gap = learner.update(batch, loss, scores=learner.score(batch)).metrics["gap"]
    if not gap <= SCORING_GAP:
        raise CheckFailed(f"its log-probs are {gap:.2g} off the update's")
    return {"gap": gap, "limit": SCORING_GAP}


def _start_up(start: Callable[[], PreparedModel], expected: set[str]) -> Measurements:
    refused, expected = start().checks.refused, expected | {KERNEL_PACKAGES}  # which are optional
    if start().weights.dtype != torch.bfloat16:
        expected = expected | {VARLEN, FLASH}
    if unexpected := [f"{path}: {reason}" for path, reason in refused.items() if path not in expected]:
        raise CheckFailed(f"refused {'; '.join(unexpected)}")
    return {"refused": refused}


def _batch() -> Batch:
    """Three groups, two with a common start, which take several microbatches."""
    draw = partial(random_tokens, np.random.default_rng(0))
    common = draw(40)
    prompts = [np.append(common, draw(230)), np.append(common, draw(7)), draw(1)]
    return Batch.of([Sequence(np.append(p, draw(n)), len(p)) for n in (1, 33, 140)] for p in prompts)


def _oracle_gradients(model: Any) -> Tensors:
    return gradients(oracle.sft(model, _batch().sequences), model)


def _update(
    start: Callable[[], PreparedModel],
    truth: Callable[[], tuple[Tensors, float]],
    layout: str,
    budget: int = 900,
) -> Measurements:
    batch, started = _batch(), start()
    learner = started.learner(Planner(layout, max_tokens=budget))
    update = learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    state, (expected, limit) = started.optimizer.state(), truth()
    actual = {name: state[f"exp_avg/model.{name}"] for name in expected}
    return compare_tensors(actual, expected, limit) | {"positions": update.padding.computed}


def _generate(start: Callable[[], PreparedModel], model: Any) -> Measurements:
    """Replies end at many lengths and get a second turn, in a cache that is too small for all at once."""
    draw, started = partial(random_tokens, np.random.default_rng(0)), start()
    engine = started.engine(started.decoder, stop_ids=range(8), cache_gib=0.002)
    first_turns = build_requests(map(draw, (270, 1, 31)), samples=2, max_new_tokens=30)
    requests = list(first_turns)
    with engine.session(Workload(len(requests), max_length=340)):
        for request in first_turns:
            engine.add_request(request)
        while engine.has_unfinished_requests:
            for request in filter(first_turns.__contains__, engine.step()):
                prompt = np.append(request_to_sequence(request).tokens, draw(10))
                requests.append(Request(prompt, ~request.seed, request.max_new_tokens, request.temperature))
                engine.add_request(requests[-1])

    @torch.no_grad()
    def logprobs(model: Any) -> dict[str, torch.Tensor]:
        return {"a log-prob": torch.cat([oracle.logprobs(model, request_to_sequence(r)) for r in requests])}

    actual = {"a log-prob": torch.tensor([logprob for r in requests for logprob in r.logprobs])}
    figures = compare_with_oracle(actual, logprobs, model, started.weights.dtype)
    return figures | {"decoder": ", ".join([started.decoder.name, *started.decoder.kernels])}
