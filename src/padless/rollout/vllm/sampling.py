"""One rank's requests to one server, each tried again until this run's weights have answered it."""

import asyncio
import math
import time
from collections.abc import Coroutine
from typing import Any

from padless.errors import Diverged, UserError
from padless.rollout.engine import Request
from padless.rollout.vllm.label import LOADING, Label
from padless.rollout.vllm.server import Refused, Server, Unavailable

POLL_SECONDS = 0.03  # while the server loads weights
RETRY_SECONDS = 0.2
ATTEMPTS = 8  # at a reply that the server takes and then spoils, as one that crashes it would be


class Sampler:
    def __init__(
        self, server: Server, label: Label, slots: asyncio.Semaphore, stop_ids: list[int], stop: list[str]
    ) -> None:
        self._server, self._label, self._slots = server, label, slots
        self._options = {
            "ignore_eos": True,  # the server's own terminators may not be the template's
            "stop_token_ids": stop_ids,
            "stop": stop,
            "skip_special_tokens": False,  # which a stop string may hold
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        self._version, self._asking = LOADING, asyncio.Lock()  # that the server was last seen to hold
        self._waiting, self._heard = 0, 0.0  # requests, and when one of them last got tokens

    async def sample(self, request: Request, version: int, adapter: bool) -> None:
        """Fills in the request, from the weights of `version` or later ones."""
        if not self._waiting:
            self._hear()
        self._waiting += 1
        try:
            await self._try_until_served(request, version, adapter)
        finally:
            self._waiting -= 1

    async def _try_until_served(self, request: Request, version: int, adapter: bool) -> None:
        spoilt = 0
        while True:
            await self._wait_for(version)
            began = False

            def hear() -> None:
                nonlocal began
                began = True
                self._hear()

            try:
                async with self._slots:
                    reply = self._server.stream(
                        request.prompt.tolist(),
                        adapter,
                        hear,
                        max_tokens=request.max_new_tokens,
                        temperature=request.temperature,
                        seed=request.key,
                        **self._options,
                    )
                    return self._fill(request, await self._unless_silent(reply), version)
            except (Unavailable, Refused) as problem:
                # A server that has restarted does not know the adapter.
                if isinstance(problem, Refused) and problem.status not in (404, 500):
                    raise
                self._version, spoilt = LOADING, spoilt + began
                if spoilt == ATTEMPTS:
                    raise UserError(
                        f"The vLLM server at {self._server.url} failed one reply {ATTEMPTS} times: {problem}."
                    ) from None
                await self._back_off(problem, RETRY_SECONDS)

    async def _wait_for(self, version: int) -> None:
        async with self._asking:  # one request asks for all
            while self._version < version:
                try:
                    self._version = self._label.version_in(await self._server.label())
                except (Unavailable, Refused) as problem:
                    await self._back_off(problem, RETRY_SECONDS)
                else:
                    if self._version < version:
                        await self._back_off("it has not loaded the weights", POLL_SECONDS)

    async def _back_off(self, problem: object, seconds: float) -> None:
        if time.monotonic() - self._heard > self._server.timeout:
            raise self._server.away(problem) from None
        await asyncio.sleep(seconds)

    async def _unless_silent(self, reply: Coroutine[Any, Any, list[Any]]) -> list[Any]:
        """A request may wait in the server's queue for as long as others get tokens."""
        task, sent, server = asyncio.ensure_future(reply), time.monotonic(), self._server
        try:
            while not task.done():
                limit = min(max(sent, self._heard) + server.patience, self._heard + server.timeout)
                if limit <= time.monotonic():
                    raise Unavailable("it has sent no tokens")
                await asyncio.wait([task], timeout=limit - time.monotonic())
            return task.result()
        finally:
            task.cancel()  # which closes the connection, and so ends the reply

    def _hear(self) -> None:
        self._heard = time.monotonic()

    def _fill(self, request: Request, chunks: list[dict[str, Any]], version: int) -> None:
        url, end = self._server.url, chunks[-1]["finish_reason"] if chunks else None
        if end not in ("stop", "length"):
            raise Unavailable(f"it ended a reply with {end!r}")
        if not (spans := chunks[-1].get("weight_versions")):
            raise UserError(f"The server at {url} does not say which weights sampled. It needs vLLM 0.36.")
        if (oldest := min(self._label.version_in(span["version"]) for span in spans)) < version:
            raise Unavailable("it sampled from other weights")
        ids = [token for chunk in chunks for token in chunk["token_ids"]]
        logprobs = [logprob for chunk in chunks for logprob in chunk["logprobs"]["token_logprobs"]]
        if end == "length" and len(ids) < request.max_new_tokens:
            raise UserError(
                f"The vLLM server at {url} cut a reply at {len(ids)} of {request.max_new_tokens} tokens. "
                "Start it with --generation-config vllm, and no max_new_tokens of its own."
            )
        if not all(logprob is not None and logprob > -9999 for logprob in logprobs):  # vLLM's floor
            raise Diverged("The model's logits are not finite.")
        request.ids, request.logprobs, request.ended, request.version = ids, logprobs, end == "stop", oldest
        # The server gives no distribution. This estimates its entropy without bias, from a true draw only.
        request.entropy = -sum(logprobs) if request.temperature else math.nan
