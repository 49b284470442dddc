"""Which column plays which part."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from padless.batch import Kind, Messages
from padless.chat.dialogue import UnusableRow
from padless.chat.fields import (
    format_ignore_override,
    format_names,
    is_null,
    normalise_name,
    parse_flag,
    parse_literal,
    parse_structured,
)
from padless.chat.messages import read_input, to_messages
from padless.config import DataConfig
from padless.data.logged_episodes import is_logged_sample
from padless.data.rows import MAX_COLUMNS, Row
from padless.errors import UserError

# The usual names of each part, the likeliest first.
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
LABELLED_FALSE = "whose label is false"
# The sets of parts that make a row, the most wanted first.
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
    return {normalise_name(name) for name in TEMPLATE_FIELD.findall(data.prompt_template or "") if name}


def get_configured_names(data: DataConfig) -> set[str]:
    names = [normalise_name(name) for name in asdict(data.columns).values() if name]
    return {*names, *(name.partition(".")[0] for name in names)}


def get_known_names(data: DataConfig) -> frozenset[str]:
    """The names by which a table's header is told from a title."""
    return frozenset(get_configured_names(data).union(find_template_columns(data), *USUAL_NAMES.values()))


class ColumnMapper:
    """The first row settles the shape, so that a later row that lacks a part is an error.

    A pair may do without its prompt's column, if its sides are whole dialogues.
    """

    def __init__(self, data: DataConfig, kind: Kind, scored: bool = False) -> None:
        self.kind, self.takes_margin = kind, scored and kind == "pairs"
        if data.columns.margin and not self.takes_margin:
            raise UserError("data.columns.margin is for a reward model's pairs, as in reward_model.py.")
        own = (
            {"label": LABEL_NAMES}
            if kind == "labelled"
            else {"margin": ("margin",)}
            if self.takes_margin
            else {}
        )
        self.strict = data.strict_columns
        self.usual_names = USUAL_NAMES | own
        self.asked = {part: normalise_name(name) for part, name in asdict(data.columns).items() if name}
        self.fields = find_template_columns(data)
        self.ignored = set(map(normalise_name, data.ignore_columns))
        if both := self.ignored & {*self.asked.values(), *self.fields}:
            raise UserError(f"data.ignore_columns has {min(both)}, which another key asks for.")
        self.nested = [name for name in self.asked.values() if "." in name]
        self.used = self.fields | get_configured_names(data)  # plain names
        if data.prompt_template is not None and not self.fields:
            raise UserError("data.prompt_template must hold {prompt}, or another column's name in braces.")
        self.required: dict[str, str] = {}  # part -> plain name
        self.taken: dict[str, str] = {}  # part -> name, over all rows
        self.seen: dict[str, None] = {}  # every column's name, in order
        # For each set of keys: the key of each part, and the keys that only the first row's shape rules out.
        self._by_keys: dict[tuple[str, ...], tuple[dict[str, str], list[str]]] = {}

    def lift(self, row: Row) -> None:
        """Make columns of the nested fields that play a part."""
        for name in self.nested:
            if name not in map(normalise_name, row) and (value := get_nested_field(row, name)) is not None:
                row[name] = value
        if (
            "preferred_output" in row and "input" in row and get_nested_field(row, "input.messages")
        ):  # OpenAI's
            for key, value in parse_structured(row.pop("input"), "input").items():
                row.setdefault("prompt" if key == "messages" else key, value)

    @property
    def always_adds_input(self) -> bool:
        return "input" in self.asked or self.required.get("prompt") == "instruction"

    @property
    def prompt_of_pairs(self) -> str | None:
        """The column that the first pair has its prompt in, if any."""
        return self.required.get("prompt") or self.required.get("messages")

    def unused(self) -> list[str]:
        return [key for key in self.seen if normalise_name(key) not in self.used]

    def of(self, row: Row) -> dict[str, str]:
        """Part -> key, which is the same for all rows with these keys."""
        keys = tuple(row)
        if keys not in self._by_keys:
            if len(self._by_keys) > MAX_COLUMNS:
                self._by_keys.clear()
            self.seen.update(dict.fromkeys(keys))
            if len(self.seen) > MAX_COLUMNS:
                raise UserError(f"The data is over the limit of {MAX_COLUMNS:,} columns.")
            parts, _ = self._by_keys[keys] = self._match(row)
            self.taken = parts | self.taken
            self.used.update(map(normalise_name, parts.values()))
        parts, passed_over = self._by_keys[keys]
        if passed_over and self.strict:
            self._check_empty(row, passed_over)
        return parts

    def check_all_found(self) -> None:
        """Optional columns may be absent from any row, but not from all."""
        for part, name in self.asked.items():
            if name not in map(normalise_name, self.seen):
                raise self._absent(part, self.seen)

    def _absent(self, part: str, keys: Iterable[str]) -> UserError:
        return UserError(
            f"data.columns.{part} is {self.asked[part]}, but the columns are: {format_names(keys)}."
        )

    def _match(self, row: Row) -> tuple[dict[str, str], list[str]]:
        keys = tuple(row)
        names = {normalise_name(key): key for key in keys if normalise_name(key) not in self.ignored}
        found = {part: name for part, name in self.asked.items() if name in names}
        for part, usual in self.usual_names.items():
            free = [name for name in usual if name in names and name not in found.values()]
            if free and part not in self.asked:
                found[part] = free[0]
        if not self.required or is_logged_sample(row):  # a mix logs episodes among single replies
            self.required = self._shape(found, keys)
            if (
                self.kind == "replies"
                and "messages" in self.required
                and "chosen" in found
                and _lacks_reply(row, names[found["messages"]], names[found["chosen"]])
            ):
                self.required["chosen"] = found["chosen"]
        required = self._required_of_row(found, names)
        for name in required.values():
            if name not in names:
                raise UserError(f"The row has no {name}. Its columns are: {format_names(keys)}.")

        optional = ["system", "tools", "functions", "template_kwargs"] * ("text" not in required)
        optional += ["answer"] * (self.kind == "prompts")
        optional += ["history"] * ("prompt" in required and found.get("history") not in self.fields)
        optional += ["input"] * self._takes_input(required, found, names) + ["margin"]
        optional += ["label"] * ("label" in self.asked)
        parts = required | {part: found[part] for part in optional if part in found}
        for name in parts.values():
            if len(alike := [key for key in keys if normalise_name(key) == name]) > 1:
                raise UserError(
                    f"The columns {format_names(map(repr, alike))} differ only in case or spacing."
                )
        for part in ("completion", "answer", "chosen"):
            if parts.get(part) in self.fields:
                name = parts[part]
                raise UserError(
                    f"data.prompt_template would give away {name}. For the word, write {{{{{name}}}}}."
                )
        own_shape = self._best_shape(found) or ()
        passed_over = [names[found[part]] for part in own_shape if part in found and part not in parts]
        return {part: names[name] for part, name in parts.items()}, passed_over

    def _required_of_row(self, found: dict[str, str], names: dict[str, str]) -> dict[str, str]:
        """The first row's parts, but for those that only some rows need to have."""
        required = self.required
        if "chosen" in required and self.prompt_of_pairs not in names:
            sides = {part: found[part] for part in ("chosen", "rejected") if part in found}
            prompt = next(({part: found[part]} for part in ("prompt", "messages") if part in found), {})
            if len(sides) == 2:
                return prompt | sides | {part: required[part] for part in sides if part in required}
        if required.keys() == {"prompt"} and "answer" not in found:  # a reply stands in for the answer
            return required | next(({p: found[p]} for p in ("completion", "chosen") if p in found), {})
        return required

    def _check_empty(self, row: Row, passed_over: list[str]) -> None:
        """The row would be read from these columns if it came first."""
        extra = [key for key in passed_over if not is_null(row[key]) and row[key] not in ("", [])]
        if extra == passed_over:
            raise UserError(
                f"This row has {extra[0]}, which the first row lacks, so it would be read from "
                f"{format_names(self.required.values())} alone. Give all rows the same columns, load each kind as "
                f"a source of data=mix, or leave the column out with {format_ignore_override(self.ignored, extra[0])}."
            )

    def _takes_input(self, required: dict[str, str], found: dict[str, str], names: dict[str, str]) -> bool:
        if found.get("input") in self.fields:
            return False
        if self.always_adds_input or "prompt" not in required:
            return self.always_adds_input
        # A `prompt` beside Alpaca's own columns was made from them, and has the input already.
        return found.get("input") == "input" and "instruction" not in names

    def _shape(self, found: dict[str, str], keys: tuple[str, ...]) -> dict[str, str]:
        is_pair = found.keys() >= {"chosen", "rejected"}
        for part in self.asked.keys() - found.keys() - {"system", "tools", "input", "history", "margin"}:
            if (part, self.kind) != ("answer", "prompts") and not (part == "prompt" and is_pair):
                raise self._absent(part, keys)
        if shape := self._best_shape(found):
            if required := {part: found[part] for part in shape if part in found}:
                return required
            if named := self.fields & set(map(normalise_name, keys)):
                return {"subject": min(named)}
        raise UserError(
            f"Needed columns: {_NEEDED_COLUMNS[self.kind]}. Found: {format_names(keys)}. "
            "Name yours with data.columns.prompt=... and the like."
        )

    def _best_shape(self, found: dict[str, str]) -> tuple[str, ...] | None:
        # A template that is filled from other columns stands in for the prompt's column.
        made = {"prompt"} if self.fields and "prompt" not in self.fields else set()
        fitting = [shape for shape in SHAPES[self.kind] if set(shape) <= found.keys() | made]
        return max(fitting, key=lambda shape: len(self.asked.keys() & shape), default=None)


