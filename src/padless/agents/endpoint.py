"""The HTTP server through which agents call the policy. Each call goes to the episode that owns its key."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import web

from padless.agents.calls import CallRefused, ChatCall, Exchange
from padless.agents.requests import ChatRequest, parse_request
from padless.agents.responses import format_completion, format_error, format_stream
from padless.chat.images import ChatImages
from padless.engines.background import BackgroundLoop
from padless.errors import first_line
from padless.parallel.ranks import Ranks
from padless.paths import raise_open_file_limit

HOST = "127.0.0.1"
MAX_BODY_BYTES = 64 << 20  # an agent sends all its screenshots with every call
BACKLOG = 4096  # connections that wait to be accepted, since all of a step's agents start at once
REDACTED_KEY = b"***"


@dataclass(eq=False)
class _Answer:
    """An exchange's state on the server's loop."""

    exchange: Exchange
    ready: asyncio.Event = field(default_factory=asyncio.Event)  # there is a reply, or the key is revoked
    clients: int = 0  # requests that wait for it

    @property
    def is_refused(self) -> bool:
        return self.exchange.reply.done() and self.exchange.reply.exception() is not None


@dataclass
class _KeyState:
    """The episode that owns a key, and the calls that were made with it."""

    on_call: Callable[[Exchange], None]
    answers: dict[int, list[_Answer]] = field(default_factory=dict)  # by the hash of the request's body
    _seen: dict[Any, Any] = field(default_factory=dict)  # messages and tools of earlier calls

    def deduplicate(self, call: ChatCall) -> ChatCall:
        """Reuse earlier calls' messages and tools, or the episode would store its history once per call."""
        messages = []
        for index, message in enumerate(call.messages):
            earlier = self._seen.setdefault((index, message["content"]), message)
            messages.append(earlier if earlier == message else message)
        return replace(
            call, messages=messages, tools=self._seen.setdefault(json.dumps(call.tools), call.tools)
        )

    def find_retried(self, body_hash: int, is_marked_as_retry: bool) -> _Answer | None:
        """Return the earlier call with the same body whose reply the client missed, if there is one."""
        idle = [each for each in self.answers.get(body_hash, ()) if not (each.clients or each.is_refused)]
        missed = [answer for answer in idle if not answer.exchange.delivered]
        # A client can time out while the reply is on its way. OpenAI's clients then mark the retry.
        return missed[0] if missed else idle[-1] if idle and is_marked_as_retry else None


class _Server(web.Server):
    """An aiohttp server that notices when a client closes its connection without reading the last reply."""

    def __init__(self, handler: Any) -> None:
        super().__init__(
            handler,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            # aiohttp logs the malformed line of a request, which may hold a key.
            logger=logging.Logger(__name__, logging.CRITICAL),
        )
        self.last_sent: dict[web.RequestHandler, Exchange] = {}  # by connection

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        # TCP resets a connection that is closed with unread data.
        if (exchange := self.last_sent.pop(handler, None)) and isinstance(exc, ConnectionError):
            exchange.delivered = False
        super().connection_lost(handler, exc)


