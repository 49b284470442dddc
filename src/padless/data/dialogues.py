"""A row of any shape as one form: a prompt, and the turns that follow it."""

import re
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from padless.batch import Kind, Messages
from padless.config import DataConfig
from padless.data.columns import TEMPLATE_FIELD, Columns
from padless.data.messages import (
    ASSISTANT_MARK,
    as_messages,
    as_text,
    from_json,
    is_transcript,
    transcript_messages,
)
from padless.data.rows import Row, Unusable, listing, plain_name
from padless.data.store import Record
from padless.errors import UserError

# A reward is called with these beside the row's columns.
REWARD_ARGUMENTS = frozenset(
    {"prompt", "completion", "completion_ids", "truncated", "prompts", "completions"}
)


@dataclass(slots=True)
class Dialogue:
    prompt: Messages
    replies: list[Messages]  # none, one, or the chosen and the rejected; each may run for several turns
    written: str | Messages = ""  # the prompt as the data has it
    tools: Any = None
    raw: bool = False  # running text, to which no chat template applies
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own, over the run's
    continues: bool = False  # the prompt's last turn is the assistant's, and the first reply goes on with it


def _turn(role: str, content: str) -> Messages:
    return [{"role": role, "content": content}]


def _is_blank(turns: Messages) -> bool:
    return not any(turn["content"].strip() or "tool_calls" in turn for turn in turns)


def _as_written(prompt: Messages, row: Row, parts: dict[str, str]) -> str | Messages:
    """Text where the data gives the prompt as text, and otherwise its turns."""
    if "prompt" not in parts:
        return "" if _is_blank(prompt) else prompt
    value = row[parts["prompt"]]
    if isinstance(value, list | dict) or len(prompt) != 1:
        return prompt
    return prompt[0]["content"]


