"""What padless relies on when it samples from vLLM. test_contract_weights.py has the rest.

Both run on the stand-in, or on a real server that has `--dtype float32 --logprobs-mode processed_logprobs`:

    PADLESS_VLLM_URL=http://127.0.0.1:8000 pytest tests/engines/vllm
"""

import json

import pytest
from transformers import AutoTokenizer

from tests.engines.vllm.oracle import TOLERANCE, distributions, gap, gap_to, logprobs
from tests.engines.vllm.plain_client import PROMPT, SAMPLING, joined

NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL |= {"presence_penalty": 0, "frequency_penalty": 0, "watermarking": False}


@pytest.fixture(scope="module")
def tokenizer(served_model):
    return AutoTokenizer.from_pretrained(served_model)


def test_the_health_world_size_weight_info_and_detokenize_routes_answer(http, tokenizer):
    assert http.send("/health", method="GET") == (200, "")
    assert http.get("/get_world_size") == {"world_size": 1}
    assert http.get("/weight_info") == {"weight_version": "default"}
    ids = [tokenizer.eos_token_id, *tokenizer.encode("Which city", add_special_tokens=False)]
    assert http.post("/detokenize", tokens=ids) == {"prompt": tokenizer.eos_token + "Which city"}


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_logprobs_include_the_temperature_and_are_unfiltered_with_top_k_and_top_p_off(
    http, reference, temperature
):
    choice = http.complete(temperature=temperature, **NEUTRAL)
    assert choice["prompt_token_ids"] == PROMPT
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (8, "length")
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 8}]
    assert gap_to(reference, choice, temperature=temperature) < TOLERANCE


def test_temperature_0_is_greedy_with_logprobs_at_temperature_1(http, reference):
    choice = http.complete(temperature=0)
    assert choice["token_ids"] == distributions(reference, choice["token_ids"]).argmax(1).tolist()
    assert gap_to(reference, choice) < TOLERANCE


def test_prompt_logprobs_are_at_temperature_1(http, reference):
    first, *rest = http.complete(temperature=0.5, top_k=2, prompt_logprobs=0, max_tokens=1)["prompt_logprobs"]
    found = [row[str(token)]["logprob"] for row, token in zip(rest, PROMPT[1:], strict=True)]
    assert first is None
    assert gap(found, logprobs(reference, PROMPT[1:], PROMPT[:1])) < TOLERANCE


def test_the_same_seed_gives_the_same_completion_whatever_else_is_running(http):
    alone = http.complete(seed=2**63 - 1)["token_ids"]
    http.post("/pause?mode=keep")
    streams = [http.stream(seed=seed) for seed in (1, 2**63 - 1)]
    http.post("/resume")
    other, same = (joined(stream)["token_ids"] for stream in streams)
    assert other != same == alone


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.5}])
def test_filtered_out_tokens_have_logprob_minus_9999_and_the_rest_are_renormalised(http, reference, cut):
    expected, order = distributions(reference, [0], temperature=0.8)[0].sort(descending=True)
    before = expected.exp().cumsum(0) - expected.exp()
    kept = {
        "top_k": 2,
        "top_p": (before < 0.3).sum().item(),
        "min_p": ((expected - expected[0]).exp() >= 0.5).sum().item(),
    }[next(iter(cut))]
    last_kept, first_cut = asked = order[kept - 1 : kept + 1].tolist()
    choice = http.complete(
        temperature=0.8, max_tokens=1, logprob_token_ids=asked, return_tokens_as_token_ids=True, **cut
    )
    [found] = choice["logprobs"]["top_logprobs"]
    assert found[f"token_id:{first_cut}"] == -9999
    assert abs(found[f"token_id:{last_kept}"] - expected[:kept].log_softmax(0)[-1]) < TOLERANCE


def test_a_repetition_penalty_changes_the_logprobs(http, reference):
    assert gap_to(reference, http.complete(repetition_penalty=2)) > 10 * TOLERANCE


