"""What padless relies on when it sends weights to vLLM. test_contract.py says how to run it on a real one."""

import asyncio
import json
import os
from contextlib import suppress
from itertools import chain

import pytest

from tests.engines.vllm.oracle import TOLERANCE, gap, gap_to, load, logprobs, save_adapter, save_changed
from tests.engines.vllm.plain_client import PlainClient, joined

LONG_PROMPT = list(range(3, 273))  # several blocks of the prefix cache


@pytest.fixture(scope="module")
def changed(tmp_path_factory, served_model):
    folder = tmp_path_factory.mktemp("changed")
    return folder, save_changed(folder, served_model)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, served_model):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    return [(folder, save_adapter(folder, served_model, seed)) for seed, folder in enumerate(folders)]


@pytest.fixture
def pause_in_mid_reply(request, http):
    """A function that begins a reply, pauses the server, and returns the reply's chunks, still to be read."""
    length = 150  # a real server must not finish before the pause comes
    if "PADLESS_VLLM_URL" not in os.environ:
        length, stand_in = 10, request.getfixturevalue("stand_in")

        async def wait_for_the_pause(body, count):
            while count == 4 and not stand_in.sent_to("/pause"):
                await asyncio.sleep(0.001)

        stand_in.before_token = wait_for_the_pause

    def pause(query, **changes):
        stream = http.stream(max_tokens=length, **changes)
        first = next(stream)
        assert http.post(f"/pause?{query}") == {"status": "paused"}
        return chain([first], stream)

    return pause


def gaps_by_span(http, chunks, old, new):
    """Set a new weight version, resume, and compare each span's log-probs with its own model's."""
    http.post("/update_weight_version", new_version="new")
    http.post("/resume")
    choice = joined(chunks)
    ids, found = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    cut = choice["weight_versions"][0]["end"]
    assert choice["weight_versions"] == [
        {"version": "default", "start": 0, "end": cut},
        {"version": "new", "start": cut, "end": len(ids)},
    ]
    return gap(found[:cut], logprobs(old, ids)[:cut]), gap(found[cut:], logprobs(new, ids)[cut:])


def test_tokens_before_and_after_a_weight_reload_match_the_old_and_new_weights(
    http, pause_in_mid_reply, reference, changed
):
    chunks = pause_in_mid_reply("mode=keep")
    http.reload(changed[0])
    assert http.post("/reset_prefix_cache") == {"success": True}
    assert max(gaps_by_span(http, chunks, reference, changed[1])) < TOLERANCE


def test_pausing_without_clearing_the_cache_keeps_stale_kv_and_blocks_a_cache_reset(
    http, pause_in_mid_reply, reference, changed
):
    chunks = pause_in_mid_reply("mode=keep&clear_cache=false")
    http.reload(changed[0])
    assert http.post("/reset_prefix_cache") == {"success": False}
    before, after = gaps_by_span(http, chunks, reference, changed[1])
    assert before < TOLERANCE < after / 10


def test_a_request_sent_while_paused_waits_and_samples_only_from_the_new_weights(http, changed):
    http.post("/pause?mode=keep")
    http.post("/pause?mode=keep")  # as after a client that died in mid-update
    stream = http.stream()
    assert http.send("/health", method="GET")[0] == 200
    http.reload(changed[0])
    http.post("/update_weight_version", new_version="new")
    assert http.get("/weight_info") == {"weight_version": "new"}
    http.post("/resume")
    choice = joined(stream)
    assert choice["weight_versions"] == [{"version": "new", "start": 0, "end": 8}]
    assert gap_to(changed[1], choice) < TOLERANCE


def test_a_reload_changes_neither_the_weight_version_nor_the_prefix_cache(http, changed):
    http.complete(prompt=LONG_PROMPT)
    http.reload(changed[0])
    assert http.get("/weight_info") == {"weight_version": "default"}
    assert gap_to(changed[1], http.complete(prompt=LONG_PROMPT), LONG_PROMPT) > 10 * TOLERANCE
    assert http.post("/reset_prefix_cache") == {"success": True}
    assert gap_to(changed[1], http.complete(prompt=LONG_PROMPT), LONG_PROMPT) < TOLERANCE


def test_a_weight_reload_needs_no_config_and_does_not_read_its_files_afterwards(http, served_model, tmp_path):
    model = save_changed(tmp_path, served_model)
    for file in tmp_path.glob("*config.json"):
        file.unlink()
    http.reload(tmp_path)
    for file in tmp_path.glob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    assert gap_to(model, http.complete()) < TOLERANCE
    assert http.get("/v1/models")["data"][0]["root"] == str(served_model)


