"""The faults that the stand-in can be told to have."""

import pytest

from tests.engines.vllm.plain_client import SAMPLING, PlainClient


@pytest.mark.parametrize("action", ["drop", "restart", "kill"])
def test_the_mock_server_can_drop_or_crash_after_a_chosen_number_of_tokens(stand_in, action):
    client = PlainClient(stand_in.url)
    client.post("/update_weight_version", new_version="mine")
    stand_in.before_token = lambda body, count: action if count == 3 else None
    chunks = []
    with pytest.raises(ConnectionError):
        chunks.extend(client.stream())
    assert len(chunks) == 3
    if action == "kill":
        with pytest.raises(ConnectionRefusedError):
            client.get("/weight_info")
        stand_in.start()
    assert client.get("/weight_info") == {"weight_version": "mine" if action == "drop" else "default"}


def test_the_mock_server_can_return_an_error_status_or_hang(stand_in):
    client = PlainClient(stand_in.url)
    stand_in.before_completion = lambda body: 503
    assert client.send("/v1/completions", SAMPLING)[0] == 503
    stand_in.before_completion, stand_in.before_token = None, lambda body, count: "hang"
    stream = client.stream()
    stand_in.stop()
    with pytest.raises(ConnectionError):
        next(stream)
    assert len(stand_in.sent_to("/v1/completions")) == 2


def test_the_mock_server_requires_the_api_key_only_on_v1_routes(stand_in):
    stand_in.api_key = "key"
    assert PlainClient(stand_in.url).send("/v1/completions", SAMPLING)[0] == 401
    assert PlainClient(stand_in.url).send("/resume")[0] == 200
    assert PlainClient(stand_in.url, {"Authorization": "Bearer key"}).complete()["token_ids"]
