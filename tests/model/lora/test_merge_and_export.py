"""Loading and exporting LoRA adapters, checked against plain peft."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from padless.checkpoints.export import Exporter
from padless.checkpoints.model_files import ModelFiles
from padless.config import LoraConfig, ModelConfig
from padless.errors import UserError
from padless.model.loading import load_model
from padless.model.lora.apply import add_lora, disable_adapters
from padless.model.lora.token_rows import add_token_rows
from padless.model.source import tokenizer_source
from tests.model.adapters import logits, lora, perturb, same, save_peft_adapter
from tests.tiny import SHAPE, VOCABULARY, save_tiny, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on tied and transposed layers


def export_lora(start, folder, rows=(), **settings):
    """Add padless's LoRA to `start`, export it as a run does, and return the logits before the export."""
    source, config = ModelConfig(str(start)), LoraConfig(rank=2, **settings)
    before = logits(model := load_model(source))
    add_lora(model, config, seed=1)
    add_token_rows(model, list(rows))
    after = logits(perturb(model))
    with disable_adapters(model):
        same(logits(model), before)
    assert not torch.allclose(after, before, atol=0.01)
    trained = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    files = ModelFiles.from_source(source)
    Exporter(files, source, None, config, torch.float32).export_policy(trained, folder / "model")
    return after


def assert_all_give(expected, folder, base):
    eager = {"attn_implementation": "eager"}  # some versions of transformers drop a cap under SDPA
    same(logits(AutoModelForCausalLM.from_pretrained(folder / "model", **eager)), expected)
    same(logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", **eager)), expected)
    same(logits(load_model(ModelConfig(str(folder / "adapter")))), expected)
    named = json.loads((folder / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(base)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "capped", "mixtral"])
def test_three_successive_lora_runs_with_trained_embedding_rows_export_as_one_adapter(name, tmp_path):
    start = base = save_tiny(tmp_path / "base", name)
    for stage, rows in enumerate([[0], [], [0, 1]]):
        expected = export_lora(start, folder := tmp_path / str(stage), rows)
        start = folder / "adapter"
    assert_all_give(expected, folder, base)
    if name != "mixtral":  # whose experts are held whole
        assert sum(t.numel() for t in load_file(start / "adapter_model.safetensors").values()) < 7000


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lora(use_rslora=True, rank_pattern={"up_proj": 1}), {"target_modules": ["q_proj", "v_proj"]}),
        (lora(modules_to_save=["lm_head", "norm"]), {"rows": [0]}),
        (lora(target_modules=["embed_tokens"]), {"target_modules": ["lm_head"]}),
        (lora(trainable_token_indices=[1, 2]), {"modules_to_save": ["embed_tokens"], "rows": [0]}),
        (lora(use_dora=True), {"target_modules": ["q_proj"]}),
        (lora(init_lora_weights="pissa"), {}),
        (peft.IA3Config(task_type="CAUSAL_LM"), {"modules_to_save": ["mlp"]}),
    ],
    ids=["ranks", "saved", "ends", "rows", "dora", "pissa", "ia3"],
)
def test_a_run_can_start_from_any_peft_adapter_and_its_export_includes_that_adapters_changes(
    first, second, model_folder, tmp_path
):
    expected = save_peft_adapter(model_folder, tmp_path / "first", first)
    same(logits(load_model(ModelConfig(str(tmp_path / "first")))), expected)
    assert_all_give(export_lora(tmp_path / "first", tmp_path, **second), tmp_path, model_folder)


@pytest.mark.parametrize(("name", "wrapped"), [("qwen3", "lm_head"), ("llama", "embed_tokens")])
def test_trained_embedding_rows_are_exported_when_lora_also_wraps_the_embedding_or_lm_head(
    name, wrapped, tmp_path
):
    base = save_tiny(tmp_path / "base", name)
    assert_all_give(export_lora(base, tmp_path, [0], target_modules=[wrapped]), tmp_path, base)


