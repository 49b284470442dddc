"""Reading a row of any shape as a dialogue."""

import re
from collections import Counter

from padless.batch import Kind, Messages
from padless.chat.dialogue import (
    Dialogue,
    UnusableRow,
    build_dialogue,
    is_blank,
    one_turn,
    split_conversation,
)
from padless.chat.fields import (
    format_ignore_override,
    format_names,
    is_null,
    normalise_name,
    parse_messages_strict,
    parse_structured,
    to_plain_floats,
)
from padless.chat.messages import (
    MASK_FIELDS,
    functions_as_tools,
    normalise_weight,
    parse_list,
    read_history,
    to_messages,
    to_text,
)
from padless.config import DataConfig
from padless.config.data import RESERVED_TEMPLATE_KWARGS
from padless.data.columns import LABELLED_FALSE, TEMPLATE_FIELD, ColumnMapper, InputAppender, read_label
from padless.data.examples import short_digest
from padless.data.logged_episodes import drop_if_cut_off, is_logged_episode, keep_sampled_replies
from padless.data.preference_pairs import (
    includes_prompt,
    prepend_missing_turns,
    read_sides,
    split_shared_text,
    split_shared_turns,
)
from padless.data.rows import MAX_COLUMNS, Row
from padless.data.unused_columns import UnusedColumnChecker
from padless.errors import UserError

# Message fields that need no mention: read here, or checked when the reply is cut.
_KNOWN_MESSAGE_FIELDS = frozenset(
    {
        "role",
        "content",
        "tool_calls",
        "tool_call_id",
        "reasoning_content",
        "reasoning",
        "thinking",
        *MASK_FIELDS,
    }
)


def _read_prompt_column(row: Row, parts: dict[str, str]) -> Messages:
    if key := parts.get("messages"):
        return to_messages(parse_structured(row[key], key) or [], "user", key)
    if key := parts.get("prompt"):
        return to_messages(row[key], "user", key)
    return one_turn("user", "")  # for the prompt template to fill


def _get_roles_and_texts(turns: Messages) -> list[tuple[str, str]]:
    return [(turn["role"], turn["content"].strip()) for turn in turns if turn["role"] != "system"]


def _get_original_prompt(prompt: Messages, row: Row, parts: dict[str, str]) -> str | Messages:
    """Text where the data gives the prompt as text, and otherwise its turns."""
    if "prompt" not in parts:
        return "" if is_blank(prompt) else prompt
    value = row[parts["prompt"]]
    if isinstance(value, list | dict) or len(prompt) != 1:
        return prompt
    return prompt[0]["content"]


