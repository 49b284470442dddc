"""Generation under CUDA graphs."""

import gc
from unittest import mock

import numpy as np
import pytest
import torch

from padless.batch import Batch
from padless.engines.interface import Workload
from padless.engines.local import (
    attention_metadata,
    cuda_graphs,
    decoder_cache,
    fast_decoder,
    paged_attention,
    sampling,
)
from padless.engines.local.checks import check_decode_attention
from padless.engines.local.cuda_graphs import capture_graph
from padless.engines.local.decoder import PlainDecoder
from padless.engines.local.fast_decoder import GPU_BURST
from padless.engines.local.prefill import split_into_passes
from padless.engines.local.select_decoder import (
    COMPILED,
    FAST,
    FLASH,
    GRAPHS,
    PLAIN_DECODERS,
    SPLIT_KV,
    accelerate_decoder,
    has_split_kv_kernel,
    select_decoder,
)
from padless.kernels.attention import AttentionLayer, AttentionOptions, Unsupported
from padless.model.blocks import run_in_fp32
from padless.model.compile import Compiler
from padless.model.fsdp import ReplicatedModel
from padless.selftest import oracle
from padless.selftest.models import build_requests, request_to_sequence, run_requests
from tests.building import Letters, checked, engine, engine_and_checks, learner, ranks
from tests.model.lora.test_experts import adapted
from tests.pretend_gpu import CUDA, flash, off_the_card
from tests.pretend_gpu.cache_reads import CacheReads
from tests.pretend_gpu.graphs import Graph
from tests.tiny import tiny_model
from tests.turns import play

BF16, FP32 = torch.bfloat16, torch.float32
PROMPTS = [np.random.default_rng(0).integers(1, 300, n) for n in (40, 1, 25, 33, 2)]
ENDLESS = Letters(frozenset())
ON_FLASH = (FLASH, SPLIT_KV) if has_split_kv_kernel() else (FLASH,)


def sampled(source, max_new_tokens=20):
    requests = run_requests(source, build_requests(PROMPTS, 4, max_new_tokens))
    batch = Batch.of([request_to_sequence(request)] for request in requests)
    return batch.column(request.logprobs for request in requests), batch


def gap(logprobs, model, batch):
    """Return the mean distance of `[N, R]` log-probs from the oracle's in fp32."""
    with off_the_card(), torch.no_grad():
        expected = batch.column(oracle.logprobs(model, member).tolist() for member in batch.sequences)
    return float((logprobs - expected)[batch.response_mask].abs().mean())


@pytest.mark.parametrize(
    ("name", "dtype", "kernels"),
    [
        ("qwen3", BF16, (*ON_FLASH, GRAPHS)),
        ("gpt2", BF16, (*ON_FLASH, GRAPHS)),
        ("windowed", BF16, (*ON_FLASH, GRAPHS)),
        ("capped", BF16, (GRAPHS,)),
        ("llama", FP32, (GRAPHS,)),
    ],
)
def test_cuda_graph_decoding_logprobs_are_as_accurate_as_the_trainers(name, dtype, kernels, gpu):
    model = tiny_model(name)
    source = engine(model, Letters(frozenset(range(9))), dtype)
    assert (source.decoder.name, source.decoder.kernels) == (FAST, kernels)
    trainer = learner(model, dtype=dtype)
    for cache_gib in (None, 4e-5):  # room for all rows, and for a few at a time
        source.cfg.cache_gib = cache_gib
        gpu.calls.clear()
        logprobs, batch = sampled(source)
        assert gpu.calls["replay"] >= batch.width - 1 > gpu.calls["capture"]
        trained = trainer.score(batch)
        assert gap(logprobs, model, batch) < 1.2 * gap(trained, model, batch) + 1e-6


def with_large_scores():
    """As in Qwen2, biases give every query and key one large feature, here the one that RoPE turns least."""
    rope = {"rope_type": "default", "rope_theta": 1e12}
    model = tiny_model("qwen2", hidden_size=64, initializer_range=0.12, rope_parameters=rope)
    for block in model.model.layers:
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj):
            projection.bias.data[15::16], projection.weight.data[15::16] = 128, 0  # scores near 4,096
    return model