def test_nan_weights_load_and_give_null_logprobs_when_streaming_and_http_400_otherwise(
    http, served_model, tmp_path
):
    model = load(served_model)
    model.base_model.norm.weight.data = model.base_model.norm.weight.data * float("nan")
    model.save_pretrained(tmp_path)
    http.reload(tmp_path)
    assert joined(http.stream(max_tokens=2))["logprobs"]["token_logprobs"] == [None, None]
    assert http.status_of(max_tokens=1, prompt_logprobs=0) == 400


def test_pausing_in_abort_mode_ends_running_completions_and_refuses_new_ones(http, pause_in_mid_reply):
    assert joined(pause_in_mid_reply("mode=abort"))["finish_reason"] == "abort"
    assert http.status_of() == 503
    [event] = http.stream()  # a stream's status is 200 all the same
    assert event["error"]["code"] == 503
    http.post("/resume")
    assert http.status_of() == 200


def test_an_adapter_serves_only_requests_that_name_it(lora_server_url, reference, adapters):
    http, (folder, model) = PlainClient(lora_server_url), adapters[0]
    http.load_adapter(folder)
    base, card = http.get("/v1/models")["data"]
    assert (card["id"], card["root"], card["parent"]) == ("policy", str(folder), base["id"])
    assert gap_to(model, http.complete(model="policy")) < TOLERANCE
    assert gap_to(reference, http.complete()) < TOLERANCE
    assert http.send("/v1/load_lora_adapter", {"lora_name": "policy", "lora_path": str(folder)})[0] == 400
    http.post("/v1/unload_lora_adapter", lora_name="policy")
    assert http.status_of(model="policy") == 404


@pytest.mark.usefixtures("lora_server_url")
def test_an_adapter_is_replaced_in_mid_completion(http, pause_in_mid_reply, adapters):
    (old_folder, old), (new_folder, new) = adapters
    http.load_adapter(old_folder)
    chunks = pause_in_mid_reply("mode=keep", model="policy")
    http.load_adapter(new_folder)
    assert max(gaps_by_span(http, chunks, old, new)) < TOLERANCE


@pytest.mark.usefixtures("lora_server_url")
def test_a_loaded_adapter_survives_deleting_its_folder_and_reloading_the_base_weights(
    http, served_model, tmp_path
):
    model = save_adapter(tmp_path / "adapter", served_model)
    http.load_adapter(tmp_path / "adapter")
    (tmp_path / "adapter").rename(tmp_path / "gone")
    http.reload(served_model)
    assert gap_to(model, http.complete(model="policy")) < TOLERANCE


@pytest.mark.usefixtures("lora_server_url")
def test_a_failed_adapter_load_keeps_the_previous_adapter(http, adapters, served_model, tmp_path):
    http.load_adapter(adapters[0][0])
    save_adapter(tmp_path / "large", served_model, rank=32)
    for name, status, cause in [("absent", 404, "No adapter found"), ("large", 500, "max_lora_rank")]:
        body = {"lora_name": "policy", "lora_path": str(tmp_path / name), "load_inplace": True}
        found, text = http.send("/v1/load_lora_adapter", body)
        assert found == status, text
        assert cause in json.loads(text)["error"]["message"]
    assert gap_to(adapters[0][1], http.complete(model="policy")) < TOLERANCE


def fail_a_reload(http, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    assert http.send("/collective_rpc", body)[0] == 500
    assert http.send("/health", method="GET")[0] == 200


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_good_reload_recovers_from_a_failed_one(http, changed, tmp_path, name):
    http.post("/pause?mode=keep")
    fail_a_reload(http, tmp_path / name)
    http.reload(changed[0])
    http.post("/resume")
    assert gap_to(changed[1], http.complete()) < TOLERANCE


@pytest.mark.skipif(
    "PADLESS_VLLM_URL" in os.environ and "PADLESS_VLLM_KILL" not in os.environ,
    reason="it ends the server: set PADLESS_VLLM_KILL=1 and run it last",
)
def test_the_first_request_after_a_failed_reload_kills_a_server_with_lora(request, tmp_path):
    http = PlainClient(os.environ.get("PADLESS_VLLM_URL") or request.getfixturevalue("stand_in").url)
    if not http.loads_adapters():
        pytest.skip("one without LoRA goes on answering")
    fail_a_reload(http, tmp_path / "absent")
    assert http.status_of() == 500
    with suppress(ConnectionError):  # it is gone, or on its way
        assert http.send("/health", method="GET")[0] == 503
