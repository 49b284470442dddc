"""Convert a dataset row to a `Dialogue` (prompt and replies), with its system prompt, history and tools."""

import re
from collections import Counter
from typing import Any

from padless.batch import Kind, Messages
from padless.chat.fields import (
    format_ignore_override,
    format_names,
    is_null,
    normalise_name,
    parse_list,
    parse_literal,
    parse_structured,
    to_plain_floats,
    to_text,
)
from padless.chat.messages import (
    STANDARD_FIELDS,
    Dialogue,
    MarkFn,
    UnusableRow,
    build_dialogue,
    check_unmarked,
    is_blank,
    normalise_weight,
    one_turn,
    parse_messages_strict,
    split_conversation,
    to_messages,
)
from padless.config import DataConfig
from padless.config.data import RESERVED_TEMPLATE_KWARGS
from padless.data.columns import (
    LABELLED_FALSE,
    TEMPLATE_FIELD,
    ColumnMap,
    ColumnMapper,
    drop_if_cut_off,
    is_logged_episode,
    keep_sampled_replies,
    read_label,
)
from padless.data.examples import short_digest
from padless.data.images import RowImages
from padless.data.preference_pairs import (
    is_hh_transcript,
    prepend_missing_turns,
    read_sides,
    split_shared_text,
    split_shared_turns,
)
from padless.data.rows import MAX_COLUMNS, Row
from padless.data.unused_columns import UnusedColumnChecker
from padless.errors import UserError
from padless.images.identity import is_marked

SHORT_INPUT = 16  # characters. A shorter `input` may occur in a prompt by chance


