"""What a vLLM server is sent, judged by transformers' and peft's own loading, and the perturbation."""

import errno
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from padless.config import LoraConfig, ModelConfig
from padless.engines.vllm import weight_export
from padless.engines.vllm.checks import perturb_weights
from padless.engines.vllm.lora import find_unservable_tensor, why_no_adapter
from padless.engines.vllm.weight_export import stream_weights, write_adapter, write_weights
from padless.errors import UserError
from padless.model.fsdp import ReplicatedModel
from padless.model.heads import Policy
from padless.model.loading import load_model
from padless.model.lora.apply import add_lora
from padless.model.lora.token_rows import add_token_rows
from tests.building import ranks
from tests.tiny import DELTA, SHAPE, VOCABULARY, tiny_model

IDS = torch.arange(24)[None] * 7
FULL, LORA = LoraConfig(), LoraConfig(rank=2, alpha=3.0)
Causal = transformers.AutoModelForCausalLM


def stored_model(name):
    torch.manual_seed(0)
    if name == "text_part":
        rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        text = DELTA | {"vocab_size": VOCABULARY, "rope_parameters": rope, "initializer_range": 0.2}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"out_hidden_size": 32})
        return transformers.Qwen3_5ForConditionalGeneration(config)
    if name == "with_tower":
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        text = SHAPE | {"vocab_size": VOCABULARY, "head_dim": 8, "initializer_range": 0.2}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32})
        return transformers.Gemma3ForConditionalGeneration(config)
    if name == "glm4_moe":  # its router's bias is a stored buffer
        experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        model = tiny_model(name, head_dim=8, **experts)
        model.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
        return model
    return tiny_model(name)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")

    def source(name):
        if not (root / name).exists():
            stored_model(name).save_pretrained(root / name)
        return ModelConfig(str(root / name))

    return source


def live(source, lora=FULL, rows=(), dtype=torch.float32, moved=0.05):
    model = load_model(source)
    if lora.rank:
        add_lora(model, lora, seed=0)
    add_token_rows(model, list(rows))
    weights = ReplicatedModel(Policy(model, None), ranks(), dtype)
    for master in weights.masters.values():
        master.data += moved * torch.randn(master.shape)
    weights.refresh()
    return weights


@torch.no_grad()
def logprobs(model):
    return model(IDS, use_cache=False).logits.float().log_softmax(-1)


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def bits(weights):
    tensors = [*weights.module.parameters(), *weights.masters.values()]
    return [tensor.detach().view(torch.uint8).clone() for tensor in tensors]


@pytest.mark.parametrize(
    ("name", "lora", "rows"),
    [
        *((name, FULL, ()) for name in ("llama", "mixtral", "nemotron_h", "glm4_moe", "with_tower")),
        *((name, LORA, ()) for name in ("gpt2", "mixtral", "qwen3_next", "text_part")),
        ("llama", LoraConfig(2, modules_to_save=["norm"]), (0, 7)),
        ("qwen3", LoraConfig(2, target_modules=["embed_tokens", "v_proj"], modules_to_save=["lm_head"]), ()),
        ("qwen3", LORA, (0, 7)),
        *((name, LoraConfig(2, use_rslora=True, use_dora=True), ()) for name in ("llama", "gpt2")),
    ],
)
def test_exported_weights_match_the_live_model_under_the_checkpoints_tensor_names(
    name, lora, rows, stored, tmp_path
):
    weights = live(source := stored(name), lora, rows)
    before = bits(weights)
    write_weights(weights, source, tmp_path)
    assert all(map(torch.equal, bits(weights), before))

    shapes = {key: tensor.shape for key, tensor in tensors_in(source.name_or_path).items()}
    expected = {key: shape for key, shape in shapes.items() if not key.startswith("model.visual.")}
    assert {key: tensor.shape for key, tensor in tensors_in(tmp_path).items()} == expected
    shutil.copy(f"{source.name_or_path}/config.json", tmp_path)
    found = logprobs(Causal.from_pretrained(tmp_path))
    torch.testing.assert_close(found, logprobs(weights.module.model), atol=1e-4, rtol=0)


def test_bf16_weights_are_merged_in_fp32_and_rounded_once(stored):
    weights = live(source := stored("llama"), LORA, dtype=torch.bfloat16)
    sent, layer = dict(stream_weights(weights, source)), weights.module.model.model.layers[0].mlp.up_proj
    assert {tensor.dtype for tensor in sent.values()} == {torch.bfloat16}
    delta = layer.lora_B["default"].weight.float() @ layer.lora_A["default"].weight.float()
    expected = (layer.base_layer.weight.float() + 1.5 * delta).bfloat16()
    assert torch.equal(sent["model.layers.0.mlp.up_proj.weight"], expected)


