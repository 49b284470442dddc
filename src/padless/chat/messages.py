"""Chat messages, and `Dialogue`: a prompt and its replies, to which every dataset row is converted.

Conversations in OpenAI's, Anthropic's, ShareGPT's and similar formats are normalised to transformers'
messages: each has a standard `role`, a string as `content`, and any tool calls in OpenAI's form.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, TypeGuard
from uuid import uuid4

from padless.batch import Kind, Messages
from padless.chat.fields import format_names, is_null, parse_flag, parse_list, parse_literal, to_text
from padless.errors import UserError
from padless.images.identity import MARKER_START, SLOT, is_marked
from padless.images.sources import is_image, is_image_part, list_unknown_fields

Message = dict[str, Any]
MarkFn = Callable[[Any], str]  # returns the text that stands for an image (`images/identity.py`)

# A word that occurs in no data. It is put into a message to find that spot in the rendered text.
SENTINEL = uuid4().hex
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MAX_MESSAGES = 1_000
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
IMAGE_NAMES = ("image", "images")  # of columns and of message fields
MEDIA_NAMES = (*IMAGE_NAMES, "audio", "audios", "video", "videos")
# Message fields with which other trainers exclude a reply from the loss, and the value that excludes it.
MASK_FIELDS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "train", "training"), False),
    "masked": True,
}
# The message fields that padless itself reads. For any other field, `OmissionChecker` checks that the chat
# template shows it. Reasoning is exempt from that check, since a template may drop it from earlier turns.
STANDARD_FIELDS = frozenset(
    {"role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS, *MASK_FIELDS}
)
_CONTENT_FIELDS = frozenset({"content", "value", "tool_calls", "function_call", "refusal"})

# The accepted `type` values where a message's content is a list of blocks, as in `{"type": "text", ...}`.
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_PART_ORDER = (_REASONING_TYPES, _TEXT_TYPES, _CALL_TYPES)  # the order in which chat templates write a reply

# Signs that a string is a serialised list of messages.
_MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE_FIELD = re.compile(
    rf"""["'](?:role|from)["']\s*:\s*["']\s*(?:{"|".join(ROLES)})\s*["']""", re.IGNORECASE
)
_CONTENT_FIELD = re.compile(r"""["'](?:content|value)["']\s*:""")


class UnusableRow(Exception):
    """Raised for a well-formed row with nothing to train on, which is dropped and counted.

    The message is the reason, worded to follow "dropped 3 rows", such as "with no reply".
    """


@dataclass(slots=True)
class Dialogue:
    """A row of data as a prompt and the replies to it, before any chat template is applied."""

    prompt: Messages
    replies: list[Messages]  # none, one, or the chosen and the rejected; each may have several messages
    original_prompt: str | Messages = ""  # as the row gives it, without a system prompt or prompt template
    tools: Any = None
    raw: bool = False  # plain text, to which no chat template applies
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's, which override the run's
    continues: bool = False  # the prompt ends in an assistant message (a prefill), which the reply continues
    digest: int = 0  # of the original messages, so that duplicate rows have the same digest


def one_turn(role: str, content: str) -> Messages:
    return [{"role": role, "content": content}]


def is_blank(messages: Messages) -> bool:
    return not any(message["content"].strip() or "tool_calls" in message for message in messages)


def build_dialogue(prompt: Messages, replies: list[Messages]) -> Dialogue:
    """Build a `Dialogue` from a prompt and its replies.

    If the prompt ends in an assistant message, that is taken as the start of the reply (`continues=True`).
    """
    last = prompt[-1] if prompt else {}
    if last.get("role") != "assistant" or "tool_calls" in last:
        return Dialogue(prompt, replies)
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        return Dialogue(prompt, replies)
    if last == {"role": "assistant", "content": ""}:
        return Dialogue(prompt[:-1], replies)
    return Dialogue(prompt, replies, continues=True)


def split_conversation(messages: Messages, kind: Kind) -> Dialogue:
    """Split a conversation into a prompt and a reply.

    SFT trains on every assistant message, so its reply starts at the first one that follows a user message.
    For other kinds of data, only a final assistant message is the reply.
    """
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n > 0]
    start = len(messages)
    if kind == "replies":
        first_user = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
        start = next((n for n in replies if n > first_user), start)
    elif len(messages) - 1 in replies:
        start -= 1
    return Dialogue(messages[:start], [messages[start:]] if messages[start:] else [])