class DialogueReader:
    """Converts one dataset's rows to dialogues, and collects notes about them to print at start-up."""

    def __init__(
        self, data: DataConfig, kind: Kind, images: RowImages, has_template: bool, scored: bool = False
    ) -> None:
        self.data = data
        self.kind = kind
        self.has_template = has_template
        self._images, self._mark = images, images.mark
        self.mapper = ColumnMapper(data, kind, scored)
        self._inputs = InputAppender(self.mapper)
        self._unused = UnusedColumnChecker(self.mapper)
        self._answer_is_reply = kind in ("replies", "labelled")  # otherwise only rewards read the answer
        self._message_columns = {"prompt", "completion", "chosen", "rejected"}
        if self._answer_is_reply:
            self._message_columns.add("answer")
        self._num_conflicting_systems = self._num_conflicting_prompts = 0
        self._parsed_as_messages: Counter[str] = Counter()
        self._message_fields: set[str] = set()

    def read(self, row: Row) -> Dialogue:
        """Return the row's dialogue, or raise `UnusableRow`. The row's values are normalised in place."""
        mapper, strict = self.mapper, self.data.strict_columns
        if self._answer_is_reply and is_logged_episode(row) and "messages" not in mapper.ignored:
            keep_sampled_replies(row, mapper.configured, self.data)
        mapper.lift_nested(row)
        columns = mapper.map(row)
        if self._answer_is_reply and self.data.compat_version > 1:
            drop_if_cut_off(row, columns)
        is_labelled = self.kind == "labelled" and "chosen" not in columns
        if "label" in columns and not (read_label(row, columns["label"]) or is_labelled):
            raise UnusableRow(LABELLED_FALSE)
        self._normalise_values(row, columns)

        markers = self._images.read_column(row, columns)
        dialogue = self._read_messages(row, columns)
        if not dialogue.original_prompt:
            dialogue.original_prompt = _get_original_prompt(dialogue.prompt, row, columns)
        dialogue.digest = self._compute_digest(dialogue, row)
        if strict:
            self._unused.check_media(
                row, columns, [dialogue.prompt, *dialogue.replies], bool(self._images.keys)
            )
        if strict and "messages" in columns:
            self._unused.check_missing_reply(row, columns, (dialogue.replies or [dialogue.prompt])[0])
        needs_reply = self.kind == "replies" or is_labelled
        if needs_reply and (not dialogue.replies or is_blank(dialogue.replies[0])):
            raise UnusableRow("with no reply")
        if dialogue.raw or ("text" in columns and "input" in columns):
            if self.data.system_prompt or self.data.prompt_template or "input" in columns:
                raise UserError(
                    "This row is plain text with no chat template, so it cannot be combined with "
                    f"{self.data.key('system_prompt')}, {self.data.key('prompt_template')} or "
                    f"{self.data.key('columns.input')}."
                )
            return dialogue
        if ("prompt" in columns or not mapper.template_columns) and is_blank(dialogue.prompt) and not markers:
            raise UnusableRow("with no prompt")

        history = self._read_history(dialogue, row, columns)
        if self.data.prompt_template is not None:
            self._apply_prompt_template(dialogue, row)
        if history:
            self._add_history(dialogue, history)
        self._images.place(dialogue, markers, history)
        self._add_system_prompt(dialogue, row, columns)
        _add_tools_and_kwargs(dialogue, row, columns, self.data)
        self._read_extra_fields(dialogue)
        if self._images.keys:
            self._check_images(dialogue, row, markers)
        if strict:
            self._unused.check_labels_and_context(row, columns, dialogue.prompt, dialogue.replies)
        return dialogue

    def notes(self) -> list[str]:
        """Return notes to print at start-up about the rows read so far, such as which columns are unused."""
        notes = [
            f"{key} holds messages written as a string in {count:,} rows, and is read as messages"
            for key, count in self._parsed_as_messages.items()
        ]
        if count := self._num_conflicting_systems:
            notes.append(f"{count:,} rows use their own system message, not the system column")
        if count := self._num_conflicting_prompts:
            notes.append(f"{count:,} rows use the prompt inside chosen and rejected, not the prompt column")
        if self._inputs.already_in_prompts:
            notes.append("input is in the prompts already, and is not added")
        if fields := sorted(self._message_fields - STANDARD_FIELDS):
            notes.append(f"message fields not used, unless by the chat template: {format_names(fields)}")
        if unused := self.mapper.list_unused():
            unless = ", unless by the reward" if self.kind == "prompts" else ""
            notes.append(f"columns not used{unless}: {format_names(unused, 50)}")
        return notes

    def _check_images(self, dialogue: Dialogue, row: Row, markers: list[str]) -> None:
        """Raise if a reply to train on has an image, or if a column of text spells an image's marker."""
        for value in row.values():
            if isinstance(value, str) and value not in markers:
                check_unmarked(value)
        trained = [
            m
            for reply in dialogue.replies
            for m in reply
            if m["role"] == "assistant" and m.get("weight") != 0
        ]
        if self.kind != "prompts" and any(is_marked(message["content"]) for message in trained):
            raise UserError(
                "A reply has an image, but a model can only be trained to write text. Move the image to a "
                "user or tool message."
            )

    def _normalise_values(self, row: Row, columns: ColumnMap) -> None:
        """Replace NaN by None, and parse lists of messages that were saved as strings."""
        for column, key in columns.items():
            value = row[key]
            if column not in ("system", "input") and is_null(value):  # `to_text` reads those two
                row[key] = None
            elif isinstance(value, str) and column in self._message_columns:
                messages = parse_messages_strict(value, key)
                if messages:
                    row[key] = messages
                    self._parsed_as_messages[key] += 1

    def _compute_digest(self, dialogue: Dialogue, row: Row) -> int:
        """Hash the prompt and the replies that will be trained on, so that duplicate rows can be found."""
        num_replies = {"prompts": 0, "replies": 1}.get(self.kind)  # None keeps both sides of a pair
        used = (dialogue.prompt, *dialogue.replies[:num_replies])
        content: list[object] = [_get_roles_and_texts(messages) for messages in used]
        if is_blank(dialogue.prompt):  # data.prompt_template makes the prompt from other columns
            names = self.mapper.template_columns
            content += sorted(str(value) for key, value in row.items() if normalise_name(key) in names)
        return short_digest(repr(content))

    def _read_messages(self, row: Row, columns: ColumnMap) -> Dialogue:
        """Read the prompt and the replies from the row's text, preference, messages or completion columns."""
        if "text" in columns:
            text = to_text(row[columns["text"]], columns["text"])
            if self.kind == "prompts":
                return Dialogue(one_turn("user", text), [], text)
            return Dialogue(one_turn("user", ""), [one_turn("assistant", text)], raw=True)
        if "chosen" in columns:
            return self._read_pair(row, columns)
        prompt = self._read_prompt(row, columns)
        if "messages" in columns:
            return split_conversation(prompt, self.kind)
        if key := columns.get("completion") or (columns["answer"] if self._answer_is_reply else None):
            return build_dialogue(prompt, [to_messages(row[key], "assistant", key, self._mark)])
        if prompt and "tool_calls" in prompt[-1]:
            return split_conversation(prompt, self.kind)
        return build_dialogue(prompt, [])

    def _read_prompt(self, row: Row, columns: ColumnMap) -> Messages:
        prompt = _read_prompt_column(row, columns, self._mark)
        if key := columns.get("input"):
            self._inputs.append(prompt, row, key)
        return prompt

    def _read_pair(self, row: Row, columns: ColumnMap) -> Dialogue:
        keys = [columns[column] for column in ("chosen", "rejected") if column in columns]
        sides = read_sides(row, keys, self._mark)
        if sides[0][0]["role"] != "assistant":  # the sides are whole dialogues
            return self._merge_prompt_column(split_shared_turns(sides), row, columns)
        has_prompt = "prompt" in columns or "messages" in columns
        if has_prompt and is_hh_transcript(row[keys[0]]):
            has_prompt = not is_blank(
                _read_prompt_column(row, columns, self._mark)
            )  # a CSV has no absent cell
        if has_prompt or self.mapper.builds_prompt or self.mapper.template_columns - {"prompt"}:
            prompt = self._read_prompt(row, columns)
            if "messages" in columns and prompt[-1:] == sides[0]:  # often the whole of the chosen dialogue
                prompt = prompt[:-1]
            return build_dialogue(prompt, sides)
        if (name := self.mapper.prompt_column) and not is_hh_transcript(row[keys[0]]):
            raise UserError(f"The row has no {name}. Its columns are: {format_names(row)}.")
        if not all(isinstance(row[key], str) for key in keys):
            key = self.data.key("columns.prompt")
            raise UserError(
                f"chosen and rejected hold only replies, and no prompt column was found. Set {key}=<column>."
            )
        dialogue = split_shared_text([row[key] for key in keys], self.has_template)
        return self._merge_prompt_column(dialogue, row, columns)

    def _merge_prompt_column(self, dialogue: Dialogue, row: Row, columns: ColumnMap) -> Dialogue:
        """Add the row's `prompt` and `input` columns to a preference pair given as two full dialogues.

        Text that the dialogues already contain is not added again.
        """
        prompt_column = _read_prompt_column(row, columns, self._mark)
        if not prepend_missing_turns(dialogue, prompt_column):
            if self.data.strict_columns:
                name = columns.get("prompt") or columns["messages"]
                raise UserError(
                    f"{columns['chosen']} is a whole conversation, but does not contain the text of the "
                    f"column {name}. Add that text to both conversations, or ignore the column with "
                    f"{format_ignore_override(self.data, name)}."
                )
            self._num_conflicting_prompts += 1
        if key := columns.get("input"):
            self._inputs.append(dialogue.prompt, row, key, prompt_column)
        return dialogue

    def _apply_prompt_template(self, dialogue: Dialogue, row: Row) -> None:
        """Replace the first user message by `data.prompt_template`, with its `{...}` fields filled in."""
        prompt = dialogue.prompt = list(dialogue.prompt)
        first = next((index for index, message in enumerate(prompt) if message["role"] == "user"), None)
        if first is None:
            raise UnusableRow("with no prompt")
        values = {normalise_name(key): value for key, value in row.items()}
        values["prompt"] = prompt[first]["content"]
        if self.mapper.builds_prompt and is_marked(values["prompt"]):
            raise UserError(
                f"The first user message has an image, which {self.data.key('prompt_template')} would leave "
                "out. Put {prompt} in the template."
            )

        def fill(match: re.Match[str]) -> str:
            if match[1] is None:  # a doubled brace
                return match[0][0]
            if normalise_name(match[1]) not in values:
                raise UserError(
                    f"{self.data.key('prompt_template')} has {match[0]}, but the columns are: "
                    f"{format_names(row)}. Write a literal brace twice."
                )
            value = values[normalise_name(match[1])]
            return str(value) if isinstance(value, list | dict) else to_text(value, match[1])

        content = TEMPLATE_FIELD.sub(fill, self.data.prompt_template or "")
        prompt[first] = prompt[first] | {"content": content}
        dialogue.original_prompt = dialogue.original_prompt or content

    def _read_history(self, dialogue: Dialogue, row: Row, columns: ColumnMap) -> Messages:
        """Return the messages of the `history` column, or none if the prompt already starts with them."""
        key = columns.get("history")
        if not key:
            return []
        history = _parse_history(row[key], key, self.data, self._mark)
        if not history:
            return []
        earlier, current = _get_roles_and_texts(history), _get_roles_and_texts(dialogue.prompt)
        if earlier and current[: len(earlier)] == earlier:
            return []
        if len(current) > 2 and earlier[-2:] == current[-3:-1]:
            raise UserError(
                f"The prompt's messages already include only the end of {key}, so prepending it would "
                "repeat turns. Put all of the history in the prompt or none, or ignore the column with "
                f"{format_ignore_override(self.data, key)}."
            )
        return history

    def _add_history(self, dialogue: Dialogue, history: Messages) -> None:
        """Insert the history after any system message. SFT trains on the history's replies too."""
        start = 1 if dialogue.prompt[0]["role"] == "system" else 0
        messages = dialogue.prompt[:start] + history + dialogue.prompt[start:]
        if self.kind == "replies" and len(dialogue.prompt[start:]) == 1:
            resplit = split_conversation(messages + dialogue.replies[0], self.kind)
            dialogue.prompt, dialogue.replies = resplit.prompt, resplit.replies
        else:
            dialogue.prompt = messages

    def _add_system_prompt(self, dialogue: Dialogue, row: Row, columns: ColumnMap) -> None:
        """Prepend the `system` column or else `data.system_prompt`, unless there is a system message."""
        row_system = to_text(row[columns["system"]], columns["system"]) if "system" in columns else ""
        system = row_system or self.data.system_prompt
        if not system:
            return
        if dialogue.prompt[0]["role"] != "system":
            dialogue.prompt = one_turn("system", system) + dialogue.prompt
        elif row_system and row_system != dialogue.prompt[0]["content"]:
            self._num_conflicting_systems += 1

    def _read_extra_fields(self, dialogue: Dialogue) -> None:
        """Record the messages' extra field names, and turn flags like `train: false` into `weight: 0`."""
        for messages in (dialogue.prompt, *dialogue.replies):
            for index, message in enumerate(messages):
                if len(message) > 2:
                    if len(self._message_fields) < MAX_COLUMNS:
                        self._message_fields.update(map(str, message))
                    if self.kind != "prompts" and messages is not dialogue.prompt:
                        messages[index] = normalise_weight(message)


