"""`model.add_tokens`, from the tokenizer to the exports."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from padless.chat.tokenizer import load_chat_tokenizer, load_tokenizer
from padless.config import DataConfig, EngineConfig, ModelConfig, RunConfig
from padless.errors import UserError
from padless.model.loading import load_config, load_model
from padless.model.validation import validate_model_settings
from tests.model import adapters
from tests.model.adapters import exported, logits, same, with_peft
from tests.tiny import VOCABULARY, save_tiny, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on tied layers
KNOWN = len(tiny_tokenizer())
TOKENS = ["<think>", "</think>", "<answer>"]  # the tokenizer has `<answer>` already


def tables(model):
    return torch.stack([model.get_input_embeddings().weight, model.get_output_embeddings().weight]).detach()


@pytest.mark.parametrize("spare", [0, 1, 20])
def test_added_tokens_get_distinct_fresh_embedding_rows_and_no_other_row_changes(spare, tmp_path):
    stock = tiny_model("qwen3", vocab_size=KNOWN + spare)
    stock.model.embed_tokens.weight.data[KNOWN:] = stock.lm_head.weight.data[KNOWN:] = 1e4
    stock.save_pretrained(save_tiny(tmp_path))
    source = ModelConfig(str(tmp_path), add_tokens=TOKENS)
    assert load_tokenizer(source).encode("<think></think><answer>") == [KNOWN, KNOWN + 1, 2]

    before, after = tables(stock), tables(load_model(source))
    assert after.shape[1] == KNOWN + max(spare, 2)
    assert torch.equal(after[:, :KNOWN], before[:, :KNOWN])
    assert torch.equal(after[:, KNOWN + 2 :], before[:, KNOWN + 2 :])
    assert after[:, KNOWN : KNOWN + 2].norm(dim=-1).max() < before[:, :KNOWN].norm(dim=-1).median()
    assert (after[:, KNOWN] - after[:, KNOWN + 1]).norm(dim=-1).min() > 0.01
    torch.manual_seed(1)
    assert torch.equal(tables(load_model(source)), after)


@pytest.mark.parametrize(
    ("name", "spare", "source", "settings"),
    [
        ("llama", 0, {}, {}),
        ("qwen3", 5, {}, {}),
        ("qwen3", 0, {"quantize": "nf4"}, {}),
        ("llama", 0, {}, {"target_modules": ["q_proj", "lm_head"]}),
        ("qwen3", 0, {}, {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_added_tokens_embeddings_are_kept_in_the_merged_model_the_adapter_and_a_later_run(
    name, spare, source, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapters, "IDS", torch.tensor([[1, 40, KNOWN, 41, KNOWN + 1, 2, 0]]))
    base, rows = save_tiny(tmp_path / "base", name, vocab_size=KNOWN + spare), [2, KNOWN, KNOWN + 1]
    trained = exported(base, tmp_path, rows, source | {"add_tokens": TOKENS}, **settings)
    same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model")), trained)
    same(logits(with_peft(tmp_path / "adapter")), trained)
    for tokens in ([], TOKENS):  # the adapter has these tokens already
        same(logits(load_model(ModelConfig(str(tmp_path / "adapter"), add_tokens=tokens))), trained)


def test_an_added_token_is_special_in_decoding_only_if_it_ends_a_chat_turn(model_folder, tmp_path):
    (template := tmp_path / "template.jinja").write_text(
        tiny_tokenizer().chat_template.replace("<|end|>", "<|done|>")
    )
    source = ModelConfig(str(model_folder), add_tokens=["<think>", "<|done|>"])
    chat = load_chat_tokenizer(source, DataConfig(chat_template=str(template)))
    assert chat.end_of_turn == "<|done|>" and KNOWN + 1 in chat.stop_ids
    chat.tokenizer.save_pretrained(tmp_path)
    for tokenizer in (chat.tokenizer, load_tokenizer(ModelConfig(str(tmp_path)))):
        assert tokenizer.decode([KNOWN, KNOWN + 1], skip_special_tokens=True) == "<think>"


def test_add_tokens_with_vllm_is_refused_only_if_a_token_is_not_in_the_vocabulary(model_folder):
    cfg = RunConfig(
        model=ModelConfig(str(model_folder), add_tokens=["<answer>"]), engine=EngineConfig("vllm")
    )
    validate_model_settings(cfg, config := load_config(cfg.model))
    cfg.model.add_tokens = TOKENS
    with pytest.raises(UserError, match="cannot add the token '<think>'"):
        validate_model_settings(cfg, config)


def test_adding_tokens_to_a_model_with_per_layer_embeddings_raises(tmp_path):
    tokens = [f"<{number}>" for number in range(VOCABULARY - KNOWN + 1)]
    with pytest.raises(UserError, match="per-layer embedding tables"):
        load_model(ModelConfig(str(save_tiny(tmp_path, "shared_keys")), add_tokens=tokens))