class Endpoint:
    """One rank's OpenAI-compatible server, which listens on a free loopback port from a background thread.

    `model` is the name that it gives the policy, and `images` takes the images that agents send. Call its
    methods from any other thread.
    """

    def __init__(self, model: str, ranks: Ranks, images: ChatImages | None = None) -> None:
        raise_open_file_limit()
        self.model, self._images = model, images
        self._created = int(time.time())
        self._keys: dict[str, _KeyState] = {}
        self._loop = BackgroundLoop(ranks)
        self.base_url = f"http://{HOST}:{self._loop.start(self._listen()).result()}/v1"

    def open(self, on_call: Callable[[Exchange], None]) -> str:
        """Return a new API key. `on_call` gets its calls on the server's thread, and must not block."""
        key = f"sk-padless-{secrets.token_hex(24)}"
        self._keys[key] = _KeyState(on_call)
        return key

    def revoke(self, key: str) -> Future[None]:
        """Refuse a key's waiting and future calls. Once the future is done, `Exchange.delivered` is final."""
        return self._loop.start(self._revoke(key))

    def close(self) -> None:
        async def stop_listening() -> None:
            self._listener.close()
            await self._server.shutdown(timeout=0.1)

        self._loop.close(stop_listening)

    async def _listen(self) -> int:
        self._server = _Server(self._handle)
        self._listener = await asyncio.get_running_loop().create_server(
            self._server, HOST, 0, backlog=BACKLOG
        )
        return self._listener.sockets[0].getsockname()[1]

    async def _revoke(self, key: str) -> None:
        await asyncio.sleep(0)  # first notice the connections that the agent closed as it ended
        state = self._keys.pop(key, None)
        answers = [answer for same_body in state.answers.values() for answer in same_body] if state else []
        exchanges, last_sent = {answer.exchange for answer in answers}, self._server.last_sent
        for connection in [connection for connection, sent in last_sent.items() if sent in exchanges]:
            del last_sent[connection]
        for answer in answers:
            answer.ready.set()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._server.last_sent.pop(request.protocol, None)  # the client has read it, since it asks again
        try:
            return await self._route(request)
        except ConnectionError:
            raise
        except Exception as error:
            if not isinstance(error, CallRefused):
                error = CallRefused(f"padless failed to answer: {first_line(error)}", status=500)
            headers = {"x-should-retry": "false"}  # which OpenAI's clients obey
            return web.json_response(format_error(error), status=error.status, headers=headers)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        self._get_state(key if scheme.lower() == "bearer" else "")
        model = {"id": self.model, "object": "model", "created": self._created, "owned_by": "padless"}
        match request.method, request.path.rstrip("/").split("/")[1:]:
            case "POST", ["v1", "chat", "completions"]:
                return await self._complete(request, key)
            case "GET", ["v1", "models"]:
                return web.json_response({"object": "list", "data": [model]})
            case "GET", ["v1", "models", *_]:  # every name stands for the policy
                return web.json_response(model)
        raise CallRefused(
            f"padless serves POST /v1/chat/completions and GET /v1/models, and not {request.method} "
            f"{request.path.replace(key, REDACTED_KEY.decode())[:80]}. Make the agent use the Chat "
            "Completions API, as OpenAIChatCompletionsModel does in the OpenAI Agents SDK.",
            code="unknown_url",
            status=404,
        )

    def _get_state(self, key: str) -> _KeyState:
        if key not in self._keys:
            message = "Incorrect API key. Use the `api_key` that `run` was given, until its episode ends."
            raise CallRefused(message, code="invalid_api_key", status=401)
        return self._keys[key]

    async def _complete(self, request: web.BaseRequest, key: str) -> web.StreamResponse:
        # An agent's tool may print the key, as `env` does, and messages are logged.
        body = (await _read_body(request)).replace(key.encode(), REDACTED_KEY)
        if b'"image_url"' in body:  # decoding images must not hold up other episodes' calls
            parsed = await asyncio.to_thread(parse_request, body, self._images)
        else:
            parsed = parse_request(body, self._images)
        state = self._get_state(key)
        answer = state.find_retried(hash(body), request.headers.get("x-stainless-retry-count", "0") != "0")
        if not answer:
            answer = _Answer(Exchange(state.deduplicate(parsed.call)))
            state.answers.setdefault(hash(body), []).append(answer)
            answer.exchange.reply.add_done_callback(lambda _: self._wake(answer))
            state.on_call(answer.exchange)
        parsed = parsed._replace(call=answer.exchange.call)
        del body  # so that a waiting request holds no copy of the history
        answer.clients += 1
        try:
            await answer.ready.wait()
            self._get_state(key)
            return await self._send(request, parsed, answer.exchange)
        finally:
            answer.clients -= 1

    def _wake(self, answer: _Answer) -> None:
        with suppress(RuntimeError):  # the endpoint has been closed
            self._loop.call_soon(answer.ready.set)

    async def _send(self, request: web.BaseRequest, parsed: ChatRequest, exchange: Exchange) -> web.Response:
        completion = format_completion(exchange.reply.result(), parsed, self.model)
        if parsed.stream:
            events = format_stream(completion, parsed.include_usage)
            response = web.Response(text=events, content_type="text/event-stream")
        else:
            response = web.json_response(completion)
        # Set before the write, because the agent may read the reply and end before the write returns.
        exchange.delivered, self._server.last_sent[request.protocol] = True, exchange
        try:
            await response.prepare(request)
            await response.write_eof()
        except ConnectionError:
            exchange.delivered = False
            self._server.last_sent.pop(request.protocol, None)
            raise
        return response


async def _read_body(request: web.BaseRequest) -> bytes:
    """Read a request's body, and refuse it as soon as it is known to be over the limit."""
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise CallRefused("Send the request's body without compression.", status=415)
    chunks: list[bytes] = []
    size = 0
    while max(size, request.content_length or 0) <= MAX_BODY_BYTES:
        if not size and request.headers.get("Expect", "").lower() == "100-continue":  # as curl sends
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not (chunk := await request.content.readany()):
            return b"".join(chunks)
        chunks.append(chunk)
        size += len(chunk)
    message = f"The request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
    raise CallRefused(message, code="request_too_large", status=413)