class InputAppender:
    """Appends Alpaca's `input` column to each prompt, unless the dataset's prompts already contain it.

    The first row that has an `input` decides for the whole dataset, so that all rows are treated alike.
    """

    def __init__(self, mapper: ColumnMapper) -> None:
        self._mapper, self.data = mapper, mapper.data
        self.already_in_prompts: bool | None = None

    def append(self, prompt: Messages, row: Row, key: str, prompt_column: Messages | None = None) -> None:
        """Append the row's `input` text, `row[key]`, to the prompt's last user message, in place.

        Pass `prompt_column` if `prompt` was extracted from whole chosen and rejected dialogues. It is the
        row's own prompt, and is disregarded when checking whether those dialogues already contain the input.
        """
        if isinstance(row[key], list | dict):
            raise UserError(
                f"The column {key} is appended to the prompt, so it must be text. Insert it with "
                f"{self.data.key('prompt_template')} instead, or leave it out with "
                f"{format_ignore_override(self.data, key)}."
            )
        text = to_text(row[key], key)
        stripped = text.strip()
        if not stripped:
            return
        last = next((message for message in reversed(prompt) if message["role"] == "user"), None)
        if last is None:
            raise UnusableRow("with no prompt")
        if prompt_column is not None:
            searched = prompt if len(stripped) >= SHORT_INPUT else [last]
            if stripped in _subtract_prompt(searched, prompt_column):
                return
        if self._mapper.always_adds_input or not self._is_already_in(last["content"], stripped, key):
            last["content"] += f"\n\n{text}"

    def _is_already_in(self, prompt: str, text: str, key: str) -> bool:
        stands_apart = f"\n{text}\n" in f"\n{prompt}\n" or prompt.rstrip().endswith(f": {text}")
        if self.already_in_prompts is None:
            self.already_in_prompts = stands_apart or (len(text) >= SHORT_INPUT and text in prompt)
        if self.already_in_prompts and self.data.strict_columns and not stands_apart:
            raise UserError(
                f"The first prompt already contains the text of its {key} column, but it is not clear that "
                f"all prompts do. Append {key} to every prompt with {self.data.key('columns.input')}={key}, "
                "or leave it out with "
                f"{format_ignore_override(self.data, key)}."
            )
        return self.already_in_prompts


