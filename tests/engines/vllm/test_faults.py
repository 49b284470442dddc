"""The engine against servers that are wrong, slow or gone."""

import asyncio
import shutil
import threading
import time

import pytest

from padless.engines.vllm import engine, weight_sync
from padless.engines.vllm.client import ServerUnavailable, VllmClient
from padless.errors import Diverged, UserError
from tests.engines.vllm.plain_client import PlainClient
from tests.engines.vllm.stand_in.server import StandIn
from tests.engines.vllm.trainer import EXAMPLES, connected
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(engine, "RETRY_SECONDS", 0.01)


def once(action, after_tokens=None):
    """Return a server hook that does `action` to the first completion only, and sets its `fired` then."""

    def hook(body, tokens=None):
        if body.get("stream") and tokens == after_tokens and not hook.fired:
            hook.fired = True
            return action() if callable(action) else action

    hook.fired = False
    return hook


def refusal(stand_in, folder, scratch, **settings):
    with pytest.raises(UserError) as error, connected(stand_in.url, folder, scratch, **settings) as client:
        client.generate()
    return str(error.value)


@pytest.mark.parametrize(
    ("server", "flag"),
    [
        ({"raw_logprobs": True}, "--logprobs-mode processed_logprobs"),
        ({"top_k": 50}, "top-k or top-p"),
        ({"top_p": 0.95}, "top-k or top-p"),
        ({"max_new_tokens": 2}, "--generation-config vllm"),
        ({"max_model_len": 39}, "--max-model-len 40"),
        ({"ignores_reloads": True}, "did not arrive"),
        ({"development_routes": False}, "VLLM_SERVER_DEV_MODE=1"),
        ({"api_key": "secret"}, "VLLM_API_KEY"),
    ],
)
def test_a_misconfigured_server_is_refused_with_the_flag_to_change(model_folder, tmp_path, server, flag):
    with StandIn(model_folder, **server) as stand_in:
        assert flag in refusal(stand_in, model_folder, tmp_path)


def test_a_server_with_a_different_model_is_refused_and_left_unchanged(stand_in, model_folder, tmp_path):
    other = save_tiny(tmp_path / "other", seed=1)
    assert "does not seem to hold" in refusal(stand_in, other, tmp_path)
    assert not stand_in.sent_to("/collective_rpc")
    with connected(stand_in.url, model_folder, tmp_path):
        pass
    assert "a different base model" in refusal(stand_in, other, tmp_path)


def test_a_server_with_a_nearly_identical_fine_tune_is_sent_the_right_base_weights(model_folder, tmp_path):
    tuned = tiny_model()
    tuned.model.norm.weight.data *= 1.05
    tuned.save_pretrained(folder := shutil.copytree(model_folder, tmp_path / "tuned"))
    with (
        StandIn(folder) as server,
        connected(server.url, model_folder, tmp_path, 4, max_logprob_gap=9) as client,
    ):
        client.assert_on_policy(client.generate())
        assert client.engine.sends_adapter


def test_a_server_with_a_different_tokenizer_is_refused(stand_in, model_folder, tmp_path):
    stand_in.tokenizer = tiny_tokenizer().train_new_from_iterator(["quite other words than ours"], 300)
    assert "different tokenizer" in refusal(stand_in, model_folder, tmp_path)


def test_a_server_that_failed_to_load_one_runs_weights_still_serves_the_next_run(
    server_url, served_model, tmp_path, monkeypatch
):
    load = VllmClient.load_weights
    with monkeypatch.context() as patch:
        patch.setattr(VllmClient, "load_weights", lambda server, folder: load(server, folder / "elsewhere"))
        with pytest.raises(UserError, match=r"engine\.folder"), connected(server_url, served_model, tmp_path):
            pass
    with connected(server_url, served_model, tmp_path) as client:
        client.assert_on_policy(client.generate())


def test_weights_that_are_not_finite_are_not_sent(stand_in, model_folder, tmp_path):
    with connected(stand_in.url, model_folder, tmp_path) as client:
        next(iter(client.policy.weights.masters.values())).data.fill_(float("nan"))
        client.train()
        with pytest.raises(Diverged):
            client.generate()


def test_a_server_that_ignores_weight_updates_stops_the_run_whatever_max_logprob_gap_is(
    stand_in, model_folder, tmp_path
):
    with connected(stand_in.url, model_folder, tmp_path, max_logprob_gap=9) as client:
        stand_in.ignores_reloads = True
        client.train()
        with pytest.raises(UserError, match="did not arrive"):
            client.generate()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_failed_completion_is_sampled_again_from_the_right_weights(stand_in, model_folder, tmp_path, rank):
    with connected(stand_in.url, model_folder, tmp_path, rank) as client:
        client.train()
        for action, tokens in [(503, None), (500, None), (500, 2), ("drop", 2), ("restart", 2)]:
            hook = once(action, tokens)
            stand_in.before_completion, stand_in.before_token = (None, hook) if tokens else (hook, None)
            client.assert_on_policy(client.generate())
            assert hook.fired

        # With no request open, nothing breaks, and the server answers from the starting model.
        stand_in.stop()
        stand_in.start()
        client.assert_on_policy(client.generate())


