"""Map a dataset's columns to the standard ones, such as `prompt`, `completion`, `chosen` and `messages`.

A *key* is a column's name as the row has it, and a *name* is a key after `normalise_name`. A *shape* is a set
of standard columns that makes a complete row, such as prompt and completion.

An RL run's `samples.jsonl` can be read as SFT data too; the functions at the end of the file handle it.
"""

import re
from collections.abc import Iterable
from dataclasses import asdict
from itertools import takewhile
from typing import Any

from padless.batch import Kind, last_conversation
from padless.chat.call_tree import reply_indices
from padless.chat.fields import (
    format_ignore_override,
    format_names,
    is_null,
    normalise_name,
    parse_flag,
    parse_literal,
    parse_structured,
)
from padless.chat.messages import IMAGE_NAMES, UnusableRow, to_messages
from padless.config import DataConfig
from padless.data.rows import MAX_COLUMNS, Row
from padless.errors import UserError
from padless.images.identity import IMAGE_TAG
from padless.images.sources import is_image_part

ColumnMap = dict[str, str]  # from a standard column to the row's key

# The names under which datasets commonly store each standard column, in order of preference.
USUAL_NAMES = {
    "prompt": ("prompt", "question", "instruction", "problem", "query", "input"),
    "completion": ("completion", "response", "output", "reply", "solution", "target"),
    "answer": ("answer", "ground_truth", "final_answer"),
    "chosen": ("chosen", "response_chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "response_rejected", "rejected_response", "non_preferred_output"),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "functions": ("functions",),  # OpenAI's older form of `tools`
    "input": ("input", "context"),  # Alpaca's, which goes below the prompt
    "history": ("history",),
    "template_kwargs": ("chat_template_kwargs",),
}
LABEL_NAMES = ("label", "is_correct", "correct", "desirable")
# Reasons for dropping a row.
LABELLED_FALSE = "whose label is false"
NO_COMPLETE_REPLY = "of samples with no whole reply"
# Columns that identify a row from an RL run's `samples.jsonl`, and those that a multi-turn row adds.
_SAMPLE_KEYS = frozenset({"step", "index", "truncated", "reward"})
_EPISODE_KEYS = frozenset({"messages", "turns", "end", "tool_calls", "tool_errors"})
PROMPT_DIGEST = "prompt_digest"  # the column that identifies a row of `padless generate`
# The sets of columns that each kind of training data can be read from, in order of preference.
_PAIRS = (("prompt", "chosen", "rejected"), ("messages", "chosen", "rejected"), ("chosen", "rejected"))
SHAPES: dict[Kind, tuple[tuple[str, ...], ...]] = {
    "replies": (
        ("messages",),
        ("prompt", "completion"),
        ("prompt", "answer"),
        ("prompt", "chosen"),
        ("messages", "chosen"),
        ("chosen", "rejected"),
        ("text",),
    ),
    "pairs": _PAIRS,
    "labelled": (
        ("prompt", "completion", "label"),
        ("prompt", "answer", "label"),
        ("messages", "label"),
        *_PAIRS,
    ),
    "prompts": (
        ("prompt", "answer"),
        ("messages",),
        ("prompt", "completion"),
        ("prompt", "chosen"),
        ("prompt",),
        ("chosen", "rejected"),
        ("text",),
    ),
}
_NEEDED_COLUMNS = {
    "replies": "prompt and completion (or answer), or messages, or text",
    "pairs": "chosen and rejected, with or without prompt",
    "labelled": "prompt, completion and label, or messages and label, or chosen and rejected",
    "prompts": "prompt or messages",
}
# In `data.prompt_template`: a doubled brace, or a column's name in braces. Other braces are text.
TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")


def find_template_columns(data: DataConfig) -> set[str]:
    """Return the names of the columns that `data.prompt_template` refers to."""
    return {normalise_name(name) for name in TEMPLATE_FIELD.findall(data.prompt_template or "") if name}


def get_configured_names(data: DataConfig) -> set[str]:
    """Return the column names that the user set in `data.columns`. `info.answer` also gives `info`."""
    names = [normalise_name(name) for name in asdict(data.columns).values() if name]
    return {*names, *(name.partition(".")[0] for name in names)}


def get_known_names(data: DataConfig) -> frozenset[str]:
    """Return all built-in and user-configured column names, used to recognise a file's header or rows."""
    return frozenset(get_configured_names(data).union(find_template_columns(data), *USUAL_NAMES.values()))


def get_nested_field(row: Row, dotted_name: str) -> Any:
    """Return the value at a path such as `info.answer`, or None. Objects saved as strings are parsed."""
    value: Any = row
    for step in dotted_name.split("."):
        value = parse_literal(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            return None
        value = next((item for key, item in value.items() if normalise_name(str(key)) == step), None)
    return value


def read_label(row: Row, key: str) -> bool:
    label = parse_flag(row[key])
    if label is None:
        raise UserError(f"{key} must be true or false, not {str(row[key])[:40]!r}.")
    return label


class ColumnMapper:
    """Finds which of a dataset's columns is the `prompt`, the `completion`, `chosen` and so on.

    The first row decides which columns are required, and a later row that lacks one is an error. The
    exception is a row whose `chosen` and `rejected` are complete dialogues, which needs no prompt column.
    """

    def __init__(self, data: DataConfig, kind: Kind, scored: bool = False) -> None:
        self.data = data
        self.kind, self.takes_margin = kind, scored and kind == "pairs"
        if data.columns.margin and not self.takes_margin:
            raise UserError(
                f"{data.key('columns.margin')} applies only when training a reward model (reward_model.py)."
            )
        self._usual_names = dict(USUAL_NAMES)
        if kind == "labelled":
            self._usual_names["label"] = LABEL_NAMES
        if self.takes_margin:
            self._usual_names["margin"] = ("margin",)
        if not data.columns.images and data.compat_version > 1:
            self._usual_names |= {name: (name,) for name in IMAGE_NAMES}
        names = asdict(data.columns)
        self.configured = {column: normalise_name(name) for column, name in names.items() if name}
        self.template_columns = find_template_columns(data)
        self.ignored = set(map(normalise_name, data.ignore_columns))
        if both := self.ignored & {*self.configured.values(), *self.template_columns}:
            raise UserError(
                f"{data.key('ignore_columns')} lists the column {min(both)}, but {data.key('columns')} or "
                f"{data.key('prompt_template')} uses it. Remove it from one of them."
            )
        # Whether `data.prompt_template` makes the prompt from other columns, or from the image alone.
        has_fields = bool(self.template_columns) or IMAGE_TAG in (data.prompt_template or "")
        self.builds_prompt = has_fields and "prompt" not in self.template_columns
        if data.prompt_template is not None and not has_fields:
            raise UserError(
                f"{data.key('prompt_template')} must hold {{prompt}}, or another column's name in braces."
            )
        self.mapped: ColumnMap = {}  # merged over all rows so far
        self._nested_names = [name for name in self.configured.values() if "." in name]
        self._used_names = self.template_columns | get_configured_names(data)
        self._required: dict[str, str] = {}  # the first row's columns, as {standard column: name}
        self._seen_keys: dict[str, None] = {}  # an ordered set
        self._cache: dict[tuple[str, ...], tuple[ColumnMap, list[str]]] = {}  # `_match`, by the row's keys

    def lift_nested(self, row: Row) -> None:
        """Copy nested fields that are used as columns, such as `info.answer`, to the row's top level."""
        for name in self._nested_names:
            if name not in map(normalise_name, row) and (value := get_nested_field(row, name)) is not None:
                row[name] = value
        # OpenAI's preference format has the messages and the tools under `input`.
        if "preferred_output" in row and "input" in row and get_nested_field(row, "input.messages"):
            for key, value in parse_structured(row.pop("input"), "input").items():
                row.setdefault("prompt" if key == "messages" else key, value)

    def map(self, row: Row) -> ColumnMap:
        """Map each standard column that the row has to its key in the row, as in `{"prompt": "Question"}`."""
        keys = tuple(row)
        if keys not in self._cache:
            if len(self._cache) > MAX_COLUMNS:
                self._cache.clear()
            self._seen_keys.update(dict.fromkeys(keys))
            if len(self._seen_keys) > MAX_COLUMNS:
                raise UserError(f"The data is over the limit of {MAX_COLUMNS:,} columns.")
            columns, _ = self._cache[keys] = self._match(row)
            self.mapped = columns | self.mapped
            self._used_names.update(map(normalise_name, columns.values()))
        columns, skipped_keys = self._cache[keys]
        if skipped_keys and self.data.strict_columns:
            self._check_skipped(row, skipped_keys)
        return columns

    @property
    def always_adds_input(self) -> bool:
        """Whether Alpaca's `input` column is appended to every prompt, even one that seems to contain it."""
        return "input" in self.configured or self._required.get("prompt") == "instruction"

    @property
    def prompt_column(self) -> str | None:
        """The name of the column that holds the prompt in the dataset's first row, or None."""
        return self._required.get("prompt") or self._required.get("messages")

    def list_unused(self) -> list[str]:
        return [key for key in self._seen_keys if normalise_name(key) not in self._used_names]

    def check_all_found(self) -> None:
        """Raise if a column that `data.columns` names was in none of the rows."""
        for column, name in self.configured.items():
            if name not in map(normalise_name, self._seen_keys):
                raise self._missing_column_error(column, self._seen_keys)

    def _missing_column_error(self, column: str, keys: Iterable[str]) -> UserError:
        return UserError(
            f"{self.data.key('columns')}.{column} is {self.configured[column]}, but the columns are: "
            f"{format_names(keys)}."
        )

    def _match(self, row: Row) -> tuple[ColumnMap, list[str]]:
        """Map the columns that padless reads, such as `prompt`, to the row's keys. Also return skipped keys.

        The dataset's first row decides which columns are read. For instance, if that row has only `prompt`
        and `completion`, a later row's `messages` is skipped.
        """
        keys = tuple(row)
        keys_by_name = {normalise_name(key): key for key in keys if normalise_name(key) not in self.ignored}
        found = {column: name for column, name in self.configured.items() if name in keys_by_name}
        # A reply that `padless generate` wrote must become neither a prompt's history nor its answer.
        model_wrote = ("messages", "completion") if self.kind == "prompts" and PROMPT_DIGEST in row else ()
        for column, usual in self._usual_names.items():
            usual = tuple(name for name in usual if name not in model_wrote)
            free = [name for name in usual if name in keys_by_name and name not in found.values()]
            if free and column not in self.configured:
                found[column] = free[0]
        if not self._required or is_logged_sample(row):  # a run's log may mix episodes and single replies
            self._required = self._choose_shape(found, keys)
            has_both = self.kind == "replies" and "messages" in self._required and "chosen" in found
            if has_both and _lacks_reply(row, keys_by_name[found["messages"]], keys_by_name[found["chosen"]]):
                self._required["chosen"] = found["chosen"]
        required = self._get_required(found, keys_by_name)
        for name in required.values():
            if name not in keys_by_name:
                raise UserError(f"The row has no {name}. Its columns are: {format_names(keys)}.")

        optional = self._list_optional(required, found, keys_by_name)
        names = required | {column: found[column] for column in optional if column in found}
        for name in names.values():
            alike = [repr(key) for key in keys if normalise_name(key) == name]
            if len(alike) > 1:
                raise UserError(f"The columns {format_names(alike)} differ only in case or spacing.")
        for column in ("completion", "answer", "chosen"):
            if names.get(column) in self.template_columns:
                name = names[column]
                raise UserError(
                    f"{self.data.key('prompt_template')} would give away {name} by putting it in the prompt, "
                    f"but that column is what the model should answer. "
                    f"If the braces are meant as text, write {{{{{name}}}}}."
                )
        row_shape = self._find_best_shape(found) or ()
        skipped = [
            keys_by_name[found[column]] for column in row_shape if column in found and column not in names
        ]
        return {column: keys_by_name[name] for column, name in names.items()}, skipped

    def _get_required(self, found: dict[str, str], keys_by_name: dict[str, str]) -> dict[str, str]:
        """Return the columns that this row must have, as {standard column: name in the dataset}.

        Normally these are the columns read from the dataset's first row. But a row with `chosen` and
        `rejected` may lack a prompt column. And in a dataset of prompts, a row without an `answer` column
        gets its `completion` or `chosen` column read in its place.
        """
        required = self._required
        if "chosen" in required and self.prompt_column not in keys_by_name:
            sides = {column: found[column] for column in ("chosen", "rejected") if column in found}
            if len(sides) == 2:
                prompt = _pick_first(found, "prompt", "messages")
                return prompt | sides | {column: required[column] for column in sides if column in required}
        if required.keys() == {"prompt"} and "answer" not in found:  # a reply stands in for the answer
            return required | _pick_first(found, "completion", "chosen")
        return required

    def _list_optional(
        self, required: dict[str, str], found: dict[str, str], keys_by_name: dict[str, str]
    ) -> list[str]:
        """List the optional standard columns, such as `system` and `tools`, that apply to this row."""
        optional = [] if "text" in required else ["system", "tools", "functions", "template_kwargs"]
        if self.kind == "prompts":
            optional.append("answer")
        if "prompt" in required and found.get("history") not in self.template_columns:
            optional.append("history")
        if self._takes_input(required, found, keys_by_name):
            optional.append("input")
        if "text" not in required or self.kind == "prompts":
            optional += [name for name in IMAGE_NAMES if found.get(name) not in self.template_columns]
        optional.append("margin")
        if "label" in self.configured:
            optional.append("label")
        return optional

    def _takes_input(
        self, required: dict[str, str], found: dict[str, str], keys_by_name: dict[str, str]
    ) -> bool:
        if found.get("input") in self.template_columns:
            return False
        if self.always_adds_input or "prompt" not in required:
            return self.always_adds_input
        # If the row has `instruction` too, its `prompt` is assumed to be instruction + input already.
        return found.get("input") == "input" and "instruction" not in keys_by_name

    def _check_skipped(self, row: Row, skipped_keys: list[str]) -> None:
        """Raise if the row has values that would be ignored because the first row lacks their columns."""
        if all(not is_null(row[key]) and row[key] not in ("", []) for key in skipped_keys):
            key = skipped_keys[0]
            raise UserError(
                f"This row has {key}, which the first row lacks. That column would be ignored, and only "
                f"{format_names(self._required.values())} read. Give all rows the same columns, load each "
                "kind of row as its own dataset with data=mix, or leave the column out with "
                f"{format_ignore_override(self.data, key)}."
            )

    def _choose_shape(self, found: dict[str, str], keys: tuple[str, ...]) -> dict[str, str]:
        """Choose the columns to read, such as prompt and completion, or raise if no known set fits."""
        may_be_absent = {"system", "tools", "input", "history", "margin", "images"}
        if self.kind == "prompts":
            may_be_absent.add("answer")
        if found.keys() >= {"chosen", "rejected"}:
            may_be_absent.add("prompt")
        for column in self.configured:
            if column not in found and column not in may_be_absent:
                raise self._missing_column_error(column, keys)
        if shape := self._find_best_shape(found):
            if required := {column: found[column] for column in shape if column in found}:
                return required
            # `data.prompt_template` builds the prompt from other columns, so require only one of those.
            subjects = self.template_columns or {found[name] for name in IMAGE_NAMES if name in found}
            if names := subjects & set(map(normalise_name, keys)):
                return {"subject": min(names)}
        raise UserError(
            f"Needed columns: {_NEEDED_COLUMNS[self.kind]}. Found: {format_names(keys)}. "
            f"Map your columns to these with overrides such as {self.data.key('columns.prompt')}=<column>."
        )

    def _find_best_shape(self, found: dict[str, str]) -> tuple[str, ...] | None:
        """Return the supported set of columns, such as ("prompt", "completion"), that best fits `found`.

        The set with the most columns that the user named in `data.columns` wins, and then the first in
        `SHAPES`.
        """
        available = set(found)
        if self.builds_prompt:
            available.add("prompt")
        fitting = [shape for shape in SHAPES[self.kind] if set(shape) <= available]
        return max(fitting, key=lambda shape: len(self.configured.keys() & shape), default=None)


def _pick_first(found: dict[str, str], *columns: str) -> dict[str, str]:
    """Return `{column: found[column]}` for the first of `columns` that is in `found`, or else {}."""
    return next(({column: found[column]} for column in columns if column in found), {})


def _lacks_reply(row: Row, messages_key: str, chosen_key: str) -> bool:
    """Return whether the row's messages end without an assistant reply, and `chosen` can supply one."""
    turns = parse_structured(row[messages_key], messages_key) or []
    messages = to_messages(turns, "user", messages_key, _skip_image)
    awaits_reply = bool(messages) and messages[-1]["role"] != "assistant"
    return awaits_reply and isinstance(row[chosen_key], str | list | dict)


def _skip_image(part: Any) -> str:
    return ""


def _has_image(turn: dict[str, Any]) -> bool:
    return isinstance(turn.get("content"), list) and any(map(is_image_part, turn["content"]))


def is_logged_sample(row: Row) -> bool:
    return row.keys() >= _SAMPLE_KEYS


def is_logged_episode(row: Row) -> bool:
    return row.keys() >= _EPISODE_KEYS and row["messages"] not in (None, "")


def drop_if_cut_off(row: Row, columns: dict[str, str]) -> None:
    """Raise `UnusableRow` for a row from an RL run's `samples.jsonl` whose completion was truncated.

    Training would add an end-of-turn token that the model never generated.
    """
    is_trained_on = columns.get("completion") == "completion" and is_logged_sample(row)
    if is_trained_on and parse_flag(row["truncated"]) and row.get("end") != "out_of_turns":
        raise UnusableRow(NO_COMPLETE_REPLY)


def keep_sampled_replies(row: Row, configured: dict[str, str], data: DataConfig) -> None:
    """Prepare a multi-turn row from an RL run's `samples.jsonl` for SFT, in place.

    Only the complete replies that the model generated are trained on: assistant messages that were part of
    the prompt get a `weight` of 0, and a truncated last reply is removed. The `prompt` column is removed too,
    since `messages` includes it. `configured` is `data.columns`, with normalised names.
    """
    if configured.get("prompt") == "messages":
        raise UserError(
            "This row is an episode from an RL run's samples.jsonl. Its `messages` include the replies, so "
            f"that column cannot be the prompt. Remove {data.key('columns.prompt')}."
        )
    if "prompt" in configured or "completion" in configured:
        return
    turns = parse_structured(row["messages"], "messages")
    messages = to_messages(turns, "user", "messages", _skip_image)
    if isinstance(turns, list) and len(turns) == len(messages):  # keep the images, for the row's reader
        messages = [
            message | {"content": turn["content"]} if _has_image(turn) else message
            for message, turn in zip(messages, turns)
        ]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        sampled = replies[max(len(replies) - int(float(row["turns"])), 0) :]
    except (TypeError, ValueError, OverflowError):
        raise UserError(
            f"A logged episode's `turns` must be its number of replies, not {str(row['turns'])[:40]!r}."
        ) from None
    # An agent may write assistant messages itself. `calls` may also be a dataset's own column.
    calls = row.get("calls")
    if isinstance(calls, list) and calls and isinstance(calls[0], dict) and "finish_reason" in calls[0]:
        complete = takewhile(lambda turn: calls[turn]["finish_reason"] != "length", last_conversation(calls))
        sampled = list(map(reply_indices(calls).__getitem__, complete))
    elif row["end"] == "cut_off" or (row["end"] == "out_of_room" and sampled[-1:] == [len(messages) - 1]):
        sampled = sampled[:-1]
    for index in set(replies).difference(sampled):
        messages[index]["weight"] = 0
    if not sampled:
        raise UnusableRow(NO_COMPLETE_REPLY)
    row["messages"] = messages[: sampled[-1] + 1]
    row.pop("prompt", None)
