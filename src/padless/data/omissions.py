"""What a chat template leaves out of a dialogue: a turn, a call, a field or the tools."""

from typing import Any

from padless.batch import Messages
from padless.config import DataConfig
from padless.data.messages import MASKS
from padless.data.reasoning import FIELDS
from padless.data.rows import ignoring, plain_name
from padless.data.targets import PLACE, Turn
from padless.data.template import ANOTHER, Template
from padless.errors import UserError

# These are checked apart, or are not meant for the model. Earlier reasoning is a template's to drop.
_EXEMPT = frozenset({"role", "content", "tool_calls", "tool_call_id", *FIELDS, *MASKS})
# By a name's last word, so that `openai_id` and `created_at` count. The summary lists these fields.
_BOOKKEEPING = frozenset(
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
_FOR_THE_MODEL = ("tool", "call", "function", "reason", "think")


class Omissions:
    """Which turns a template shows depends on a dialogue's outline, so each outline is tried once."""

    def __init__(self, template: Template, data: DataConfig) -> None:
        self.template = template
        self.data = data
        self.ignored = set(map(plain_name, data.ignore_columns))
        self._tried: set[int] = set()

    def check(self, turns: Messages, generate: bool, tools: Any, kwargs: dict[str, Any]) -> None:
        """Without `generate`, the last turn is a reply."""
        switches = [(key, bool(value)) for key, value in kwargs.items()]
        outline = hash((generate, bool(tools), *switches, *map(_outline, turns)))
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

        marked = [_marked(turn, number) for number, turn in enumerate(turns)]
        text = shown(marked, tools)
        if any(turn["role"] == "tool" for turn in turns):  # Mistral's has no system turn after a result
            first = next((number for number, turn in enumerate(turns) if turn["role"] == "user"), 0)
            text += self.template.render(marked[: first + 1], tools, True, kwargs)
        for number, turn in enumerate(turns):
            if any(_mark(number, call) not in text for call in range(len(turn.get("tool_calls") or ()))):
                raise self.template.refusal("leaves out tool calls")
            if turn["role"] != "assistant" and turn.get("content") and _mark(number) not in text:
                raise self.template.refusal(f"leaves out a {turn['role']} message")
        if tools and is_the_same(turns, None):
            raise self.template.refusal(
                "leaves out the tools", f"{ANOTHER} Or set {ignoring(self.ignored, 'tools')}."
            )
        fields = {field for turn in turns for field in _fields(turn)} if self.data.strict_columns else set()
        if left_out := [
            field
            for field in sorted(fields)
            if plain_name(field) not in self.ignored
            and not _is_bookkeeping(plain_name(field))
            and is_the_same([{key: turn[key] for key in turn if key != field} for turn in turns], tools)
        ]:
            remedy = f"{ANOTHER} Or accept that with {ignoring(self.ignored, *left_out)}."
            raise self.template.refusal(f"leaves out a message's {', '.join(map(repr, left_out))}", remedy)
        self._tried.add(outline)


def _fields(turn: Turn) -> list[str]:
    """Those with text for the model. A result's `name` only says which call it answers."""
    texts = [key for key, value in turn.items() if value and isinstance(value, str | list | dict)]
    return [key for key in texts if key not in _EXEMPT and (turn["role"], key) != ("tool", "name")]


def _is_bookkeeping(name: str) -> bool:
    return name.rpartition("_")[2] in _BOOKKEEPING and not name.startswith(_FOR_THE_MODEL)


def _outline(turn: Turn) -> Any:
    if len(turn) == 2 and turn.get("content"):
        return turn["role"]
    return turn["role"], bool(turn.get("content")), len(turn.get("tool_calls") or ()), *_fields(turn)


def _mark(turn: int, call: int | None = None) -> str:
    return f"{PLACE}x{turn}x{call}x"


def _marked(turn: Turn, number: int) -> Turn:
    """With words that cannot be in the rendered text by chance."""
    if turn["role"] != "assistant":
        return turn | {"content": turn["content"] + _mark(number)} if turn.get("content") else turn
    calls = [
        call | {"function": call["function"] | {"name": _mark(number, place)}}
        if "function" in call
        else call | {"name": _mark(number, place)}
        for place, call in enumerate(turn.get("tool_calls") or ())
    ]
    return turn | {"tool_calls": calls} if calls else turn
