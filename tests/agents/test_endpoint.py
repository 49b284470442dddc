"""The endpoint, through the `openai` package, whose types are the reference for what it sends."""

import asyncio
import gzip
import json
import socket
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import get_type_hints
from urllib.parse import urlparse

import aiohttp
import openai
import pytest
from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from padless.agents import requests
from padless.agents.calls import CallRefused, ChatCall, ChatChoice, ChatReply, ContextTooLong
from padless.agents.endpoint import MAX_BODY_BYTES, Endpoint
from padless.batch import ToolCall
from padless.parallel.ranks import Ranks

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}
    for name in ("look", "move")
]
CALLS = ToolCall("a", "look", {"at": "é\n\ndata: [DONE]"}), ToolCall("b", "move", {})
PLAIN = ChatReply((ChatChoice("Hi", "stop", 2),), 5)
RICH = ChatReply(
    (
        ChatChoice("", "tool_calls", 9, CALLS, "Hm.", 3, (("Hm", -0.5),)),
        ChatChoice("Cut\n\noff", "length", 4, logprobs=(("Cut", -1.0),)),
    ),
    7,
)
WAIT_SECONDS = 60  # only a failing test waits this long


@pytest.fixture(scope="module")
def endpoint():
    endpoint = Endpoint("org/policy", Ranks())
    yield endpoint
    endpoint.close()


class Episode:
    """Owns a key. It answers every call with `answer`, or leaves that to the test if `answer` is None."""

    def __init__(self, endpoint, answer=PLAIN):
        self.endpoint, self.answer, self.exchanges = endpoint, answer, SimpleQueue()
        self.key = endpoint.open(self._receive)

    def _receive(self, exchange):
        self.exchanges.put(exchange)
        if isinstance(self.answer, Exception):
            exchange.reply.set_exception(self.answer)
        elif self.answer:
            exchange.reply.set_result(self.answer)

    def next(self):
        return self.exchanges.get(timeout=WAIT_SECONDS)

    def end(self):
        self.endpoint.revoke(self.key).result()

    @contextmanager
    def post(self, body=None, *headers):
        """Send a request by hand, and yield its open socket."""
        if body is None:
            body = json.dumps({"messages": HELLO}).encode()
            headers = (*headers, f"Content-Length: {len(body)}")
        url = urlparse(self.endpoint.base_url)
        head = [
            "POST /v1/chat/completions HTTP/1.1",
            "Host: x",
            f"Authorization: Bearer {self.key}",
            *headers,
        ]
        with socket.create_connection((url.hostname, url.port), WAIT_SECONDS) as connection:
            connection.sendall("\r\n".join([*head, "", ""]).encode() + body)
            yield connection


@pytest.fixture(scope="module")
def client_for(endpoint):
    with openai.OpenAI(
        base_url=endpoint.base_url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
    ) as client:
        yield lambda episode: client.with_options(api_key=episode.key)


def status(connection):
    return int(connection.recv(1 << 16).split()[1])


def parse(**fields):
    body = json.dumps({"model": "policy", "messages": HELLO} | fields)
    return requests.parse_request(body.encode()).call


def test_a_reply_and_its_stream_match_openais_types_and_each_other(endpoint, client_for):
    chat = client_for(Episode(endpoint, RICH)).chat.completions
    ask = {"model": "gpt-4o", "messages": HELLO, "n": 2, "logprobs": True}
    whole = ChatCompletion.model_validate_json(chat.with_raw_response.create(**ask).text, strict=True)
    first, second = whole.choices
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert first.message.reasoning_content == "Hm."
    calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in first.message.tool_calls]
    assert calls == [(call.id, call.name, call.arguments) for call in CALLS]
    assert (second.index, second.finish_reason, second.message.content) == (1, "length", "Cut\n\noff")
    assert [(token.token, token.logprob) for token in second.logprobs.content] == [("Cut", -1.0)]
    usage = whole.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 13, 20)
    assert (usage.completion_tokens_details.reasoning_tokens, whole.model) == (3, "org/policy")

    for include_usage in (False, True):
        options = {"stream": True, "stream_options": {"include_usage": include_usage}}
        with chat.with_streaming_response.create(**ask, **options) as response:
            *events, last = [line.removeprefix("data: ") for line in response.iter_lines() if line]
        chunks = [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]
        assert last == "[DONE]" and len({chunk.id for chunk in chunks}) == 1
        assert [(c.choices, c.usage) for c in chunks if c.usage] == [([], usage)] * include_usage

    with chat.stream(**ask) as stream:
        joined = stream.until_done().current_completion_snapshot
    added_by_client = {"message": {"tool_calls": {"__all__": {"index"}}}}
    for streamed, choice in zip(joined.choices, whole.choices, strict=True):
        assert streamed.model_dump(exclude_none=True, exclude=added_by_client) == choice.model_dump(
            exclude_none=True
        )


