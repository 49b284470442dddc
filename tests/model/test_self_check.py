"""The start-up self-check selects a layout and a head that match the unmodified model."""

import pytest
import torch

from padless.batch import Batch
from padless.errors import UserError
from padless.model import heads
from padless.model.limits import context_length
from padless.selftest import oracle
from tests.building import awkward_batch, checked, learner, sequence
from tests.tiny import HYBRIDS, tiny_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = [
    # The model, changes to its config, the layout that `auto` takes, and its reason.
    ("llama", {}, "shared_prefix", None),
    ("cohere", {"logit_scale": 0.25}, "shared_prefix", None),
    ("mixtral", EXPERTS, "shared_prefix", None),
    ("windowed", {"sliding_window": 17}, "shared_prefix", None),  # longer than the probe
    ("gemma3_text", {"head_dim": 8, "sliding_window": 17}, "shared_prefix", None),
    ("alibi", {}, "per_microbatch", "ALiBi"),
    ("mpt", {"n_heads": 4, "n_layers": 2}, "per_microbatch", "ALiBi"),
    *((name, {}, "shared_prefix", None) for name in HYBRIDS),
    ("mamba", {}, "per_microbatch", "sequence|interface"),
    ("gpt_oss", EXPERTS | {"head_dim": 8}, "shared_prefix", None),
    (
        "llama4_text",
        EXPERTS | {"attention_chunk_size": 15, "head_dim": 8, "intermediate_size_mlp": 32},
        "per_microbatch",
        "chunks",
    ),
]


@pytest.mark.parametrize(("name", "changes", "layout", "reason"), MODELS, ids=[row[0] for row in MODELS])
def test_auto_padding_gives_the_reference_logprobs_and_forcing_unsafe_packing_raises(
    name, changes, layout, reason
):
    model, batch = tiny_model(name, **changes), awkward_batch()
    policy = learner(model)
    assert policy.layout.name == layout
    expected = batch.column(oracle.logprobs(model, member).tolist() for member in batch.sequences)
    torch.testing.assert_close(policy.score(batch), expected, atol=2e-4, rtol=0)
    if reason:
        with pytest.raises(UserError, match=f"padding=packed is wrong for this model: .*({reason})"):
            learner(model, "packed")


@pytest.mark.parametrize(("name", "changes"), [row[:2] for row in MODELS], ids=[row[0] for row in MODELS])
def test_the_kernels_and_layout_selected_in_fp32_also_work_in_bf16(name, changes):
    model, batch = tiny_model(name, **changes), awkward_batch()
    expected = batch.column(oracle.logprobs(model, member).tolist() for member in batch.sequences)
    assert (learner(model, dtype=torch.bfloat16).score(batch) - expected).norm() < 0.05 * expected.norm()


def test_a_tiny_leak_between_packed_sequences_is_detected_numerically(monkeypatch):
    monkeypatch.setattr(heads, "intercept_recurrences", lambda _: False)
    *_, layout, reason = checked(tiny_model("convolutional", initializer_range=1e-3))
    assert (layout.name, reason) == ("per_microbatch", "it carries state from one sequence into the next")


def test_a_sliding_window_applied_only_through_the_attention_mask_rules_out_packing():
    *_, layout, reason = checked(tiny_model("llama", sliding_window=100))
    assert layout.name == "per_microbatch"
    assert "windows" in reason


@pytest.mark.parametrize("name", ["llama", "gpt2", "capped", "scaled", "alibi"])
def test_known_models_get_the_chunked_lm_head(name):
    assert checked(tiny_model(name))[0].head is not None


def test_an_unrecognised_logit_softcap_falls_back_to_the_models_own_lm_head():
    model, batch = tiny_model(), awkward_batch()

    def cap(_, __, output):
        output.logits = 500 * torch.tanh(output.logits / 500)  # too wide to show on the probe's own logits

    model.register_forward_hook(cap)
    policy = learner(model)
    assert policy.weights.module.head is None
    expected = batch.column(oracle.logprobs(model, member).tolist() for member in batch.sequences)
    torch.testing.assert_close(policy.score(batch), expected, atol=1e-4, rtol=0)


def test_longrope_limits_the_context_to_its_original_length_and_dynamic_rope_does_not():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 64}
    long = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 64.0} | factors
    assert context_length(tiny_model(rope_parameters=long).config) == 64
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    assert context_length(tiny_model(rope_parameters=dynamic).config) == 4096


@pytest.mark.parametrize("layout", ["packed", "shared_prefix"])
def test_editing_one_sequence_does_not_change_anothers_logprobs(layout):
    policy, other = learner(tiny_model(), layout), sequence([1, 2, 3, 4, 5], [6, 7, 8])
    a, b = (policy.score(Batch.of([[sequence([1, 2, 3, 4, 5], [2, x, x]), other]])) for x in (10, 20))
    assert a[1].equal(b[1])
    assert not a[0].equal(b[0])


def test_left_padding_does_not_change_gpt2s_logprobs():
    policy, short = learner(tiny_model("gpt2"), "global"), sequence([1, 2], [3, 4])
    alone, padded = (
        policy.score(Batch.of([rows]))[0] for rows in ([short], [short, sequence([5] * 9, [6, 7])])
    )
    torch.testing.assert_close(alone, padded)


def test_the_start_up_check_runs_in_fp32_for_a_bf16_bert_with_a_tied_head():
    assert checked(tiny_model("bert", is_decoder=True).bfloat16()).probe.logits.dtype == torch.float32
