"""The self-test's `kernels`, `layouts` and `compiled` checks.

They compare outputs and gradients with those of a simple, unoptimised reference implementation.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from padless.batch import Batch, Sequence
from padless.engines.interface import Request, Workload
from padless.engines.local.checks import check_decode_attention
from padless.engines.local.select_decoder import COMPILED, FLASH, SPLIT_KV, has_split_kv_kernel
from padless.kernels.attention import AttentionLayer, AttentionOptions, failure_reason
from padless.kernels.fused_head import FusedHead
from padless.kernels.kernel_checks import TOLERANCE, check_attention, check_head
from padless.kernels.segment_attention import CPU_FLASH, PORTABLE, VARLEN
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner
from padless.losses import Loss, Mean, sft_loss, token_weights
from padless.model.select_kernels import KERNEL_PACKAGES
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
# For each model type to test: its config settings, and the kernels that a run's start-up checks are expected
# to reject for it.
MODELS: dict[str, tuple[dict[str, Any], set[str]]] = {
    "qwen3": ({"head_dim": 128, "tie_word_embeddings": True}, set()),
    "mistral": ({"sliding_window": 100}, set()),
    "gemma2": (
        {"sliding_window": 100, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
        {VARLEN, CPU_FLASH, FLASH},
    ),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, set()),
    "qwen3_5_text": (RECURRENT_FIRST | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}, set()),
    "granitemoehybrid": (
        RECURRENT_FIRST | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 64} | DENSE_GRANITE,
        set(),
    ),
}
# Every token goes to both experts, so that rounding cannot change the routing.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
COMPILED_MODELS = {name: MODELS[name][0] for name in ("qwen3", "qwen3_5_text")} | {"qwen3_moe": EXPERTS}
SCORING_GAP = 3e-5  # a tenth of GSPO's clip range
ENTROPY_COEF = 1.0  # large enough that the entropy's gradient is not lost in the log-probs'
SMALL_BUDGET = 128  # a token budget that splits the test batch's sequences across microbatches

Prepare = Callable[[], PreparedModel]
Reference = Callable[[], tuple[Tensors, float]]  # returns the oracle's gradients, and the tolerance


def kernel_checks(ranks: Ranks, dtype: torch.dtype) -> Section:
    """Yield checks that compare each attention kernel, and the chunked LM head, with a reference formula."""

    def run_check(check: Callable[..., float], *arguments: Any, flash: bool = False) -> Measurements:
        if flash and not (ranks.device.type == "cuda" and dtype == torch.bfloat16):
            raise CheckSkipped("needs a GPU and bf16")
        return {"error": check(*arguments, ranks.device, dtype), "limit": TOLERANCE[dtype]}

    plain = [
        AttentionLayer(query_heads, kv_heads, dim, dim, AttentionOptions(1.0))
        for query_heads, kv_heads, dim in ((9, 3, 64), (4, 4, 96), (14, 2, 128), (2, 1, 256))
    ]
    plain.append(AttentionLayer(4, 2, 64, 64, AttentionOptions(1.0), has_sinks=True))
    window = AttentionOptions(1.0, window=1)
    windowed = [*plain, plain[0]._replace(options=window), plain[-1]._replace(options=window)]
    windowed.append(AttentionLayer(2, 1, 512, 512, AttentionOptions(1.0)))  # too wide for FlashAttention
    capped = [*windowed, plain[0]._replace(options=AttentionOptions(1.0, window=1, softcap=5.0))]
    yield VARLEN, partial(run_check, check_attention, VARLEN, windowed, flash=True)
    if ranks.device.type == "cpu":
        yield CPU_FLASH, partial(run_check, check_attention, CPU_FLASH, plain)
    yield PORTABLE, partial(run_check, check_attention, PORTABLE, capped)
    yield FLASH, partial(run_check, check_decode_attention, True, windowed, flash=True)
    if has_split_kv_kernel():
        check_split_kv = partial(check_decode_attention, split_kv=True)
        yield SPLIT_KV, partial(run_check, check_split_kv, True, windowed, flash=True)
    yield "decode attention by matmuls", partial(run_check, check_decode_attention, False, capped)
    yield "chunked head", partial(run_check, check_head, FusedHead())
    yield "chunked head, soft-capped", partial(run_check, check_head, FusedHead(scale=0.5, cap=3.0))
    check_entropy = partial(check_head, with_entropy=True)
    yield "chunked head, entropy", partial(run_check, check_entropy, FusedHead(keeps_all_chunks=True))
    yield (
        "chunked head, soft-capped entropy",
        partial(run_check, check_entropy, FusedHead(scale=0.5, cap=3.0)),
    )


def layout_checks(ranks: Ranks, dtype: torch.dtype) -> Section:
    """For each test model, yield checks of its kernel selection, its gradients and its generation.

    The gradients are checked under each `padding` setting, or for a hybrid model under `shared_prefix` only.
    """
    for name, (settings, expected_rejections) in MODELS.items():
        model = random_model(name, **SMALL | settings)
        # The model and the reference gradients are built lazily, by the first check that needs them, so that
        # an error in building them is reported as that check's failure.
        prepare = cache(partial(PreparedModel, model, ranks, dtype))
        reference = cache(partial(reference_and_tolerance, _oracle_gradients, model, dtype))
        # A hybrid model is checked only in `shared_prefix`. `packed` is a special case of that, and the
        # padded layouts run transformers' own code.
        layouts = ("shared_prefix",) if "layer_types" in settings else LAYOUTS

        yield f"{name}, start-up", partial(check_start_up, prepare, expected_rejections)
        check_gradients = partial(_check_gradients, prepare, reference)
        for layout in layouts:
            yield f"{name}, {layout}", partial(check_gradients, layout)
        yield f"{name}, split sequences", partial(check_gradients, "shared_prefix", SMALL_BUDGET)
        yield f"{name}, decoder", partial(_check_decoder, prepare, model)


def compiled_checks(ranks: Ranks, dtype: torch.dtype) -> Section:
    """For each model, yield checks of its gradients, log-probs and generation under torch.compile."""
    for name, settings in COMPILED_MODELS.items():
        model = random_model(name, **SMALL | settings)
        compile_once = cache(partial(try_compile, partial(PreparedModel, model, ranks, dtype)))
        prepare = partial(require_compiled, compile_once)
        reference = partial(reference_and_tolerance, _oracle_gradients, model, dtype)
        check_gradients = partial(_check_gradients, prepare, reference, "shared_prefix", SMALL_BUDGET)
        yield f"{name}, split sequences", partial(_check_compiled_head, prepare, check_gradients)
        check_entropy = partial(_check_entropy, prepare, model)
        yield f"{name}, entropy", partial(_check_compiled_head, prepare, check_entropy)
        yield f"{name}, scoring", partial(_check_scoring_matches_training, prepare)
        yield f"{name}, decoder", partial(_check_compiled_decoder, prepare, model)


def try_compile(prepare: Prepare) -> PreparedModel | str:
    """Return the compiled model, or a string that says why compiling failed.

    The reason is returned and not raised so that `functools.cache` keeps it, and compiling is tried only
    once.
    """
    prepared = prepare()
    return failure_reason(prepared.compile) or prepared


def require_compiled(compile_once: Callable[[], PreparedModel | str]) -> PreparedModel:
    result = compile_once()
    if isinstance(result, PreparedModel):
        return result
    if "InvalidCxxCompiler" in result:  # only a CPU needs one, and there compiling is off by default
        raise CheckSkipped("needs a C++ compiler")
    raise CheckFailed(result)


def _check_compiled_head(prepare: Prepare, check: Callable[[], Measurements]) -> Measurements:
    """Run `check`, and fail if the LM head fell back to eager mode in it."""
    measurements = check()
    compiler = prepare().weights.module.compiler
    if compiler and (reasons := list(filter(None, compiler.head_failures.values()))):
        raise CheckFailed(f"the compiled LM head failed its check against eager mode: {reasons[0]}")
    return measurements


def _check_compiled_decoder(prepare: Prepare, model: Any) -> Measurements:
    if reason := prepare().checks.refused.get(COMPILED):
        raise CheckFailed(f"the start-up check rejected {COMPILED}: {reason}")
    return _check_decoder(prepare, model)


def _check_scoring_matches_training(prepare: Prepare) -> Measurements:
    """Check that the compiled model gives the same log-probs with and without gradients.

    Otherwise rounding alone would push GSPO's importance ratio outside its clip range.
    """

    def loss(logprobs: torch.Tensor, scores: torch.Tensor) -> Loss:
        return Loss(logprobs.sum(), {"gap": Mean.of((logprobs - scores).abs(), scores != 0)})

    batch, learner = _test_batch(), prepare().learner(Planner("shared_prefix", max_tokens=SMALL_BUDGET))
    gap = learner.update(batch, loss, scores=learner.score(batch)).metrics["gap"]
    if not gap <= SCORING_GAP:
        raise CheckFailed(
            f"with the same weights, the log-probs of inference and of training differ by {gap:.2g}"
        )
    return {"gap": gap, "limit": SCORING_GAP}


def check_start_up(prepare: Prepare, expected: set[str]) -> Measurements:
    """Check that this machine supports every optimised kernel and padding layout that a run would try.

    `expected` names the kernels and layouts that are allowed to be rejected.
    """
    prepared = prepare()
    expected = expected | {KERNEL_PACKAGES}  # those packages are optional
    if prepared.weights.dtype != torch.bfloat16:
        expected |= {VARLEN, FLASH}
    refused = prepared.checks.refused
    if unexpected := [f"{path}: {reason}" for path, reason in refused.items() if path not in expected]:
        raise CheckFailed(f"the start-up checks unexpectedly rejected {'; '.join(unexpected)}")
    return {"refused": refused}


def _test_batch() -> Batch:
    """Return three prompts with three responses each, too many tokens for one microbatch.

    Two of the prompts share a prefix.
    """
    draw = partial(random_tokens, np.random.default_rng(0))
    prefix = draw(40)
    prompts = [np.append(prefix, draw(230)), np.append(prefix, draw(7)), draw(1)]
    return Batch.of([Sequence(np.append(p, draw(n)), len(p)) for n in (1, 33, 140)] for p in prompts)


def _oracle_gradients(model: Any) -> Tensors:
    return gradients(oracle.sft(model, _test_batch().sequences), model)


def _check_gradients(prepare: Prepare, reference: Reference, layout: str, budget: int = 900) -> Measurements:
    """Compare the gradients of one SFT update under `padding=layout` with the reference implementation's."""
    batch, prepared = _test_batch(), prepare()
    learner = prepared.learner(Planner(layout, max_tokens=budget))
    update = learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    return compare_last_gradients(prepared, *reference()) | {"positions": update.padding.computed}


