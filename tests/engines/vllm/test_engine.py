"""The engine against a server that works. Tests that take `server_url` run on a real one too."""

import asyncio
import threading
from contextlib import nullcontext

import pytest

from padless.config import EngineConfig
from padless.engines.interface import Request
from padless.engines.vllm import weight_sync
from padless.errors import UserError
from tests.engines.vllm.plain_client import PlainClient
from tests.engines.vllm.stand_in.server import StandIn
from tests.engines.vllm.stand_in.weights import Adapter
from tests.engines.vllm.trainer import EXAMPLES, connected, replies


@pytest.mark.parametrize(("rank", "transfer"), [(0, "auto"), (4, "auto"), (4, "folder")])
def test_completions_come_from_the_weights_being_trained(
    request, served_model, tmp_path, shm, rank, transfer
):
    as_adapter = bool(rank) and transfer == "auto"
    url = request.getfixturevalue("lora_server_url" if as_adapter else "server_url")
    with connected(url, served_model, tmp_path, rank, transfer=transfer) as client:
        assert client.engine.sends_adapter == as_adapter
        for _ in range(3):  # the same prompts, so that a stale prefix cache would show
            client.assert_on_policy(rollout := client.generate())
            client.train()
        on_disk, shared = list(tmp_path.glob("copies/*")), list(shm.glob("*/*"))
        assert (len(on_disk), len(shared)) == ((2, 0) if transfer == "folder" else (0, 2))
        assert ("through shared memory" in client.engine.transfer) == bool(shared)
    assert len({tuple(ids) for ids in replies(rollout)}) > len(EXAMPLES)
    assert not [*tmp_path.iterdir(), *shm.iterdir()]


def test_a_completion_ends_with_the_token_that_completes_a_stop_string(server_url, served_model, tmp_path):
    with connected(server_url, served_model, tmp_path) as client:
        uncut, decode = replies(client.generate()), client.generator.detokenizer.decode
    index, ids = next(
        (n, ids) for n, ids in enumerate(uncut) if len(ids) == 4 and decode(ids[:2]).strip().isascii()
    )
    with connected(server_url, served_model, tmp_path, stop=[decode(ids[:2])]) as client:
        episode = client.generate().episodes[index]
    assert (episode.completion.ids, episode.completion.text, episode.end) == (ids[:2], "", "done")


def test_a_request_may_have_more_stop_strings_than_the_server_accepts(server_url, served_model, tmp_path):
    with connected(server_url, served_model, tmp_path, stop=["never"]) as client:

        def sample(*stop):
            request = Request(EXAMPLES[0].sequences[0].tokens, 1, 12, 1.0, stop=stop)
            client.engine.wait(client.engine.start(lambda fill_in: fill_in(request, 0)))
            return request

        uncut, absent = sample(), [f"absent {n}" for n in range(4)]
        texts = [client.generator.detokenizer.decode([token]) for token in uncut.ids]
        stop = next(text for text in texts[2:] if text.isascii())
        by_server, by_client, never = sample(stop), sample(*absent, stop), sample(*absent, "absent")
    assert by_client.ended and by_client.ids == by_server.ids != uncut.ids
    assert by_client.logprobs == pytest.approx(by_server.logprobs, abs=1e-3)
    assert (never.ids, never.ended) == (uncut.ids, uncut.ended)


def test_a_lora_run_restores_the_base_weights_that_an_earlier_run_overwrote(
    lora_server_url, served_model, tmp_path
):
    with connected(lora_server_url, served_model, tmp_path) as client:
        client.train()
        client.generate()
    with connected(lora_server_url, served_model, tmp_path, rank=4) as client:
        client.train()
        client.assert_on_policy(client.generate())
        assert client.engine.sends_adapter


def test_lora_runs_never_overwrite_the_servers_base_weights(stand_in, model_folder, tmp_path):
    for _ in range(2):
        with connected(stand_in.url, model_folder, tmp_path, rank=4) as client:
            client.train()
            client.assert_on_policy(client.generate())
    assert not stand_in.sent_to("/collective_rpc")


