"""A sample of the sweep over all families. `python -m tests.families.sweep` runs the rest."""

import json

import pytest

from tests.families.checking import PASSED, REFUSED
from tests.families.shrinking import FAMILIES
from tests.families.sweep import outcomes

# Each is here for what went wrong with it once, or stands for a group of families.
TRAINED = {
    "gpt2": "Conv1D layers",
    "gpt_oss": "transposed experts, which peft leaves frozen, and a balancing loss in its config",
    "qwen3_5_moe": "a hybrid mixture that loads as a text part",
    "llama4": "a router that is a linear layer, and a backbone that transformers misnames",
    "laguna": "adapter keys that peft renames",
    "inkling2_loop_text": "layers whose adapters peft cannot load under any key",
    "inkling_text": "scaled hidden states, and fewer logits than embeddings",
    "deepseek_v4": "a grouped linear layer",
    "zamba": "layers that share weights",
    "mistral3": "a multimodal class with no causal twin",
    "qwen3_vl_moe": "the same, with experts and multimodal RoPE",
}
REFUSALS = {
    "blt": "has no hidden_size",
    "prophetnet": "depend on the length of its row",
    "xlnet": "is not a causal language model",
    "idefics": "does not run on text alone",
}


def outcome(family, folder):
    if family not in FAMILIES:
        pytest.skip(f"this version of transformers has no {family}")
    [found] = outcomes([family], folder)
    return found


@pytest.mark.parametrize("family", TRAINED)
def test_it_trains_as_the_oracle_does_and_is_saved_as_it_came(family, tmp_path):
    found = outcome(family, tmp_path)
    assert found.verdict == PASSED, found.detail
    if family == "llama4":
        assert "chunked head" in json.loads((tmp_path / family / "full/run.json").read_text())["kernels"]


@pytest.mark.parametrize("family", REFUSALS)
def test_it_is_refused_with_the_reason(family, tmp_path):
    found = outcome(family, tmp_path)
    assert found.verdict == REFUSED and REFUSALS[family] in found.detail, found.detail
