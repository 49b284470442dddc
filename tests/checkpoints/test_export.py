"""An export is its source with the trained tensors replaced. It is compared with the source's files."""

import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, ModelConfig
from padless.engines.vllm.weight_export import stream_weights
from padless.errors import UserError
from padless.model.loading import load_model
from padless.model.validation import refuse_requantization
from tests.engines.vllm.test_weight_export import live
from tests.model.adapters import exported, logits, lora, same, save_peft_adapter
from tests.model.sources import edit, export_doubled, read, restore, save_multimodal, stored
from tests.tiny import CHAT_TEMPLATE, VOCABULARY, publish, save_tiny, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on the keys that it does not use
identical = partial(torch.testing.assert_close, atol=0, rtol=0)
TOWERS = "visual.", "vision_tower.", "vision_model.", "multi_modal_projector."
MODELING = """
from transformers import LlamaForCausalLM
from .settings import OwnConfig

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
SETTINGS = "from transformers import LlamaConfig\n\nclass OwnConfig(LlamaConfig):\n    model_type = 'own'\n"


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base")


def export(base, settings=None, **how):
    return export_doubled(ModelConfig(str(base), **settings or {}), base.with_name("model"), **how)


def doubled(tensors, but=TOWERS):
    return {
        key: tensor if any(part in key for part in but) else 2 * tensor for key, tensor in tensors.items()
    }


def towers(folder):
    return {key: tensor for key, tensor in stored(folder).items() if any(part in key for part in TOWERS)}


def other_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "safetensors" not in path.name)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl", "qwen3_5", "llama4"])
def test_a_vision_encoder_is_dropped_for_training_and_restored_in_the_export(family, tmp_path):
    base = save_multimodal(tmp_path / "base", family)
    model = load_model(ModelConfig(str(base)))
    assert not [name for name in model.state_dict() if any(part in name for part in TOWERS)]
    same(logits(model), logits(AutoModelForImageTextToText.from_pretrained(base)))
    identical(stored(folder := export(base)), doubled(stored(base)))
    assert towers(folder) and other_files(folder) == other_files(base)


@pytest.mark.parametrize(
    ("family", "quantize"), [("mistral3", None), ("mistral3", "nf4"), ("qwen3_5", "nf4")]
)
def test_two_successive_lora_runs_keep_a_multimodal_models_vision_encoder(family, quantize, tmp_path):
    start = base = save_multimodal(tmp_path / "base", family)
    for stage in ("first", "second"):
        trained = exported(start, folder := tmp_path / stage, source={"quantize": quantize})
        assert stored(folder / "model").keys() == stored(base).keys()
        identical(towers(folder / "model"), towers(base))
        assert read(folder / "model/config.json") == read(base / "config.json")
        same(logits(AutoModelForImageTextToText.from_pretrained(folder / "model")), trained)
        under = read((start := folder / "adapter") / "adapter_config.json")["base_model_name_or_path"]
        adapted = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(under), start)
        for layer in adapted.modules():
            vars(layer)["support_avx512bf16_for_cpu"] = False  # or bitsandbytes would compute in bf16
        same(logits(adapted), trained)
        assert not [name for name in adapted.base_model.targeted_module_names if "vision_tower" in name]


@pytest.mark.parametrize("family", ["mistral3", "qwen3_5"])
def test_an_adapters_changes_to_the_vision_encoder_survive_later_runs(family, tmp_path):
    base, whole = save_multimodal(tmp_path / "base", family), AutoModelForImageTextToText
    save_peft_adapter(
        base, start := tmp_path / "theirs", lora(target_modules="all-linear"), model_class=whole
    )
    merged = peft.PeftModel.from_pretrained(whole.from_pretrained(base), start).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    expected = towers(tmp_path / "merged")
    assert any(not tensor.equal(expected[key]) for key, tensor in towers(base).items())
    same(towers(export(start)), expected)
    if family == "mistral3":  # the next stage starts from the keys that transformers 4 gave it
        tensors = load_file(file := start / "adapter_model.safetensors")
        renamed = {key.replace(".model.model.", ".model."): tensor for key, tensor in tensors.items()}
        renamed = {key.replace("language_model.", "language_model.model."): t for key, t in renamed.items()}
        save_file(renamed, file)
        same(logits(load_model(ModelConfig(str(start)))), logits(merged))
    for stage in ("first", "second"):
        exported(start, folder := tmp_path / stage)
        same(towers(folder / "model"), expected)
        adapted = peft.PeftModel.from_pretrained(whole.from_pretrained(base), start := folder / "adapter")
        same(adapted.merge_and_unload().state_dict(), whole.from_pretrained(folder / "model").state_dict())


def test_a_vision_encoder_stored_in_4_bits_is_dequantised_in_the_export(tmp_path):
    from transformers import BitsAndBytesConfig

    base, whole = save_multimodal(tmp_path / "base", "mistral3"), AutoModelForImageTextToText
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    (stock := whole.from_pretrained(base, quantization_config=config)).save_pretrained(tmp_path / "nf4")
    trained = exported(tmp_path / "nf4", tmp_path)
    assert stored(tmp_path / "model").keys() == stored(base).keys()
    same(logits(model := whole.from_pretrained(tmp_path / "model")), trained)
    same(
        model.model.vision_tower.state_dict(), stock.dequantize(torch.float32).model.vision_tower.state_dict()
    )


def test_exported_moe_experts_keep_the_original_tensor_names_and_shards(tmp_path):
    tiny_model("mixtral").save_pretrained(base := tmp_path / "base", max_shard_size="100KB")
    tiny_tokenizer().save_pretrained(base)
    identical(stored(folder := export(base)), doubled(stored(base)))
    assert any(".experts.1.w3." in key for key in stored(folder))
    assert {file.name for file in folder.iterdir()} == {file.name for file in base.iterdir()}
    assert len(list(folder.glob("*.safetensors"))) > 2


def test_experts_that_transformers_transposes_on_loading_are_transposed_back_on_export(tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_vl_moe")
    restore(base, lambda tensors: {key: t.mT if ".experts." in key else t for key, t in tensors.items()})
    identical(stored(export(base)), doubled(stored(base)))


def test_exporting_a_pytorch_bin_model_keeps_its_unprefixed_names_and_both_tied_tensors(tmp_path):
    base = save_tiny(tmp_path / "base", "gpt2")
    tensors = {key.removeprefix("transformer."): tensor.clone() for key, tensor in stored(base).items()}
    tensors |= {"lm_head.weight": tensors["wte.weight"], "h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool)}
    (base / "model.safetensors").unlink()
    torch.save(tensors, base / "pytorch_model.bin")
    identical(stored(folder := export(base)), doubled(tensors, but=[".attn.bias"]))
    assert not (folder / "pytorch_model.bin").exists()


def test_multi_token_prediction_tensors_are_exported_and_resized_with_the_vocabulary(base):
    extra = {
        "mtp.fc.weight": torch.randn(4, 4).half(),
        "mtp.embed_tokens.weight": torch.randn(VOCABULARY, 32),
    }
    restore(base, lambda tensors: tensors | extra)
    identical(stored(export(base)), doubled(stored(base), but=["mtp."]))
    grown = stored(export(base, {"add_tokens": ["<new>"]}))["mtp.embed_tokens.weight"]
    assert len(grown) == VOCABULARY + 1 and grown[:-1].equal(extra["mtp.embed_tokens.weight"])


def test_the_export_dtype_is_recorded_and_tensors_originally_stored_in_fp32_stay_fp32(base):
    edit(base / "config.json", without=["dtype"], torch_dtype="float16")
    restore(base, lambda tensors: {key: t if "norm" in key else t.half() for key, t in tensors.items()})
    folder = export(base, dtype=torch.bfloat16)
    assert read(folder / "config.json") == read(base / "config.json") | {"torch_dtype": "bfloat16"}
    for key, tensor in stored(folder).items():
        assert tensor.dtype == (torch.float32 if "norm" in key else torch.bfloat16)


def test_config_and_tokenizer_files_are_copied_byte_for_byte_and_unrelated_files_are_left_out(base):
    edit(
        base / "config.json", without=["rope_parameters"], rope_theta=500000.0, transformers_version="4.45.0"
    )
    edit(base / "tokenizer_config.json", without=["backend"], tokenizer_class="PreTrainedTokenizerFast")
    edit(
        base / "generation_config.json", do_sample=False, temperature=0.6
    )  # which transformers will not save
    for name in ("LICENSE", "tokenizer.model", "video_preprocessor_config.json", "chat_template.json"):
        (base / name).write_text("{}")
    for name in (
        "license.txt",
        "Acceptable_Use.md",
        "tools_config.json",
        "toolcall_parser_v2.py",
        "rag.jinja",
    ):
        (base / name).write_text("[]")
    wanted = other_files(base)
    (base / "conversations.json").write_text(json.dumps(["a user's data"] * 100_000))
    stale = "pytorch_model.bin", "consolidated.safetensors", "params.json", "model.gguf", "onnx/config.json"
    private = (
        "optimizer.pt",
        "trainer_state.json",
        "args.json",
        ".env",
        "secrets.json",
        "hf_token.txt",
        ".netrc.txt",
        "train.py",
        "train.json",
        "manifest.json",
        "pytorch_model.bin.index.json",
        "README.md",
    )
    for name in (*stale, *private, "original/tokenizer.model", "checkpoint-5/config.json"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    unknown = {".pushignore": b"Acceptable_Use.md\nrag.jinja\ntools_config.json\n"}
    assert other_files(folder := export(base)) == wanted | unknown
    assert [file.name for file in folder.glob("*.safetensors")] == ["model.safetensors"]


def test_a_hub_models_files_are_exported_from_its_cached_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    snapshot = publish(tiny_model(), tmp_path / "hub", "org/tiny", "a" * 40)
    (tmp_path / "blob").write_text("terms")
    (snapshot / "LICENSE").symlink_to(tmp_path / "blob")
    folder = export_doubled(ModelConfig("org/tiny"), tmp_path / "model")
    assert other_files(folder) == other_files(snapshot) and not (folder / "LICENSE").is_symlink()


def test_remote_code_is_exported_with_the_modules_that_it_imports(base, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(base.with_name("modules")))
    monkeypatch.syspath_prepend(base.with_name("modules"))
    (base / "network.py").write_text(MODELING)
    (base / "settings.py").write_text(SETTINGS)
    auto_map = {"AutoConfig": "settings.OwnConfig", "AutoModelForCausalLM": "network.OwnModel"}
    edit(base / "config.json", model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    assert other_files(folder := export(base, {"trust_remote_code": True})) == other_files(base)
    assert type(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)).__name__ == "OwnModel"


@pytest.mark.parametrize("family", ["llama", "mistral3"])
def test_a_new_end_of_turn_token_is_exported_in_the_tokenizer_chat_template_and_configs(family, tmp_path):
    base = save_tiny(tmp_path / "base") if family == "llama" else save_multimodal(tmp_path / "base", family)
    (base / "chat_template.jinja").unlink()
    listed = {n: token.__getstate__() for n, token in tiny_tokenizer().added_tokens_decoder.items()}
    edit(base / "tokenizer_config.json", chat_template=CHAT_TEMPLATE, added_tokens_decoder=listed)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    (file := tmp_path / "new.jinja").write_text(template := CHAT_TEMPLATE.replace("<|end|>", "<|done|>"))
    folder = export(base, {"add_tokens": ["<think>", "<|done|>"]}, chat_template=str(file))

    tokenizer, new = AutoTokenizer.from_pretrained(folder), [VOCABULARY, VOCABULARY + 1]
    assert tokenizer.encode("<think><|done|>") == new
    assert tokenizer.decode(new, skip_special_tokens=True) == "<think>"
    assert [token["id"] for token in read(folder / "tokenizer.json")["added_tokens"]] == [0, 1, 2, *new]
    held = [read(folder / name)["chat_template"] for name in ("tokenizer_config.json", "chat_template.json")]
    assert [tokenizer.chat_template, *held] == [template] * 3
    config = read(base / "config.json")
    config.get("text_config", config).update(vocab_size=VOCABULARY + 2, eos_token_id=[0, new[1]])
    assert read(folder / "config.json") == config
    assert read(folder / "generation_config.json") == read(base / "generation_config.json") | {
        "eos_token_id": [0, new[1]]
    }
    assert AutoConfig.from_pretrained(folder).get_text_config().eos_token_id == [0, new[1]]


def test_tekken_json_is_ignored_and_dropped_once_the_tokenizer_changes(tmp_path, monkeypatch):
    def as_if_installed(*_, mistral_format, **__):
        assert mistral_format is False, "mistral-common's tokenizer would be chosen"

    auto = "transformers.models.auto.tokenization_auto"
    monkeypatch.setattr(f"{auto}._use_mistral_format", as_if_installed)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral3", "MistralCommonBackend")
    base = save_multimodal(tmp_path / "base", "mistral3")
    (base / "tekken.json").write_text("{}")
    assert not (export(base, chat_template="none") / "tekken.json").exists()
    assert not (export(base, {"add_tokens": ["<new>"]}) / "tekken.json").exists()
    assert (export(base) / "tekken.json").exists()


def test_an_eos_id_in_an_adapters_generation_config_is_exported_in_both_config_files(base, tmp_path):
    exported(base, tmp_path / "first")
    edit(tmp_path / "first/adapter/generation_config.json", eos_token_id=[0, 2])
    folder = export(tmp_path / "first/adapter")
    assert [read(folder / name)["eos_token_id"] for name in ("config.json", "generation_config.json")] == [
        [0, 2]
    ] * 2


def test_a_chat_template_only_in_chat_template_json_is_used_and_exported_unchanged(base):
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load_chat_tokenizer(ModelConfig(str(base)), DataConfig()).tokenizer.chat_template == CHAT_TEMPLATE
    assert other_files(export(base)) == other_files(base)


def test_an_lm_head_that_lora_unties_is_exported_under_the_checkpoints_naming_convention(tmp_path):
    base = save_multimodal(tmp_path / "base", "mistral3")
    trained = exported(base, tmp_path, target_modules=["lm_head"])
    assert stored(tmp_path / "model").keys() - stored(base).keys() == {"language_model.lm_head.weight"}
    assert not AutoConfig.from_pretrained(tmp_path / "model").tie_word_embeddings
    same(logits(AutoModelForImageTextToText.from_pretrained(tmp_path / "model")), trained)


def test_requantising_a_merged_qlora_model_is_refused_even_if_it_was_moved(base, tmp_path):
    exported(base, tmp_path, source={"quantize": "nf4"})
    with pytest.raises(UserError, match=f"trained with QLoRA.*model.name_or_path={tmp_path / 'adapter'}"):
        refuse_requantization(ModelConfig(str(tmp_path / "model"), quantize="nf4"), "model")
    with pytest.raises(UserError, match=r"Leave out teacher\.quantize"):
        moved = (tmp_path / "model").rename(tmp_path / "moved")
        refuse_requantization(ModelConfig(str(moved), quantize="nf4"), "teacher")
    exported(moved, tmp_path / "plain")
    for folder in (base, tmp_path / "adapter", tmp_path / "plain/model"):
        refuse_requantization(ModelConfig(str(folder), quantize="nf4"), "model")


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl_moe", "llama4"])
def test_weights_sent_to_vllm_are_the_text_tensors_under_their_original_names(family, tmp_path):
    source = ModelConfig(str(base := save_multimodal(tmp_path, family)))
    sent = dict(stream_weights(live(source, moved=0), source))
    identical(sent, {key: tensor for key, tensor in stored(base).items() if key not in towers(base)})
