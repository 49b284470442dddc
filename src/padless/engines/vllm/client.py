"""One vLLM server's routes."""

import asyncio
import json
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from padless.errors import UserError, first_line

ADAPTER = "padless"
# Each is sent, so that no default of the server's or of the checkpoint's shapes the distribution.
UNSHAPED = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
}
TOKENS_A_CHUNK = 32
_TRY_AGAIN = (408, 429, 502, 503, 504)


class ServerUnavailable(Exception):
    """The server is down, paused, slow or restarting. The message says how that showed."""


class RequestRefused(UserError):
    """The server understood, and said no."""

    def __init__(self, message: str, status: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


def new_session() -> aiohttp.ClientSession:
    """Call it on the event loop. Like every aiohttp session, it ignores proxy variables."""
    key = _api_key()
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else None,
        # vLLM closes a connection that has been idle for 5 seconds.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
    )


class VllmClient:
    def __init__(
        self,
        url: str,
        session: aiohttp.ClientSession,
        timeout: float,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.url, self._session, self.timeout = url, session, timeout
        self.patience = timeout / 2  # for one attempt, so that there is time for a second
        self.now = now  # the clock by which `timeout` runs out
        self.restarts = 0  # that the run has noticed

    def away(self, problem: object) -> UserError:
        return UserError(
            f"The vLLM server at {self.url} has not served this run for engine.timeout={self.timeout:g} s: "
            f"{problem}. `padless serve` starts one."
        )

    async def model(self) -> dict[str, Any]:
        """The base model's card."""
        return next(card for card in (await self.call("GET", "/v1/models"))["data"] if not card.get("parent"))

    async def decode(self, ids: list[int]) -> str:
        return (await self.call("POST", "/detokenize", {"tokens": ids}))["prompt"]

    async def tokens_generated(self) -> float:
        """For all clients. 0 under --disable-log-stats."""
        lines = (await self.call("GET", "/metrics", read=aiohttp.ClientResponse.text)).splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("vllm:generation_tokens_total")
        )

    async def label(self) -> str:
        """vLLM's `weight_version`, which a restart loses."""
        return (await self.call("GET", "/weight_info"))["weight_version"]

    async def set_label(self, label: object) -> None:
        await self.call("POST", "/update_weight_version", {"new_version": str(label)})

    async def pause(self) -> None:
        """Replies that have begun go on after `resume`."""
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
        body = {"lora_name": ADAPTER, "lora_path": str(folder), "load_inplace": True}
        await self.call("POST", "/v1/load_lora_adapter", body, read=aiohttp.ClientResponse.read)

    async def unload_adapter(self) -> None:
        await self.call(
            "POST", "/v1/unload_lora_adapter", {"lora_name": ADAPTER}, aiohttp.ClientResponse.read
        )

    async def next_token(
        self, prompt: list[int], adapter: bool = False, limited: bool = True, **options: Any
    ) -> dict[str, Any]:
        """The choice of a completion of one token."""
        body = _completion(prompt, adapter) | {"max_tokens": 1, "seed": 0} | options
        return (await self.call("POST", "/v1/completions", body, limited=limited))["choices"][0]

    async def stream(
        self, prompt: list[int], adapter: bool, on_tokens: Callable[[], None], **options: Any
    ) -> list[dict[str, Any]]:
        """Each chunk's choice. It has no time limit: `on_tokens` tells a long reply from a stuck one."""

        async def read(response: aiohttp.ClientResponse) -> list[dict[str, Any]]:
            received = bytearray()
            async for part in response.content.iter_any():
                received += part
                if b'"token_ids"' in part:
                    on_tokens()
            lines = [line.removeprefix(b"data: ") for line in received.splitlines()]
            if b"[DONE]" not in lines:
                raise ServerUnavailable("a reply broke off")
            chunks = [json.loads(line) for line in lines if line.startswith(b"{")]
            if errors := [chunk for chunk in chunks if "error" in chunk]:
                reason = _reason(json.dumps(errors[0]))
                if errors[0]["error"].get("code") == 400:
                    raise RequestRefused(f"The server at {self.url} refused a request: {reason}", 400, reason)
                raise ServerUnavailable(f"a reply failed: {reason}")
            return [choice for chunk in chunks for choice in chunk["choices"]]

        body = _completion(prompt, adapter) | {"stream": True, "stream_interval": TOKENS_A_CHUNK} | options
        return await self.call("POST", "/v1/completions", body, read, limited=False)

    async def call(
        self,
        method: str,
        route: str,
        body: Any = None,
        read: Callable[[aiohttp.ClientResponse], Awaitable[Any]] = aiohttp.ClientResponse.json,
        limited: bool = True,
    ) -> Any:
        timeout = aiohttp.ClientTimeout(total=self.patience if limited else None)
        try:
            # A redirect would take prompts to a host that the user never named.
            async with self._session.request(
                method, self.url + route, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status == 200:
                    return await read(response)
                status, reason = response.status, _reason(await response.text(errors="replace"))
        except aiohttp.ContentTypeError:
            raise UserError(f"What answers at {self.url} is not a vLLM server. Check engine.url.") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerUnavailable(str(error) or f"it did not answer {route}") from None
        if status == 500 and route != "/health":
            await self.call("GET", "/health", read=aiohttp.ClientResponse.read)  # it may be dying
        if status in _TRY_AGAIN or route == "/health":
            raise ServerUnavailable(f"it answered {route} with {status} ({reason})")
        if status in (401, 403):
            raise UserError(f"The vLLM server at {self.url} needs its API key in VLLM_API_KEY.")
        raise RequestRefused(
            f"The server at {self.url} answered {route} with {status}: {reason}", status, reason
        )


def _api_key() -> str:
    return os.environ.get("VLLM_API_KEY", "").strip()


def _completion(prompt: list[int], adapter: bool) -> dict[str, Any]:
    return {"prompt": prompt, **UNSHAPED, **({"model": ADAPTER} if adapter else {})}


def _reason(text: str) -> str:
    with suppress(ValueError, KeyError, TypeError):  # a proxy's page, or a route with errors of its own
        text = json.loads(text)["error"]["message"]
    key = _api_key()
    return first_line(Exception((text.replace(key, "<key>") if key else text) or "no reason")).rstrip(".")


# MERGED: Tells a server that is stuck from one that is busy, however long its replies or its queue.

T = TypeVar("T")


class StallDetector:
    """The time for which requests have been open, and the server has made no token."""

    def __init__(self, server: VllmClient) -> None:
        self._server = server
        self._open, self._heard = 0, 0.0
        self._looked, self._tokens = 0.0, 0.0  # at the server's own count, and what that was

    @property
    def is_too_long(self) -> bool:
        return self._server.now() - self._heard > self._server.timeout

    def end(self) -> None:
        self._heard = self._server.now()

    @contextmanager
    def request(self) -> Iterator[None]:
        if not self._open:
            self.end()
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def bound(self, attempt: Coroutine[Any, Any, T]) -> T:
        """Gives the attempt up after the server's `patience` of silence."""
        task, sent, patience = asyncio.ensure_future(attempt), self._server.now(), self._server.patience
        try:
            while not (await asyncio.wait([task], timeout=patience / 4))[0]:
                await self._look_at_count(patience / 4)
                if not task.done() and (
                    self.is_too_long or self._server.now() - max(sent, self._heard) > patience
                ):
                    raise ServerUnavailable("it has made no tokens")
            return task.result()
        finally:
            task.cancel()  # which closes the connection, and so ends the reply

    async def _look_at_count(self, every: float) -> None:
        """All of this rank's requests may be queued behind other ranks'."""
        if self._server.now() - max(self._heard, self._looked) < every:
            return
        before, self._looked = self._tokens if self._looked > self._heard else math.inf, self._server.now()
        with suppress(ServerUnavailable, RequestRefused, TimeoutError):
            async with asyncio.timeout(every):
                self._tokens = await self._server.tokens_generated()
            if self._tokens > before:
                self.end()