class ReasoningTags(NamedTuple):
    """The tags that enclose a model's reasoning, such as `<think>` and `</think>`."""

    opener: str
    closer: str
    gap: str  # the text between the closer and the answer

    def wrap(self, reasoning: str) -> str:
        return f"{self.opener}\n{reasoning.strip()}\n{self.closer}{self.gap}"


_KNOWN_TAGS = (
    ReasoningTags("<think>", "</think>", "\n\n"),
    ReasoningTags("<|channel>thought", "<channel|>", ""),  # Gemma
)


def find_reasoning_tags(template: str) -> ReasoningTags | None:
    """Return the reasoning tags, such as `<think>`, that occur in a template's Jinja source, or None."""
    return next((tags for tags in _KNOWN_TAGS if tags.opener in template or tags.closer in template), None)


class ReplyParts(NamedTuple):
    """An assistant message's reasoning and its answer."""

    reasoning: str
    answer: str
    block: str = ""  # the content before the answer, tags included, if the reasoning is in the content


def split_reply(message: Message, tags: ReasoningTags | None) -> ReplyParts:
    """Separate a reply's answer from its reasoning, which is in a field or between `tags` in the content."""
    content = message.get("content") or ""
    if len(message) > 2 or "content" not in message:  # most messages have only a role and content
        for name in REASONING_FIELDS:
            if message.get(name):
                return ReplyParts(str(message[name]), content)
    if tags and tags.closer in content:
        reasoning, _, answer = content.partition(tags.closer)
        # `<think>` may be missing, if the reply was generated from a prompt that already ended in it.
        reasoning, answer = reasoning.lstrip().removeprefix(tags.opener), answer.lstrip()
        if tags.opener not in reasoning:
            return ReplyParts(reasoning, answer, content[: len(content) - len(answer)])
    return ReplyParts("", content)


def to_messages(value: Any, role: str, column: str, mark: MarkFn | None = None) -> Messages:
    """Normalise a message or a list of messages. A scalar becomes one message with the given `role`.

    Pass `mark` for a value that comes from the user, to turn its images into markers. Without it, images are
    refused, and markers are kept.
    """
    if not isinstance(value, list | dict):
        text = to_text(value, column)
        return [{"role": role, "content": check_unmarked(text) if mark else text}]
    turns = value if isinstance(value, list) else [value]
    if len(turns) > MAX_MESSAGES:
        raise UserError(f"{column} is over the limit of {MAX_MESSAGES:,} messages.")
    messages = (message for turn in turns for message in _split_tool_results(turn))
    return [_normalise_message(message, column, mark) for message in messages]


def mark_content(content: Any, mark: MarkFn) -> str:
    """Join a string, an image, a content part or a list of those into one text, with markers for images."""
    pieces = []
    for are_images, items in groupby(content if isinstance(content, list | tuple) else [content], is_image):
        text = "".join(map(mark if are_images else _read_text, items))
        pieces.append(text if are_images else check_unmarked(text))
    return "".join(pieces)


def check_unmarked(text: str) -> str:
    """Return a user's text, or raise if it spells a marker, which would be taken for an image."""
    if MARKER_START in text and (is_marked(text) or SLOT in text):
        raise UserError(
            "The text has the characters U+FDD0 and U+FDD1, with which padless marks an image. Remove them."
        )
    return text


def _read_text(item: Any) -> str:
    if not isinstance(item, dict):
        return to_text(item, "A message's content")
    return str(_parts_to_fields([{"type": None} | item], "user", "the content", None)["content"])


def parse_messages(text: str) -> Messages | None:
    """Parse a string that holds a list of chat messages, or return None if it is ordinary text.

    Any other JSON, even a single message, counts as text: it may be what the model should learn to write.
    """
    if not (_MESSAGE_LIST_START.match(text) and _ROLE_FIELD.search(text)):
        return None
    turns = parse_literal(text)
    if not (isinstance(turns, list) and all(map(_looks_like_message, turns))):
        return None
    roles = (str(turn.get("role") or turn.get("from")).strip().lower() for turn in turns)
    return turns if any(role in ROLES for role in roles) else None


def _looks_like_message(value: Any) -> bool:
    has_role = isinstance(value, dict) and ("role" in value or "from" in value)
    return has_role and not _CONTENT_FIELDS.isdisjoint(value)


