"""The token budget leaves room for the state, and shrinks when the trial says so."""

import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from padless.config import DPOLossConfig, LoraConfig, RunConfig
from padless.config.train import DistributedConfig, MicrobatchConfig
from padless.kernels.segment_attention import MAX_KEY_COPIES
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.model.memory_estimate import GIB, MAX_TOKEN_BUDGET, MemoryEstimate
from padless.run.autotune import fullest_microbatches
from tests.recipes.lab import assert_same_run, card_counts, edited, lines, read_metrics, write_rows
from tests.tiny import save_tiny, tiny_model

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# Each model's type, sizes and published number of parameters.
MODELS = {
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8), 0.596e9),
    "Qwen3-4B": ("qwen3", (151936, 2560, 9728, 36, 32, 8), 4.02e9),
    "Qwen2.5-3B": ("qwen2", (151936, 2048, 11008, 36, 16, 2), 3.09e9),
    "Qwen2.5-7B": ("qwen2", (152064, 3584, 18944, 28, 28, 4), 7.62e9),
}
T4, H100 = 14.6 * GIB, 79.2 * GIB


def estimate_for(name, dtype=torch.bfloat16, ranks=1, generates=False, loss=None, **settings):
    kind, sizes, _ = MODELS[name]
    config = AutoConfig.for_model(
        kind, **dict(zip(SIZES.split(), sizes)), tie_word_embeddings="7B" not in name
    )
    cfg = RunConfig(**settings)
    cfg.loss = loss
    return MemoryEstimate.from_config(cfg, config, dtype, ranks, generates)


@pytest.mark.parametrize(
    ("name", "settings", "bytes_a_parameter", "memory"),
    [
        ("Qwen3-0.6B", {"dtype": torch.float32}, 16, T4),
        ("Qwen3-4B", {}, 18, H100),
        ("Qwen2.5-3B", {"loss": DPOLossConfig()}, 20, H100),
    ],
)
def test_the_default_token_budget_fits_in_gpu_memory_beside_weights_and_optimizer_state(
    name, settings, bytes_a_parameter, memory
):
    run = estimate_for(name, **settings)
    assert run.state_bytes == pytest.approx(bytes_a_parameter * MODELS[name][2], rel=0.005)
    budget = run.token_budget(memory)
    assert budget >= 512
    assert 0.85 * memory < run.state_bytes + run.activation_bytes(budget) < memory


def test_the_memory_estimate_handles_two_head_dims_and_counts_kv_shared_between_layers_once():
    run = MemoryEstimate.from_config(RunConfig(), tiny_model("shared_keys").config, torch.bfloat16, 1, False)
    one = replace(run, largest_example=2, prefix_tokens=1)
    assert one.prefix_cache_bytes(budget=1) == 2 * 2 * (8 + 16) * (
        2 + 4
    )  # two heads' keys and values, and fp32 gradients
    assert run.token_budget(H100) == MAX_TOKEN_BUDGET


def test_lora_on_experts_adds_two_copies_of_one_blocks_expert_weights_to_the_memory_estimate():
    def activations(experts):
        cfg = RunConfig(lora=LoraConfig(rank=2, target_modules=["q_proj", *experts]))
        return MemoryEstimate.from_config(
            cfg, tiny_model("mixtral").config, torch.bfloat16, 1, False
        ).activation_bytes(1)

    assert activations(["experts"]) - activations([]) == 2 * (8 * 3 * 32 * 48) * 2


def test_the_token_budget_is_lower_without_the_chunked_lm_head():
    scoring = estimate_for("Qwen3-0.6B", eval_only=True)
    assert (
        replace(scoring, chunked_head=False).token_budget(T4) * 151936 * 16
        < T4
        < scoring.token_budget(T4) * 151936 * 16
    )


def test_the_advice_for_a_model_too_large_for_the_gpu_names_settings_that_would_fit():
    full = estimate_for("Qwen2.5-7B")
    assert full.state_bytes > H100
    assert re.search(r"LoRA.* 14\.2 GiB.*more GPUs \(2,.*cpu_offload", full.advice(H100))
    assert estimate_for("Qwen2.5-7B", lora=LoraConfig(rank=16)).state_bytes < 15 * GIB
    assert estimate_for("Qwen2.5-7B", ranks=2).state_bytes < H100
    assert "generation needs the whole model" in estimate_for("Qwen2.5-7B", generates=True).advice(12 * GIB)