def _lacks_reply(row: Row, messages: str, chosen: str) -> bool:
    """Whether `chosen` is the reply that the messages lack. They may also be the whole chosen dialogue."""
    turns = to_messages(parse_structured(row[messages], messages) or [], "user", messages)
    return isinstance(row[chosen], str | list | dict) and bool(turns) and turns[-1]["role"] != "assistant"


def get_nested_field(row: Row, dotted: str) -> Any:
    value: Any = row
    for step in dotted.split("."):
        value = parse_literal(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            return None
        value = next((item for key, item in value.items() if normalise_name(str(key)) == step), None)
    return value


_EMPTY_MARGIN_CELLS = (
    "",
    "nan",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "null",
    "none",
)  # as pandas, R and Excel write one


def read_label(row: Row, key: str) -> bool:
    if (label := parse_flag(row[key])) is None:
        raise UserError(f"{key} must be true or false, not {str(row[key])[:40]!r}.")
    return label


def read_margin(row: Row, key: str) -> float:
    """An empty cell asks for none."""
    if (text := str(row[key]).strip().lower()) in _EMPTY_MARGIN_CELLS:
        return 0.0
    with suppress(ValueError):
        if math.isfinite(margin := float(text)):
            return margin
    raise UserError(f"{key} must be a number such as 0.5, not {str(row[key])[:40]!r}.")


# MERGED: The `input` column, which goes below the prompt unless the prompts were made from it.

SHORT_INPUT = 16  # characters; a shorter one may be in a prompt by chance


class InputAppender:
    """The first row with an input settles which it is, so that all rows of a source are read alike."""

    def __init__(self, columns: ColumnMapper, strict: bool) -> None:
        self.columns = columns
        self.strict = strict
        self.are_in_prompts: bool | None = None

    def add(self, prompt: Messages, row: Row, key: str, written: Messages | None = None) -> None:
        """`written` is the prompt's own column, where `prompt` is the common start of whole dialogues."""
        if not (text := (below := read_input(row[key], key)).strip()):
            return
        last = next((turn for turn in reversed(prompt) if turn["role"] == "user"), None)
        if last is None:
            raise UnusableRow("with no prompt")
        if written is not None and text in _subtract_prompt(
            prompt if len(text) >= SHORT_INPUT else [last], written
        ):
            return
        if self.columns.always_adds_input or not self._is_in(last["content"], text, key):
            last["content"] += f"\n\n{below}"

    def _is_in(self, prompt: str, text: str, key: str) -> bool:
        set_apart = f"\n{text}\n" in f"\n{prompt}\n" or prompt.rstrip().endswith(f": {text}")
        if self.are_in_prompts is None:
            self.are_in_prompts = set_apart or (len(text) >= SHORT_INPUT and text in prompt)
        if self.are_in_prompts and self.strict and not set_apart:
            raise UserError(
                f"The first prompt with an {key} quotes it, but it is not clear that all do. Put {key} below "
                f"every prompt with data.columns.input={key}, or leave it out with "
                f"{format_ignore_override(self.columns.ignored, key)}."
            )
        return self.are_in_prompts


def _subtract_prompt(turns: Messages, written: Messages) -> str:
    """The text that the turns have besides the prompt as written."""
    text = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")
    for turn in written:
        text = text.replace(turn["content"].strip(), "", 1)
    return text