def test_every_role_and_form_of_content_arrives_as_plain_messages(endpoint, client_for):
    episode = Episode(endpoint, RICH)
    chat = client_for(episode).chat.completions
    sent_back = chat.create(model="x", messages=HELLO, tools=TOOLS).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "system", "content": parts},
        {"role": "developer", "content": "d"},
        {"role": "user", "content": parts, "name": "Ann"},
        sent_back,
        {"role": "tool", "content": parts, "tool_call_id": "a"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "annotations": []},
        {"role": "assistant", "content": None, "refusal": "No!", "reasoning": "r", "tool_calls": None},
        {"role": "user", "content": f"KEY={episode.key}"},
    ]
    chat.create(model="x", messages=messages)
    assert episode.next().call.tools == TOOLS
    assert episode.next().call.messages == [
        {"role": "system", "content": "ab"},
        {"role": "developer", "content": "d"},
        {"role": "user", "content": "ab", "name": "Ann"},
        sent_back.model_dump(exclude_none=True) | {"content": ""},
        {"role": "tool", "content": "ab", "tool_call_id": "a"},
        {"role": "assistant", "content": "No."},
        {"role": "assistant", "content": "No!", "reasoning_content": "r"},
        {"role": "user", "content": "KEY=***"},
    ]


def test_the_older_functions_api_works_like_tools(endpoint, client_for):
    episode = Episode(endpoint, ChatReply((ChatChoice("", "tool_calls", 1, CALLS[1:]),), 1))
    chat, functions = client_for(episode).chat.completions, [tool["function"] for tool in TOOLS]
    [choice] = chat.create(model="org/policy", messages=HELLO, functions=functions).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "move")
    assert episode.next().call == ChatCall(HELLO, TOOLS, parallel_tool_calls=False)
    chat.create(model="x", messages=[choice.message, {"role": "function", "name": "move", "content": None}])
    call, result = episode.next().call.messages
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] and result["role"] == "tool"


def test_every_parameter_of_openais_has_exactly_one_treatment():
    treatments = [*requests.HONOURED, *requests.OVERRIDDEN, *requests.WITHOUT_EFFECT, *requests.REFUSED]
    treatments += requests.TEMPLATE_VARIABLES
    assert len(treatments) == len(set(treatments))
    assert get_type_hints(CompletionCreateParamsStreaming).keys() <= set(treatments)
    manual = (Path(__file__).parents[2] / "docs/reference/agents.md").read_text()
    assert [name for name in treatments if f"`{name}`" not in manual] == []


