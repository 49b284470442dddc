"""Samples completions on one vLLM server, and retries each until this run's weights have produced it."""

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
ATTEMPTS = 8  # for a completion that starts and then fails, as one that crashes the server would


class VllmSampler:
    """Sends one rank's requests to one server, at most `concurrency` at a time."""

    def __init__(
        self,
        server: VllmClient,
        weight_version: WeightVersion,
        requirements: ServerRequirements,
        concurrency: int,
    ) -> None:
        self._server, self._weight_version = server, weight_version
        self._semaphore, self._stall_detector = asyncio.Semaphore(concurrency), StallDetector(server)
        self._options = {
            "ignore_eos": True,  # the server's stop tokens may differ from the chat template's
            "stop_token_ids": requirements.stop_ids,
            "stop": requirements.stop_strings,
            "skip_special_tokens": False,  # a stop string may contain them
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        self._server_version, self._version_lock = LOADING, asyncio.Lock()

    async def sample(self, request: Request, min_version: int, adapter: bool) -> None:
        """Fill in `request` with a completion from the weights of `min_version` or later."""
        failures = 0
        with self._stall_detector.track_request():
            while failures < ATTEMPTS:
                await self._wait_for_version(min_version)
                began = asyncio.Event()
                try:
                    async with self._semaphore:
                        chunks = await self._stall_detector.watch(self._stream(request, adapter, began))
                    return self._fill_request(request, chunks, min_version)
                except (ServerUnavailable, RequestRefused) as error:
                    # A server that has restarted does not know the adapter.
                    if isinstance(error, RequestRefused) and error.status not in (404, 500):
                        raise
                    self._server_version, problem = LOADING, str(error)
                    if began.is_set():
                        failures += 1
                await self._back_off(problem, RETRY_SECONDS)
        raise UserError(
            f"The vLLM server at {self._server.url} failed one completion {ATTEMPTS} times: {problem}."
        )

    async def _stream(self, request: Request, adapter: bool, began: asyncio.Event) -> list[dict[str, Any]]:
        def on_tokens() -> None:
            began.set()
            self._stall_detector.note_progress()

        options = {
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
        }
        options |= request.sampling_filter._asdict()
        return await self._server.stream(
            request.prompt.tolist(), adapter, on_tokens, **options, **self._options
        )

    async def _wait_for_version(self, min_version: int) -> None:
        """Wait until the server reports this run's weights of `min_version` or later."""
        async with self._version_lock:  # one request polls for all
            while self._server_version < min_version:
                try:
                    self._server_version = self._weight_version.number_in(await self._server.weight_version())
                except (ServerUnavailable, RequestRefused) as problem:
                    await self._back_off(problem, RETRY_SECONDS)
                else:
                    if self._server_version < min_version:
                        await self._back_off("it has not loaded the weights", POLL_SECONDS)

    async def _back_off(self, problem: object, seconds: float) -> None:
        """Sleep before a retry, or raise if the server has stalled for `engine.timeout`."""
        if self._stall_detector.has_timed_out:
            raise self._server.timeout_error(problem) from None
        await asyncio.sleep(seconds)

    def _fill_request(self, request: Request, chunks: list[dict[str, Any]], min_version: int) -> None:
        """Validate a streamed completion, and copy it into `request`."""
        url, finish_reason = self._server.url, chunks[-1]["finish_reason"] if chunks else None
        if finish_reason not in ("stop", "length"):
            raise ServerUnavailable(f"it ended a completion with {finish_reason!r}")
        if not (spans := chunks[-1].get("weight_versions")):
            raise UserError(f"The server at {url} does not say which weights sampled. It needs vLLM 0.36.")
        if (oldest := min(self._weight_version.number_in(span["version"]) for span in spans)) < min_version:
            raise ServerUnavailable("it sampled from other weights")
        ids = [token for chunk in chunks for token in chunk["token_ids"]]
        logprobs = [logprob for chunk in chunks for logprob in chunk["logprobs"]["token_logprobs"]]
        if finish_reason == "length" and len(ids) < request.max_new_tokens:
            raise UserError(
                f"The server at {url} cut a completion at {len(ids)} of {request.max_new_tokens} tokens. "
                "Start it with --generation-config vllm, no max_new_tokens of its own, and a --max-model-len "
                f"of at least {len(request.prompt) + request.max_new_tokens}."
            )
        if not all(logprob is not None and logprob > -9999 for logprob in logprobs):  # vLLM's -inf
            raise Diverged("The model's logits are not finite.")
        request.ids, request.logprobs = ids, logprobs
        request.ended, request.weight_version = finish_reason == "stop", oldest
        # The server returns no distribution. Unless decoding is greedy, this is an unbiased estimate.
        request.entropy = -sum(logprobs) if request.temperature else math.nan
