"""Render a Jinja chat template, and check that it leaves nothing of a dialogue out."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any

from padless.batch import Messages
from padless.chat.fields import format_ignore_override, normalise_name
from padless.chat.images import ChatImages, has_marker
from padless.chat.messages import SENTINEL, STANDARD_FIELDS, Message, one_turn
from padless.config import DataConfig
from padless.errors import UserError, first_line

USE_ANOTHER_TEMPLATE = "Choose another template with data.chat_template."

# A field is metadata if the last word of its name is one of these, as in `openai_id` and `created_at`.
_METADATA_SUFFIXES = frozenset(
    {"id", "ids", "uuid", "identifier", "index", "type", "status", "model", "language", "lang", "country"}
    | {"ip", "timestamp", "time", "date", "created", "updated", "at"}
)
_MODEL_FACING_PREFIXES = ("tool", "call", "function", "reason", "think")  # never metadata, as `tool_type`


class ChatTemplate:
    """A tokenizer's chat template, rendered exactly as `apply_chat_template` renders it.

    `kwargs` are the run's template variables. `origin` names the model or file that errors should point to.
    With `is_models_own`, dialogues with images may use the processor's template instead.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        kwargs: dict[str, Any],
        origin: str,
        images: ChatImages,
        is_models_own: bool = False,
    ) -> None:
        from transformers import PreTrainedTokenizerBase

        self.tokenizer = tokenizer
        self.source = source
        self.kwargs = kwargs
        self.origin = origin
        self.images = images
        self._can_render_directly = (
            type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
            and "tools" not in kwargs
        )
        self._is_models_own = is_models_own
        # Some processors' templates, such as SmolVLM2's, read a message's content only as a list of parts.
        self._needs_parts = False
        if "image" in source:
            self._needs_parts = SENTINEL not in self.try_render(*one_turn("user", SENTINEL), generate=True)

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        generate: bool = False,
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        """Return the messages as text. `generate` is transformers' `add_generation_prompt`."""
        if has_marker(messages):
            try:
                render = self._for_images.render
                return self.images.render(messages, lambda parts: render(parts, tools, generate, kwargs))
            except ValueError as error:
                raise self.error(f"does not show images: {error}") from error
        if self._needs_parts:
            messages = list(map(_with_text_part, messages))
        try:
            if self._can_render_directly and not (tools or kwargs) and _are_plain_text(messages):
                # Fast path: for plain messages, the setup in `apply_chat_template` costs more than rendering.
                compiled, variables = self._compiled
                variables = variables | {"messages": messages, "add_generation_prompt": generate}
                return "".join(compiled.root_render_func(compiled.new_context(variables, shared=True)))
            arguments = self.kwargs | (kwargs or {}) | ({"tools": tools} if tools else {})
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **arguments
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise self.error(f"failed: {first_line(error).rstrip('.')}", "") from error

    def try_render(self, *messages: Message, tools: Any = None, generate: bool = False) -> str:
        """Return the messages as text, or "" if the template rejects them."""
        with suppress(UserError):
            return self.render(list(messages), tools, generate)
        return ""

    @cached_property
    def _for_images(self) -> "ChatTemplate":
        """This template or, if only that shows images, the one that the model's processor has."""
        processor = self.images.processor
        source = processor.processor.chat_template
        rendered = self.try_render({"role": "user", "content": [{"type": "image"}]})
        if processor.tag in rendered or not (self._is_models_own and isinstance(source, str)):
            return self
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer, source, self.kwargs, self.origin, self.images)

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        """The Jinja template as transformers compiles it, and the variables that every render gets."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(self.source)
        compiled.globals = dict(compiled.globals)  # each render lists them, which a ChainMap does slowly
        defaults = {"tools": None, "documents": None, **self.tokenizer.special_tokens_map}
        return compiled, compiled.globals | defaults | self.kwargs

    def error(self, fault: str, remedy: str = USE_ANOTHER_TEMPLATE) -> UserError:
        """Build the error "The chat template {fault}. {remedy}", naming the template's model or file."""
        origin = f"(The template is that of {self.origin}.)" if self.origin else ""
        return UserError(" ".join(filter(None, (f"The chat template {fault}.", remedy, origin))))


