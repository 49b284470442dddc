"""Training from checkpoints in the formats that their makers release: MXFP4, and with a vision tower."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.loading import load_config
from tests.recipes.lab import assert_identical, weights
from tests.tiny import ARCHITECTURES, SHAPE, VOCABULARY, tiny_model, tiny_tokenizer

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # and a bit for the sign


def save(model, folder, tensors=None, **config):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return f"model.name_or_path={folder}"


def test_mxfp4_experts_train_as_their_values_in_bf16_do(lab, tmp_path):
    model = tiny_model("sinks", intermediate_size=32).bfloat16()
    packed = model.state_dict()
    for name, expanded in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # [experts, 32 inputs, outputs]
            codes = torch.randint(16, (len(expanded), expanded.shape[2], 1, 32))
            exponents = torch.randint(-5, -2, codes.shape[:3])
            values = FP4[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** exponents[..., None]
            packed.pop(name).copy_(values[:, :, 0].mT)
            packed[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
            packed[f"{name}_scales"] = (exponents + 127).byte()
    plain = save(model, tmp_path / "bf16")
    quantised = save(model, tmp_path / "mxfp4", packed, quantization_config={"quant_method": "mxfp4"})
    for name, source in (("a", plain), ("b", quantised)):
        lab.run("sft", tmp_path / name, source, "train.max_steps=1")
    assert_identical(tmp_path / "b", tmp_path / "a")
    assert "quantization_config" not in (tmp_path / "b/model/config.json").read_text()


def test_other_quantised_weights_are_refused(tmp_path):
    save(tiny_model(), tmp_path, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(UserError, match="quantised"):
        load_config(ModelConfig(str(tmp_path)))


def test_a_vision_tower_is_left_as_it_is(lab, tmp_path):
    text = ARCHITECTURES["shared_keys"][1] | {"vocab_size": VOCABULARY, "eos_token_id": 0}
    vision = SHAPE | {"num_hidden_layers": 1, "head_dim": 8, "position_embedding_size": 16}
    config = AutoConfig.for_model("gemma4", text_config=text, vision_config=vision, audio_config=None)
    source = save(AutoModelForCausalLM.from_config(config), tmp_path / "base")
    lab.run("sft", tmp_path / "full", source, "optimizer.weight_decay=0.1", "train.max_steps=1")
    before, after = weights(tmp_path / "base"), weights(tmp_path / "full/model")
    moved = [name for name in before if not before[name].equal(after[name])]
    assert any("vision" in name for name in before) and moved and not any("vision" in name for name in moved)

    lab.run(
        "sft", tmp_path / "lora", source, "lora=default", "lora.target_modules=[q_proj]", "train.max_steps=1"
    )
    adapters = load_file(tmp_path / "lora/adapter/adapter_model.safetensors")
    assert adapters and all("language_model" in name for name in adapters)
