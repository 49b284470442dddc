"""An asyncio HTTP client for one vLLM server, and the detection of a server that has stalled."""

import asyncio
import json
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import aiohttp

from padless.errors import UserError, first_line

T = TypeVar("T")
ADAPTER_NAME = "padless"
# Sent with every request, so that the server's or checkpoint's defaults cannot change the distribution.
NEUTRAL_SAMPLING = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
}
TOKENS_PER_CHUNK = 32
GENERATE_ROUTE = "/inference/v1/generate"  # unlike /v1/completions, it takes token ids together with images
_RETRY_STATUSES = (408, 429, 502, 503, 504)


class ImagePrompt(NamedTuple):
    """A prompt with images that the server has cached."""

    token_ids: list[int]  # with a placeholder for each token of each image
    features: dict[str, Any] | None  # each image's hash, and its span of the ids


class ServerUnavailable(Exception):
    """The server is down, paused, slow or restarting, so the request may be retried."""


class RequestRefused(UserError):
    """The server answered with an error that a retry would not fix, with its HTTP status and reason."""

    def __init__(self, message: str, status: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


def new_session() -> aiohttp.ClientSession:
    """Open an HTTP session that sends VLLM_API_KEY and ignores proxies. Call this on the event loop."""
    key = _api_key()
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else None,
        # vLLM closes a connection that has been idle for 5 seconds.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
    )