def _with_text_part(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _are_plain_text(messages: Messages) -> bool:
    """Return whether every message has only a role and a string as its content."""
    return all(len(message) == 2 and type(message.get("content")) is str for message in messages)


class OmissionChecker:
    """Raises if a chat template silently drops a message, a tool call, a message's field or the tools.

    What a template shows depends only on a dialogue's structure, so each structure is checked once.
    """

    def __init__(self, template: ChatTemplate, data: DataConfig) -> None:
        self.template = template
        self.data = data
        self.ignored = set(map(normalise_name, data.ignore_columns))
        self._checked: set[int] = set()

    def check(self, messages: Messages, generate: bool, tools: Any, kwargs: dict[str, Any]) -> None:
        """Raise if the chat template omits a message, a tool call, a message's field or the tool schemas.

        With `generate`, `messages` is a prompt. Otherwise its last message is the reply to train on.
        """
        switches = [(key, bool(value)) for key, value in kwargs.items()]
        structure = hash(
            (generate, bool(tools), has_marker(messages), *switches, *map(_get_structure, messages))
        )
        if structure in self._checked:
            return

        def render(messages: Messages, tools: Any) -> str:
            prompt = self.template.render(messages if generate else messages[:-1], tools, True, kwargs)
            return prompt if generate else prompt + self.template.render(messages, tools, False, kwargs)

        def renders_the_same(other_messages: Messages, other_tools: Any) -> bool:
            try:
                return render(other_messages, other_tools) == render(messages, tools)
            except UserError:  # the template needs what was taken away
                return False

        marked = [_add_sentinels(message, index) for index, message in enumerate(messages)]
        text = render(marked, tools)
        if any(message["role"] == "tool" for message in messages):
            # Mistral's templates omit the system message once a tool result follows, so also search the first
            # turn's prompt.
            first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
            text += self.template.render(marked[: first + 1], tools, True, kwargs)
        for index, message in enumerate(messages):
            num_calls = len(message.get("tool_calls") or ())
            if any(_make_sentinel(index, call) not in text for call in range(num_calls)):
                raise self.template.error("leaves out tool calls")
            is_marked = message["role"] != "assistant" and message.get("content")
            if is_marked and _make_sentinel(index) not in text:
                raise self.template.error(f"leaves out a {message['role']} message")
        if tools and renders_the_same(messages, None):
            remedy = f"{USE_ANOTHER_TEMPLATE} Or set {format_ignore_override(self.data, 'tools')}."
            raise self.template.error("leaves out the tools", remedy)
        omitted = [
            field
            for field in self._list_checked_fields(messages)
            if renders_the_same([{key: m[key] for key in m if key != field} for m in messages], tools)
        ]
        if omitted:
            override = format_ignore_override(self.data, *omitted)
            raise self.template.error(
                f"leaves out a message's {', '.join(map(repr, omitted))}",
                f"{USE_ANOTHER_TEMPLATE} Or train without those fields by setting {override}.",
            )
        self._checked.add(structure)

    def _list_checked_fields(self, messages: Messages) -> list[str]:
        """List the message fields that the template must show: all but metadata and the ignored ones."""
        if not self.data.strict_columns:
            return []
        names = {field: normalise_name(field) for message in messages for field in _list_text_fields(message)}
        return sorted(f for f, name in names.items() if not (name in self.ignored or _is_metadata(name)))


def _list_text_fields(message: Message) -> list[str]:
    """List a message's non-standard fields that hold text, except a tool result's `name`, which is an id."""
    keys = [key for key, value in message.items() if value and isinstance(value, str | list | dict)]
    return [key for key in keys if key not in STANDARD_FIELDS and (message["role"], key) != ("tool", "name")]


def _is_metadata(name: str) -> bool:
    return name.rpartition("_")[2] in _METADATA_SUFFIXES and not name.startswith(_MODEL_FACING_PREFIXES)


def _get_structure(message: Message) -> Any:
    """Return a hashable summary of a message without its text: the role, and which fields are filled."""
    if len(message) == 2 and message.get("content"):
        return message["role"]
    num_calls = len(message.get("tool_calls") or ())
    return message["role"], bool(message.get("content")), num_calls, *_list_text_fields(message)


def _make_sentinel(message_index: int, call_index: int | None = None) -> str:
    return f"{SENTINEL}x{message_index}x{call_index}x"


def _add_sentinels(message: Message, index: int) -> Message:
    """Mark a message's content, or a reply's tool calls, with unique words to find in the rendered text."""
    if message["role"] != "assistant":
        if not message.get("content"):
            return message
        return message | {"content": message["content"] + _make_sentinel(index)}
    calls = []
    for call_index, call in enumerate(message.get("tool_calls") or ()):
        name = {"name": _make_sentinel(index, call_index)}
        calls.append(call | {"function": call["function"] | name} if "function" in call else call | name)
    return message | {"tool_calls": calls} if calls else message
