"""DoRA and rsLoRA. The oracle is a model that peft alone has adapted."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from padless.checkpoints.export_command import export_folders
from padless.config import LoraConfig
from padless.errors import UserError
from padless.kernels.fused_head import FusedHead
from padless.layout.inputs import Layout
from padless.layout.microbatch import LAYOUTS
from padless.model.heads import Policy
from padless.model.lora import dora
from padless.model.lora.apply import add_lora, disable_adapters
from padless.selftest import oracle
from padless.selftest.models import build_requests, request_to_sequence, run_requests
from tests.building import awkward_batch, engine, learner_of
from tests.model.test_compile import assert_exact, compiled, logprobs, no_graphs_left_over  # noqa: F401
from tests.recipes.lab import lines, weights
from tests.tiny import tiny_model

BOTH = LoraConfig(rank=4, alpha=3.0, use_dora=True, use_rslora=True)


def base(name):
    model = tiny_model(name)
    for key, bias in model.named_parameters():
        if key.endswith("bias"):  # DoRA must not rescale these
            bias.data.normal_(std=0.3)
    return model


def adapted(name):
    """Return the same trained model twice: adapted by padless, and by peft."""
    add_lora(ours := base(name), BOTH, seed=0)
    config = peft.LoraConfig(r=4, lora_alpha=3, use_dora=True, use_rslora=True, target_modules="all-linear")
    theirs = peft.get_peft_model(base(name), config).get_base_model().eval()
    start = {key: value for key, value in theirs.state_dict().items() if "magnitude" in key}
    torch.testing.assert_close({key: ours.state_dict()[key] for key in start}, start)
    for parameter in ours.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])  # both have biases, and GPT-2's weights are transposed
def test_gradients_equal_pefts_in_every_layout_and_the_reference_is_the_base_model(name):
    ours, theirs = adapted(name)
    batch = awkward_batch()
    for layout in LAYOUTS:
        policy = learner_of(Policy(copy.deepcopy(ours), FusedHead()), Layout(layout), 20)
        if name == "qwen2" and layout == LAYOUTS[-1]:
            compiled(policy)
        assert_exact(policy, theirs, batch)
    policy.weights.module.compiler = None
    with disable_adapters(policy.weights.module):
        torch.testing.assert_close(policy.score(batch), logprobs(base(name), batch), atol=2e-4, rtol=0)


def test_generation_computes_each_norm_once_and_follows_the_weights(monkeypatch):
    ours, theirs = adapted("qwen2")
    source, calls, gain = engine(ours), [], dora._gain
    monkeypatch.setattr(dora, "_gain", lambda *args: calls.append(1) or gain(*args))
    for _ in range(2):
        for request in run_requests(source, build_requests([[5, 6, 7]], 2, 5)):
            expected = oracle.logprobs(theirs, request_to_sequence(request))
            torch.testing.assert_close(torch.tensor(request.logprobs), expected.float(), atol=2e-4, rtol=0)
        for model in (source.weights.module, theirs):
            for _, layer in dora.dora_layers(model):
                layer.weight.data *= 1.1
    assert len(calls) == 2 * len(list(dora.dora_layers(ours)))


def test_an_untrained_adapter_changes_nothing_in_bf16_even_with_a_pruned_row():
    model, batch = base("qwen2"), awkward_batch()
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    add_lora(model, BOTH, seed=0)
    policy = learner_of(Policy(model, FusedHead()), Layout("packed"), dtype=torch.bfloat16)
    with disable_adapters(policy.weights.module):
        reference = policy.score(batch)
    torch.testing.assert_close(policy.score(batch), reference, atol=1e-3, rtol=0)


def test_rslora_scales_the_experts_fused_adapter_like_all_others():
    add_lora(model := tiny_model("mixtral"), LoraConfig(rank=4, alpha=3.0, use_rslora=True), seed=0)
    layers = [layer for layer in model.modules() if hasattr(layer, "lora_A")]
    assert {(layer.r["default"], round(layer.scaling["default"], 6)) for layer in layers} == {
        (4, 1.5),
        (8, 1.5),
    }


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [("mixtral", "all-linear", "lora.experts=false"), ("llama", ["embed_tokens"], "only linear layers")],
)
def test_dora_refuses_experts_and_embeddings(name, targets, message):
    with pytest.raises(UserError, match=message):
        add_lora(tiny_model(name), LoraConfig(rank=2, use_dora=True, target_modules=targets), seed=0)


def test_frozen_parts_of_a_bf16_adapter_export_exactly(lab, tmp_path):
    options = "lora=default", "lora.use_dora=true", "train.precision=bf16", "train.max_steps=1"
    lab.run("sft", run := tmp_path / "run", *options, "model.freeze=[*.layers.0.*,*.lora_A.*]")
    start, trained = weights(lab.model), weights(run / "model")
    frozen, other = (f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 1))
    torch.testing.assert_close(trained[frozen], start[frozen], rtol=1e-5, atol=0)
    assert not trained[other].allclose(start[other])
    exported = export_folders(run, tmp_path / "exported", False, None)[0]
    torch.testing.assert_close(weights(exported), trained, rtol=0, atol=0)


def test_peft_loads_the_exports_and_a_second_run_continues_from_them(lab, tmp_path):
    options = "lora=default", "lora.use_dora=true", "lora.use_rslora=true", "optimizer.lr=1e-2"
    lab.run("sft", first := tmp_path / "first", *options)
    lab.run("sft", second := tmp_path / "second", *options, f"model.name_or_path={first / 'adapter'}")
    losses = [[line["eval/loss"] for line in lines(run) if "eval/loss" in line] for run in (first, second)]
    assert losses[1][0] == pytest.approx(losses[0][-1], abs=1e-3) and losses[0][-1] < losses[0][0] - 0.1
    assert any("magnitude" in key for key in load_file(first / "adapter" / "adapter_model.safetensors"))
    for run in (first, second):
        merged, batch = AutoModelForCausalLM.from_pretrained(run / "model"), awkward_batch()
        loaded = peft.PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(lab.model), run / "adapter"
        )
        torch.testing.assert_close(logprobs(loaded, batch), logprobs(merged, batch), atol=1e-3, rtol=0)
    refused = lab.run("sft", tmp_path / "third", *options, "model.quantize=nf4", fails=True)
    assert "lora.use_dora cannot go with weights in 4 bits" in refused.stderr
