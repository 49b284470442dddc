"""What the endpoint and an episode exchange: an agent's call, and the model's reply or a refusal.

The endpoint knows HTTP and nothing of tokens. The episode knows tokens and nothing of HTTP.
"""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from padless.batch import Messages, ToolCall
from padless.chat.held_images import HeldImages


@dataclass(frozen=True)
class ChatCall:
    """A validated Chat Completions request.

    Each message has a `role` (system, developer, user, assistant or tool) and a string as `content`. It may
    have a `name`, a `tool_call_id`, `reasoning_content`, and `tool_calls` whose `arguments` are JSON text.
    An episode's calls share the objects of their equal messages and tools, so do not modify those.
    """

    messages: Messages
    tools: list[dict[str, Any]] | None = None  # as {"type": "function", "function": {"name": ...}}
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    n: int = 1  # the number of replies to sample
    parallel_tool_calls: bool = True  # if false, a reply may hold at most one tool call
    logprobs: bool = False  # whether the agent wants `ChatChoice.logprobs`
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # variables for the chat template
    images: HeldImages = field(default_factory=dict)  # those in `messages`, until the episode takes them
    why_blind: str | None = None  # if the call has an image and the model can see none, the reason


@dataclass(frozen=True)
class ChatChoice:
    """One sampled reply, parsed."""

    content: str  # without the reasoning, the tool calls and any stop string
    finish_reason: Literal["stop", "length", "tool_calls"]
    completion_tokens: int
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str | None = None
    reasoning_tokens: int = 0  # those of `completion_tokens` that are reasoning
    logprobs: tuple[tuple[str, float], ...] = ()  # each sampled token's text and log-prob


@dataclass(frozen=True)
class ChatReply:
    """The answer to a `ChatCall`, with `n` choices."""

    choices: tuple[ChatChoice, ...]
    prompt_tokens: int


class CallRefused(Exception):
    """A call cannot be answered. The agent gets the message in OpenAI's error format, and the run goes on."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400):
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


class ContextTooLong(CallRefused):
    """The prompt leaves no room for a reply. Agents recognise OpenAI's code and wording, and summarise."""

    def __init__(self, prompt_tokens: int, max_length: int) -> None:
        super().__init__(
            f"This model's maximum context length is {max_length} tokens. However, your messages resulted in "
            f"{prompt_tokens} tokens. Please reduce the length of the messages.",
            "messages",
            "context_length_exceeded",
        )


@dataclass(eq=False)
class Exchange:
    """A call that waits for its reply. A client that gives up and retries the call joins the same exchange.

    From any thread, the episode calls `reply.set_result` with a `ChatReply`, or `reply.set_exception` with a
    `CallRefused`. It may also do so after the client has gone, or never.
    """

    call: ChatCall
    reply: Future[ChatReply] = field(default_factory=Future)
    delivered: bool = False  # whether the client got the reply; final once the episode's key is revoked