def test_stop_token_ids_end_a_completion_and_are_returned_even_with_ignore_eos(http):
    ids = http.complete()["token_ids"]
    choice = http.complete(stop_token_ids=[ids[4]], ignore_eos=True)
    assert choice["token_ids"] == ids[: ids.index(ids[4]) + 1]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", ids[4])
    assert len(choice["logprobs"]["token_logprobs"]) == len(choice["token_ids"])


def test_a_stop_token_at_max_tokens_gives_finish_reason_stop(http):
    ids = http.complete(max_tokens=1)["token_ids"]
    assert http.complete(max_tokens=1, stop_token_ids=ids)["finish_reason"] == "stop"


@pytest.mark.parametrize("interval", [1, 64])
def test_a_stop_string_keeps_the_ids_up_to_the_token_that_completes_it(http, tokenizer, interval):
    ids = http.complete(max_tokens=40)["token_ids"]
    pairs = [tokenizer.decode(ids[start : start + 2]) for start in range(3, 30)]
    stop = next(pair for pair in pairs if pair.isascii() and "<|" not in pair)
    length = next(length for length in range(40) if stop in tokenizer.decode(ids[:length]))
    stream = http.stream(max_tokens=40, stop=[stop], skip_special_tokens=False, stream_interval=interval)
    choice = joined(stream)
    assert choice["token_ids"] == ids[:length]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert len(choice["logprobs"]["token_logprobs"]) == choice["weight_versions"][-1]["end"] == length


def test_streamed_chunks_hold_only_new_tokens_and_only_the_last_has_weight_versions(http, reference):
    first, *middle, last = chunks = list(http.stream(max_tokens=30, stream_interval=8))
    assert first["prompt_token_ids"] == PROMPT
    assert all(len(chunk["token_ids"]) >= 8 for chunk in middle)  # more, if the server is busy
    assert all(chunk["prompt_token_ids"] is None for chunk in chunks[1:])
    assert all(chunk["weight_versions"] is chunk["finish_reason"] is None for chunk in chunks[:-1])
    assert last["weight_versions"] == [{"version": "default", "start": 0, "end": 30}]
    assert joined(chunks)["token_ids"] == http.complete(max_tokens=30)["token_ids"]
    assert gap_to(reference, joined(chunks)) < TOLERANCE


def test_server_info_lists_the_installed_packages_and_vllms_variables(http):
    info = http.get("/server_info")
    assert any(line.startswith("torch==") for line in info["system_env"]["pip_packages"].splitlines())
    assert all(name.startswith("VLLM_") for name in info["vllm_env"])


def test_a_completion_is_cut_silently_at_the_end_of_the_context(http):
    context = http.get("/v1/models")["data"][0]["max_model_len"]
    choice = http.complete(prompt=[5] * (context - 2), max_tokens=3)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (2, "length")
    assert http.status_of(prompt=[5] * context) == 400
    status, text = http.send("/v1/completions", {"prompt": [5] * (context + 1), "stream": True})
    assert status == 400
    assert "maximum context length" in json.loads(text)["error"]["message"]


def test_logprob_token_ids_returns_logprobs_for_at_most_256_tokens(http, reference):
    options = {"max_tokens": 1, "return_tokens_as_token_ids": True}
    [found] = http.complete(logprob_token_ids=list(range(256)), **options)["logprobs"]["top_logprobs"]
    expected = distributions(reference, [0])[0, :256].tolist()
    assert gap([found[f"token_id:{token}"] for token in range(256)], expected) < TOLERANCE
    assert http.status_of(logprob_token_ids=list(range(257)), **options) == 400


@pytest.mark.parametrize(
    ("mistake", "status"), [({"model": "absent"}, 404), ({"seed": 2**63}, 400), ({"max_tokens": 0}, 400)]
)
def test_a_bad_request_is_refused(http, mistake, status):
    assert http.send("/v1/completions", SAMPLING | mistake | {"stream": True})[0] == status


def test_an_id_outside_the_vocabulary_is_refused_only_once_a_stream_has_begun(http):
    assert http.status_of(prompt=[10**7]) == 400
    [event] = http.stream(prompt=[10**7])
    assert event["error"]["code"] == 400