def test_hsdp_needs_the_memory_of_one_shard_group_and_the_advice_suggests_a_larger_shard_size():
    def hybrid(size):
        return estimate_for("Qwen2.5-7B", ranks=8, distributed=DistributedConfig("hsdp", size))

    for size in (1, 2, 8):
        assert hybrid(size).state_bytes == estimate_for("Qwen2.5-7B", ranks=size).state_bytes
    assert re.search(r"shard_size=4\).*the GPUs \(8, with distributed=fsdp", hybrid(2).advice(48 * GIB))


def test_the_dummy_batches_that_measure_memory_include_padding_and_the_most_shared_prefix_copies():
    _, padded = fullest_microbatches(Planner("global", 400), longest=100, max_rows=999, unit_size=1)
    assert Layout("global")(padded).attention_mask.sum() == 399
    _, shared = fullest_microbatches(Planner("shared_prefix", 400), longest=100, max_rows=999, unit_size=1)
    assert sum(len(member.tokens) for member in shared.sequences) == MAX_KEY_COPIES * 400
    assert 300 < Layout("shared_prefix")(shared).input_ids.numel() <= 400


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Return settings under which a step's activations, about 100 MiB, are far more than the state."""
    folder = tmp_path_factory.mktemp("large")
    model = save_tiny(folder / "model", num_hidden_layers=2, hidden_size=32, intermediate_size=1280)
    rows = [{"prompt": f"{n} " * 40, "completion": f"{n}{n + 1}" * 30} for n in range(10, 34)]
    return [
        f"model.name_or_path={model}",
        f"data.path={write_rows(folder / 'rows.jsonl', rows)}",
        *("train.batch_size=24", "train.max_steps=2", "microbatch.max_tokens=null", "data.eval_path=null"),
    ]


def read_budget(run):
    return json.loads((run / "run.json").read_text())["max_tokens"]


def test_a_run_fits_its_estimated_memory_and_a_dry_run_predicts_the_same_token_budget(large, lab, tmp_path):
    settings = [*large, "train.precision=bf16"]
    result = lab.run("sft", tmp_path / "real", *settings, gpu="--gib 0.125")
    (card,) = card_counts(result)
    assert "out of memory" not in card and card["peak"] > 0.0625 * GIB
    assert 1000 < read_budget(tmp_path / "real") < lines(tmp_path / "real")[0]["padding/computed_tokens"]

    shown = lab.run("sft", tmp_path / "dry", *settings, "dry_run=true", "assume.gpu_gib=0.125").stdout
    assert f"up to {read_budget(tmp_path / 'real'):,} positions" in shown
    assert lines(tmp_path / "dry") == read_metrics(tmp_path / "real", "train/")


def test_one_rank_with_less_free_memory_shrinks_the_token_budget_of_all_ranks(large, lab, tmp_path):
    lab.run("sft", tmp_path / "cpu", *large)
    sweep, crowded = ["-m", "distributed=fsdp,ddp"], "--gib 0.25 --taken-gib 0,0.19"
    result = lab.run("sft", tmp_path / "gpu", *large, *sweep, ranks=2, gpu=crowded)
    assert ["out of memory" in card for card in card_counts(result)] == [False, True]
    assert result.stdout.count("did not fit") == 2
    for job in "01":
        assert_same_run(tmp_path / "gpu" / job, tmp_path / "cpu")

    printed = re.search(r"up to ([\d,]+) positions", result.stdout)[1].replace(",", "")
    plan = ["dry_run=true", "assume.ranks=2", "assume.gpu_gib=0.25", f"microbatch.max_tokens={printed}"]
    lab.run("sft", tmp_path / "dry", *large, *plan)
    assert lines(tmp_path / "dry") == read_metrics(tmp_path / "gpu" / "0", "train/")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            ["microbatch.max_tokens=9000"],
            r"microbatch.max_tokens=9000 does not fit .* Set it to \d+, which fits",
        ),
        (["microbatch=fixed", "microbatch.size=24"], r"microbatch.size=24 does not fit .* Set it to \d+,"),
    ],
)
def test_a_user_set_microbatch_size_that_does_not_fit_raises_and_names_one_that_does(
    overrides, words, large, lab, tmp_path
):
    errors = lab.run("sft", tmp_path / "run", *large, *overrides, gpu="--gib 0.125", fails=True).stderr
    assert re.search(words, errors) and "Traceback" not in errors


