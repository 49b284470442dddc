"""The optimizers, against torch's and bitsandbytes' own on whole tensors, and the learning-rate schedules."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, distribute_tensor

from padless.config import OptimizerConfig, SchedulerConfig
from padless.errors import UserError
from padless.model.fsdp import ReplicatedModel, ShardedModel, unshard_tensor
from padless.model.heads import Policy
from padless.model.parameters import hidden_matrices
from padless.model.patches import import_bitsandbytes
from padless.optim import Optimizer, adamw, lr_multiplier, muon, optimizer_class
from tests.building import ranks
from tests.recipes.forked import ForkedRanks
from tests.recipes.lab import ROOT, finish
from tests.tiny import tiny_model

LR, DECAY, SCALES = 0.01, 0.5, {"*.layers.1.*": 0.5, "*.self_attn.*": 3.0}


class Sign(torch.optim.Optimizer):
    """Steps by the gradient's sign over the number of steps, which it counts in a Python int."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def count(self, weight):
        self.state[weight]["steps"] = self.state[weight].get("steps", 0) + 1
        return self.state[weight]["steps"]

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(weight.grad.sign() / self.count(weight), alpha=group["lr"])


class HiddenCount(Sign):
    calls = 0

    def count(self, weight):
        self.calls += 1
        return self.calls


class NeedsClosure(Sign):
    def step(self, closure):
        closure()


class GlobalNorm(Sign):
    """Divides by a norm over all weights, which it takes from the local shards."""

    def count(self, weight):
        grads = [p.grad for group in self.param_groups for p in group["params"]]
        return sum(float((g.to_local() if isinstance(g, DTensor) else g).norm()) for g in grads)


def awkward_model():
    """Return a model whose rows and 3 experts divide unevenly among ranks, with rows of 32, 256 and 261."""
    return tiny_model("mixtral", num_local_experts=3, intermediate_size=261, head_dim=64, vocab_size=301)


def gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(p.shape, generator=generator) for name, p in model.named_parameters()}


def expected_weights(model, oracle):
    """Return the weights after three steps, which `oracle(name, weight, grads, settings)` takes for each."""
    weights, grads = {}, [gradients(model, step) for step in range(3)]
    for name, parameter in model.named_parameters():
        lr = LR * (0.5 if ".layers.1." in name else 1) * (3 if ".self_attn." in name else 1)
        settings = {"lr": lr, "weight_decay": DECAY if parameter.ndim > 1 else 0}
        weights[name] = oracle(name, parameter.detach().clone(), [grad[name] for grad in grads], settings)
    return weights


def stepped(cls, weight, grads, **settings):
    weight = weight.clone()
    optimizer = cls([weight], **settings)
    for grad in grads:
        weight.grad = grad.clone()
        optimizer.step()
    return weight


def by_torchs_muon(name, weight, grads, settings, **options):
    options = {"adjust_lr_fn": "match_rms_adamw"} | options | settings
    if weight.ndim == 3:
        experts = zip(weight, *grads)
        return torch.stack([stepped(torch.optim.Muon, one, its, **options) for one, *its in experts])
    if weight.ndim == 2 and ".layers." in name:
        return stepped(torch.optim.Muon, weight, grads, **options)
    return stepped(torch.optim.AdamW, weight, grads, **settings)


def by_bitsandbytes(name, weight, grads, settings):
    """With each row filled up to whole blocks by zeros, bitsandbytes' blocks do not cross rows either."""
    import_bitsandbytes()
    from bitsandbytes.optim import AdamW8bit

    if weight.ndim == 1:
        return stepped(torch.optim.AdamW, weight, grads, **settings)
    padded, *grads = (F.pad(tensor, (0, -weight.shape[-1] % 256)) for tensor in (weight, *grads))
    return stepped(AdamW8bit, padded, grads, min_8bit_size=0, **settings)[..., : weight.shape[-1]]


def by_adafactor(name, weight, grads, settings):
    return stepped(torch.optim.Adafactor, weight, grads, **settings)


def by_sgd(name, weight, grads, settings):
    return stepped(torch.optim.SGD, weight, grads, momentum=0.9, **settings)


ORIGINAL_MUON = {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "original"}
CASES = {
    "muon": ({"name": "muon"}, by_torchs_muon),
    "original muon": ({"name": "muon"} | ORIGINAL_MUON, lambda *a: by_torchs_muon(*a, **ORIGINAL_MUON)),
    "8 bits": ({"name": "adamw_8bit"}, by_bitsandbytes),
    "adafactor": ({"_target_": "torch.optim.Adafactor"}, by_adafactor),
    "sgd": ({"_target_": "torch.optim.SGD", "kwargs": {"momentum": 0.9}}, by_sgd),
}


def build(model, shard_size=None, **settings):
    policy, cfg = Policy(copy.deepcopy(model), None), OptimizerConfig(lr=LR, **settings)
    if shard_size:
        weights = ShardedModel(policy, ranks(), torch.float32, False, shard_size)
    else:
        weights = ReplicatedModel(policy, ranks(), torch.float32)
    return optimizer_class(cfg)(weights, cfg, None)


def take_step(optimizer, grads):
    for name, master in optimizer.weights.masters.items():
        grad = grads[name.removeprefix("model.")]
        if isinstance(master, DTensor):
            grad = distribute_tensor(grad, master.device_mesh, master.placements, src_data_rank=None)
        master.grad = grad
    optimizer.step(1.0)


