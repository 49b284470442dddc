"""Writes a reply or a refusal in the format of OpenAI's Chat Completions API."""

import json
import time
from typing import Any
from uuid import uuid4

from padless.agents.calls import CallRefused, ChatChoice, ChatReply
from padless.agents.requests import ChatRequest

Json = dict[str, Any]


def format_completion(reply: ChatReply, request: ChatRequest, model: str) -> Json:
    """Return a `chat.completion` object."""
    completion_tokens = sum(choice.completion_tokens for choice in reply.choices)
    return {
        "id": f"chatcmpl-{uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_format_choice(index, choice, request) for index, choice in enumerate(reply.choices)],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": reply.prompt_tokens + completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": sum(c.reasoning_tokens for c in reply.choices)},
        },
    }


def format_stream(completion: Json, include_usage: bool) -> str:
    """Return a `chat.completion` as server-sent events. Each part of a message comes whole, in one chunk."""
    choices = []
    for choice in completion["choices"]:
        message = choice["message"]
        deltas: list[Json] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
        deltas += [
            {k: message[k]} for k in ("reasoning_content", "content", "function_call") if message.get(k)
        ]
        calls = enumerate(message.get("tool_calls", ()))
        deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in calls]
        unfinished = {"index": choice["index"], "logprobs": None, "finish_reason": None}
        choices += [unfinished | {"delta": delta} for delta in deltas]
        choices.append({key: choice[key] for key in unfinished} | {"delta": {}})
    head = completion | {"object": "chat.completion.chunk", "usage": None}
    chunks = [head | {"choices": [choice]} for choice in choices]
    if include_usage:
        chunks.append(head | {"choices": [], "usage": completion["usage"]})
    return "".join(f"data: {event}\n\n" for event in (*map(json.dumps, chunks), "[DONE]"))


def format_error(error: CallRefused) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _format_choice(index: int, choice: ChatChoice, request: ChatRequest) -> Json:
    content = None if choice.tool_calls and not choice.content else choice.content
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning  # DeepSeek's field; OpenAI returns no reasoning
    calls: list[Json] = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for call in choice.tool_calls
    ]
    finish_reason: str = choice.finish_reason
    if calls and request.uses_functions:
        message["function_call"] = calls[0]["function"]
        finish_reason = finish_reason.replace("tool_calls", "function_call")
    elif calls:
        message["tool_calls"] = calls
    tokens: list[Json] = [
        {"token": text, "logprob": logprob, "bytes": None, "top_logprobs": []}
        for text, logprob in choice.logprobs
    ]
    logprobs = {"content": tokens, "refusal": None} if request.call.logprobs else None
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}
