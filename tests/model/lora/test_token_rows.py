"""The rows of single tokens, trained beside LoRA."""

import pytest
import torch

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, LoraConfig, ModelConfig
from padless.errors import UserError
from padless.kernels import fused_head
from padless.layout.microbatch import LAYOUTS
from padless.losses import sft_loss, token_weights
from padless.model.lora.token_rows import add_token_rows, find_untrained_tokens, tokens_to_train
from padless.selftest import oracle
from tests.building import awkward_batch, checked, gradients_of, learner_of
from tests.tiny import tiny_model, without_an_end


def test_a_token_counts_as_untrained_if_its_embedding_is_near_another_zero_or_the_mean():
    table = without_an_end(tiny_model()).lm_head.weight.data
    table[1], table[2] = 0, table[3:].mean(0)
    assert find_untrained_tokens(table, range(10)) == [0, 1, 2]


def test_embedding_rows_train_only_if_listed_in_lora_tokens_or_the_stop_token_is_untrained(model_folder):
    chat, model, auto = (
        load_chat_tokenizer(ModelConfig(str(model_folder)), DataConfig()),
        tiny_model(),
        LoraConfig(2),
    )
    model.lm_head.weight.data[1:3] = 0  # <|start|>, which the template uses, and <answer>, which it does not
    assert tokens_to_train(auto, model, chat) == []
    assert tokens_to_train(auto, without_an_end(model), chat) == [0, 1]
    assert tokens_to_train(LoraConfig(2, tokens=[]), model, chat) == []
    assert tokens_to_train(LoraConfig(2, tokens=["<answer>"]), model, chat) == [2]
    with pytest.raises(UserError, match="'<absent>' is not one of"):
        tokens_to_train(LoraConfig(2, tokens=["<absent>"]), model, chat)


@pytest.mark.parametrize(
    ("name", "layout", "chunked"),
    [*(("llama", layout, True) for layout in LAYOUTS), ("qwen3", "auto", False), ("capped", "auto", True)],
)
def test_trained_embedding_rows_get_the_same_gradient_as_in_full_fine_tuning(
    name, layout, chunked, monkeypatch
):
    monkeypatch.setitem(fused_head.CHUNK_LOGITS, "cpu", 7 * 300)
    model, batch = tiny_model(name), awkward_batch()
    ids = [0, int(batch.sequences[0].tokens[0])]
    policy, _, _, layout, _ = checked(model, layout)
    policy.head = policy.head if chunked else None
    add_token_rows(policy.model.requires_grad_(False), ids)
    tables = {}
    for key, delta in policy.model.named_parameters():
        if delta.requires_grad:
            tables[key] = model.get_parameter(key.replace("token_rows.delta", "weight"))
            tables[key].data[ids] += delta.data.normal_(0, 0.3)

    learner, loss = learner_of(policy, layout, "three"), oracle.sft(model, batch.sequences)
    update, gradients = gradients_of(learner, batch, sft_loss, weights=token_weights(batch.loss_mask))
    assert update.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = torch.autograd.grad(loss, list(tables.values()))
    torch.testing.assert_close(gradients, {key: each[ids].float() for key, each in zip(tables, expected)})