def check_case(case, shard_sizes):
    (settings, oracle), model = CASES[case], awkward_model()
    expected, start = expected_weights(model, oracle), dict(model.named_parameters())
    for shard_size in shard_sizes:
        optimizer = build(model, shard_size, weight_decay=DECAY, lr_scales=SCALES, **settings)
        # Small batches, so that tensors of one shape are split among several.
        with mock.patch.object(muon, "BATCH_VALUES", 20_000), mock.patch.dict(adamw.BATCH_VALUES, cpu=60_000):
            for step in range(3):
                take_step(optimizer, gradients(model, step))
        for name, wanted in expected.items():
            actual = unshard_tensor(optimizer.weights.masters[f"model.{name}"], ranks().device, torch.float32)
            tolerance = 0.05 if "muon" in case else 1e-3  # Muon computes in bf16
            assert (actual - wanted).norm() < tolerance * (wanted - start[name]).norm(), (name, shard_size)


@pytest.mark.parametrize("case", CASES)
def test_each_optimizer_follows_its_reference_with_a_rate_for_each_layer(case):
    check_case(case, [None])


def test_each_optimizer_follows_its_reference_under_fsdp_hsdp_and_ddp():
    shown = finish(ForkedRanks([sys.executable, "-m", "tests.test_optim"], ROOT, 4)).stdout
    assert shown.count("needs distributed=ddp") == 4


def test_8_bit_state_is_under_30_percent_of_adamws_and_the_estimate_counts_each_byte():
    model, sizes = awkward_model(), {}
    for name in ("adamw", "adamw_8bit", "muon"):
        state = build(model, name=name).state()
        sizes[name] = sum(t.nbytes for key, t in state.items() if t.ndim and not key.startswith("weight/"))
        per_weight = Optimizer.bytes_per_weight(OptimizerConfig(name), copy.deepcopy(model).to("meta"))
        assert per_weight * model.num_parameters() == pytest.approx(sizes[name])
    assert sizes["adamw_8bit"] < 0.3 * sizes["adamw"]


def test_in_8_bits_a_rare_tokens_embedding_moves_no_further_than_under_adamw():
    def round_to_nearest(values, codebook, scales, codes, block):
        """Quantise as the GPU's kernel does. The CPU's is coarser near 0, and never rounds to it."""
        blocks = values.view(-1, block)
        scales.copy_(blocks.abs().amax(1))
        borders = (codebook[1:] + codebook[:-1]) / 2
        codes.copy_(torch.bucketize(blocks / scales[:, None].clamp(min=1e-30), borders).view(-1))

    import_bitsandbytes()
    model, moves = tiny_model(num_hidden_layers=1), {}
    seen_once = [gradients(model, 0), *3 * [{n: torch.zeros_like(p) for n, p in model.named_parameters()}]]
    for name in ("adamw", "adamw_8bit"):
        optimizer = build(model, name=name)
        with mock.patch("bitsandbytes.backends.cpu.ops._quant_blockwise_fp32_direct", round_to_nearest):
            for grads in seen_once:
                take_step(optimizer, grads)
        trained = optimizer.weights.masters["model.model.embed_tokens.weight"]
        moves[name] = (trained - model.model.embed_tokens.weight).abs().max()
    assert moves["adamw_8bit"] < 2 * moves["adamw"]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("sinks", "down_proj gate_up_proj k_proj o_proj q_proj router v_proj"),  # no stacked biases
        ("lfm2", "in_proj k_proj out_proj q_proj v_proj w1 w2 w3"),  # no convolution
    ],
)
def test_muon_takes_only_the_linear_maps_of_the_blocks(family, expected):
    model = tiny_model(family)
    matrices = hidden_matrices(model)
    names = [name.removesuffix(".weight") for name, p in model.named_parameters() if p in matrices]
    assert sorted({name.rpartition(".")[2] for name in names}) == expected.split()


def test_a_custom_optimizers_python_values_are_restored_from_its_record():
    model = tiny_model()
    first, second = build(model, _target_=Sign), build(model, _target_=Sign)
    take_step(first, gradients(model, 0))
    for name, tensor in second.restore(first.record()).items():
        tensor.copy_(first.state()[name])
    assert second.has_stepped
    for optimizer in (first, second):
        take_step(optimizer, gradients(model, 1))
    torch.testing.assert_close(second.state(), first.state(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"_target_": HiddenCount}, "cannot be resumed"),
        ({"_target_": NeedsClosure}, "failed in a trial.*closure"),
        ({"_target_": Sign, "weight_decay": 0.1}, "has no weight decay"),
        ({"_target_": "torch.optim.SGD", "kwargs": {"eps": 1}}, "cannot be built.*eps"),
        ({"_target_": "torch.optim.Nothing"}, "cannot import"),
    ],
)
def test_a_custom_optimizer_that_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        build(tiny_model(), **settings)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_the_learning_rate_warms_up_and_is_never_zero_at_a_training_step(name, expected):
    cfg = SchedulerConfig(name, warmup_steps=2, final_fraction=0.0)
    assert [lr_multiplier(cfg, step, 6) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *expected], abs=1e-6
    )


if __name__ == "__main__":
    check_case("muon", [4, 2, None])
    for case in ("8 bits", "adafactor"):
        check_case(case, [4])
    check_case("sgd", [2])
    with pytest.raises(UserError) as refusal:
        build(tiny_model(), 4, _target_=GlobalNorm)
    print(refusal.value)
    ranks().leave()