@pytest.mark.parametrize(
    ("name", "config", "size"),
    [
        ("llama", lora(modules_to_save=["embed_tokens", "lm_head"]), VOCABULARY + 2),
        ("qwen3", lora(trainable_token_indices=[VOCABULARY]), VOCABULARY + 2),
        ("llama", lora(), VOCABULARY - 2),
    ],
)
def test_an_adapter_trained_with_a_resized_vocabulary_loads(name, config, size, tmp_path):
    base = save_tiny(tmp_path / "base", name)
    expected = save_peft_adapter(base, tmp_path / "first", config, size)
    same(logits(load_model(ModelConfig(str(tmp_path / "first")))), expected)
    expected = export_lora(tmp_path / "first", tmp_path)
    same(logits(load_model(ModelConfig(str(tmp_path / "adapter")))), expected)


def test_an_adapter_that_adds_tokens_without_head_rows_is_refused(tmp_path):
    base, config = save_tiny(tmp_path / "base", "qwen3"), lora(modules_to_save=["embed_tokens"])
    save_peft_adapter(base, tmp_path, config, VOCABULARY + 2, save_embedding_layers=False)
    with pytest.raises(UserError, match="adds 2 tokens, but lacks"):
        load_model(ModelConfig(str(tmp_path)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda key, t: {key.replace("layers.1", "layers.7"): t}, "4 tensors .* match nothing .*layers.7"),
        (lambda key, t: {} if "layers.1" in key else {key: t}, "lacks the tensor model.layers.1"),
        (lambda key, t: {key: t[:1].clone()}, "does not fit its base: .*size mismatch"),
    ],
)
def test_an_adapter_whose_tensors_do_not_match_its_base_model_is_refused(
    change, message, model_folder, tmp_path
):
    save_peft_adapter(model_folder, tmp_path, lora())
    file = tmp_path / "adapter_model.safetensors"
    save_file({k: v for key, t in load_file(file).items() for k, v in change(key, t.clone()).items()}, file)
    with pytest.raises(UserError, match=message):
        load_model(ModelConfig(str(tmp_path)))


def test_an_adapter_loads_on_a_moved_base_model_and_prefers_its_own_tokenizer(tmp_path):
    base, adapter = save_tiny(tmp_path / "base"), str(tmp_path / "adapter")
    expected = save_peft_adapter(base, adapter, lora())
    moved = ModelConfig(adapter, base=str(base.rename(tmp_path / "moved")))
    with pytest.raises(UserError, match=r"does not exist\. Set model\.base"):
        load_model(ModelConfig(adapter))
    same(logits(load_model(moved)), expected)
    assert tokenizer_source(moved).name_or_path == moved.base
    tiny_tokenizer().save_pretrained(adapter)
    assert tokenizer_source(moved) == moved


@pytest.mark.parametrize("targets", ["all-linear", r".*language_model.*\.up_proj"])
def test_a_multimodal_adapter_loads_on_the_text_model_and_the_full_model(targets, tmp_path):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    text = SHAPE | {"vocab_size": VOCABULARY, "head_dim": 32, "rope_parameters": rope}
    text |= {"layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    whole, base = transformers.Qwen3_5ForConditionalGeneration, tmp_path / "base"
    whole(transformers.Qwen3_5Config(text_config=text, vision_config=vision)).save_pretrained(base)

    expected = save_peft_adapter(base, tmp_path / "first", lora(target_modules=targets), model_class=whole)
    same(logits(load_model(ModelConfig(str(tmp_path / "first")))), expected)
    for start, folder in ((base, tmp_path / "alone"), (tmp_path / "first", tmp_path / "stacked")):
        assert_all_give(expected := export_lora(start, folder, [0]), folder, base)
        same(
            logits(peft.PeftModel.from_pretrained(whole.from_pretrained(base), folder / "adapter")), expected
        )


def test_lora_on_all_linear_layers_trains_llama_4():
    model = tiny_model("llama4_text", intermediate_size_mlp=32, num_local_experts=4, head_dim=8)
    add_lora(model, LoraConfig(4), seed=0)
    model(torch.tensor([[1, 2, 3]])).logits.square().sum().backward()
    trained = [parameter.grad for name, parameter in model.named_parameters() if "lora_B" in name]
    assert trained and all(gradient.any() for gradient in trained)