class Dialogues:
    def __init__(self, data: DataConfig, kind: Kind, has_template: bool) -> None:
        self.data = data
        self.kind = kind
        self.has_template = has_template
        self.columns = Columns(data, kind)
        self.row_columns: dict[str, None] = {}
        self.unanswered = 0

    def read(self, row: Row) -> Dialogue:
        parts = self.columns.of(row)
        if "text" in parts:
            dialogue = self._text(as_text(row[parts["text"]], parts["text"]))
        elif "chosen" in parts:
            dialogue = self._preference(row, parts)
        elif "messages" in parts:
            dialogue = self._conversation(self._prompt(row, parts))
        else:
            prompt = self._prompt(row, parts)
            key = parts.get("completion") or (parts["answer"] if self.kind == "replies" else None)
            if key is None:  # a prompt alone may still end in its reply
                dialogue = self._conversation(prompt)
            else:
                dialogue = Dialogue(prompt, [as_messages(row[key], "assistant", key)])

        dialogue.written = dialogue.written or _as_written(dialogue.prompt, row, parts)
        if self.kind == "replies" and (not dialogue.replies or _is_blank(dialogue.replies[0])):
            raise Unusable("with no reply")
        if dialogue.raw:
            if self.data.system_prompt or self.data.prompt_template:
                raise UserError(
                    "This is running text, which takes no data.system_prompt or data.prompt_template."
                )
            return dialogue
        if ("prompt" in parts or not self.columns.fields) and _is_blank(dialogue.prompt):
            raise Unusable("with no prompt")
        self._dress(dialogue, row, parts)
        return dialogue

    def record(self, dialogue: Dialogue, row: Row) -> Record:
        """What a reward is given."""
        parts = self.columns.of(row)
        prompt_key = parts.get("prompt") or parts.get("messages") or parts.get("text")
        others = {
            f"data_{key.strip()}" if plain_name(key) in REWARD_ARGUMENTS else key: value
            for key, value in row.items()
            if key != prompt_key
        }
        if "answer" in parts:
            others["answer"] = row[parts["answer"]]
        elif "completion" in parts and not isinstance(row[parts["completion"]], list | dict):
            others["answer"] = row[parts["completion"]]
        elif dialogue.replies and dialogue.replies[0]:
            others["answer"] = dialogue.replies[0][-1]["content"]
        self.unanswered += others.get("answer") in (None, "")
        self.row_columns.update(dict.fromkeys(others))
        return dialogue.written, others

    def notes(self, rows: int) -> list[str]:
        """For the run's summary, once every row is read."""
        unanswered = self.unanswered if "answer" in self.row_columns else 0
        return [f"no answer in {unanswered:,} of {rows:,} rows"] if unanswered else []

    def _prompt(self, row: Row, parts: dict[str, str]) -> Messages:
        if key := parts.get("messages"):
            return as_messages(from_json(row[key], key) or [], "user", key)
        if not (key := parts.get("prompt")):
            return _turn("user", "")  # for the prompt template to fill
        if "input" in parts and (below := as_text(row[parts["input"]], parts["input"])).strip():
            return _turn("user", f"{as_text(row[key], key)}\n\n{below}")
        return as_messages(row[key], "user", key)

    def _text(self, text: str) -> Dialogue:
        if self.kind == "prompts":
            return Dialogue(_turn("user", text), [], text)
        return Dialogue(_turn("user", ""), [_turn("assistant", text)], raw=True)

    def _conversation(self, turns: Messages) -> Dialogue:
        """Imitation learns every reply; generation is asked for the last."""
        replies = [n for n, turn in enumerate(turns) if turn["role"] == "assistant" and n > 0]
        if self.kind == "replies":
            asked = next((n for n, turn in enumerate(turns) if turn["role"] == "user"), 0)
            start = next((n for n in replies if n > asked), len(turns))
        else:
            start = len(turns) - (len(turns) - 1 in replies)
        return Dialogue(turns[:start], [turns[start:]] if turns[start:] else [])

    def _preference(self, row: Row, parts: dict[str, str]) -> Dialogue:
        keys = [parts[part] for part in ("chosen", "rejected") if part in parts]
        if any(row[key] is None for key in keys):
            raise Unusable("with no reply")
        sides = [as_messages(row[key], "assistant", key) for key in keys]
        if not all(sides):
            raise Unusable("with no reply")
        if all(side[0]["role"] != "assistant" for side in sides):  # whole dialogues, whatever else there is
            return self._fork(sides)
        if any(side[0]["role"] != "assistant" for side in sides):
            raise UserError("chosen and rejected must both be replies, or both be whole dialogues.")
        if "prompt" in parts or "messages" in parts or self.columns.fields - {"prompt"}:
            return Dialogue(self._prompt(row, parts), sides)
        if not all(isinstance(row[key], str) for key in keys):
            raise UserError(
                "chosen and rejected hold replies alone. Name the prompt with data.columns.prompt."
            )
        return self._fork_text([row[key] for key in keys])

    def _fork(self, sides: list[Messages]) -> Dialogue:
        """The prompt is the turns that the sides have in common."""
        start = 0
        while start < min(map(len, sides)) - 1 and sides[0][start] == sides[-1][start]:
            start += 1
        if any(side[start]["role"] != "assistant" for side in sides):
            raise Unusable("whose sides do not part at a reply")
        return Dialogue(sides[0][:start], [side[start:] for side in sides])

    def _fork_text(self, sides: list[str]) -> Dialogue:
        """The prompt is the common start, up to a transcript's last whole turn or to the last whole word."""
        common = commonprefix(sides)  # noqa: RUF071  (text, not paths)
        if is_transcript(common):
            start = common.rindex(ASSISTANT_MARK) + len(ASSISTANT_MARK)
            if self.has_template:
                prompt = transcript_messages(common[: start - len(ASSISTANT_MARK)])
                if prompt[-1]["role"] == "assistant":  # the reply began a turn earlier
                    start = common.index(ASSISTANT_MARK, max(common.rfind("\n\nHuman:", 0, start), 0)) + len(
                        ASSISTANT_MARK
                    )
                    prompt.pop()
                return Dialogue(
                    prompt, [_turn("assistant", side[start:].removeprefix(" ")) for side in sides]
                )
        else:
            start = len(common[: max(common.rfind(" "), common.rfind("\n"), 0)].rstrip())
        if not start:
            raise Unusable("whose sides have no common start (is data.columns.prompt needed?)")
        replies = [_turn("assistant", side[start:]) for side in sides]
        return Dialogue(_turn("user", common[:start]), replies, common[:start], raw=True)

    def _dress(self, dialogue: Dialogue, row: Row, parts: dict[str, str]) -> None:
        """Add the prompt template, the system prompt and the tools."""
        if self.data.prompt_template is not None:
            prompt = dialogue.prompt = list(dialogue.prompt)
            first = next((n for n, turn in enumerate(prompt) if turn["role"] == "user"), None)
            if first is None:
                raise Unusable("with no prompt")
            prompt[first] = prompt[first] | {"content": self._fill(prompt[first]["content"], row)}
            dialogue.written = dialogue.written or prompt[first]["content"]
        system = as_text(row[parts["system"]], parts["system"]) if "system" in parts else ""
        if (system := system or self.data.system_prompt or "") and dialogue.prompt[0]["role"] != "system":
            dialogue.prompt = _turn("system", system) + dialogue.prompt
        if key := parts.get("tools"):
            dialogue.tools = from_json(row[key], key)

    def _fill(self, prompt: str, row: Row) -> str:
        values = {plain_name(key): value for key, value in row.items()} | {"prompt": prompt}

        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            if plain_name(match[1]) not in values:
                raise UserError(
                    f"data.prompt_template has {match[0]}, but the columns are: {listing(row)}. "
                    "Double a brace that is meant as text."
                )
            value = values[plain_name(match[1])]
            return str(value) if isinstance(value, list | dict) else as_text(value, match[1])

        return TEMPLATE_FIELD.sub(fill, self.data.prompt_template or "")
