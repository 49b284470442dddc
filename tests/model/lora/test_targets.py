"""Which weights get adapters. `tests/families` checks the same for every model family."""

import pytest

from padless.config import LoraConfig
from padless.errors import UserError
from padless.model.lora.adapted_tensors import named_adapted_tensors
from padless.model.lora.apply import adapted_fraction, add_lora
from tests.families.shrinking import tiny_family
from tests.tiny import tiny_model

EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}
MLP = ["gate_proj", "up_proj", "down_proj"]
SHARED = {f"shared_expert.{name}" for name in MLP}


def adapted(family, **settings):
    """The last two parts of each adapted weight's name, with its rank."""
    add_lora(model := tiny_family(family), LoraConfig(rank=2, **settings), seed=0)
    return {
        ".".join(each.name.removesuffix(".weight").split(".")[-2:]): adapter.r["default"]
        for each in named_adapted_tensors(model)
        for adapter in each.adapters
    }


# peft by itself adapts the experts of the first, and not those of the second.
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_5_moe_text"])
def test_target_modules_select_the_same_weights_in_every_moe_family(family):
    default = adapted(family)
    assert default["experts.gate_up_proj"] == 4 and default["experts.down_proj"] == default["mlp.gate"] == 2
    assert adapted(family, experts=False).keys() == default.keys() - EXPERTS - {"mlp.gate"}
    named = adapted(family, target_modules=["q_proj", "gate_up_proj"])
    assert named.keys() == {"self_attn.q_proj", "experts.gate_up_proj"}
    assert adapted(family, target_modules=["experts"]).keys() == EXPERTS
    assert adapted(family, target_modules=MLP).keys() == EXPERTS | SHARED
    assert adapted(family, target_modules=MLP, experts=False).keys() == SHARED
    assert adapted(family, target_modules=r".*\.mlp\..*_proj").keys() == EXPERTS | SHARED


def test_a_router_or_experts_in_modules_to_save_get_no_adapter():
    default = adapted("gpt_oss").keys()
    assert adapted("gpt_oss", modules_to_save=["router"]).keys() == default - {"mlp.router"}
    assert adapted("gpt_oss", modules_to_save=["mlp"]).keys() == default - {"mlp.router"} - EXPERTS
    assert adapted("qwen3_moe", modules_to_save=["experts"]).keys() == adapted("qwen3_moe").keys() - EXPERTS


@pytest.mark.parametrize(
    ("family", "targets", "why"),
    [
        ("qwen3_moe", ["q_proj", "up_proj"], "are one tensor. Name both, or gate_up_proj"),
        ("qwen3_moe", ["gate_up"], "no module 'gate_up'. It has .* gate_up_proj"),
        ("mamba", ["dt_proj"], "would never train"),
        ("zamba", ["q_proj"], "shares its weight with another layer"),
        ("dbrx", "all-linear", "Pass lora.experts=false"),
    ],
)
def test_targeting_a_weight_that_cannot_have_an_adapter_raises(family, targets, why):
    with pytest.raises(UserError, match=why):
        adapted(family, target_modules=targets)


def test_adapted_fraction_counts_base_weights_and_tied_ones_once():
    total = (model := tiny_model("llama")).num_parameters()
    add_lora(model, LoraConfig(rank=2, target_modules=["q_proj"]), seed=0)
    assert adapted_fraction(model) == 2 * 32 * 32 / total
