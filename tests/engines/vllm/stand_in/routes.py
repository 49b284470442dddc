"""vLLM's HTTP routes, as far as padless uses them."""

import asyncio
import json
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from tests.engines.vllm.stand_in.images import CacheMiss, as_generate_choice, resolve_images
from tests.engines.vllm.stand_in.sampling import Reply
from tests.engines.vllm.stand_in.transfer import TransferRoutes
from tests.engines.vllm.stand_in.weights import Adapter, load_model

MAX_LOGPROB_TOKEN_IDS = 256


def error_body(status, message):
    return {"error": {"message": message, "type": HTTPStatus(status).phrase, "param": None, "code": status}}


def error(status, message):
    return web.json_response(error_body(status, message), status=status)


class Routes:
    """Reads its options from the `StandIn` at each request, so that a test can change them at any time."""

    def __init__(self, server):
        self.server = server

    @property
    def engine(self):
        return self.server.engine

    def table(self):
        routes = {
            "GET /health": self.health,
            "GET /metrics": self.metrics,
            "GET /v1/models": self.models,
            "POST /detokenize": self.detokenize,
            "POST /v1/completions": self.complete,
        }
        if self.server.development_routes:
            routes |= {
                "POST /pause": self.pause,
                "POST /resume": self.resume,
                "GET /is_paused": self.is_paused,
                "POST /collective_rpc": self.collective_rpc,
                "POST /reset_prefix_cache": self.reset_prefix_cache,
                "POST /reset_mm_cache": self.reset_mm_cache,
                "POST /update_weight_version": self.update_weight_version,
                "GET /weight_info": self.weight_info,
                "GET /get_world_size": self.world_size,
                "GET /server_info": self.server_info,
                "POST /inference/v1/generate": self.generate,
            }
            routes |= TransferRoutes(self.server).table()
        if self.server.lora:
            routes |= {
                "POST /v1/load_lora_adapter": self.load_adapter,
                "POST /v1/unload_lora_adapter": self.unload_adapter,
            }
        return routes

    async def handle(self, request):
        body = await request.json() if request.can_read_body else {}
        self.server.requests.append((request.path, dict(request.query) | body))
        key = self.server.api_key
        if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if not (route := self.table().get(f"{request.method} {request.path}")):
            return web.json_response({"detail": "Not Found"}, status=404)
        try:
            answer = await route(request, {key: value for key, value in body.items() if value is not None})
        except Exception as failure:
            return error(500, str(failure))
        return web.json_response(answer) if type(answer) is dict else answer

    async def health(self, request, body):
        return web.Response()

    async def metrics(self, request, body):
        return web.Response(
            text=f'vllm:generation_tokens_total{{engine="0"}} {self.server.tokens_generated}\n'
        )

    async def models(self, request, body):
        name = self.server.name
        cards = [{"id": name, "root": name, "parent": None, "max_model_len": self.server.max_model_len}]
        for alias, adapter in self.engine.adapters.items():
            cards.append({"id": alias, "root": adapter.path, "parent": name, "max_model_len": None})
        return {"object": "list", "data": cards}

    async def detokenize(self, request, body):
        return {"prompt": self.server.tokenizer.decode(body["tokens"])}

    async def pause(self, request, body):
        self.engine.pause(request.query.get("mode", "abort"))
        if request.query.get("clear_cache", "true").lower() == "true":
            self.engine.reset_prefix_cache(reset_running_requests=True)
            self.engine.encoder_cache.clear()
        return {"status": "paused"}

    async def resume(self, request, body):
        self.engine.resume()
        return {"status": "resumed"}

    async def is_paused(self, request, body):
        return {"is_paused": self.engine.rejects_requests or not self.engine.awake.is_set()}

    async def collective_rpc(self, request, body):
        if body["method"] != "reload_weights":
            return error(500, f"Method {body['method']!r} is not implemented.")
        if not self.server.ignores_reloads:
            self.engine.has_weights = False  # vLLM lets go of them before it looks at the folder
            needs_all = not (self.server.lora or self.server.layerwise_reload)
            self.engine.model = load_model(body["kwargs"]["weights_path"], self.engine.model, needs_all)
            self.engine.has_weights = True
        return {"results": [None]}

    async def reset_prefix_cache(self, request, body):
        running_too = request.query.get("reset_running_requests", "false").lower() == "true"
        return {"success": self.engine.reset_prefix_cache(running_too)}

    async def reset_mm_cache(self, request, body):
        self.engine.pixel_cache.clear()
        return web.Response()

    async def update_weight_version(self, request, body):
        self.engine.label = body["new_version"]
        return {"success": True, "new_version": self.engine.label}

    async def weight_info(self, request, body):
        return {"weight_version": self.engine.label}

    async def server_info(self, request, body):
        images = {"language_model_only": False, "mm_processor_kwargs": None} | self.server.multimodal_config
        images = {"mm_processor_cache_gb": 4.0, "mm_processor_cache_type": "lru"} | images
        parallel = {"data_parallel_size": self.server.data_parallel_size, "_api_process_count": 1}
        config = {"model_config": {"multimodal_config": images}, "parallel_config": parallel}
        return {
            "vllm_config": config,
            "vllm_env": {},
            "system_env": {"pip_packages": self.server.pip_packages},
        }

    async def world_size(self, request, body):
        replicas = self.server.data_parallel_size if request.query.get("include_dp") != "false" else 1
        return {"world_size": replicas}

    async def load_adapter(self, request, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.engine.adapters and not body.get("load_inplace"):
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(path).is_dir():
            return error(404, f"Loading lora {name} failed: No adapter found for {path}")
        adapter = Adapter(path, self.server.max_lora_rank)
        if self.server.ignores_adapters:
            adapter.factors = {}
        self.engine.adapters[name] = adapter
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_adapter(self, request, body):
        if not self.engine.adapters.pop(name := body["lora_name"], None):
            return error(404, f"The lora adapter '{name}' cannot be found.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def generate(self, request, body):
        server = self.server
        settings = server.multimodal_config.get("mm_processor_kwargs") or {}
        try:
            ids, *images = resolve_images(body, server.processor, settings, self.engine.pixel_cache)
        except CacheMiss:
            miss = error_body(500, "Internal server error")
            if body.get("stream"):
                return web.Response(text=f"data: {json.dumps(miss)}\n\ndata: [DONE]\n\n")
            return web.json_response(miss, status=500)
        completion = body["sampling_params"] | {"prompt": ids, "images": images, "model": body.get("model")}
        completion |= {"stream": body.get("stream"), "return_token_ids": True, "return_weight_versions": True}
        response = await self.complete(request, completion)
        if body.get("stream") or response.status != 200:
            return response
        (choice,) = json.loads(response.text)["choices"]
        answer = {"choices": [as_generate_choice(choice)], "prompt_logprobs": choice["prompt_logprobs"]}
        if body.get("return_token_ids"):
            answer["prompt_token_ids"] = ids
            answer |= {name: {"image": x} for name, x in zip(["mm_hashes", "mm_placeholders"], images)}
        return answer

    async def complete(self, request, body):
        server = self.server
        if status := await server.misbehave(request, server.before_completion, body):
            return error(status, "The test asked for this error.")
        if refusal := self._refusal(body):
            return refusal
        room = server.max_model_len - len(body["prompt"])
        limit = min(body.get("max_tokens", 16), server.max_new_tokens or room, room)
        reply = Reply(body, limit, server.tokenizer, server.end_ids)
        if body.get("stream"):
            return await self._stream(request, reply)
        if failure := await self._generate(request, reply):
            return error(*failure)
        choice = reply.take_choice() | {"prompt_logprobs": reply.prompt_logprobs}
        try:
            return web.json_response(text=json.dumps({"choices": [choice]}, allow_nan=False))
        except ValueError as not_finite:
            return error(400, str(not_finite))

    def _refusal(self, body):
        prompt, context = body["prompt"], self.server.max_model_len
        if (name := body.get("model")) not in (None, self.server.name, *self.engine.adapters):
            return error(404, f"The model `{name}` does not exist.")
        if not prompt or body.get("max_tokens", 16) < 1:
            return error(400, "The prompt cannot be empty, and max_tokens must be at least 1.")
        if len(prompt) >= context:
            return error(400, f"This model's maximum context length is {context} tokens.")
        if isinstance(stop := body.get("stop"), list) and len(stop) > 4:
            return error(400, "`stop` may have at most 4 strings.")
        if not -(2**63) <= body.get("seed", 0) < 2**63:
            return error(400, "The seed must fit in a signed 64-bit integer.")
        if body.get("logprob_token_ids") and "logprobs" not in body:
            return error(400, "when using `logprob_token_ids`, `logprobs` must be set.")
        return None

    async def _stream(self, request, reply):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)

        async def send(event):
            event = json.loads(json.dumps(event), parse_constant=lambda _: None)  # NaN becomes null
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        if failure := await self._generate(request, reply, send):
            await send(error_body(*failure))
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _generate(self, request, reply, send=None):
        """Return a status and a message if the completion fails. A stream has already sent 200."""
        server, engine, name = self.server, self.engine, reply.body.get("model")
        if (largest := max(reply.body["prompt"])) >= engine.model.get_input_embeddings().num_embeddings:
            return 400, f"Token id {largest} is out of vocabulary"
        if len(reply.body.get("logprob_token_ids", [])) > MAX_LOGPROB_TOKEN_IDS:
            return 400, f"Requested more logprob_token_ids than max allowed: {MAX_LOGPROB_TOKEN_IDS}"
        if engine.rejects_requests:
            return 503, "The engine is paused."
        adapter = engine.adapters.get(name)
        engine.replies.add(reply)
        try:
            while not reply.finish_reason:
                await asyncio.sleep(0)  # lets a pause land in mid-reply
                if status := await server.misbehave(request, server.before_token, reply.body, len(reply.ids)):
                    return status, "The test asked for this error."
                while not engine.awake.is_set():
                    await engine.awake.wait()
                if not engine.has_weights:
                    server.die_after(asyncio.current_task())
                    return 500, "The server had an error while processing your request."
                if not reply.finish_reason:
                    adapter = engine.adapters.get(name, adapter)
                    logits, stale = engine.next_logits(reply, adapter)
                    server.stale_tokens += stale
                    server.tokens_generated += 1
                    reply.sample(logits, engine.label, server.raw_logprobs, server.forced_sampling)
                if send and reply.chunk_is_due():
                    choice = reply.take_choice()
                    await send(
                        {"choices": [as_generate_choice(choice) if "images" in reply.body else choice]}
                    )
        finally:
            engine.replies.discard(reply)
        return None