def test_exported_shards_respect_the_size_limit_and_the_umask(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_export, "SHARD_BYTES", 40_000)
    weights, before = live(source := stored("llama")), os.umask(0o027)
    try:
        write_weights(weights, source, tmp_path)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o640}
    sizes = [sum(each.nbytes for each in load_file(file).values()) for file in tmp_path.glob("*.safetensors")]
    assert len(sizes) > 1 and max(sizes) <= 40_000
    shutil.copy(f"{source.name_or_path}/config.json", tmp_path)
    torch.testing.assert_close(logprobs(Causal.from_pretrained(tmp_path)), logprobs(weights.module.model))


def test_a_full_disk_gives_a_short_error_and_leaves_no_partial_weight_files(stored, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("padless.model.stored_weights.save_file", full)
    weights = live(source := stored("llama"), LORA)
    with pytest.raises(UserError, match=r"No space left on device.*engine\.folder"):
        write_weights(weights, source, tmp_path)
    with pytest.raises(UserError, match="No space left on device"):
        write_adapter(weights, source, LORA, tmp_path)
    assert not list(tmp_path.iterdir())


def test_export_is_refused_if_lora_trains_a_tied_embedding_and_head_separately(stored):
    weights = live(source := stored("llama"), LoraConfig(2, modules_to_save=["lm_head"]))
    with pytest.raises(UserError, match="trains them apart"):
        list(stream_weights(weights, source))


def test_full_weights_cannot_be_sent_to_a_server_with_a_quantised_checkpoint(stored, tmp_path):
    config = transformers.AutoConfig.from_pretrained(stored("llama").name_or_path)
    config.quantization_config = {"quant_method": "mxfp4"}
    shutil.copytree(stored("llama").name_or_path, tmp_path, dirs_exist_ok=True)
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is quantised"):
        list(stream_weights(live(stored("llama")), ModelConfig(str(tmp_path))))


@pytest.mark.parametrize(
    ("name", "lora"),
    [("llama", LORA), ("llama", LoraConfig(2, target_modules=["q_proj"])), ("text_part", LORA)],
)
def test_peft_loads_the_adapter_onto_the_served_model(name, lora, stored, tmp_path):
    weights = live(source := stored(name), lora)
    assert why_no_adapter(source, lora, weights.module.model.config) is None
    assert find_unservable_tensor(weights) is None
    write_adapter(weights, source, lora, tmp_path)
    served = transformers.AutoModelForImageTextToText if name == "text_part" else Causal
    found = logprobs(peft.PeftModel.from_pretrained(served.from_pretrained(source.name_or_path), tmp_path))
    torch.testing.assert_close(found, logprobs(weights.module.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "lora", "rows", "reason"),
    [
        ("llama", LORA, (0,), "token rows"),
        ("llama", LoraConfig(2, modules_to_save=["norm"]), (), "modules_to_save"),
        ("mixtral", LORA, (), "an adapter on model.layers.0.mlp."),
        ("llama", LoraConfig(2, target_modules=["lm_head", "q_proj"]), (), "an adapter on lm_head"),
    ],
)
def test_tensors_that_a_vllm_adapter_cannot_hold_are_named(name, lora, rows, reason, stored):
    assert reason in find_unservable_tensor(weights := live(stored(name), lora, rows))
    if not rows:  # which these settings do not show
        assert why_no_adapter(stored(name), lora, weights.module.model.config)


def test_a_run_that_starts_from_an_adapter_sends_full_weights(stored, tmp_path):
    write_adapter(live(base := stored("llama"), LORA), base, LORA, tmp_path / "first")
    weights = live(source := ModelConfig(str(tmp_path / "first")), LORA)
    assert "another adapter" in why_no_adapter(source, LORA, weights.module.model.config)
    write_weights(weights, source, folder := tmp_path / "sent")
    shutil.copy(f"{base.name_or_path}/config.json", folder)
    found = logprobs(Causal.from_pretrained(folder))
    torch.testing.assert_close(found, logprobs(weights.module.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "lora", "rows", "moved"),
    [("gpt2", FULL, (), 0), ("llama", LORA, (7,), 0), ("llama", LORA, (), 1e-5)],  # the last as on a resume
)
def test_perturb_weights_changes_every_trained_tensor_and_restores_it_exactly(
    name, lora, rows, moved, dtype, stored
):
    weights = live(stored(name), lora, rows, dtype, moved)
    model, before = weights.module.model, bits(weights)
    start = logprobs(model)
    trained = {each: each.detach().clone() for each in model.parameters() if each.requires_grad}
    with pytest.raises(KeyboardInterrupt), perturb_weights(weights):
        assert all((now.float() - then).abs().max() > 1e-3 for now, then in trained.items())
        assert 0.05 < (logprobs(model) - start).abs().mean() < 2
        raise KeyboardInterrupt
    assert all(map(torch.equal, bits(weights), before))