def test_a_completion_that_hangs_is_retried(stand_in, model_folder, tmp_path):
    with connected(stand_in.url, model_folder, tmp_path) as client:
        client.engine._samplers[0]._server.attempt_timeout, stand_in.before_completion = 0.5, once("hang")
        client.assert_on_policy(client.generate())
        assert stand_in.before_completion.fired


def test_a_request_waits_in_the_queue_of_a_server_that_is_busy(stand_in, model_folder, tmp_path):
    async def serve_others(body):
        while body.get("stream") and len(stand_in.sent_to("/metrics")) < 6:  # beyond attempt_timeout
            stand_in.tokens_generated += 1
            await asyncio.sleep(0.005)

    with connected(stand_in.url, model_folder, tmp_path) as client:
        client.engine._samplers[0]._server.attempt_timeout, stand_in.before_completion = 1, serve_others
        episodes = client.generate().episodes
    assert sum(bool(body.get("stream")) for body in stand_in.sent_to("/v1/completions")) == len(episodes)


def test_verifying_a_weight_update_does_not_time_out_behind_queued_requests(stand_in, model_folder, tmp_path):
    """While the check waits, the run still answers another run that asks for the server."""
    queued, served = threading.Event(), threading.Event()

    async def serve_others(body):
        while "prompt_logprobs" in body and not (served.is_set() and len(stand_in.sent_to("/metrics")) > 5):
            queued.set()
            stand_in.tokens_generated += 1
            await asyncio.sleep(0.005)

    with connected(stand_in.url, model_folder, tmp_path) as client:
        client.engine._samplers[0]._server.attempt_timeout, stand_in.before_completion = 1, serve_others
        reloads = len(stand_in.sent_to("/collective_rpc"))
        client.train()
        collect = client.generator.start(EXAMPLES, (0,))
        assert queued.wait(60)
        assert "Another run is using" in refusal(stand_in, model_folder, tmp_path / "second")
        served.set()
        client.assert_on_policy(collect())
    assert len(stand_in.sent_to("/collective_rpc")) == reloads + 1


def test_a_paused_server_is_waited_for(stand_in, model_folder, tmp_path):
    with connected(stand_in.url, model_folder, tmp_path) as client:
        PlainClient(stand_in.url).post("/pause?mode=abort")
        asked = len(stand_in.sent_to("/v1/completions"))
        collect = client.generator.start(EXAMPLES, (0,))
        while len(stand_in.sent_to("/v1/completions")) == asked:
            time.sleep(0.005)
        PlainClient(stand_in.url).post("/resume")
        client.assert_on_policy(collect())


def test_a_server_that_comes_back_with_other_flags_is_refused(stand_in, model_folder, tmp_path):
    with connected(stand_in.url, model_folder, tmp_path) as client:
        stand_in.stop()
        stand_in.raw_logprobs = True
        stand_in.start()
        with pytest.raises(UserError, match="--logprobs-mode"):
            client.generate()


def test_a_completion_that_always_fails_ends_the_run(stand_in, model_folder, tmp_path):
    stand_in.before_token = lambda body, tokens: "drop" if body.get("stream") and tokens == 2 else None
    assert f"{engine.ATTEMPTS} times" in refusal(stand_in, model_folder, tmp_path)


def test_an_unreachable_server_is_retried_until_the_timeout_and_then_raises(stand_in, model_folder, tmp_path):
    stand_in.stop()
    said = []
    assert "engine.timeout=0.1 s" in refusal(stand_in, model_folder, tmp_path, timeout=0.1, said=said.append)
    assert said == [f"Waiting up to 0.1 s for the vLLM server at {stand_in.url}."]


def test_the_timeout_counts_from_when_an_idle_server_hangs(stand_in, model_folder, tmp_path, monkeypatch):
    hung, gave_up = threading.Event(), threading.Event()

    async def hang():
        hung.set()
        while not gave_up.is_set():
            await asyncio.sleep(0.005)
        raise ServerUnavailable("it did not answer")

    monkeypatch.setattr(weight_sync, "POLL_SECONDS", 0.01)
    with connected(stand_in.url, model_folder, tmp_path) as client:
        client.generate()  # after which the server is idle
        server = client.engine._syncers[0].server
        with monkeypatch.context() as patch:
            patch.setattr(server, "weight_version", hang)
            assert hung.wait(60)
            client.engine._run(asyncio.sleep(0.1))  # until every poll is hanging
        server.now = lambda: time.monotonic() + server.timeout
        gave_up.set()
        with pytest.raises(UserError, match=r"engine\.timeout"):
            client.generate()