def test_a_sequence_too_long_for_memory_is_split_or_the_error_suggests_gradient_checkpointing(
    large, lab, tmp_path
):
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "x", "completion": "7" * 1500}])
    settings, card = [*large, f"data.path={rows}", "train.max_steps=1"], "--gib 0.05"
    uncut = ["microbatch=fixed", "microbatch.size=1"]
    errors = lab.run("sft", tmp_path / "a", *settings, *uncut, gpu=card, fails=True).stderr
    assert "One sequence of 1,5" in errors and "train.gradient_checkpointing=true" in errors
    assert "microbatch=tokens" in errors
    lab.run("sft", tmp_path / "b", *settings, *uncut, "train.gradient_checkpointing=true", gpu=card)
    lab.run("sft", tmp_path / "c", *settings, gpu=card)
    whole, cut = (lines(tmp_path / name)[0] for name in "bc")
    assert cut["padding/repeated_tokens"] > 0
    assert cut["train/grad_norm"] == pytest.approx(whole["train/grad_norm"], rel=1e-3)


def test_a_model_too_large_for_the_gpu_raises_before_any_weights_load(lab, tmp_path):
    model = save_tiny(tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | dict(
        zip(SIZES.split(), MODELS["Qwen2.5-7B"][1])
    )
    (model / "config.json").write_text(json.dumps(config | {"head_dim": 128}))
    (model / "model.safetensors").unlink()
    errors = lab.run("dpo", tmp_path / "run", f"model.name_or_path={model}", gpu="", fails=True).stderr
    assert all(words in errors for words in ("LoRA", "more GPUs", "cpu_offload"))
    assert "max_tokens" not in errors and len(errors.splitlines()) == 1


def test_memory_is_reserved_for_the_prefix_cache_only_if_an_example_exceeds_the_token_budget():
    plain = estimate_for("Qwen2.5-7B", lora=LoraConfig(rank=16))
    short, long, endless = (
        replace(plain, largest_example=n, prefix_tokens=2 * n) for n in (2000, 50_000, 10**7)
    )
    assert long.prefix_cache_bytes(4096) == 100_000 * 28 * 2 * 4 * 128 * (2 + 4)
    budgets = [each.token_budget(H100) for each in (plain, short, long, endless)]
    assert budgets[0] == budgets[1] > budgets[2] > budgets[3] > 0.4 * budgets[0]


def test_compiling_raises_the_token_budget_and_fsdp_keeps_weights_unsharded_if_memory_allows():
    eager = estimate_for("Qwen2.5-7B", ranks=8)
    compiled = replace(eager, compiled=True)
    assert compiled.token_budget(H100) > 1.5 * eager.token_budget(H100)
    staying = compiled.keep_gathered_if_possible(H100)
    assert staying.state_bytes - compiled.state_bytes == pytest.approx(
        2 * 6.3e9, rel=0.02
    )  # all blocks but one, in bf16
    assert compiled.token_budget(H100) / 2 <= staying.token_budget(H100) < compiled.token_budget(H100)
    assert not compiled.keep_gathered_if_possible(48 * GIB).stays_gathered
    own = replace(compiled.cfg, microbatch=MicrobatchConfig(max_tokens=compiled.token_budget(H100)))
    assert not replace(compiled, cfg=own).keep_gathered_if_possible(H100).stays_gathered


def test_logits_are_recomputed_in_backward_if_a_user_set_token_budget_leaves_no_room_for_them(
    large, lab, tmp_path
):
    model = save_tiny(tmp_path / "model", vocab_size=8000)
    smaller = (
        "from padless.kernels import fused_head\nfused_head.CHUNK_LOGITS['cuda'] = 2**20\n\n\n@dataclass"
    )
    script = edited("sft", "@dataclass", smaller, tmp_path)
    settings = [*large, f"model.name_or_path={model}", "microbatch.max_tokens=4000", "train.max_steps=1"]
    cards = [
        card_counts(lab.run("sft", tmp_path / gib, *settings, gpu=f"--gib {gib}", script=script))[0]
        for gib in ("1", "0.08")
    ]
    assert ["out of memory" in card for card in cards] == [False, True]
    assert_same_run(tmp_path / "0.08", tmp_path / "1")