@pytest.mark.parametrize("where", ["cpu", "flash", "products"])
def test_with_large_attention_scores_generation_logprobs_are_as_accurate_as_the_trainers(where, request):
    if where != "cpu":
        request.getfixturevalue("gpu")
    model = with_large_scores()
    source = engine(model, ENDLESS, BF16)
    assert source.decoder.name == FAST and (FLASH in source.decoder.kernels) == (where != "cpu")
    if where == "products":
        source.decoder = source.decoder.using("", flash=False)
    logprobs, batch = sampled(source)
    trained = learner(model, dtype=BF16).score(batch)
    assert gap(logprobs, model, batch) < 1.2 * gap(trained, model, batch) < 0.05


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_generation_syncs_with_the_gpu_only_between_bursts_of_decode_steps(dtype, gpu):
    syncs = []
    for bursts in (1, 3):
        source = engine(tiny_model(), ENDLESS, dtype)
        gpu.syncs.clear()
        sampled(source, bursts * GPU_BURST)
        syncs.append(gpu.syncs.total())
    assert syncs[1] - syncs[0] == 2  # each burst's tokens come out

    source.detokenizer = Letters(frozenset(range(4)))  # rows now end, and blocks move
    gpu.syncs.clear()
    sampled(source, 3 * GPU_BURST)
    assert gpu.syncs.total() <= syncs[1]


@pytest.mark.parametrize("cache_gib", [None, 5e-5])  # the second makes new rows join old ones
@pytest.mark.parametrize(("dtype", "most"), [(BF16, 1), (FP32, 2)])
def test_decoding_reads_at_most_twice_the_filled_part_of_the_kv_cache(cache_gib, dtype, most, gpu):
    model, reads = tiny_model(num_hidden_layers=1, max_position_embeddings=2**15), CacheReads()
    source = engine(model, Letters(frozenset(range(12))), dtype, cache_gib=cache_gib)
    prompts = ([7] * n for n in (200, 160, 150, 120))
    run_requests(reads.watching(source), build_requests(prompts, 4, 512 if cache_gib else 16384, 0.8))
    read, filled = map(sum, zip(*reads.steps))
    assert len(reads.steps) > 2 * GPU_BURST and filled <= read <= most * filled


@pytest.mark.parametrize(("dtype", "most"), [(BF16, 0.05), (FP32, 1e-5)])
def test_later_chat_turns_that_reuse_kv_cache_blocks_get_the_reference_logprobs(dtype, most, gpu):
    model = tiny_model()
    source = engine(model, ENDLESS, dtype)
    source.decoder = source.decoder.using("", block_size=8)
    for request in play(source, episodes=3, turns=2):
        expected = oracle.logprobs(model, request_to_sequence(request), request.temperature)
        assert (torch.tensor(request.logprobs) - expected).abs().mean() < most


def test_cuda_graphs_are_kept_between_rollouts_only_if_an_update_left_enough_free_memory(gpu):
    model = tiny_model(num_hidden_layers=1)
    source = engine(model, ENDLESS, BF16)

    def captures(max_new_tokens=4):
        gpu.calls.clear()
        logprobs, batch = sampled(source, max_new_tokens)
        assert gap(logprobs, model, batch) < 0.05
        return gpu.calls["capture"]

    assert captures() == 1 and captures() == 1, "no update has shown what it needs"
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    source.weights.masters["model.model.layers.0.self_attn.v_proj.weight"].data.neg_()
    source.weights.refresh()
    assert [captures(), captures(), captures(3)] == [1, 0, 0]
    assert [captures(5), captures(5)] == [1, 0], "a larger load needs a larger cache"

    norm = source.weights.module.model.model.norm.weight
    norm.data = norm.data.clone()
    assert captures() == 1, "a weight has moved"
    gpu.peak = int(0.9 * gpu.total)
    assert [captures(), captures(), captures()] == [0, 1, 1]


