"""A stand-in for a vLLM 0.36 server: an unmodified transformers model behind the same routes, on a thread.

    with StandIn(model_folder, max_model_len=64) as server:
        ...  # talk to server.url

It imports nothing of padless. test_contract.py holds it and a real server to the same facts.

A hook runs on the server's thread, may be async, and returns what is to happen to the request:

    None       it goes on
    500, 503   that status; once a stream has begun, an error event with that code
    "hang"     no more is sent, until the client gives up
    "drop"     its connection is cut
    "kill"     as `stop()`
    "restart"  as `stop()` and `start()`, with no time between them
"""

import asyncio
import inspect
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from aiohttp import web
from transformers import AutoProcessor, AutoTokenizer

from tests.engines.vllm.stand_in.engine import Engine
from tests.engines.vllm.stand_in.routes import Routes
from tests.engines.vllm.stand_in.weights import load_model


@dataclass
class StandIn:
    """A fake vLLM server. Every option but the folder can be changed while it runs."""

    folder: Path
    max_model_len: int = 1024
    raw_logprobs: bool = False  # as without --logprobs-mode processed_logprobs
    top_k: int | None = None  # these two overrule every request
    top_p: float | None = None
    max_new_tokens: int | None = None  # cuts replies short, as a generation config's does
    api_key: str | None = None
    development_routes: bool = True
    lora: bool = True
    max_lora_rank: int = 16
    data_parallel_size: int = 1  # only for /get_world_size and weight transfers
    weight_transfer: bool = False  # as with --weight-transfer-config, but over gloo
    pip_packages: str = "torch==2.14.0"  # for /server_info
    multimodal_config: dict = field(default_factory=dict)  # such as mm_processor_kwargs
    layerwise_reload: bool = False  # as with VLLM_RELOAD_MODE=layerwise, which `lora` implies
    ignores_reloads: bool = False
    ignores_adapters: bool = False
    before_completion: Callable | None = None  # hook(body)
    before_token: Callable | None = None  # hook(body, number of tokens so far)
    before_transfer: Callable | None = None  # hook("init", "start", "finish", or the next tensor's name)

    def __post_init__(self):
        self.requests = []  # (path, query and body in one dict), across restarts
        self.stale_tokens = 0  # sampled from keys and values that other weights had cached
        self.tokens_generated = 0
        self.name, self.port = str(self.folder), 0
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self._first_model = load_model(self.folder)
        ends = self._first_model.generation_config.eos_token_id
        self.end_ids = [self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self._listener = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def processor(self):
        return AutoProcessor.from_pretrained(self.folder)

    @property
    def forced_sampling(self):
        return {key: value for key, value in [("top_k", self.top_k), ("top_p", self.top_p)] if value}

    def sent_to(self, path):
        return [body for route, body in self.requests if route == path]

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="stand-in", daemon=True)
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self._call(self._finish())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        """Listens on the same port as before, with the first weights, no adapters and no weight version."""
        self._call(self._start())

    def stop(self):
        """Stop as if killed: cut every connection, and refuse new ones."""
        self._call(self._stop())

    async def misbehave(self, request, hook, *arguments):
        """Does what a hook asks, and returns the HTTP status if it asks for one."""
        action = hook(*arguments) if hook else None
        if inspect.isawaitable(action):
            action = await action
        if action is None or isinstance(action, int):
            return action
        if action == "drop":
            request.transport.abort()
        elif action == "kill":
            await self._stop()
        elif action == "restart":
            self._cut_connections()
            self.engine = Engine(self._first_model)
        elif action != "hang":
            raise ValueError(f"A hook returned {action!r}.")
        await asyncio.Future()  # a handler is cancelled when its connection ends

    def die_after(self, handler):
        """Refuses new connections at once, and cuts the rest when `handler` has answered."""
        self._stop_listening()
        handler.add_done_callback(lambda _: self._cut_connections())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        self.engine = Engine(self._first_model)
        self._http = web.Server(Routes(self).handle, handler_cancellation=True, access_log=None)
        listening = socket.create_server(("127.0.0.1", self.port))
        self.port = listening.getsockname()[1]
        self._listener = await self._loop.create_server(self._http, sock=listening, backlog=2048)

    async def _stop(self):
        self._stop_listening()
        self._cut_connections()

    def _stop_listening(self):
        if self._listener:
            self._listener.close()
            self._listener = None

    def _cut_connections(self):
        for connection in self._http.connections:
            if connection.transport:
                connection.transport.abort()

    async def _finish(self):
        await self._stop()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
