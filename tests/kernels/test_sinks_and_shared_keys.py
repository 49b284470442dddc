"""GPT-OSS's attention sinks, and Gemma 4's shared keys and heads of several widths."""

import gc
import weakref

import pytest
import torch

from padless.config import ModelConfig
from padless.engines.interface import Workload
from padless.layout.plan import Planner
from padless.losses import sft_loss, token_weights
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.loading import load_model
from padless.selftest import oracle
from tests.building import assert_matches, engine, gradients_of, learner, random_trie
from tests.tiny import tiny_model


@pytest.mark.parametrize("name", ["sinks", "shared_keys"])
def test_random_prefix_trees_match_the_reference_loss_at_any_token_budget(name):
    model = tiny_model(name)
    policy = learner(model)
    assert policy.layout.name == "shared_prefix"
    for seed, budget in enumerate((3, 1000, 7, 30)):
        if seed == 2:
            apply_activation_checkpointing(policy.weights.module)
        batch, policy.planner = random_trie(seed), Planner("shared_prefix", budget)
        update, gradients = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
        assert_matches(update, gradients, oracle.sft(model, batch.sequences), dict(model.named_parameters()))
        assert (update.padding.repeated > 0) == (budget < 1000)


def test_the_loaded_reference_model_applies_its_attention_sinks(tmp_path):
    (model := tiny_model("sinks")).save_pretrained(tmp_path)
    loaded, ids = load_model(ModelConfig(name_or_path=str(tmp_path))), torch.arange(9)[None]
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)  # SDPA would drop them


def test_generation_caches_keys_and_values_shared_between_layers_only_once():
    source = engine(tiny_model("shared_keys"))
    cache = source.decoder.make(source.weights.module, Workload(1, 10), 2**20).kv_cache
    pages, _, page_size, _ = cache.layers[0].keys.shape
    assert len(cache.layers) == 4
    assert (
        cache.nbytes == pages * page_size * 2 * 2 * (8 + 16) * 4
    )  # two heads' keys and values, in two layers


def test_kv_shared_between_layers_is_freed_after_an_update_with_gradient_checkpointing():
    """The keys are an argument of every block, so a leftover graph would form a reference cycle."""
    policy, batch, keys = learner(tiny_model("shared_keys"), plan=20), random_trie(0), []
    apply_activation_checkpointing(policy.weights.module)

    def watch(_, __, arguments, ___):
        keys.extend(weakref.ref(key) for key, _ in arguments["shared_kv_states"].values())

    policy.weights.module.model.model.layers[1].self_attn.register_forward_hook(watch, with_kwargs=True)
    gc.disable()
    try:
        policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
        assert keys and not any(key() is not None for key in keys)
    finally:
        gc.enable()