def test_no_cuda_graph_is_replayed_after_another_one_was_freed(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    runner, inputs = cuda_graphs.CudaGraphRunner(capture_graph, 1, 1, 1, False), torch.ones(2, device=CUDA)
    for factor in (1, 2, 1, 3, 1, 2, 3):
        spec = cuda_graphs.StepSpec((attention_metadata.AttentionShape(1, factor, 1),), sampling.Sampler())
        assert runner.replay(spec, lambda x, factor=factor: x * factor, inputs).tolist() == [factor] * 2


def test_a_kv_cache_is_not_kept_for_cuda_graphs_that_read_a_temporary_copy_of_the_experts(gpu):
    source = engine(adapted("mixtral")[0], ENDLESS, BF16)
    assert GRAPHS in source.decoder.kernels
    for _ in range(2):
        run_requests(source, build_requests([[5, 6]], 1, 2))
        source.weights.refresh()
    assert source._decoders.decoder is None


def test_the_plain_decoder_reports_running_out_of_memory_since_it_has_no_cache_to_shrink(gpu, monkeypatch):
    source = engine(tiny_model(num_hidden_layers=1), ENDLESS)
    source.decoder = PLAIN_DECODERS[0]
    with source.session(Workload(1, 8)):
        source.add_request(*build_requests([[5, 6]], 1, 4))
        source.step()
        monkeypatch.setattr(PlainDecoder, "_forward", mock.Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError):
            source.step()


def test_generation_falls_back_to_plain_decoding_and_records_why_if_fast_decoding_fails(gpu, monkeypatch):
    monkeypatch.setattr(
        paged_attention.PagedAttention, "arange", lambda _, count: torch.arange(count)
    )  # on the wrong device
    source, checks = engine_and_checks(tiny_model(), dtype=BF16)
    assert source.decoder.name == "plain decoder"
    assert "same device" in checks.refused[FAST]


def test_flash_decoding_is_disabled_if_it_reads_unfilled_kv_cache_slots(gpu, monkeypatch):
    segments = flash._segments  # a kernel that reads a little too far
    monkeypatch.setattr(
        flash,
        "_segments",
        lambda *given: segments(*given[:3], *(n.clamp(min=9) for n in given[3:] if n is not None)),
    )
    source, checks = engine_and_checks(tiny_model(), dtype=BF16)
    assert source.decoder.kernels == (GRAPHS,)
    assert "differs from the reference formula" in checks.refused[FLASH]


def test_a_model_that_syncs_with_the_cpu_decodes_without_cuda_graphs(gpu):
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    source, checks = engine_and_checks(model, dtype=BF16)
    assert source.decoder.kernels == ON_FLASH and not gpu.calls["capture"]
    assert "synchronizing" in checks.refused[GRAPHS]
    logprobs, batch = sampled(source)
    assert gap(logprobs, model, batch) < 0.05


def test_cuda_graphs_are_disabled_if_a_replay_ignores_its_new_input(gpu, monkeypatch):
    monkeypatch.setattr(
        "padless.engines.local.checks.capture_graph", lambda step, state, _: lambda _: step(state)
    )
    _, checks = engine_and_checks(tiny_model(), dtype=BF16)
    assert checks.refused[GRAPHS] == "it samples other tokens than eager code does from the same logits"


def test_the_start_up_check_frees_its_cuda_graph_before_the_first_rollout(gpu):
    gc.collect()
    gc.disable()
    try:
        assert GRAPHS in engine(tiny_model(), dtype=BF16).decoder.kernels
        assert not [each for each in gc.get_objects() if type(each) is Graph]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("gpu", "dtype", "has_graphs"),
    [({}, BF16, True), ({}, FP32, False), ({"hopper": False}, BF16, False)],
    indirect=["gpu"],
)
def test_a_mixture_of_experts_gets_cuda_graphs_only_where_its_kernel_does_not_sync(gpu, dtype, has_graphs):
    model = tiny_model("mixtral", num_local_experts=2, num_experts_per_tok=2, num_hidden_layers=1)
    source, checks = engine_and_checks(model, dtype=dtype)
    assert source.decoder.name == FAST and (GRAPHS in source.decoder.kernels) == has_graphs
    assert has_graphs or "sync" in checks.refused[GRAPHS]
    gpu.syncs.clear()
    logprobs, batch = sampled(source, GPU_BURST)
    assert gap(logprobs, model, batch) < (0.05 if dtype == BF16 else 1e-5)
    assert gpu.syncs.total() == 1 or not has_graphs


