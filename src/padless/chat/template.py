"""A chat template, rendered as `apply_chat_template` renders it."""

from functools import cached_property
from typing import Any

from padless.batch import Messages
from padless.chat.dialogue import REASONING_FIELDS, SENTINEL, Message
from padless.chat.fields import format_ignore_override, normalise_name
from padless.chat.messages import MASK_FIELDS
from padless.config import DataConfig
from padless.errors import UserError, first_line

USE_ANOTHER_TEMPLATE = "Give another with data.chat_template."


class ChatTemplate:
    """The tokenizer's. `origin` is the file or the model that it came from."""

    def __init__(self, tokenizer: Any, source: str, kwargs: dict[str, Any], origin: str) -> None:
        from transformers import PreTrainedTokenizerBase

        self.tokenizer = tokenizer
        self.source = source
        self.kwargs = kwargs
        self.origin = origin
        self._is_stock = type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        generate: bool = False,
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        try:
            if (
                self._is_stock
                and not (tools or kwargs or "tools" in self.kwargs)
                and _are_plain_text(messages)
            ):
                # transformers has nothing to prepare here, and its preparing costs more than the template.
                compiled, variables = self._compiled
                variables = variables | {"messages": messages, "add_generation_prompt": generate}
                return "".join(compiled.root_render_func(compiled.new_context(variables, shared=True)))
            arguments = self.kwargs | (kwargs or {}) | ({"tools": tools} if tools else {})
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **arguments
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise self.refusal(f"failed: {first_line(error).rstrip('.')}", "") from error

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(self.source)
        compiled.globals = dict(compiled.globals)  # each render lists them, which a ChainMap does slowly
        _remember_verdicts(compiled.environment)
        defaults = {"tools": None, "documents": None, **self.tokenizer.special_tokens_map}
        return compiled, compiled.globals | defaults | self.kwargs

    def refusal(self, fault: str, remedy: str = USE_ANOTHER_TEMPLATE) -> UserError:
        origin = self.origin and f"(The template is that of {self.origin}.)"
        return UserError(" ".join(filter(None, (f"The chat template {fault}.", remedy, origin))))


def _remember_verdicts(sandbox: Any) -> None:
    """Jinja's sandbox judges an attribute by its name and its owner's type, anew on each use."""
    judge, verdicts = type(sandbox).is_safe_attribute, {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = judge(sandbox, owner, name, value)
        return verdicts[key]

    sandbox.is_safe_attribute = is_safe_attribute


def _are_plain_text(messages: Messages) -> bool:
    """Whether each is a role and a text, and no more."""
    return all(len(message) == 2 and type(message.get("content")) is str for message in messages)


# MERGED: What a chat template leaves out of a dialogue: a turn, a call, a field or the tools.

# These are checked apart, or are not meant for the model. Earlier reasoning is a template's to drop.
_UNCHECKED_FIELDS = frozenset(
    {"role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS, *MASK_FIELDS}
)
# By a name's last word, so that `openai_id` and `created_at` count. The summary lists these fields.
_METADATA_SUFFIXES = frozenset(
    {
        "id",
        "ids",
        "uuid",
        "identifier",
        "index",
        "type",
        "status",
        "model",
        "language",
        "lang",
        "country",
        "ip",
    }
    | {"timestamp", "time", "date", "created", "updated", "at"}
)
_MODEL_FACING_PREFIXES = ("tool", "call", "function", "reason", "think")


class OmissionChecker:
    """Which turns a template shows depends on a dialogue's outline, so each outline is tried once."""

    def __init__(self, template: ChatTemplate, data: DataConfig) -> None:
        self.template = template
        self.data = data
        self.ignored = set(map(normalise_name, data.ignore_columns))
        self._tried: set[int] = set()

    def check(self, turns: Messages, generate: bool, tools: Any, kwargs: dict[str, Any]) -> None:
        """Without `generate`, the last turn is a reply."""
        switches = [(key, bool(value)) for key, value in kwargs.items()]
        outline = hash((generate, bool(tools), *switches, *map(_get_structure, turns)))
        if outline in self._tried:
            return

        def shown(turns: Messages, tools: Any) -> str:
            prompt = self.template.render(turns if generate else turns[:-1], tools, True, kwargs)
            return prompt if generate else prompt + self.template.render(turns, tools, False, kwargs)

        def is_the_same(others: Messages, other_tools: Any) -> bool:
            try:
                return shown(others, other_tools) == shown(turns, tools)
            except UserError:  # it needs what was taken away
                return False

        marked = [_add_sentinels(turn, number) for number, turn in enumerate(turns)]
        text = shown(marked, tools)
        if any(turn["role"] == "tool" for turn in turns):  # Mistral's has no system turn after a result
            first = next((number for number, turn in enumerate(turns) if turn["role"] == "user"), 0)
            text += self.template.render(marked[: first + 1], tools, True, kwargs)
        for number, turn in enumerate(turns):
            if any(
                _make_sentinel(number, call) not in text for call in range(len(turn.get("tool_calls") or ()))
            ):
                raise self.template.refusal("leaves out tool calls")
            if turn["role"] != "assistant" and turn.get("content") and _make_sentinel(number) not in text:
                raise self.template.refusal(f"leaves out a {turn['role']} message")
        if tools and is_the_same(turns, None):
            raise self.template.refusal(
                "leaves out the tools",
                f"{USE_ANOTHER_TEMPLATE} Or set {format_ignore_override(self.ignored, 'tools')}.",
            )
        fields = (
            {field for turn in turns for field in _list_text_fields(turn)}
            if self.data.strict_columns
            else set()
        )
        if left_out := [
            field
            for field in sorted(fields)
            if normalise_name(field) not in self.ignored
            and not _is_metadata(normalise_name(field))
            and is_the_same([{key: turn[key] for key in turn if key != field} for turn in turns], tools)
        ]:
            remedy = f"{USE_ANOTHER_TEMPLATE} Or accept that with {format_ignore_override(self.ignored, *left_out)}."
            raise self.template.refusal(f"leaves out a message's {', '.join(map(repr, left_out))}", remedy)
        self._tried.add(outline)


def _list_text_fields(turn: Message) -> list[str]:
    """Those with text for the model. A result's `name` only says which call it answers."""
    texts = [key for key, value in turn.items() if value and isinstance(value, str | list | dict)]
    return [key for key in texts if key not in _UNCHECKED_FIELDS and (turn["role"], key) != ("tool", "name")]


def _is_metadata(name: str) -> bool:
    return name.rpartition("_")[2] in _METADATA_SUFFIXES and not name.startswith(_MODEL_FACING_PREFIXES)


def _get_structure(turn: Message) -> Any:
    if len(turn) == 2 and turn.get("content"):
        return turn["role"]
    return (
        turn["role"],
        bool(turn.get("content")),
        len(turn.get("tool_calls") or ()),
        *_list_text_fields(turn),
    )


def _make_sentinel(turn: int, call: int | None = None) -> str:
    return f"{SENTINEL}x{turn}x{call}x"


def _add_sentinels(turn: Message, number: int) -> Message:
    """With words that cannot be in the rendered text by chance."""
    if turn["role"] != "assistant":
        return turn | {"content": turn["content"] + _make_sentinel(number)} if turn.get("content") else turn
    calls = [
        call | {"function": call["function"] | {"name": _make_sentinel(number, place)}}
        if "function" in call
        else call | {"name": _make_sentinel(number, place)}
        for place, call in enumerate(turn.get("tool_calls") or ())
    ]
    return turn | {"tool_calls": calls} if calls else turn
