"""The state that a vLLM server loses when it is killed: weights, weight version, caches and requests."""

import asyncio

from tests.engines.vllm.stand_in.images import embed
from tests.engines.vllm.stand_in.sampling import prompt_logprobs
from tests.engines.vllm.stand_in.weights import Weights

BLOCK = 16  # tokens


class Engine:
    def __init__(self, model):
        self.model, self.adapters, self.label = model, {}, "default"
        self.replies, self.prefix_cache = set(), {}
        self.pixel_cache, self.encoder_cache = {}, {}  # by an image's hash
        self.rejects_requests, self.has_weights = False, True
        self.group = self.update = None  # of a weight transfer: the workers' ends, and the model being filled
        self.awake = asyncio.Event()
        self.awake.set()

    def pause(self, mode):
        self.rejects_requests = mode == "abort"
        if mode == "abort":
            for reply in self.replies:
                reply.finish_reason, reply.cache = "abort", None
            self.awake.set()
        else:
            self.awake.clear()

    def resume(self):
        self.rejects_requests = False
        self.awake.set()

    def reset_prefix_cache(self, reset_running_requests):
        if not reset_running_requests and any(reply.cache is not None for reply in self.replies):
            return False
        for reply in self.replies:
            reply.cache = None
        self.prefix_cache.clear()
        return True

    def next_logits(self, reply, adapter):
        """Return the next token's logits, and whether they used keys and values from older weights."""
        weights, ids = Weights(self.model, adapter), reply.body["prompt"] + reply.ids
        done, embeddings = 0, None
        if reply.cache is not None:
            done = len(ids) - 1
        elif "images" in reply.body:  # its blocks are not cached here
            embeddings = embed(self.model, ids, *reply.body["images"], self.pixel_cache, self.encoder_cache)
            reply.cached_by = weights
        elif "prompt_logprobs" in reply.body or len(ids) == 1:
            reply.cached_by = weights
        else:
            # Only the first block is cached; unlike in vLLM, a short one too, as tests' prompts are short.
            block = ids[:-1][:BLOCK]
            key = (reply.body.get("model"), adapter.path) if adapter else None
            reply.cached_by = self.prefix_cache.setdefault((key, *block), weights)
            if reply.cached_by != weights:
                done, (_, reply.cache) = len(block), reply.cached_by.forward(block)
        logits, reply.cache = weights.forward(ids[done:], reply.cache, embeddings)
        if "prompt_logprobs" in reply.body and not reply.ids:
            reply.prompt_logprobs = prompt_logprobs(logits, ids)
        return logits[-1], reply.cached_by != weights