def parse_messages_strict(text: str, column: str) -> Messages | None:
    """Like `parse_messages`, but raise if the string looks like a damaged list of messages."""
    if not _MESSAGE_LIST_START.match(text):
        return None
    if turns := parse_messages(text):
        return turns
    is_list = text.rstrip().endswith("]") or "}]" not in text
    if is_list and _ROLE_FIELD.search(text) and _CONTENT_FIELD.search(text) and parse_literal(text) is None:
        raise UserError(
            f"{column} looks like messages but is neither JSON nor a Python list: it may be cut short. "
            "Save the data as JSONL. If the value is meant as text, put it in a message's `content`."
        )
    return None


def normalise_weight(message: Message) -> Message:
    """Set `weight` to 0 (no loss) on an assistant message marked `train: false`, `masked: true` or so."""
    if message["role"] != "assistant":
        return message
    for name in MASK_FIELDS.keys() & message.keys():
        value = message[name]
        flag = parse_flag(value)
        if flag is None:
            raise UserError(f"A message's {name} must be 0, 1, true or false, not {str(value)[:40]}.")
        if flag == MASK_FIELDS[name]:
            return message | {"weight": 0}
    return message


def convert_arguments(kind: type, messages: Messages) -> Messages:
    """Return the messages with every tool call's arguments as JSON text (`str`) or as an object (`dict`)."""

    def convert(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        try:
            if kind is str and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            elif kind is not str and isinstance(arguments, str):
                arguments = json.loads(arguments)
        except (ValueError, TypeError, RecursionError):
            raise UserError("A tool call's arguments are not valid JSON.") from None
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        turn | {"tool_calls": list(map(convert, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in messages
    ]


def _normalise_message(turn: Any, column: str, mark: MarkFn | None) -> Message:
    if not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
        raise UserError(f'{column} must be text or messages, such as [{{"role": "user", "content": "Hi"}}].')
    fields = {key: value for key, value in turn.items() if not is_null(value)}
    speaker = str(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"{column} has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    if _CONTENT_FIELDS.isdisjoint(turn):
        raise UserError(f"A message in {column} has no content.")
    role = ROLES[speaker]
    content = fields.pop("content") if "content" in fields else fields.pop("value", "")
    if speaker == "function_call":  # ShareGPT gives a call as the turn's text
        fields["tool_calls"], content = content, ""
    has_parts = _is_part_list(content) and (role != "tool" or _is_tool_content(content, mark))
    if has_parts:
        from_parts = _parts_to_fields(content, role, column, mark)
        content = from_parts.pop("content")
        if twice := [field for field in from_parts if fields.get(field)]:
            raise UserError(
                f"A message in {column} has {twice[0]} both as a field and as a block in its `content` list."
            )
        fields |= from_parts
    markers = ""
    if fields:
        if content == "":
            content = fields.pop("refusal", "")
        for name in filter(fields.get, MEDIA_NAMES):
            if not (mark and name in IMAGE_NAMES):
                raise _media_error(column, name.removesuffix("s"), f"a message's `{name}`")
            images = fields.pop(name)  # as in Ollama's messages
            markers += "".join(map(mark, images if isinstance(images, list) else [images]))
        tool_calls, function_call = fields.pop("tool_calls", None), fields.pop("function_call", None)
        if calls := parse_list(tool_calls, "tool_calls") or parse_list(function_call, "function_call"):
            fields["tool_calls"] = [_normalise_call(call) for call in calls]
    if role == "tool" and isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text = to_text(content, f"The content of a message in {column}")
    if mark and not has_parts:
        check_unmarked(text)
    return {"role": role, "content": markers + text if markers else text, **fields}  # keep a `ListText`


def _is_tool_content(parts: list[dict[str, Any]], mark: MarkFn | None) -> bool:
    """Return whether a tool's result is content parts, and not JSON whose objects happen to have a `type`."""
    others = [part for part in parts if part["type"] not in _TEXT_TYPES]
    if mark and any(part["type"] in ("audio", "video") and "data" in part for part in others):  # as in MCP
        return True  # so that it is refused by name, and its base64 does not become text
    return all(mark and is_image_part(part) and not list_unknown_fields(part) for part in others)


def _normalise_call(call: Any) -> dict[str, Any]:
    """Convert a tool call to OpenAI's form, `{"type": "function", "function": {...}}`.

    The dict keys keep their order, because some chat templates print the whole call.
    """
    if isinstance(call, dict) and "function" not in call:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {"type": "function", "function": function} | ({"id": call["id"]} if "id" in call else {})
    if not (isinstance(call, dict) and isinstance(call["function"], dict) and call["function"].get("name")):
        raise UserError("A tool call in the data has no function `name`.")
    function = call["function"]
    if function.get("arguments") is not None:
        return call
    alias = next((key for key in ("parameters", "args", "input") if key in function), None)
    rest = {key: value for key, value in function.items() if key != alias}
    return call | {"function": rest | {"arguments": function.get(alias) or {}}}


def _is_part_list(content: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _split_tool_results(turn: Any) -> list[Any]:
    """Make tool messages of the `tool_result` parts that Anthropic's format puts into a user message."""
    if not (isinstance(turn, dict) and turn.get("role") == "user" and _is_part_list(turn.get("content"))):
        return [turn]
    results, others = [], []
    for part in turn["content"]:
        if part["type"] == "tool_result":
            content = part.get("content", part.get("value"))
            results.append({"role": "tool", "content": content, "tool_call_id": part.get("tool_use_id")})
        else:
            others.append(part)
    if results and not others:
        return results
    return [*results, turn | {"content": others}]


def _parts_to_fields(
    parts: list[dict[str, Any]], role: str, column: str, mark: MarkFn | None
) -> dict[str, Any]:
    """Convert content blocks such as `{"type": "text", ...}` to the fields of a transformers message.

    The result has `content` and, where present, `reasoning_content` and `tool_calls`.
    """
    supported = (*_REASONING_TYPES, *_TEXT_TYPES, *_CALL_TYPES) if role == "assistant" else _TEXT_TYPES
    if mark:
        parts = _mark_parts(parts, column, mark)
    for part in parts:
        if part["type"] not in supported:
            raise _unsupported_part_error(str(part["type"])[:40], role, column, supported)
    order = [next(n for n, types in enumerate(_PART_ORDER) if part["type"] in types) for part in parts]
    if order != sorted(order):
        raise UserError(
            f"A reply in {column} has content parts in the order "
            f"{format_names(part['type'] for part in parts)}, but a chat template writes reasoning, then "
            "text, then tool calls. Split the reply into several messages."
        )
    reasoning, texts, calls = ([part for part in parts if part["type"] in types] for types in _PART_ORDER)
    fields: dict[str, Any] = {"content": "".join(_read_part_text(part, column) for part in texts)}
    if reasoning:
        fields["reasoning_content"] = "".join(_read_part_text(part, column) for part in reasoning)
    if calls:
        fields["tool_calls"] = [part.get("value") or part | {"type": "function"} for part in calls]
    return fields


def _mark_parts(parts: list[dict[str, Any]], column: str, mark: MarkFn) -> list[dict[str, Any]]:
    """Replace each run of text and image parts by one text part, with markers."""
    marked: list[dict[str, Any]] = []
    for is_content, run in groupby(parts, lambda part: part["type"] in _TEXT_TYPES or is_image_part(part)):
        if is_content:
            items = [part if is_image_part(part) else _read_part_text(part, column) for part in run]
            marked.append({"type": "text", "text": mark_content(items, mark)})
        else:
            marked += run
    return marked


def _read_part_text(part: dict[str, Any], column: str) -> str:
    keys = [key for key in ("text", "value", "content", part["type"]) if key in part]
    value = next((part[key] for key in keys if part[key] is not None), "")
    if _is_part_list(value):  # Mistral nests its reasoning
        return str(_parts_to_fields(value, "user", column, None)["content"])
    # Accept a block with only a `type` as empty text: reading Arrow data drops a null `text` field.
    if isinstance(value, list | dict | bytes) or not (keys or len(part) == 1):
        raise UserError(
            f"A {part['type']!r} part of a message in {column} needs a string as its `text` or `value`."
        )
    return str(value)


def _media_error(column: str, medium: str, where: str) -> UserError:
    if medium == "image":
        return UserError(f"{column} holds an image ({where}), which padless cannot show to the model there.")
    return UserError(f"{column} holds {medium} ({where}), and padless trains only on text and images.")


def _unsupported_part_error(part_type: str, role: str, column: str, supported: tuple[str, ...]) -> UserError:
    for medium in ("audio", "video", "image"):
        if medium in part_type:
            return _media_error(column, medium, f"a part of type {part_type!r}")
    return UserError(
        f"{column} has a part of type {part_type!r} in a message of the {role}. padless reads these types "
        f"there: {', '.join(supported)}. Convert the part, or remove it."
    )
