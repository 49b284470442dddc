"""Validates the body of a Chat Completions request, and turns it into a `ChatCall`.

Every parameter is honoured, overridden by the run's settings, without effect on the reply, or refused.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from padless.agents.calls import CallRefused, ChatCall
from padless.chat.held_images import CannotSeeImages, HeldImages, mark_and_hold
from padless.chat.images import ChatImages
from padless.chat.messages import REASONING_FIELDS, Message
from padless.errors import UserError
from padless.images.identity import MARKER_START, without_markers

MAX_CHOICES = 128  # OpenAI's limit for `n`
MAX_STOP_STRINGS = 16
MAX_IMAGES = 500  # in one request
ROLES = ("system", "developer", "user", "assistant", "tool", "function")

HONOURED = frozenset(
    "messages tools tool_choice parallel_tool_calls functions function_call stop n max_tokens "  # noqa: SIM905
    "max_completion_tokens logprobs stream stream_options chat_template_kwargs".split()
)
TEMPLATE_VARIABLES = ("reasoning_effort", "verbosity")  # which act only through the chat template
# Training scores tokens under the run's sampling settings, so these give way. The last three are vLLM's.
OVERRIDDEN = frozenset(
    "model temperature top_p seed frequency_penalty presence_penalty top_k min_p repetition_penalty".split()  # noqa: SIM905
)
WITHOUT_EFFECT = frozenset(
    "user safety_identifier metadata store service_tier prediction "  # noqa: SIM905
    "prompt_cache_key prompt_cache_options prompt_cache_retention".split()
)
_CANNOT_TRAIN = "would change the distribution that replies are sampled from, so they could not be trained on"
# Each parameter maps to the value that asks for nothing, and to why any other value is refused.
REFUSED = {
    "response_format": ({"type": "text"}, f"{_CANNOT_TRAIN}. Ask for the format in the prompt"),
    "logit_bias": ({}, f"{_CANNOT_TRAIN}. Remove it"),
    "top_logprobs": (0, "is not supported. `logprobs` alone gives the log-probs of the sampled tokens"),
    "modalities": (["text"], 'must be ["text"]'),
    "audio": (None, "is not supported: the model writes only text"),
    "moderation": (None, "is not supported. Remove it"),
    "web_search_options": (None, "is not supported. Give the model a function tool that searches"),
}
_KNOWN = HONOURED.union(TEMPLATE_VARIABLES, OVERRIDDEN, WITHOUT_EFFECT, REFUSED)
# Names that `apply_chat_template` takes or sets itself, with which a call could rewrite the conversation.
_RESERVED_VARIABLE = re.compile(
    r"self|messages|conversation|tools|documents|chat_template|add_generation_prompt|continue_final_message"
    r"|tokenize.*|padding|truncation|max_length|return_.*|.*_tokens?"
)
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half of a pair, which UTF-8 cannot
_TYPE_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}


class ChatRequest(NamedTuple):
    """A call, and the form in which its client wants the reply."""

    call: ChatCall
    stream: bool
    include_usage: bool  # whether a stream ends with a chunk of token counts
    uses_functions: bool  # whether the client uses `functions`, the predecessor of `tools`


@dataclass
class _ImageReader:
    """Adds the images of one request to the run's store. It never reads a local file."""

    images: ChatImages
    held: HeldImages = field(default_factory=dict)
    why_blind: str | None = None
    count: int = 0

    def mark(self, part: dict[str, Any], param: str) -> str:
        """Return the marker of an `image_url` part."""
        url = _typed(_typed(part.get("image_url"), dict, param).get("url"), str, f"{param}.url")
        if not url.startswith(("data:", "http://", "https://")):
            _refuse(f"{param}.url", 'must be a data URL, as in "data:image/png;base64,..."')
        self.count += 1
        if self.count > MAX_IMAGES:
            _refuse("messages", f"may have at most {MAX_IMAGES} images")
        try:
            return mark_and_hold(self.images, self.held, url)
        except CannotSeeImages as error:
            self.why_blind = str(error)
            return ""
        except UserError as error:
            raise CallRefused(f"`{param}` is unusable: {error}", param, "invalid_image") from None