@pytest.mark.parametrize("name", ["sinks", "shared_keys"])
def test_flash_decoding_with_sliding_windows_is_exact_for_requests_that_share_blocks(name, gpu, monkeypatch):
    """In fp32, which only the pretend kernel takes. Gemma 4's wide heads run on matmuls."""
    monkeypatch.setattr(flash, "ITEM_SIZE", 4)
    monkeypatch.setattr(attention_metadata, "MAX_HEAD_DIM", 8)
    model = tiny_model(name, sliding_window=11)
    source = engine(model)
    split_kv = name == "sinks" and has_split_kv_kernel()
    source.decoder = source.decoder.using("", flash=True, split_kv=split_kv, block_size=8)
    for request in play(source, episodes=4, turns=2):
        with off_the_card():
            expected = oracle.logprobs(model, request_to_sequence(request), request.temperature or 1.0)
        torch.testing.assert_close(torch.tensor(request.logprobs), expected.float(), atol=2e-4, rtol=0)
    assert gpu.calls["flash forward"]


def test_requests_at_different_positions_each_see_their_own_window_of_a_shared_prefix(gpu, monkeypatch):
    monkeypatch.setattr(flash, "ITEM_SIZE", 4)
    model, reads = tiny_model("windowed", num_hidden_layers=1, sliding_window=24), CacheReads()
    source, prefix = engine(model, ENDLESS), list(range(1, 100))
    source.decoder = source.decoder.using("", flash=True, block_size=32)
    prompts = [[*prefix, *[200 + extra] * extra] for extra in (1, 2, 9, 30)]
    for request in run_requests(reads.watching(source), build_requests(prompts, 2, GPU_BURST + 4)):
        with off_the_card():
            expected = oracle.logprobs(model, request_to_sequence(request))
        torch.testing.assert_close(torch.tensor(request.logprobs), expected.float(), atol=2e-4, rtol=0)
    bytes_per_token = 2 * model.config.num_key_value_heads * model.config.head_dim * 4
    assert max(read for read, _ in reads.steps) <= 8 * (24 + 2) * bytes_per_token


def test_decoding_by_matmuls_makes_no_fp32_copy_of_the_kv_cache(gpu):
    source, reads = engine(tiny_model("capped", num_hidden_layers=1), ENDLESS, BF16), CacheReads()
    sampled(reads.watching(source), 3)
    assert reads.operators == {"aten::bmm.dtype_out", "aten::bmm.out"}


@pytest.mark.parametrize("gpu", [{"gib": 2**-5}], indirect=True)
def test_the_kv_cache_takes_the_free_memory_and_shrinks_if_a_step_then_runs_out(gpu, monkeypatch, caplog):
    monkeypatch.setattr(decoder_cache, "WORKING_BYTES", 2**21)
    model, prompts = tiny_model(num_hidden_layers=1), PROMPTS[:2]
    with mock.patch.object(gpu, "gib", 1):
        source = engine(model, ENDLESS)
    expected = [request.ids for request in run_requests(source, build_requests(prompts, 2, 2 * GPU_BURST))]

    requests, free = build_requests(prompts, 2, 2 * GPU_BURST), gpu.free
    with source.session(Workload(4, 2**16)):
        for request in requests:
            source.add_request(request)
        source.step()
        assert source._decoders.decoder.nbytes == pytest.approx(free - 2**21, rel=0.01)
        gpu.taken_gib = (gpu.free - 100) / 2**30  # another process takes the rest
        while source.has_unfinished_requests:
            source.step()
        assert source._decoders.decoder.nbytes < 0.8 * free
    assert gpu.calls["out of memory"] == 1 and "smaller KV cache" in caplog.text
    assert [request.ids for request in requests] == expected