def _check_entropy(prepare: Prepare, model: Any) -> Measurements:
    """Compare the gradients of an SFT loss with an entropy bonus with the reference implementation's."""
    batch, prepared = _test_batch(), prepare()

    def loss(logprobs: torch.Tensor, entropy: torch.Tensor, weights: torch.Tensor) -> Loss:
        return sft_loss(logprobs + ENTROPY_COEF * entropy, weights)

    def oracle_gradients(model: Any) -> Tensors:
        entropy = torch.cat([oracle.entropies(model, sequence) for sequence in batch.sequences]).mean()
        return gradients(oracle.sft(model, batch.sequences) - ENTROPY_COEF * entropy, model)

    learner = prepared.learner(Planner("shared_prefix", max_tokens=SMALL_BUDGET))
    learner.update(batch, loss, with_entropy=True, weights=token_weights(batch.loss_mask))
    reference = reference_and_tolerance(oracle_gradients, model, prepared.weights.dtype)
    return compare_last_gradients(prepared, *reference)


def compare_last_gradients(prepared: PreparedModel, expected: Tensors, limit: float) -> Measurements:
    state = prepared.optimizer.state()
    return compare_tensors({name: state[f"exp_avg/model.{name}"] for name in expected}, expected, limit)


def _check_decoder(prepare: Prepare, model: Any) -> Measurements:
    """Compare the log-probs that the built-in engine samples with the reference implementation's.

    To exercise the engine, replies end at different lengths and get a second chat turn, and the KV cache is
    too small to hold them all at once.
    """
    draw, prepared = partial(random_tokens, np.random.default_rng(0)), prepare()
    engine = prepared.engine(prepared.decoder, stop_ids=range(8), cache_gib=0.002)
    first_turns = build_requests(map(draw, (270, 1, 31)), samples=2, max_new_tokens=30)
    requests = list(first_turns)
    with engine.session(Workload(len(requests), max_length=340)):
        for request in first_turns:
            engine.add_request(request)
        while engine.has_unfinished_requests:
            for request in engine.step():
                if request in first_turns:
                    prompt = np.append(request_to_sequence(request).tokens, draw(10))
                    second_turn = Request(prompt, ~request.seed, request.max_new_tokens, request.temperature)
                    requests.append(second_turn)
                    engine.add_request(second_turn)

    name = "the tensor of sampled log-probs"

    @torch.no_grad()
    def oracle_logprobs(model: Any) -> Tensors:
        return {name: torch.cat([oracle.logprobs(model, request_to_sequence(r)) for r in requests])}

    actual = {name: torch.tensor([logprob for r in requests for logprob in r.logprobs])}
    measurements = compare_with_oracle(actual, oracle_logprobs, model, prepared.weights.dtype)
    return measurements | {"decoder": ", ".join([prepared.decoder.name, *prepared.decoder.kernels])}