def parse_request(body: bytes, images: ChatImages | None = None) -> ChatRequest:
    """Parse a request and add its images to `images`, or raise `CallRefused`."""
    try:
        request = json.loads(body, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise CallRefused(f"The request's body is not valid JSON: {error}") from None
    request = {name: value for name, value in _typed(request, dict, "body").items() if value is not None}
    for name, value in request.items():
        if name not in _KNOWN:
            raise CallRefused(f"Unknown parameter: {name[:80]!r}.", name[:80], "unknown_parameter")
        if name in REFUSED and value != REFUSED[name][0]:
            _refuse(name, REFUSED[name][1])

    messages = _typed(request.get("messages"), list, "messages") or _refuse("messages", "is empty")
    uses_functions = "functions" in request
    limits = [_read_count(request, name) for name in ("max_tokens", "max_completion_tokens")]
    reader = _ImageReader(images or ChatImages())
    call = ChatCall(
        messages=[_read_message(each, f"messages[{index}]", reader) for index, each in enumerate(messages)],
        tools=_read_tools(request) or None,
        stop=_read_stop(request.get("stop", [])),
        max_tokens=min(filter(None, limits), default=None),
        n=_read_count(request, "n", MAX_CHOICES) or 1,
        parallel_tool_calls=_read_flag(request, "parallel_tool_calls", True) and not uses_functions,
        logprobs=_read_flag(request, "logprobs"),
        template_kwargs=_read_template_kwargs(request),
        images=reader.held,
        why_blind=reader.why_blind,
    )
    stream_options = _typed(request.get("stream_options", {}), dict, "stream_options")
    include_usage = _read_flag(stream_options, "include_usage")
    return ChatRequest(call, _read_flag(request, "stream"), include_usage, uses_functions)


def _read_message(message: Any, param: str, reader: _ImageReader) -> Message:
    """Return a message with a string as its content, and only the fields that a chat template reads."""
    role, content = _typed(message, dict, param).get("role"), message.get("content")
    if role not in ROLES:
        _refuse(f"{param}.role", f"must be one of {', '.join(ROLES)}")
    if len(message) == 2 and type(content) is str and role in ROLES[:4] and MARKER_START not in content:
        return message  # most of a long history
    if content is None and role in ("assistant", "function"):
        content = message.get("refusal") or ""
    text = _read_content(content, f"{param}.content", None if role == "assistant" else reader)
    result = {"role": role, "content": text}
    if message.get("name") is not None:
        result["name"] = _typed(message["name"], str, f"{param}.name")
    if role == "tool":
        result["tool_call_id"] = _typed(message.get("tool_call_id"), str, f"{param}.tool_call_id")
    elif role == "function":  # such a call has no id, so its function's name stands in
        result |= {"role": "tool", "tool_call_id": _typed(message.get("name"), str, f"{param}.name")}
    elif role == "assistant":
        if message.get("audio"):
            _refuse(f"{param}.audio", "is not supported: the model reads no audio")
        if name := next(filter(message.get, REASONING_FIELDS), None):
            result["reasoning_content"] = _typed(message[name], str, f"{param}.{name}")
        calls = _typed(message.get("tool_calls") or [], list, f"{param}.tool_calls")
        if function := message.get("function_call"):
            name = _typed(function, dict, f"{param}.function_call").get("name")
            calls = [*calls, {"id": name, "function": function}]
        if calls:
            result["tool_calls"] = [_read_tool_call(call, f"{param}.tool_calls") for call in calls]
    return result


def _read_content(content: Any, param: str, reader: _ImageReader | None) -> str:
    """Join a message's parts into one string. Without a `reader`, images are refused."""
    if not isinstance(content, list):
        return _typed(content, str, param)
    texts = []
    for index, part in enumerate(content):
        kind = _typed(part, dict, f"{param}[{index}]").get("type")
        if kind == "image_url" and reader:
            texts.append(reader.mark(part, f"{param}[{index}].image_url"))
        elif kind in ("text", "refusal"):
            texts.append(_typed(part.get(kind), str, f"{param}[{index}].{kind}"))
        else:
            allowed = "only text and image_url parts" if reader else "only text in an assistant message"
            _refuse(f"{param}[{index}]", f"has the type {str(kind)[:40]!r}, but padless reads {allowed}")
    return "".join(texts)


def _read_tool_call(call: Any, param: str) -> dict[str, Any]:
    function = _read_function(call, param)
    arguments = _typed(function.get("arguments"), str, f"{param}.function.arguments")
    return {
        "id": _typed(call.get("id"), str, f"{param}.id"),
        "type": "function",
        "function": {"name": without_markers(function["name"]), "arguments": arguments},
    }


def _read_function(tool: Any, param: str) -> dict[str, Any]:
    """Return the `function` of a tool's definition, or of a call or choice of a tool."""
    if _typed(tool, dict, param).get("type", "function") != "function":
        _refuse(f"{param}.type", 'must be "function". Describe the tool by a JSON schema')
    function = _typed(tool.get("function"), dict, f"{param}.function")
    if not _typed(function.get("name"), str, f"{param}.function.name"):
        _refuse(f"{param}.function.name", "is empty")
    return function


def _read_tools(request: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the tools that the model may call. A tool that `tool_choice` rules out is not shown to it."""
    if "functions" in request and "tools" in request:
        _refuse("functions", "cannot be combined with `tools`")
    functions = _typed(request.get("functions", []), list, "functions")
    tools = _typed(
        request.get("tools", [{"type": "function", "function": f} for f in functions]), list, "tools"
    )
    for index, tool in enumerate(tools):
        parameters = _read_function(tool, f"tools[{index}]").get("parameters")
        _typed(parameters or {}, dict, f"tools[{index}].function.parameters")
    for param in ("tool_choice", "function_call"):
        match request.get(param, "auto"):
            case "auto":
                pass
            case "none":
                tools = []
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": list(allowed)}}:
                names = {_read_function(tool, f"{param}.allowed_tools.tools")["name"] for tool in allowed}
                tools = [tool for tool in tools if tool["function"]["name"] in names]
            case _:
                _refuse(param, f'must be "auto" or "none". Forcing a tool call {_CANNOT_TRAIN}')
    return tools


def _read_stop(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else _typed(stop, list, "stop")
    if len(strings) > MAX_STOP_STRINGS or not all(isinstance(text, str) and text for text in strings):
        _refuse("stop", f"must be at most {MAX_STOP_STRINGS} strings, none of them empty")
    if _SURROGATE.search("".join(strings)):
        _refuse("stop", "is not valid Unicode")
    return tuple(strings)


def _read_template_kwargs(request: dict[str, Any]) -> dict[str, Any]:
    """Return the chat template's variables: switches such as `enable_thinking`, but no free text."""
    variables = dict(_typed(request.get("chat_template_kwargs", {}), dict, "chat_template_kwargs"))
    variables |= {name: request[name] for name in TEMPLATE_VARIABLES if name in request}
    for name, value in variables.items():
        param = name if name in TEMPLATE_VARIABLES else f"chat_template_kwargs.{name[:80]}"
        if _RESERVED_VARIABLE.fullmatch(name):
            _refuse(param, "cannot be set by a call")
        if not (isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())):
            _refuse(param, "must be true, false, a number or one word")
    return variables


def _read_count(request: dict[str, Any], name: str, maximum: int | None = None) -> int | None:
    if name in request and _typed(request[name], int, name) < 1:
        _refuse(name, "must be at least 1")
    if maximum and request.get(name, 0) > maximum:
        _refuse(name, f"must be at most {maximum}")
    return request.get(name)


def _read_flag(fields: dict[str, Any], name: str, default: bool = False) -> bool:
    return default if fields.get(name) is None else _typed(fields[name], bool, name)


def _typed(value: Any, kind: type, param: str) -> Any:
    if type(value) is not kind:  # unlike `isinstance`, this tells true from 1
        _refuse(param, f"must be {_TYPE_NAMES[kind]}")
    return without_markers(value) if kind is str else value


def _refuse(param: str, problem: str) -> NoReturn:
    raise CallRefused(f"`{param}` {problem}.", param)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