def test_compiled_decoding_is_disabled_if_it_samples_other_tokens(gpu, monkeypatch):
    policy, probe, checks, layout, _ = checked(tiny_model(num_hidden_layers=1), dtype=BF16)
    with run_in_fp32(policy, CUDA):
        decoder = select_decoder(probe, checks, layout, BF16)
    weights, policy.compiler = ReplicatedModel(policy, ranks(), BF16), Compiler(policy)
    assert accelerate_decoder(decoder, probe, checks, weights).kernels[-2:] == (GRAPHS, COMPILED)

    noise = sampling._gumbel_noise
    monkeypatch.setattr(
        sampling, "_gumbel_noise", lambda seeds, *rest: noise(seeds + torch.compiler.is_compiling(), *rest)
    )
    assert accelerate_decoder(decoder, probe, checks, weights).kernels[-1] == GRAPHS
    assert checks.refused[COMPILED] == "it samples other tokens than eager code does from the same logits"


@pytest.mark.parametrize(("name", "dtype", "most"), [("qwen3_5", BF16, 0.1), ("granite4", FP32, 1e-5)])
def test_a_hybrid_model_continues_from_the_recurrent_state_of_a_reply_that_ended_between_gpu_syncs(
    name, dtype, most, gpu, monkeypatch
):
    model, prefilled = tiny_model(name), []
    source = engine(model, Letters(frozenset(range(60))), dtype)
    assert GRAPHS in source.decoder.kernels
    monkeypatch.setattr(
        fast_decoder,
        "split_into_passes",
        lambda chunks, device, **options: split_into_passes(
            prefilled.extend(chunks) or chunks, device, **options
        ),
    )
    prompts = [list(range(100, 100 + length)) for length in (9, 12, 20)]
    with source.session(Workload(3, 80)):
        for _ in range(2):
            prefilled.clear()
            for request in (requests := build_requests(prompts, 1, GPU_BURST)):
                source.add_request(request)
            source.step()
            assert min(len(request.ids) for request in requests) < GPU_BURST and gpu.calls["replay"]
            for request in requests:
                expected = oracle.logprobs(model, request_to_sequence(request), request.temperature)
                assert (torch.tensor(request.logprobs) - expected).abs().mean() < most
            prompts = [[*request.prompt, *request.ids, 7, 8] for request in requests]
    assert [len(prefill.tokens) for prefill in prefilled] == [2, 2, 2]


def test_cuda_graphs_are_disabled_if_capturing_them_changes_the_recurrent_states(gpu, monkeypatch):
    def eager(step, state, pool):
        return capture_graph(step, torch.cat([torch.ones_like(state[:1]), state[1:]]), pool)

    monkeypatch.setattr("padless.engines.local.checks.capture_graph", eager)
    source, checks = engine_and_checks(tiny_model("lfm2"))
    assert source.decoder.name == FAST and "replay differs" in checks.refused[GRAPHS]


@pytest.mark.parametrize("with_flash", [False, True])
def test_decode_attention_applies_attention_sinks_and_fails_its_check_if_it_ignores_them(
    with_flash, gpu, monkeypatch
):
    arguments = with_flash, [AttentionLayer(4, 2, 8, 8, AttentionOptions(1.0), has_sinks=True)], CUDA, BF16
    assert check_decode_attention(*arguments) < 0.01
    monkeypatch.setattr(paged_attention, "_apply_sinks", lambda values, *_: values)
    with pytest.raises(Unsupported, match="differs from the reference formula"):
        check_decode_attention(*arguments)