def test_a_server_is_taken_over_only_from_a_run_that_has_ended(
    server_url, served_model, tmp_path, monkeypatch
):
    with connected(server_url, served_model, tmp_path / "first") as client:
        version_string = PlainClient(server_url).get("/weight_info")["weight_version"]
        with (
            pytest.raises(UserError, match="Another run is using"),
            connected(server_url, served_model, tmp_path),
        ):
            pass
        client.assert_on_policy(client.generate())
    # As a run leaves it that is killed during an update.
    PlainClient(server_url).post("/update_weight_version", new_version=version_string)
    PlainClient(server_url).post("/pause?mode=keep")
    monkeypatch.setattr(weight_sync, "SECONDS_TO_ANSWER", 0.01)
    with connected(server_url, served_model, tmp_path) as client:
        client.assert_on_policy(client.generate())


@pytest.mark.parametrize(
    ("server", "reason"),
    [
        ({"lora": False}, "--enable-lora"),
        ({"max_lora_rank": 2}, "rank"),
        ({"ignores_adapters": True}, "did not change"),
    ],
)
def test_merged_weights_are_sent_if_the_server_cannot_load_the_adapter(
    model_folder, tmp_path, server, reason
):
    with (
        StandIn(model_folder, **server) as stand_in,
        connected(stand_in.url, model_folder, tmp_path, 4) as client,
    ):
        client.train()
        client.assert_on_policy(client.generate())
        assert reason in client.engine.why_no_adapter


def test_merged_weights_are_sent_if_the_server_skips_some_adapter_layers(
    stand_in, model_folder, tmp_path, monkeypatch
):
    attach = Adapter.attach
    monkeypatch.setattr(
        Adapter,
        "attach",
        lambda self, model, name: nullcontext() if "k_proj" in name else attach(self, model, name),
    )
    with connected(stand_in.url, model_folder, tmp_path, 4, max_logprob_gap=9) as client:
        assert not client.engine.sends_adapter and "k_proj" in client.engine.why_no_adapter


def test_a_prompts_samples_go_to_one_server_and_prompts_are_spread_round_robin(
    stand_in, model_folder, tmp_path
):
    with (
        StandIn(model_folder) as other,
        connected([stand_in.url, other.url], model_folder, tmp_path) as client,
    ):
        client.train()
        for _ in range(2):
            client.assert_on_policy(client.generate())
    first, second, third = (example.sequences[0].tokens.tolist() for example in EXAMPLES)
    for server, groups in ((stand_in, [first, third, second]), (other, [second, first, third])):
        prompts = [body["prompt"] for body in server.sent_to("/v1/completions") if body.get("stream")]
        split = 4 if server is stand_in else 2
        assert (sorted(prompts[:split]), sorted(prompts[split:])) == (
            sorted(2 * groups[: split // 2]),
            sorted(2 * groups[split // 2 :]),
        )


def test_a_completion_continues_across_a_weight_update_and_reports_the_older_version(
    stand_in, model_folder, tmp_path
):
    begun, updated = threading.Event(), threading.Event()

    async def hold(body, tokens):
        while body.get("stream") and tokens == 2 and not updated.is_set():
            begun.set()
            await asyncio.sleep(0.005)

    with connected(stand_in.url, model_folder, tmp_path) as client:
        before = client.generator.generate(EXAMPLES[:1], (0,), samples=1).episodes[0]
        stand_in.before_token = hold
        collect = client.generator.start(EXAMPLES[:1], (0,), samples=1)
        assert begun.wait(60)
        client.train()
        client.generator.generate([], (0,))  # which returns once the server has the new weights
        updated.set()
        [episode] = collect().episodes
    assert episode.versions == (0,)
    assert (episode.logprobs == before.logprobs).tolist() == [True, True, False, False]
    assert not stand_in.stale_tokens


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "local", "max_staleness": 1}, "engine.max_staleness needs engine=vllm"),
        ({"url": "localhost:8000"}, "must be like"),
        ({"url": "http://127.0.0.1:port"}, "must be like"),
        ({"url": []}, "must be like"),
        ({"url": ["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"]}, "twice"),
        ({"url": "http://me:secret@127.0.0.1:1"}, "VLLM_API_KEY"),
    ],
)
def test_invalid_engine_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message) as error:
        EngineConfig(**{"name": "vllm"} | settings).check()
    assert "secret" not in str(error.value)