class DialogueReader:
    def __init__(self, data: DataConfig, kind: Kind, has_template: bool, scored: bool = False) -> None:
        self.data = data
        self.kind = kind
        self.has_template = has_template
        self.columns = ColumnMapper(data, kind, scored)
        self.two_systems = self.two_prompts = 0
        self.inputs = InputAppender(self.columns, data.strict_columns)
        self.unused = UnusedColumnChecker(self.columns)
        self.turn_parts = {"prompt", "completion", "chosen", "rejected", *["answer"] * self._takes_answer}
        self.read_as_turns: Counter[str] = Counter()
        self.message_fields: set[str] = set()

    def read(self, row: Row) -> Dialogue:
        if self._takes_answer and is_logged_episode(row) and "messages" not in self.columns.ignored:
            keep_sampled_replies(row, self.columns.asked)
        self.columns.lift(row)
        parts = self.columns.of(row)
        if self._takes_answer and self.data.compat_version > 1:
            drop_if_cut_off(row, parts)
        is_labelled = self.kind == "labelled" and "chosen" not in parts
        if "label" in parts and not (read_label(row, parts["label"]) or is_labelled):
            raise UnusableRow(LABELLED_FALSE)
        for part, key in parts.items():
            if part not in ("system", "input") and is_null(row[key]):  # `to_text` reads those two
                row[key] = None
            elif (
                isinstance(row[key], str)
                and part in self.turn_parts
                and (turns := parse_messages_strict(row[key], key))
            ):
                row[key] = turns
                self.read_as_turns[key] += 1
        dialogue = self._shaped(row, parts)
        dialogue.written = dialogue.written or _get_original_prompt(dialogue.prompt, row, parts)
        dialogue.digest = self._digest(dialogue, row)
        if self.data.strict_columns:
            self.unused.check_media(row, parts, [dialogue.prompt, *dialogue.replies])
        if self.data.strict_columns and "messages" in parts:
            self.unused.check_reply(row, parts, (dialogue.replies or [dialogue.prompt])[0])
        if (self.kind == "replies" or is_labelled) and (
            not dialogue.replies or is_blank(dialogue.replies[0])
        ):
            raise UnusableRow("with no reply")
        if dialogue.raw or ("text" in parts and "input" in parts):
            if self.data.system_prompt or self.data.prompt_template or "input" in parts:
                raise UserError(
                    "This row is plain text with no chat template, so it takes no data.system_prompt, "
                    "data.prompt_template or data.columns.input."
                )
            return dialogue
        if ("prompt" in parts or not self.columns.fields) and is_blank(dialogue.prompt):
            raise UnusableRow("with no prompt")
        self._dress(dialogue, row, parts)
        self._read_fields(dialogue)
        if self.data.strict_columns:
            self.unused.check(row, parts, dialogue.prompt, dialogue.replies)
        return dialogue

    def notes(self) -> list[str]:
        """For the run's summary, once every row is read."""
        notes = []
        for key, count in self.read_as_turns.items():
            notes.append(
                f"{key} holds messages written as a string in {count:,} rows, and is read as messages"
            )
        if self.two_systems:
            notes.append(f"{self.two_systems:,} rows use their own system message, not the system column")
        if self.two_prompts:
            notes.append(
                f"{self.two_prompts:,} rows use the prompt inside chosen and rejected, not the prompt column"
            )
        if self.inputs.are_in_prompts:
            notes.append("input is in the prompts already, and is not added")
        if fields := sorted(self.message_fields - _KNOWN_MESSAGE_FIELDS):
            notes.append(f"message fields not used, unless by the chat template: {format_names(fields)}")
        if unused := self.columns.unused():
            unless = ", unless by the reward" * (self.kind == "prompts")
            notes.append(f"columns not used{unless}: {format_names(unused, 50)}")
        return notes

    @property
    def _takes_answer(self) -> bool:
        """As the reply."""
        return self.kind in ("replies", "labelled")

    def _digest(self, dialogue: Dialogue, row: Row) -> int:
        replies = dialogue.replies[: {"prompts": 0, "replies": 1}.get(self.kind)]
        said: list[object] = [_get_roles_and_texts(turns) for turns in (dialogue.prompt, *replies)]
        if is_blank(dialogue.prompt):  # data.prompt_template makes it from other columns
            said += sorted(
                str(value) for key, value in row.items() if normalise_name(key) in self.columns.fields
            )
        return short_digest(repr(said))

    def _shaped(self, row: Row, parts: dict[str, str]) -> Dialogue:
        if "text" in parts:
            return self._text(to_text(row[parts["text"]], parts["text"]))
        if "chosen" in parts:
            return self._preference(row, parts)
        prompt = self._prompt(row, parts)
        if "messages" in parts:
            return split_conversation(prompt, self.kind)
        if key := parts.get("completion") or (parts["answer"] if self._takes_answer else None):
            return build_dialogue(prompt, [to_messages(row[key], "assistant", key)])
        return (
            split_conversation(prompt, self.kind)
            if prompt and "tool_calls" in prompt[-1]
            else build_dialogue(prompt, [])
        )

    def _read_fields(self, dialogue: Dialogue) -> None:
        """What the messages have besides a role and content."""
        for turns in (dialogue.prompt, *dialogue.replies):
            for number, turn in enumerate(turns):
                if len(turn) > 2:
                    if len(self.message_fields) < MAX_COLUMNS:
                        self.message_fields.update(map(str, turn))
                    if self.kind != "prompts" and turns is not dialogue.prompt:
                        turns[number] = normalise_weight(turn)

    def _prompt(self, row: Row, parts: dict[str, str]) -> Messages:
        prompt = _read_prompt_column(row, parts)
        if key := parts.get("input"):
            self.inputs.add(prompt, row, key)
        return prompt

    def _text(self, text: str) -> Dialogue:
        if self.kind == "prompts":
            return Dialogue(one_turn("user", text), [], text)
        return Dialogue(one_turn("user", ""), [one_turn("assistant", text)], raw=True)

    def _preference(self, row: Row, parts: dict[str, str]) -> Dialogue:
        keys = [parts[part] for part in ("chosen", "rejected") if part in parts]
        sides = read_sides(row, keys)
        if sides[0][0]["role"] != "assistant":  # whole dialogues
            return self._completed(split_shared_turns(sides), row, parts)
        has_prompt = "prompt" in parts or "messages" in parts
        if has_prompt and includes_prompt(row[keys[0]]):
            has_prompt = not is_blank(_read_prompt_column(row, parts))  # a table has a cell in every row
        if has_prompt or self.columns.fields - {"prompt"}:
            prompt = self._prompt(row, parts)
            # `messages` is often the whole of the chosen dialogue.
            return build_dialogue(
                prompt[:-1] if "messages" in parts and prompt[-1:] == sides[0] else prompt, sides
            )
        if (name := self.columns.prompt_of_pairs) and not includes_prompt(row[keys[0]]):
            raise UserError(f"The row has no {name}. Its columns are: {format_names(row)}.")
        if not all(isinstance(row[key], str) for key in keys):
            raise UserError(
                "chosen and rejected hold replies alone. Name the prompt with data.columns.prompt."
            )
        return self._completed(split_shared_text([row[key] for key in keys], self.has_template), row, parts)

    def _completed(self, dialogue: Dialogue, row: Row, parts: dict[str, str]) -> Dialogue:
        """Sides that hold their own prompt gain what the other columns have and they lack."""
        written = _read_prompt_column(row, parts)
        if not prepend_missing_turns(dialogue, written):
            if self.data.strict_columns:
                name = parts.get("prompt") or parts["messages"]
                raise UserError(
                    f"{parts['chosen']} is a whole conversation that lacks the text of {name}. Add that, or "
                    f"leave {name} out with {format_ignore_override(self.columns.ignored, name)}."
                )
            self.two_prompts += 1
        if key := parts.get("input"):
            self.inputs.add(dialogue.prompt, row, key, written)
        return dialogue

    def _dress(self, dialogue: Dialogue, row: Row, parts: dict[str, str]) -> None:
        """Add the prompt template, the history, the system prompt, the tools and the template's kwargs."""
        history = self._history(dialogue, row, parts)
        if self.data.prompt_template is not None:
            prompt = dialogue.prompt = list(dialogue.prompt)
            first = next((n for n, turn in enumerate(prompt) if turn["role"] == "user"), None)
            if first is None:
                raise UnusableRow("with no prompt")
            prompt[first] = prompt[first] | {"content": self._fill(prompt[first]["content"], row)}
            dialogue.written = dialogue.written or prompt[first]["content"]
        if history:
            self._add_history(dialogue, history)
        system = to_text(row[parts["system"]], parts["system"]) if "system" in parts else ""
        if system and dialogue.prompt[0]["role"] == "system":
            self.two_systems += system != dialogue.prompt[0]["content"]
        if (system := system or self.data.system_prompt or "") and dialogue.prompt[0]["role"] != "system":
            dialogue.prompt = one_turn("system", system) + dialogue.prompt
        if key := parts.get("tools"):
            dialogue.tools = parse_list(row[key], key) or None
        if (key := parts.get("functions")) and not dialogue.tools:
            dialogue.tools = functions_as_tools(row[key], key) or None
        if (key := parts.get("template_kwargs")) and (kwargs := parse_structured(row[key], key)):
            if not isinstance(kwargs, dict):
                raise UserError(f'{key} must be an object, such as {{"enable_thinking": false}}.')
            if reserved := RESERVED_TEMPLATE_KWARGS & kwargs.keys():
                raise UserError(f"{key} cannot set {min(reserved)}.")
            dialogue.template_kwargs = to_plain_floats(kwargs)

    def _history(self, dialogue: Dialogue, row: Row, parts: dict[str, str]) -> Messages:
        """None of it, if the prompt's turns start with it already."""
        if not (key := parts.get("history")) or not (history := read_history(row[key], key)):
            return []
        earlier, own = _get_roles_and_texts(history), _get_roles_and_texts(dialogue.prompt)
        if earlier and own[: len(earlier)] == earlier:
            return []
        if len(own) > 2 and earlier[-2:] == own[-3:-1]:
            raise UserError(
                f"The prompt's turns hold only the end of {key}. Make them agree, or leave it out with "
                f"{format_ignore_override(self.columns.ignored, key)}."
            )
        return history

    def _add_history(self, dialogue: Dialogue, history: Messages) -> None:
        """Imitation learns the earlier replies too, as it does a conversation's."""
        start = dialogue.prompt[0]["role"] == "system"
        turns = dialogue.prompt[:start] + history + dialogue.prompt[start:]
        if self.kind == "replies" and len(dialogue.prompt[start:]) == 1:
            whole = split_conversation(turns + dialogue.replies[0], self.kind)
            dialogue.prompt, dialogue.replies = whole.prompt, whole.replies
        else:
            dialogue.prompt = turns

    def _fill(self, prompt: str, row: Row) -> str:
        values = {normalise_name(key): value for key, value in row.items()} | {"prompt": prompt}

        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            if normalise_name(match[1]) not in values:
                raise UserError(
                    f"data.prompt_template has {match[0]}, but the columns are: {format_names(row)}. "
                    "Double a brace that is meant as text."
                )
            value = values[normalise_name(match[1])]
            return str(value) if isinstance(value, list | dict) else to_text(value, match[1])

        return TEMPLATE_FIELD.sub(fill, self.data.prompt_template or "")