def _subtract_prompt(messages: Messages, prompt_column: Messages) -> str:
    """Return the text of the non-assistant messages, with the prompt column's text removed."""
    text = "\n".join(message["content"] for message in messages if message["role"] != "assistant")
    for message in prompt_column:
        text = text.replace(message["content"].strip(), "", 1)
    return text


def _read_prompt_column(row: Row, columns: ColumnMap, mark: MarkFn) -> Messages:
    if key := columns.get("messages"):
        return to_messages(parse_structured(row[key], key) or [], "user", key, mark)
    if key := columns.get("prompt"):
        return to_messages(row[key], "user", key, mark)
    return one_turn("user", "")  # for the prompt template to fill


def _get_original_prompt(prompt: Messages, row: Row, columns: ColumnMap) -> str | Messages:
    """Return the prompt as a string if the row gives it as one, and otherwise as messages."""
    if "prompt" not in columns:
        return "" if is_blank(prompt) else prompt
    if isinstance(row[columns["prompt"]], list | dict) or len(prompt) != 1:
        return prompt
    return prompt[0]["content"]


def _get_roles_and_texts(messages: Messages) -> list[tuple[str, str]]:
    return [(turn["role"], turn["content"].strip()) for turn in messages if turn["role"] != "system"]


def _parse_history(value: Any, key: str, data: DataConfig, mark: MarkFn) -> Messages:
    """Parse a `history` column, which holds Alpaca's [question, reply] pairs or messages."""
    history = value or []
    if isinstance(value, str):
        history = parse_literal(value) if value.strip() else []
    if isinstance(history, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair)]
    if not (isinstance(history, list) and all(isinstance(message, dict) for message in history)):
        raise UserError(
            f"{key} must be messages or [question, reply] pairs, because it is read as the chat history. "
            f"If the column holds plain text, set {data.key('columns.input')}={key} to append it to the "
            f"prompt, or {format_ignore_override(data, key)} to ignore it."
        )
    return to_messages(history, "user", key, mark)


def _add_tools_and_kwargs(dialogue: Dialogue, row: Row, columns: ColumnMap, data: DataConfig) -> None:
    """Set the dialogue's tools and chat template variables from the row's columns."""
    if key := columns.get("tools"):
        dialogue.tools = parse_list(row[key], key) or None
    if not dialogue.tools and (key := columns.get("functions")):
        functions = parse_list(row[key], key)
        if not all(isinstance(f, dict) and f.keys() & {"name", "function"} for f in functions):
            override = format_ignore_override(data, key)
            raise UserError(
                f"The column {key} must list tool schemas, each with a name. To ignore it, set {override}."
            )
        tools = [f if "function" in f else {"type": "function", "function": f} for f in functions]
        dialogue.tools = tools or None
    if key := columns.get("template_kwargs"):
        kwargs = parse_structured(row[key], key) or {}
        if not isinstance(kwargs, dict):
            raise UserError(f'{key} must be an object, such as {{"enable_thinking": false}}.')
        if reserved := RESERVED_TEMPLATE_KWARGS & kwargs.keys():
            raise UserError(f"{key} cannot set {min(reserved)}.")
        dialogue.template_kwargs = to_plain_floats(kwargs)
