"""A sample of the sweep over all families. `python -m tests.families.sweep` runs the rest."""

import json

import pytest

from tests.families.checking import PASSED, REFUSED, STAGES
from tests.families.shrinking import FAMILIES
from tests.families.sweep import outcomes

# Each is here for what went wrong with it once, or stands for a group of families.
TRAINED = {
    "gpt_oss": "transposed experts, which peft leaves frozen, and a balancing loss in its config",
    "qwen3_5_moe": "a hybrid mixture that loads as a text part",
    "llama4": "a router that is a linear layer, and a backbone that transformers misnames",
    "laguna": "adapter keys that peft renames",
    "inkling2_loop_text": "layers whose adapters peft cannot load under any key",
    "inkling_text": "scaled hidden states, and fewer logits than embeddings",
    "deepseek_v4": "a grouped linear layer",
    "zamba": "layers that share weights",
    "deepseek_ocr2": "a multimodal class with no causal twin, all of whose adapter keys peft renames",
}
REFUSALS = {
    "blt": "has no hidden_size",
    "xlnet": "is not a causal language model",
    "idefics": "does not run on text alone",
}


def outcome(family, folder, stages=STAGES[:2]):
    if family not in FAMILIES:
        pytest.skip(f"this version of transformers has no {family}")
    [found] = outcomes([family], folder, stages=stages)
    return found


@pytest.mark.parametrize("family", TRAINED)
def test_the_model_family_matches_the_reference_loss_and_exports_in_its_original_format(family, tmp_path):
    found = outcome(family, tmp_path)
    assert found.verdict == PASSED, found.detail
    if family == "llama4":
        assert "chunked head" in json.loads((tmp_path / family / "full/run.json").read_text())["kernels"]


@pytest.mark.parametrize("family", REFUSALS)
def test_an_unsupported_family_is_refused_with_the_reason(family, tmp_path):
    found = outcome(family, tmp_path)
    assert found.verdict == REFUSED and REFUSALS[family] in found.detail, found.detail


def test_an_fp32_falcon_h1_generates_in_bf16_and_xlstm_is_refused_in_bf16(tmp_path):
    scaled_by_a_buffer = outcome("falcon_h1", tmp_path, STAGES[2:])
    assert scaled_by_a_buffer.verdict == PASSED, scaled_by_a_buffer.detail
    assert "Pass train.precision=fp32" in outcome("xlstm", tmp_path, STAGES[2:]).detail
