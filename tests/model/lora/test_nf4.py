"""NF4 weights, checked against an unmodified model that has the weights that bitsandbytes dequantises."""

import copy
import json
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from padless.config import EngineConfig, LoraConfig, ModelConfig, RunConfig
from padless.errors import UserError
from padless.kernels.fused_head import FusedHead
from padless.layout.inputs import Layout
from padless.losses import sft_loss, token_weights
from padless.model import patches
from padless.model.heads import Policy
from padless.model.loading import load_config, load_model
from padless.model.lora import nf4
from padless.model.lora.adapted_tensors import named_adapted_tensors
from padless.model.lora.apply import add_lora
from padless.model.lora.nf4 import describe_quantization, nf4_layers, quantize_model
from padless.model.select_kernels import NF4_KERNEL, FastPathChecks, select_nf4_kernel
from padless.model.validation import validate_model_settings
from padless.selftest import oracle
from tests.building import CUTS, assert_matches, awkward_batch, checked, gradients_of, learner_of, ranks
from tests.families.shrinking import FAMILIES, tiny_config, tiny_family
from tests.model.adapters import exported, logits, lora, perturb, same, save_peft_adapter, with_peft
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on transposed layers
patches.import_bitsandbytes()
functional = pytest.importorskip("bitsandbytes.functional")


def rounded(model):
    """The unmodified model, with every linear layer of its blocks taken to NF4 and back."""
    model = copy.deepcopy(model)
    for layer in model.base_model.modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and len(layer.weight) > 1:
            weight = layer.weight.data.T if type(layer) is Conv1D else layer.weight.data
            packed, state = functional.quantize_4bit(weight.contiguous(), quant_type="nf4")
            weight.copy_(functional.dequantize_4bit(packed, state))
    return model


def quantised(model):
    quantize_model(model := copy.deepcopy(model), "tiny")
    select_nf4_kernel(model, FastPathChecks(ranks()), torch.float32)
    return model


def adapted(model):
    add_lora(model, LoraConfig(rank=2), seed=0)
    return perturb(model)


@cache
def case(name):
    """Return the NF4 model with adapters, the oracle's loss, and the oracle's trained parameters."""
    stock = adapted(rounded(tiny_model(name)))
    trained = {name: each for name, each in stock.named_parameters() if each.requires_grad}
    return adapted(quantised(tiny_model(name))), oracle.sft(stock, awkward_batch().sequences), trained


def assert_is_the_oracles(learner, name):
    batch = awkward_batch()
    update, gradients = gradients_of(
        learner, batch, sft_loss, weights=token_weights(batch.loss_mask, "token_mean")
    )
    assert_matches(update, gradients, *case(name)[1:])
    scored = learner.score(batch).where(batch.loss_mask, 0).sum() / batch.loss_mask.sum()
    assert -scored.item() == pytest.approx(case(name)[1].item(), rel=1e-5)  # with no gradient, too


@pytest.mark.parametrize(("layout", "plan"), [cut for cut in CUTS if cut[1] in ("budget", "pieces")])
def test_qlora_gives_the_same_loss_and_gradient_padded_or_packed(layout, plan):
    policy = Policy(copy.deepcopy(case("llama")[0]), FusedHead())
    assert_is_the_oracles(learner_of(policy, Layout(layout), plan), "llama")


def test_quantised_conv1d_layers_pass_the_start_up_check_and_give_the_reference_gradient():
    start = checked(case("gpt2")[0])
    assert start.layout.name == "shared_prefix"
    assert_is_the_oracles(learner_of(start.policy, start.layout, "budget"), "gpt2")


def test_no_dequantised_weight_is_saved_for_the_backward_pass():
    layer, kept = quantised(tiny_model()).model.layers[0].mlp.up_proj, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x):
        assert layer(torch.ones(3, 32, requires_grad=True)).requires_grad
    assert (
        not kept and not list(layer.parameters()) and layer.nf4.nbytes == 48 * 32 * nf4.BYTES_PER_WEIGHT + 64
    )


def test_a_faulty_dequantisation_kernel_is_rejected_and_plain_torch_gives_the_same_weights(monkeypatch):
    stock, right = tiny_model(hidden_size=24, intermediate_size=20), functional.dequantize_4bit
    expected, checks = logits(rounded(stock)), FastPathChecks(ranks())
    same(logits(quantised(stock)), expected)  # whose last blocks are not full
    monkeypatch.setattr(functional, "dequantize_4bit", lambda *given: right(*given).bfloat16().float())
    quantize_model(stock, "tiny")
    select_nf4_kernel(stock, checks, torch.float32)
    assert "differ from plain torch" in checks.refused[NF4_KERNEL]
    same(logits(stock), expected)


def test_routers_and_fused_experts_stay_unquantised_and_the_summary_says_so():
    model = quantised(tiny_model("qwen3_next"))
    assert not [name for name in nf4_layers(model) if name.endswith("gate") or ".experts" in name]
    assert "the experts are not linear layers" in describe_quantization(model)


