"""The fast decoder on models with convolutions and scans."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from padless.config import RolloutConfig
from padless.engines.interface import Workload
from padless.engines.local import fast_decoder, prefill, scheduler
from padless.engines.local.recurrent_state import StateCache, StepRecurrence
from padless.engines.local.select_decoder import FAST
from padless.selftest.models import build_requests, run_requests
from tests.building import engine, engine_and_checks
from tests.engines.local.test_engine import (
    ENDLESS,
    ONE_TOKEN_A_STEP,
    PROMPTS,
    assert_matches_oracle,
    output_ids,
    positions_fed,
    sampled,
    variants,
)
from tests.tiny import HYBRIDS, tiny_model
from tests.turns import play


@cache
def started(name):
    local_engine = engine(model := tiny_model(name))
    assert local_engine.decoder.name == FAST
    return model, local_engine


@pytest.mark.parametrize("name", HYBRIDS)
def test_every_turns_logprobs_match_the_unmodified_model(name):
    model, local_engine = started(name)
    assert_matches_oracle(model, play(local_engine, episodes=4))


def test_sampled_tokens_do_not_depend_on_prefill_chunking_or_cache_size(monkeypatch):
    model, local_engine = started("qwen3_5")
    expected = sampled(local_engine, samples=2)
    assert_matches_oracle(model, expected[::2])
    monkeypatch.setattr(prefill, "PASS_TOKENS", 3)
    monkeypatch.setattr(fast_decoder, "MERGED_TOKENS", 1)
    for decoder in (next(variants(local_engine, budgets=[1])), *variants(local_engine, budgets=[1e9])):
        assert output_ids(sampled(replace(local_engine, decoder=decoder), samples=2)) == output_ids(expected)


def test_a_preempted_request_continues_where_it_stopped(monkeypatch):
    monkeypatch.setattr(scheduler, "HEADROOM", 0)
    model, local_engine = started("qwen3_5")
    paused, schedule = [], scheduler.Scheduler.schedule

    def watched(self, waiting):
        result = schedule(self, waiting)
        paused.extend(request for request in waiting if request.ids)
        return result

    monkeypatch.setattr(scheduler.Scheduler, "schedule", watched)
    *_, padded = variants(local_engine, budgets=[40_000])
    requests = run_requests(
        replace(local_engine, decoder=padded, detokenizer=ENDLESS), build_requests(PROMPTS[:3], 2, 36)
    )
    assert paused
    assert_matches_oracle(model, requests)


@ONE_TOKEN_A_STEP
def test_shared_prefixes_prompts_and_chat_histories_are_each_prefilled_once():
    local_engine = engine(tiny_model("granite4"), ENDLESS)
    fed, block = positions_fed(local_engine), list(range(100, 170))

    def cost(*prompts, samples=1):
        fed.clear()
        for request in (requests := build_requests(prompts, samples, 4)):
            local_engine.add_request(request)
        while local_engine.has_unfinished_requests:
            local_engine.step()
        return prompts[-1] + request.ids, sum(fed) - 4 * len(requests)

    with local_engine.session(Workload(6, 200)):
        first, prefilled = cost([*block, 1, 2, 3], [*block, 4, 5, 6], samples=3)
        assert prefilled == 70 + 2 + 2  # each prompt's last token is fed by its rows
        assert cost([*first, 7, 8, 9])[1] == 3
        assert cost([*first[:-2], 11, 12])[1] == 4, "a rewritten reply: from the end of its prompt"
        assert cost([*block, 13, 14])[1] == 1
    with local_engine.session(Workload(6, 200)):
        assert cost([*block, 13, 14])[1] == 71, "the weights may have changed"


@pytest.mark.parametrize("multi_turn", [False, True])
def test_recurrent_states_count_towards_the_cache_size_and_limit_the_batch_size(multi_turn):
    local_engine = replace(started("qwen3_5")[1], cfg=RolloutConfig(cache_gib=2**-12), detokenizer=ENDLESS)
    with local_engine.session(Workload(200, 8, multi_turn)):
        for request in build_requests([[5, 6, 7]], 200, 4):
            local_engine.add_request(request)
        local_engine.step()
        decoder = local_engine._decoders.decoder
        assert (
            2**17 < decoder.kv_cache.nbytes + decoder.state_cache.nbytes <= 2**18
            and decoder.state_cache.nbytes > 2**16
        )
        assert 1 < len(decoder.scheduler.running) < 200


@pytest.mark.parametrize("fault", ["never copied", "never advanced"])
def test_a_recurrent_state_bug_falls_back_to_transformers_decoding_and_reports_why(fault, monkeypatch):
    if fault == "never copied":
        monkeypatch.setattr(StateCache, "copy", lambda *_: None)
    else:
        step = StepRecurrence.__call__

        def forgetful(self, slot, *given):
            before = (layer := self.states.layers[slot]).clone()
            output = step(self, slot, *given)
            if layer.ndim == 4:  # a scan's alone
                layer.copy_(before)
            return output

        monkeypatch.setattr(StepRecurrence, "__call__", forgetful)
    local_engine, checks = engine_and_checks(tiny_model("qwen3_5"))
    assert local_engine.decoder.name.startswith("plain") and "logits differ" in checks.refused[FAST]


def test_a_recurrent_decode_step_that_is_wrong_only_in_the_training_dtype_is_not_used(monkeypatch):
    step = StepRecurrence.__call__

    def wrong(self, slot, kind, inputs):
        return step(self, slot, kind, inputs) * (1.5 if inputs[0].dtype == torch.bfloat16 else 1)

    assert engine(tiny_model("nemotron_h"), dtype=torch.bfloat16).decoder.name == FAST
    monkeypatch.setattr(StepRecurrence, "__call__", wrong)
    _, checks = engine_and_checks(tiny_model("lfm2"), dtype=torch.bfloat16)
    assert "recurrent output" in checks.refused[FAST]