class VllmClient:
    """An HTTP client for one vLLM server. Failures are raised as `ServerUnavailable` or a `UserError`."""

    def __init__(
        self,
        url: str,
        session: aiohttp.ClientSession,
        timeout: float,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.url, self._session, self.timeout = url, session, timeout
        self.attempt_timeout = timeout / 2  # half, so that there is time for a second attempt
        self.now = now  # the clock by which `timeout` runs out
        self.restarts = 0  # how many the run has noticed

    def timeout_error(self, problem: object) -> UserError:
        """Return the error for a server that has made no progress for `engine.timeout` seconds."""
        return UserError(
            f"The vLLM server at {self.url} has not served this run for engine.timeout={self.timeout:g} s: "
            f"{problem}. Check that it is running, or start one with `padless serve`."
        )

    async def model_card(self) -> dict[str, Any]:
        """Return the base model's entry in `/v1/models`."""
        return next(card for card in (await self.call("GET", "/v1/models"))["data"] if not card.get("parent"))

    async def config(self) -> dict[str, Any]:
        return (await self.call("GET", "/server_info?config_format=json"))["vllm_config"]

    async def detokenize(self, ids: list[int]) -> str:
        return (await self.call("POST", "/detokenize", {"tokens": ids}))["prompt"]

    async def tokens_generated(self) -> float:
        """Return the tokens that the server has generated for all clients; 0 with --disable-log-stats."""
        lines = (await self.call("GET", "/metrics", read=aiohttp.ClientResponse.text)).splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("vllm:generation_tokens_total")
        )

    async def weight_version(self) -> str:
        """Return the server's `weight_version` string, which is lost when the server restarts."""
        return (await self.call("GET", "/weight_info"))["weight_version"]

    async def set_weight_version(self, version: object) -> None:
        await self.call("POST", "/update_weight_version", {"new_version": str(version)})

    async def pause(self) -> None:
        """Pause generation. Running completions are kept, and continue after `resume`.

        This also clears the vision tower's cached outputs, which new weights may outdate.
        """
        await self.call("POST", "/pause?mode=keep")

    async def resume(self) -> None:
        await self.call("POST", "/resume")

    async def clear_prefix_cache(self) -> None:
        if not (await self.call("POST", "/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise ServerUnavailable("it could not clear its prefix cache")

    async def load_weights(self, folder: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self.call("POST", "/collective_rpc", body)

    async def load_adapter(self, folder: Path) -> None:
        body = {"lora_name": ADAPTER_NAME, "lora_path": str(folder), "load_inplace": True}
        await self.call("POST", "/v1/load_lora_adapter", body, read=aiohttp.ClientResponse.read)

    async def unload_adapter(self) -> None:
        body = {"lora_name": ADAPTER_NAME}
        await self.call("POST", "/v1/unload_lora_adapter", body, read=aiohttp.ClientResponse.read)

    async def next_token(
        self, prompt: list[int], adapter: bool = False, limited: bool = True, **options: Any
    ) -> dict[str, Any]:
        """Request a completion of one token, and return its entry in `choices`."""
        body = _completion_body(prompt, adapter) | {"max_tokens": 1, "seed": 0} | options
        return (await self.call("POST", "/v1/completions", body, limited=limited))["choices"][0]

    async def prompt_logprobs(self, prompt: list[int] | ImagePrompt, adapter: bool) -> list[float]:
        """Return the log-prob of each token but the first, at temperature 1.

        The request may wait in the server's queue, so it has no time limit.
        """
        if isinstance(prompt, ImagePrompt):
            body = _generate_body(prompt, adapter, max_tokens=1, prompt_logprobs=0)
            ids, scored = prompt.token_ids, await self.call("POST", GENERATE_ROUTE, body, limited=False)
        else:
            ids, scored = prompt, await self.next_token(prompt, adapter, limited=False, prompt_logprobs=0)
        entries = scored["prompt_logprobs"][1:]
        return [entry[str(token)]["logprob"] for token, entry in zip(ids[1:], entries, strict=True)]

    async def upload_image(self, prompt: ImagePrompt, url: str, adapter: bool) -> dict[str, Any]:
        """Make the server cache an image, whose tag ends `prompt`. The reply has its hash and its span."""
        body = _generate_body(prompt, adapter, max_tokens=1)
        body |= {"content_parts": [{"type": "image_url", "url": url}], "return_token_ids": True}
        return await self.call("POST", GENERATE_ROUTE, body, limited=False)

    async def stream(
        self, prompt: list[int] | ImagePrompt, adapter: bool, on_tokens: Callable[[], None], **options: Any
    ) -> list[dict[str, Any]]:
        """Stream a completion, and return the `choices` entry of each chunk.

        There is no time limit. `on_tokens` is called as tokens arrive, so that the caller can tell a long
        completion from a stalled one.
        """

        async def read(response: aiohttp.ClientResponse) -> list[dict[str, Any]]:
            received = bytearray()
            async for part in response.content.iter_any():
                received += part
                if b'"token_ids"' in part:
                    on_tokens()
            lines = [line.removeprefix(b"data: ") for line in received.splitlines()]
            if b"[DONE]" not in lines:
                raise ServerUnavailable("a completion broke off")
            chunks = [json.loads(line) for line in lines if line.startswith(b"{")]
            if errors := [chunk for chunk in chunks if "error" in chunk]:
                reason = _error_reason(json.dumps(errors[0]))
                if errors[0]["error"].get("code") == 400:
                    raise RequestRefused(f"The server at {self.url} refused a request: {reason}", 400, reason)
                raise ServerUnavailable(f"a completion failed: {reason}")
            return [choice for chunk in chunks for choice in chunk["choices"]]

        options["stream_interval"] = TOKENS_PER_CHUNK
        if not isinstance(prompt, ImagePrompt):
            options |= {"stream": True, "return_token_ids": True, "return_weight_versions": True}
            body = _completion_body(prompt, adapter) | options
            return await self.call("POST", "/v1/completions", body, read, limited=False)
        body = _generate_body(prompt, adapter, **options) | {"stream": True}
        choices = await self.call("POST", GENERATE_ROUTE, body, read, limited=False)
        for choice in choices:  # give the log-probs the form that they have in a completion
            entries = (choice["logprobs"] or {}).get("content") or []
            choice["logprobs"] = {"token_logprobs": [entry["logprob"] for entry in entries]}
        return choices

    async def call(
        self,
        method: str,
        route: str,
        body: Any = None,
        read: Callable[[aiohttp.ClientResponse], Awaitable[Any]] = aiohttp.ClientResponse.json,
        limited: bool = True,
    ) -> Any:
        """Send a request, and return `read(response)`. If `limited`, give up after `attempt_timeout`."""
        timeout = aiohttp.ClientTimeout(total=self.attempt_timeout if limited else None)
        try:
            # A redirect would take prompts to a host that the user never named.
            async with self._session.request(
                method, self.url + route, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status == 200:
                    return await read(response)
                status, reason = response.status, _error_reason(await response.text(errors="replace"))
        except aiohttp.ContentTypeError:
            raise UserError(f"The server at {self.url} is not a vLLM server. Check engine.url.") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerUnavailable(str(error) or f"it did not answer {route}") from None
        if status == 500 and route != "/health":
            await self.call("GET", "/health", read=aiohttp.ClientResponse.read)  # it may be dying
        if status in _RETRY_STATUSES or route == "/health":
            raise ServerUnavailable(f"it answered {route} with {status} ({reason})")
        if status in (401, 403):
            raise UserError(f"The vLLM server at {self.url} needs its API key in VLLM_API_KEY.")
        raise RequestRefused(
            f"The server at {self.url} answered {route} with {status}: {reason}", status, reason
        )


def _api_key() -> str:
    return os.environ.get("VLLM_API_KEY", "").strip()


def _completion_body(prompt: list[int], adapter: bool) -> dict[str, Any]:
    return {"prompt": prompt, **NEUTRAL_SAMPLING, **({"model": ADAPTER_NAME} if adapter else {})}


def _generate_body(prompt: ImagePrompt, adapter: bool, **options: Any) -> dict[str, Any]:
    body = prompt._asdict() | {"sampling_params": NEUTRAL_SAMPLING | options}
    return body | ({"model": ADAPTER_NAME} if adapter else {})


def _error_reason(text: str) -> str:
    """Return the first line of the error message in a response body, with the API key hidden."""
    with suppress(ValueError, KeyError, TypeError):  # a proxy's page, or a route with errors of its own
        text = json.loads(text)["error"]["message"]
    key = _api_key()
    return first_line(Exception((text.replace(key, "<key>") if key else text) or "no reason")).rstrip(".")


class StallDetector:
    """Tells a stalled server from a busy one, however long its completions or its queue.

    It measures for how long requests have been open while the server has generated no token.
    """

    def __init__(self, server: VllmClient) -> None:
        self._server = server
        self._open_requests, self._last_progress = 0, 0.0
        self._last_metrics_check, self._last_token_count = 0.0, 0.0  # from the server's /metrics

    @property
    def has_timed_out(self) -> bool:
        return self._server.now() - self._last_progress > self._server.timeout

    def note_progress(self) -> None:
        self._last_progress = self._server.now()

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Mark a request as in flight. The stall timer runs only while some request is."""
        if not self._open_requests:
            self.note_progress()
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    async def watch(self, attempt: Coroutine[Any, Any, T]) -> T:
        """Await `attempt`, but cancel it if the server generates nothing for `attempt_timeout`."""
        task, sent = asyncio.ensure_future(attempt), self._server.now()
        attempt_timeout = self._server.attempt_timeout
        try:
            while not (await asyncio.wait([task], timeout=attempt_timeout / 4))[0]:
                await self._check_metrics(attempt_timeout / 4)
                silent_for = self._server.now() - max(sent, self._last_progress)
                if not task.done() and (self.has_timed_out or silent_for > attempt_timeout):
                    raise ServerUnavailable("it has generated no tokens")
            return task.result()
        finally:
            task.cancel()  # this closes the connection, which aborts the completion

    async def _check_metrics(self, interval: float) -> None:
        """Read the server's /metrics, and reset the stall timer if it has generated tokens for any client.

        This rank's requests may only be queued behind those of other clients.
        """
        if self._server.now() - max(self._last_progress, self._last_metrics_check) < interval:
            return
        # Ignore an older token count if progress was seen since, or the same tokens would count twice.
        before = self._last_token_count if self._last_metrics_check > self._last_progress else math.inf
        self._last_metrics_check = self._server.now()
        with suppress(ServerUnavailable, RequestRefused, TimeoutError):
            async with asyncio.timeout(interval):
                self._last_token_count = await self._server.tokens_generated()
            if self._last_token_count > before:
                self.note_progress()