@pytest.mark.parametrize(
    "settings",
    [{}, {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["model.layers.1.mlp"]}],
)
def test_a_checkpoint_stored_in_nf4_loads_with_the_same_bits(settings, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    stock = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, "qwen3"), quantization_config=config)
    stock.save_pretrained(save_tiny(folder := tmp_path / "nf4", "qwen3"))
    expected = logits(stock.dequantize(torch.float32))
    model = load_model(ModelConfig(str(folder), quantize="nf4" if settings else None))
    assert len(nf4_layers(model)) == (11 if settings else 14)
    same(logits(model), expected)

    trained = exported(folder, tmp_path / "run")
    same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")), trained)
    named = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(folder)

    cfg = RunConfig(model=ModelConfig(str(folder)))
    with pytest.raises(UserError, match="Add lora=default"):
        validate_model_settings(cfg, load_config(cfg.model))
    cfg.lora, cfg.engine = LoraConfig(rank=2), EngineConfig("vllm")
    with pytest.raises(UserError, match="a vLLM server that loads it cannot"):
        validate_model_settings(cfg, load_config(cfg.model))


@pytest.mark.parametrize(
    "stored", [{"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, {"load_in_8bit": True}]
)
def test_checkpoints_in_other_quantisation_formats_are_refused(stored, tmp_path):
    config = tiny_model().config
    config.quantization_config = stored | {"quant_method": "bitsandbytes"}
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has quantised weights"):
        load_config(ModelConfig(str(tmp_path)))


def test_skip_modules_listed_under_multimodal_names_stay_unquantised_in_the_text_model(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=tiny_model("qwen3_5").config.to_dict(), vision_config=vision
    )
    (whole := transformers.Qwen3_5ForConditionalGeneration)(config).save_pretrained(tmp_path)
    skipped = ["lm_head", "model.visual", "model.language_model.layers.1.mlp"]
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)
    (stock := whole.from_pretrained(tmp_path, quantization_config=config)).save_pretrained(tmp_path / "nf4")
    model = load_model(ModelConfig(str(tmp_path / "nf4")))
    assert len(nf4_layers(model)) == 20
    same(logits(model), logits(stock.dequantize(torch.float32)))


def test_a_checkpoint_with_experts_in_4_bits_is_refused(tmp_path):
    tiny_model("mixtral", num_local_experts=2).save_pretrained(tmp_path / "plain")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=config)
    stock.save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name], _ = functional.quantize_4bit(tensors[name], quant_type="nf4")
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(UserError, match="such as experts"):
        load_model(ModelConfig(str(tmp_path)))


def test_missing_bitsandbytes_is_reported_before_weights_load(tmp_path, monkeypatch):
    tiny_model().config.save_pretrained(tmp_path)
    monkeypatch.delitem(patches.sys.modules, "bitsandbytes")
    monkeypatch.setattr(patches, "find_spec", lambda _: None)
    load_config(ModelConfig(str(tmp_path)))
    with pytest.raises(UserError, match=r"padless\[qlora\]"):
        load_config(ModelConfig(str(tmp_path), quantize="nf4"))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_qlora_adapter_loads_on_its_nf4_base_in_peft_and_in_a_later_run(name, tmp_path):
    first = exported(save_tiny(tmp_path / "base", name), tmp_path / "one", source={"quantize": "nf4"})
    for stage, trained in (("one", first), ("two", exported(tmp_path / "one/adapter", tmp_path / "two"))):
        same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / stage / "model")), trained)
        same(logits(with_peft(tmp_path / stage / "adapter")), trained)
    model = load_model(ModelConfig(str(shutil.move(tmp_path / "one/adapter", tmp_path / "moved"))))
    assert nf4_layers(model)
    same(logits(model), first)


def test_another_trainers_adapter_loads_on_an_nf4_base(model_folder, tmp_path):
    save_peft_adapter(model_folder, tmp_path / "plain", lora())
    expected = logits(peft.PeftModel.from_pretrained(rounded(tiny_model()), tmp_path / "plain"))
    same(logits(load_model(ModelConfig(str(tmp_path / "plain"), quantize="nf4"))), expected)
    for number, more in enumerate([{"use_dora": True}, {"modules_to_save": ["down_proj"]}]):
        save_peft_adapter(model_folder, folder := tmp_path / str(number), lora(**more))
        with pytest.raises(UserError, match="Only plain LoRA"):
            load_model(ModelConfig(str(folder), quantize="nf4"))


def test_a_layer_in_4_bits_cannot_be_trained_in_full():
    with pytest.raises(UserError, match="mlp is held in 4 bits"):
        add_lora(quantised(tiny_model()), LoraConfig(rank=2, modules_to_save=["mlp"]), seed=0)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_weights_for_vllm_are_dequantised_and_merged(name):
    model, served = case(name)[0], tiny_model(name)
    served.load_state_dict(
        {each.name: each.merged(lambda part: part) for each in named_adapted_tensors(model)}
    )
    same(logits(served), logits(model))


@pytest.mark.parametrize("family", ["qwen4_text", "hy_v4"])
def test_small_layers_that_transformers_misreads_in_4_bits_stay_unquantised(family, tmp_path):
    if family not in FAMILIES:
        pytest.skip(f"this version of transformers has no {family}")
    tiny_family(family).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    trained = exported(tmp_path / "base", tmp_path, source={"quantize": "nf4"})
    same(logits(with_peft(tmp_path / "adapter")), trained)


def test_qlora_is_refused_before_training_if_peft_could_not_load_the_familys_adapter():
    cfg = RunConfig(model=ModelConfig("scout", quantize="nf4"), lora=LoraConfig(rank=2))
    with pytest.raises(UserError, match="experts as separate layers"):
        validate_model_settings(cfg, tiny_config("llama4"))
