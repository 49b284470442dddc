"""One rank's requests to one server, each tried again until this run's weights have answered it."""

import asyncio
import math
from typing import Any

from padless.engines.interface import Request
from padless.engines.vllm.checks import ServerRequirements
from padless.engines.vllm.client import RequestRefused, ServerUnavailable, StallDetector, VllmClient
from padless.engines.vllm.weight_version import LOADING, WeightVersion
from padless.errors import Diverged, UserError

POLL_SECONDS = 0.03  # while the server loads weights
RETRY_SECONDS = 0.2
ATTEMPTS = 8  # at a reply that the server takes and then spoils, as one that crashes it would be


class VllmSampler:
    def __init__(
        self, server: VllmClient, label: WeightVersion, expected: ServerRequirements, concurrency: int
    ) -> None:
        self._server, self._label = server, label
        self._slots, self._silence = asyncio.Semaphore(concurrency), StallDetector(server)
        self._options = {
            "ignore_eos": True,  # the server's own terminators may not be the template's
            "stop_token_ids": expected.stop_ids,
            "stop": expected.stop,
            "skip_special_tokens": False,  # which a stop string may hold
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        self._version, self._asking = LOADING, asyncio.Lock()  # that the server was last seen to hold

    async def sample(self, request: Request, version: int, adapter: bool) -> None:
        """Fills in the request, from the weights of `version` or later ones."""
        spoilt = 0
        with self._silence.request():
            while spoilt < ATTEMPTS:
                await self._wait_for(version)
                began = asyncio.Event()
                try:
                    async with self._slots:
                        chunks = await self._silence.bound(self._stream(request, adapter, began))
                    return self._fill(request, chunks, version)
                except (ServerUnavailable, RequestRefused) as error:
                    # A server that has restarted does not know the adapter.
                    if isinstance(error, RequestRefused) and error.status not in (404, 500):
                        raise
                    self._version, spoilt, problem = LOADING, spoilt + began.is_set(), str(error)
                await self._back_off(problem, RETRY_SECONDS)
        raise UserError(
            f"The vLLM server at {self._server.url} failed one reply {ATTEMPTS} times: {problem}."
        )

    async def _stream(self, request: Request, adapter: bool, began: asyncio.Event) -> list[dict[str, Any]]:
        def on_tokens() -> None:
            began.set()
            self._silence.end()

        own = {"max_tokens": request.max_new_tokens, "temperature": request.temperature, "seed": request.seed}
        own |= request.sampling_filter._asdict()
        return await self._server.stream(request.prompt.tolist(), adapter, on_tokens, **own, **self._options)

    async def _wait_for(self, version: int) -> None:
        async with self._asking:  # one request asks for all
            while self._version < version:
                try:
                    self._version = self._label.version_in(await self._server.label())
                except (ServerUnavailable, RequestRefused) as problem:
                    await self._back_off(problem, RETRY_SECONDS)
                else:
                    if self._version < version:
                        await self._back_off("it has not loaded the weights", POLL_SECONDS)

    async def _back_off(self, problem: object, seconds: float) -> None:
        if self._silence.is_too_long:
            raise self._server.away(problem) from None
        await asyncio.sleep(seconds)

    def _fill(self, request: Request, chunks: list[dict[str, Any]], version: int) -> None:
        url, end = self._server.url, chunks[-1]["finish_reason"] if chunks else None
        if end not in ("stop", "length"):
            raise ServerUnavailable(f"it ended a reply with {end!r}")
        if not (spans := chunks[-1].get("weight_versions")):
            raise UserError(f"The server at {url} does not say which weights sampled. It needs vLLM 0.36.")
        if (oldest := min(self._label.version_in(span["version"]) for span in spans)) < version:
            raise ServerUnavailable("it sampled from other weights")
        ids = [token for chunk in chunks for token in chunk["token_ids"]]
        logprobs = [logprob for chunk in chunks for logprob in chunk["logprobs"]["token_logprobs"]]
        if end == "length" and len(ids) < request.max_new_tokens:
            raise UserError(
                f"The vLLM server at {url} cut a reply at {len(ids)} of {request.max_new_tokens} tokens. "
                "Start it with --generation-config vllm, no max_new_tokens of its own, and a --max-model-len "
                f"of at least {len(request.prompt) + request.max_new_tokens}."
            )
        if not all(logprob is not None and logprob > -9999 for logprob in logprobs):  # vLLM's floor
            raise Diverged("The model's logits are not finite.")
        request.ids, request.logprobs, request.ended, request.weight_version = (
            ids,
            logprobs,
            end == "stop",
            oldest,
        )
        # The server gives no distribution. This estimates its entropy without bias, from a true draw only.
        request.entropy = -sum(logprobs) if request.temperature else math.nan
