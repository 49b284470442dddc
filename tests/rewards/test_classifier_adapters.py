"""A reward model that is a peft adapter, as TRL's RewardTrainer saves one. peft itself is the reference."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from padless.errors import UserError
from tests.recipes.lab import ROWS, lines
from tests.rewards.test_classifier import TEXTS, save_classifier, scores
from tests.tiny import VOCABULARY, save_tiny, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on a resized embedding


def save_adapter(base, folder, labels=1, vocabulary=None):
    """Save a random adapter, and return a function that gives peft's logits for a text."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    model.resize_token_embeddings(vocabulary)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():  # so that its head is not the base's
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder)
    return lambda text: adapted(input_ids=torch.tensor([tiny_tokenizer().encode(text)])).logits[0].detach()


@pytest.mark.parametrize(
    ("base", "labels", "vocabulary"),
    [
        ("language model", 1, None),
        ("language model", 2, VOCABULARY + 4),
        ("llama", 1, None),
        ("bert", 1, None),
    ],
)
def test_an_adapter_reward_model_gives_pefts_scores(tmp_path, base, labels, vocabulary):
    if base == "language model":
        save_tiny(tmp_path / "base")
    else:
        save_classifier(tmp_path / "base", base)
    logits, texts = save_adapter(tmp_path / "base", tmp_path / "adapter", labels, vocabulary), TEXTS[2:]
    expected = [(logits(text) if labels == 1 else logits(text).softmax(-1))[-1].item() for text in texts]
    assert scores(tmp_path / "adapter", texts, input="completion") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("lacking", "why"), [("score", "it has no score.weight"), ("q_proj", "does not fit")]
)
def test_an_adapter_that_lacks_a_tensor_is_refused(tmp_path, lacking, why):
    save_adapter(save_tiny(tmp_path / "base"), tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({key: tensor for key, tensor in load_file(file).items() if lacking not in key}, file)
    with pytest.raises(UserError, match=why):
        scores(tmp_path / "adapter")


def test_training_continues_from_an_adapter_and_saves_a_merged_reward_model(lab, tmp_path):
    logits = save_adapter(save_tiny(tmp_path / "base"), tmp_path / "adapter")
    settings = [f"model.name_or_path={tmp_path / 'adapter'}", "train.batch_size=7", "train.max_steps=1"]
    lab.run("reward_model", tmp_path / "run", *settings, "optimizer.lr=1e-9", "lora=default")

    def dialogue(row, side):
        return f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n{row[side]}<|end|>\n"

    margins = [logits(dialogue(row, "completion")) - logits(dialogue(row, "rejected")) for row in ROWS]
    assert lines(tmp_path / "run")[-1]["train/margin"] == pytest.approx(sum(margins).item() / 7, abs=1e-4)
    saved = scores(tmp_path / "run/model", TEXTS[2:], input="completion")
    assert saved == pytest.approx([logits(text).item() for text in TEXTS[2:]], abs=1e-4)
    assert "is a classifier" in lab.run("sft", tmp_path / "sft", *settings, fails=True).stderr