def test_parameters_are_honoured_or_overridden():
    harmless = {"user": "u", "logit_bias": {}, "response_format": {"type": "text"}, "presence_penalty": 0.0}
    assert parse(**harmless, temperature=None, tools=[], tool_choice="auto") == ChatCall(HELLO)
    assert parse(stop="x", max_tokens=9, max_completion_tokens=4, n=3, parallel_tool_calls=False) == ChatCall(
        HELLO, stop=("x",), max_tokens=4, n=3, parallel_tool_calls=False
    )
    call = parse(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
    assert call.template_kwargs == {"enable_thinking": False, "reasoning_effort": "low"}
    assert parse(tools=TOOLS, tool_choice="none").tools is None
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert parse(tools=TOOLS, tool_choice=allowed).tools == TOOLS[1:]
    sampling = {"temperature": 0, "seed": 0, "frequency_penalty": 1, "top_k": 5, "model": "gpt-4o"}
    assert parse(**sampling) == ChatCall(HELLO)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": TOOLS[0]}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required"}}}, "tool_choice"),
        ({"function_call": {"name": "look"}}, "function_call"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {"1": -100}}, "logit_bias"),
        ({"guided_json": {}}, "guided_json"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"reasoning_effort": "low<|end|>"}, "reasoning_effort"),
        ({"n": 129}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"stop": "\ud83d"}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"temperature": float("nan")}, None),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user\nHi", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].tool_call_id"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
    ],
)
def test_a_refusal_names_the_parameter(fields, param):
    with pytest.raises(CallRefused) as refusal:
        parse(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_errors_and_models_have_openais_form(endpoint, client_for):
    episode = Episode(endpoint, ContextTooLong(90, 64))
    client = client_for(episode)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens") as error:
        client.chat.completions.create(model="x", messages=HELLO, stream=True)
    assert ErrorObject.model_validate(error.value.body, strict=True).code == "context_length_exceeded"
    assert not episode.next().delivered
    episode.answer = PLAIN  # the episode also gets to see a refused call that is made again
    assert list(client.chat.completions.create(model="x", messages=HELLO, stream=True))
    with pytest.raises(openai.NotFoundError, match=r"not POST /v1/responses.*OpenAIChatCompletionsModel"):
        client.responses.create(model="x", input="Hello")
    [model] = json.loads(client.models.with_raw_response.list().text)["data"]
    assert Model.model_validate(model, strict=True) == client.models.retrieve("org/policy")


def test_a_key_reaches_only_its_episode_and_dies_with_it(endpoint, client_for, caplog):
    assert urlparse(endpoint.base_url).hostname == "127.0.0.1"
    episode, other = Episode(endpoint, None), Episode(endpoint)
    with episode.post(None, f"Bad header {episode.key}") as connection:
        assert status(connection) == 400
    with episode.post() as connection:
        exchange = episode.next()
        episode.end()
        assert status(connection) == 401
    exchange.reply.set_result(PLAIN)
    for client in (client_for(episode), client_for(other).with_options(api_key=other.key[:-1])):
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
    assert other.exchanges.empty() and not exchange.delivered and episode.key not in caplog.text


def test_a_large_body_is_refused_before_it_has_all_been_sent(endpoint):
    episode, too_many = Episode(endpoint), MAX_BODY_BYTES + 1
    unfinished_chunks = b"%x\r\n" % too_many + b" " * too_many
    compressed = gzip.compress(b" " * too_many, 1)
    for expected, request in (
        (413, [b"", f"Content-Length: {too_many}", "Expect: 100-continue"]),
        (100, [b"", f"Content-Length: {MAX_BODY_BYTES}", "Expect: 100-continue"]),
        (413, [unfinished_chunks, "Transfer-Encoding: chunked"]),
        (415, [compressed, "Content-Encoding: gzip", f"Content-Length: {len(compressed)}"]),
        (400, [b"[" * 99_999, "Content-Length: 99999"]),
    ):
        with episode.post(*request) as connection:
            assert status(connection) == expected
    assert episode.exchanges.empty()


def test_a_reply_is_delivered_only_if_the_client_reads_it(endpoint):
    read, hung_up, unread = (Episode(endpoint, None) for _ in range(3))
    exchanges = []
    for episode in (read, hung_up, unread):
        with episode.post() as connection:
            exchanges.append(episode.next())
            if episode is hung_up:
                connection.close()
            exchanges[-1].reply.set_result(PLAIN)
            if episode is not hung_up:
                assert connection.recv(1 << 16, socket.MSG_PEEK if episode is unread else 0)
        episode.end()
    assert [exchange.delivered for exchange in exchanges] == [True, False, False]


def test_a_retry_joins_its_call_but_a_repeated_request_is_a_new_call(endpoint):
    episode = Episode(endpoint, None)
    with episode.post():
        exchange = episode.next()
    exchange.reply.set_result(PLAIN)
    episode.answer = RICH
    for headers, word in (([], b"Hi"), (["X-Stainless-Retry-Count: 1"], b"Hi"), ([], b"Cut")):
        with episode.post(None, *headers) as connection:
            assert word in connection.recv(1 << 16)
    assert exchange.delivered and episode.exchanges.qsize() == 1
    assert episode.next().call.messages[0] is exchange.call.messages[0]  # a history is stored once


def test_a_thousand_episodes_wait_at_once(endpoint):
    episodes = [Episode(endpoint, None) for _ in range(1000)]

    def answer_once_all_have_called():
        for number, exchange in enumerate([episode.next() for episode in episodes]):
            exchange.reply.set_result(ChatReply(PLAIN.choices, number))

    async def call_all():
        async def call(episode):
            url, headers = f"{endpoint.base_url}/chat/completions", {"Authorization": f"Bearer {episode.key}"}
            async with session.post(url, json={"messages": HELLO}, headers=headers) as response:
                return (await response.json())["usage"]["prompt_tokens"]

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(asyncio.to_thread(answer_once_all_have_called), *map(call, episodes))

    assert asyncio.run(call_all())[1:] == list(range(1000))
